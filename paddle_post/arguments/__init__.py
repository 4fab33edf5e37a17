"""Settings: the dataclass groups, config files, flags and their validation."""

from paddle_post.arguments.groups import DPODataArgument, DPOModelArgument, DPOTrainingArguments
from paddle_post.arguments.settings import Settings

__all__ = ["DPODataArgument", "DPOModelArgument", "DPOTrainingArguments", "Settings"]

"""Post-training of language models on PaddlePaddle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddle_post.arguments import DPODataArgument, DPOModelArgument, DPOTrainingArguments
    from paddle_post.common.errors import InputError
    from paddle_post.trainer.api import DPOTrainer

__all__ = ["DPODataArgument", "DPOModelArgument", "DPOTrainer", "DPOTrainingArguments", "InputError"]

_HOMES = {
    "DPODataArgument": "paddle_post.arguments",
    "DPOModelArgument": "paddle_post.arguments",
    "DPOTrainingArguments": "paddle_post.arguments",
    "DPOTrainer": "paddle_post.trainer.api",
    "InputError": "paddle_post.common.errors",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that a command pays only for the imports it needs.
    if name not in _HOMES:
        raise AttributeError(f"module 'paddle_post' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

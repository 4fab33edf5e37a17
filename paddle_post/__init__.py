"""Post-training of language models on PaddlePaddle."""

from paddle_post.arguments import (
    DPODataArgument,
    DPOModelArgument,
    DPOTrainingArguments,
    SFTDataArgument,
    SFTModelArgument,
    SFTTrainingArguments,
)
from paddle_post.common.errors import InputError, RunError
from paddle_post.trainer.api import DPOTrainer, SFTTrainer

__all__ = [
    "DPODataArgument",
    "DPOModelArgument",
    "DPOTrainer",
    "DPOTrainingArguments",
    "InputError",
    "RunError",
    "SFTDataArgument",
    "SFTModelArgument",
    "SFTTrainer",
    "SFTTrainingArguments",
]

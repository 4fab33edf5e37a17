"""Post-training of language models on PaddlePaddle."""

from importlib import import_module
from typing import TYPE_CHECKING

from paddle_post.arguments.tasks import (
    DistillationDataArgument,
    DistillationModelArgument,
    DistillationTrainingArguments,
    DPODataArgument,
    DPOModelArgument,
    DPOTrainingArguments,
    GRPODataArgument,
    GRPOModelArgument,
    GRPOTrainingArguments,
    KTODataArgument,
    KTOModelArgument,
    KTOTrainingArguments,
    OnlineDPODataArgument,
    OnlineDPOModelArgument,
    OnlineDPOTrainingArguments,
    RMDataArgument,
    RMModelArgument,
    RMTrainingArguments,
    SFTDataArgument,
    SFTModelArgument,
    SFTTrainingArguments,
)
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.paddle_launcher import remove_logged_environment as _remove_logged_environment

_remove_logged_environment()  # before anything else in a rank can fail, and leave the user's secrets in a file

__all__ = [
    "Callback",
    "DPODataArgument",
    "DPOModelArgument",
    "DPOTrainer",
    "DPOTrainingArguments",
    "DistillationDataArgument",
    "DistillationModelArgument",
    "DistillationTrainer",
    "DistillationTrainingArguments",
    "GRPODataArgument",
    "GRPOModelArgument",
    "GRPOTrainer",
    "GRPOTrainingArguments",
    "InputError",
    "KTODataArgument",
    "KTOModelArgument",
    "KTOTrainer",
    "KTOTrainingArguments",
    "LoadedModel",
    "OnlineDPODataArgument",
    "OnlineDPOModelArgument",
    "OnlineDPOTrainer",
    "OnlineDPOTrainingArguments",
    "Pairs",
    "RMDataArgument",
    "RMModelArgument",
    "RMTrainer",
    "RMTrainingArguments",
    "Reply",
    "Run",
    "RunError",
    "SFTDataArgument",
    "SFTModelArgument",
    "SFTTrainer",
    "SFTTrainingArguments",
    "compare",
    "generate",
    "load_model",
    "merge_lora",
    "register_format",
    "register_loss",
]

# Loaded on first use, since every command and data worker imports this file.
_LAZY = {
    **dict.fromkeys(("DPOTrainer", "KTOTrainer", "RMTrainer", "SFTTrainer"), "training.api"),
    **dict.fromkeys(("DistillationTrainer", "GRPOTrainer", "OnlineDPOTrainer"), "training.api"),
    **dict.fromkeys(("Callback", "Run"), "training.control.callbacks"),
    **dict.fromkeys(("Pairs", "register_loss"), "objectives"),
    "register_format": "data.custom_formats",
    **dict.fromkeys(("LoadedModel", "generate", "load_model"), "api.generation"),
    "Reply": "evaluation.reply_file",
    "compare": "api.comparison",
    "merge_lora": "api.merging",
}

if TYPE_CHECKING:
    from paddle_post.api.comparison import compare
    from paddle_post.api.generation import LoadedModel, generate, load_model
    from paddle_post.api.merging import merge_lora
    from paddle_post.data.custom_formats import register_format
    from paddle_post.evaluation.reply_file import Reply
    from paddle_post.objectives import Pairs, register_loss
    from paddle_post.training.api import (
        DistillationTrainer,
        DPOTrainer,
        GRPOTrainer,
        KTOTrainer,
        OnlineDPOTrainer,
        RMTrainer,
        SFTTrainer,
    )
    from paddle_post.training.control.callbacks import Callback, Run
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)

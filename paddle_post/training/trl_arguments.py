"""What takes the place of each argument of TRL's trainers."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from paddle_post.arguments import DataArgument, ModelArgument, TrainingArguments
from paddle_post.arguments.spelling import misspelt
from paddle_post.common.errors import InputError

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_OPTIMIZER = "The optimizer is always AdamW. Set learning_rate, lr_scheduler_type and the like in training_args."
_ONLINE = "It is for the trainers that sample: GRPOTrainer, OnlineDPOTrainer and DistillationTrainer."
_TOKENIZER = "The model's tokenizer is used. For another, set tokenizer_name_or_path or chat_template in model_args."
_ADVICE = {
    "train_dataset": "Give it as train_rows, which takes a Dataset as it is.",
    "eval_dataset": "Give it as dev_rows, which takes a Dataset as it is.",
    "model": "Give its folder or name in model_args, as in {prefix}ModelArgument(model_name_or_path=...).",
    "args": "Give the settings as training_args, which is a {prefix}TrainingArguments.",
    "ref_model": "Set ref_model_name_or_path in model_args. By default the reference is the starting model.",
    "teacher_model": "Set teacher_model_name_or_path in model_args.",
    "processing_class": _TOKENIZER,
    "tokenizer": _TOKENIZER,
    "reward_processing_classes": "A reward model in reward_funcs is read with its own tokenizer. Remove it.",
    "peft_config": "Set lora=True in model_args, with lora_rank, lora_alpha, lora_dropout and lora_target_modules.",
    "quantization_config": 'Set lora=True and weight_quantize_algo="nf4" or "weight_only_int8" in model_args.',
    "data_collator": "Examples are always packed without padding. Remove it.",
    "formatting_func": "Rewrite the rows with paddle_post.register_format, and name it as dataset_format in data_args.",
    "compute_metrics": "Give reward_funcs to score replies to dev prompts, or a callback with on_evaluate.",
    "preprocess_logits_for_metrics": "Logits are never gathered. Remove it.",
    "compute_loss_func": "Only a loss on pairs can be your own. Add one with paddle_post.register_loss.",
    **dict.fromkeys(("tools", "environment_factory", "rollout_func"), _ONLINE),
    "optimizers": _OPTIMIZER,
    "optimizer_cls_and_kwargs": _OPTIMIZER,
}


def refusing_trl_arguments(constructor: Constructor) -> Constructor:
    """Explains all unknown arguments at once, where Python would name the first, or only say that ours are missing."""
    ours = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        unknown = [name for name in keywords if name not in ours]
        if arguments and not isinstance(arguments[0], ModelArgument | DataArgument | TrainingArguments):
            unknown.insert(0, "model")
        if unknown:
            trainer = next(kind for kind in type(self).__mro__ if kind.__module__ == constructor.__module__).__name__
            lines = "".join(f"\n  {name}: {_advice(name, trainer, ours)}" for name in unknown)
            raise InputError(f"{trainer} takes {', '.join(ours)}. It does not take these:{lines}")
        constructor(self, *arguments, **keywords)

    return cast(Constructor, checked)


def _advice(name: str, trainer: str, ours: Collection[str]) -> str:
    if name in _ADVICE:
        return _ADVICE[name].format(prefix=trainer.removesuffix("Trainer"))
    near = misspelt(name, ours)
    return f"Did you mean {near}?" if near else "A setting goes in model_args, data_args or training_args."

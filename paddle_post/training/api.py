"""Training from Python. Importing this does not import Paddle."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from paddle_post.arguments import DataArgument, ModelArgument, Settings, TrainingArguments, tasks, validate
from paddle_post.arguments.online_options import OnlineOptions
from paddle_post.arguments.paddlenlp_object import is_paddlenlp_arguments, with_paddlenlp_arguments
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import show_messages
from paddle_post.common.memory import giving_memory_back
from paddle_post.data.rows import Rows, store_rows
from paddle_post.rewards.user_code import as_setting
from paddle_post.training.control.callbacks import Callback, Run
from paddle_post.training.control.paddlenlp_callbacks import PaddleNLPCallback, is_paddlenlp_callback
from paddle_post.training.launch import train
from paddle_post.training.trl_arguments import refusing_trl_arguments

Model = TypeVar("Model", bound=ModelArgument)
Data = TypeVar("Data", bound=DataArgument)
Training = TypeVar("Training", bound=TrainingArguments)
Code = str | Path | Callable[..., Any]  # a function or a class, or its name

# The keys that name the same data as each split's rows.
_RIVALS = {
    "train": ("train_dataset_path", "train_datasets", "dataset_name_or_path"),
    "dev": ("dev_dataset_path", "dev_datasets", "dev_fraction"),
}


class _Trainer(Generic[Model, Data, Training]):
    _task: str

    @refusing_trl_arguments
    def __init__(
        self,
        model_args: Model,
        data_args: Data,
        training_args: Training,
        *,
        reward_funcs: Code | Iterable[Code] | None = None,
        train_rows: Rows | None = None,
        dev_rows: Rows | None = None,
        callbacks: Iterable[Callback] | Callback | None = None,
    ) -> None:
        """Rows stand in for the data files, and `dev_rows` turns evaluation on. `reward_funcs` takes functions.

        PaddleNLP's `TrainingArguments` and `TrainerCallback`s are accepted in the place of ours.
        """
        self._their_arguments = copy.copy(training_args) if is_paddlenlp_arguments(training_args) else None
        settings = Settings(model_args, data_args, training_args)
        if self._their_arguments is not None:
            show_messages()
            settings = with_paddlenlp_arguments(model_args, data_args, training_args, self._task)
        if settings.task != self._task:
            raise InputError(f"{type(self).__name__} takes the {self._task.upper()} argument classes.")
        if reward_funcs is not None and not isinstance(settings.training, RewardOptions):
            raise InputError(f"{type(self).__name__} trains a model that writes no replies. Remove reward_funcs.")
        settings = replace(settings, training=_with_code(settings.training, reward_funcs=reward_funcs))
        if dev_rows is not None and isinstance(settings.training, TrainingArguments):
            settings = replace(settings, training=replace(settings.training, do_eval=True))
        settings = validate(settings).with_fastest_attention(model_args.given_keys)
        self._settings = _with_rows(_with_rows(settings, "train", train_rows), "dev", dev_rows)
        listed = callbacks if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
        self._callbacks = list(map(self._as_callback, listed))

    @giving_memory_back
    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> dict[str, float]:
        """Run or resume the job. Returns the latest value of each metric, with any `best_step` and `best_metric`."""
        settings = self._settings
        if resume_from_checkpoint is not None:
            key: dict[str, Any] = {"resume_from_checkpoint": resume_from_checkpoint}
            settings = validate(replace(settings, training=replace(settings.training, **key)))
        return train(settings, self._callbacks)

    def _as_callback(self, given: Any) -> Callback:
        callback = given() if isinstance(given, type) else given
        if is_paddlenlp_callback(callback):
            return PaddleNLPCallback(callback, self._their_arguments)
        if not isinstance(callback, Callback):
            raise InputError(
                f"callbacks: a {type(callback).__name__} is not a callback. Subclass paddle_post.Callback."
            )
        handlers = {name for base in type(callback).__mro__ for name in vars(base) if name.startswith("on_")}
        if unknown := sorted(handlers - vars(Callback).keys()):
            events = ", ".join(name for name in vars(Callback) if name.startswith("on_"))
            raise InputError(f"{type(callback).__name__}.{unknown[0]} would never be called. The events are {events}.")
        return callback


def _with_code(training_args: Training, **code: Any) -> Training:
    given = {key: as_setting(value, key) for key, value in code.items() if value is not None}
    if twice := [key for key in given if getattr(training_args, key)]:
        raise InputError(f"{twice[0]} is given to the trainer and in its training arguments. Keep one.")
    return replace(training_args, **given) if given else training_args


def _with_rows(settings: Settings, split: str, rows: Rows | None) -> Settings:
    if rows is None:
        return settings
    for key in _RIVALS[split]:
        if getattr(settings.data, key) not in (getattr(DataArgument, key), ""):
            raise InputError(f"{split}_rows and {key} both give the {split} data. Keep one.")
    path: dict[str, Any] = {f"{split}_dataset_path": str(store_rows(rows, f"{split}_rows", settings.cache_dir))}
    return replace(settings, data=replace(settings.data, **path))


class DPOTrainer(_Trainer[tasks.DPOModelArgument, tasks.DPODataArgument, tasks.DPOTrainingArguments]):
    """Direct preference optimisation, and the other losses on pairs and ranked lists."""

    _task = "dpo"


class SFTTrainer(_Trainer[tasks.SFTModelArgument, tasks.SFTDataArgument, tasks.SFTTrainingArguments]):
    """Supervised fine-tuning."""

    _task = "sft"


class KTOTrainer(_Trainer[tasks.KTOModelArgument, tasks.KTODataArgument, tasks.KTOTrainingArguments]):
    """Training on single replies that are labelled desirable or not."""

    _task = "kto"


class RMTrainer(_Trainer[tasks.RMModelArgument, tasks.RMDataArgument, tasks.RMTrainingArguments]):
    """Training of a reward model."""

    _task = "rm"


class _OnlineTrainer(_Trainer[Model, Data, Training]):
    @refusing_trl_arguments
    def __init__(
        self,
        model_args: Model,
        data_args: Data,
        training_args: Training,
        *,
        reward_funcs: Code | Iterable[Code] | None = None,
        rollout_func: Callable[[list[Any], Run], Mapping[str, Any]] | None = None,
        tools: Code | Iterable[Code] | None = None,
        environment_factory: Code | Mapping[str, Code] | None = None,
        train_rows: Rows | None = None,
        dev_rows: Rows | None = None,
        callbacks: Iterable[Callback] | Callback | None = None,
    ) -> None:
        """The first four keywords stand in for the settings of those names, and take Python objects too."""
        code = {"rollout_func": rollout_func, "tools": tools, "environment_factory": environment_factory}
        super().__init__(
            model_args,
            data_args,
            _with_code(training_args, **code) if isinstance(training_args, OnlineOptions) else training_args,
            reward_funcs=reward_funcs,
            train_rows=train_rows,
            dev_rows=dev_rows,
            callbacks=callbacks,
        )


class GRPOTrainer(_OnlineTrainer[tasks.GRPOModelArgument, tasks.GRPODataArgument, tasks.GRPOTrainingArguments]):
    """Group relative policy optimisation, on replies that the policy samples and that functions reward."""

    _task = "grpo"


class OnlineDPOTrainer(
    _OnlineTrainer[tasks.OnlineDPOModelArgument, tasks.OnlineDPODataArgument, tasks.OnlineDPOTrainingArguments]
):
    """Any preference loss, on sampled replies that are ranked by their rewards."""

    _task = "online_dpo"


class DistillationTrainer(
    _OnlineTrainer[tasks.DistillationModelArgument, tasks.DistillationDataArgument, tasks.DistillationTrainingArguments]
):
    """Training towards a teacher's distribution, on the student's samples or on the replies in the data."""

    _task = "distill"

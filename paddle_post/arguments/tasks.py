"""The task table. A task is a row here, its argument classes, and its objective in `objectives/`."""

# `setting` returns a dataclass field, not a shared default

from dataclasses import dataclass, fields
from typing import Literal

from paddle_post.arguments.groups import DataArgument, ModelArgument, TrainingArguments, setting, source_setting
from paddle_post.arguments.objective_options import (
    DPOOptions,
    KTOOptions,
    ListDataOptions,
    ReferenceModelOptions,
    RMDataOptions,
    RMOptions,
)


@dataclass(kw_only=True)
class DPOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class DPODataArgument(ListDataOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class DPOTrainingArguments(DPOOptions, TrainingArguments):
    pass


@dataclass(kw_only=True)
class SFTModelArgument(ModelArgument):
    pass


@dataclass(kw_only=True)
class SFTDataArgument(DataArgument):
    train_on_inputs: bool = source_setting(False, "Score the whole conversation, not just the assistant's turns.")
    last_turn_only: bool = source_setting(False, "Score only the last assistant turn.")


@dataclass(kw_only=True)
class SFTTrainingArguments(TrainingArguments):
    learning_rate: float = setting(2e-5, "The peak learning rate.")


@dataclass(kw_only=True)
class KTOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class KTODataArgument(DataArgument):
    pass


@dataclass(kw_only=True)
class KTOTrainingArguments(KTOOptions, TrainingArguments):
    pass


@dataclass(kw_only=True)
class RMModelArgument(ModelArgument):
    pass


@dataclass(kw_only=True)
class RMDataArgument(RMDataOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class RMTrainingArguments(RMOptions, TrainingArguments):
    learning_rate: float = setting(1e-5, "The peak learning rate.")


@dataclass(frozen=True, kw_only=True)
class Task:
    summary: str  # for `--help`
    method: str  # for the model card
    model: type[ModelArgument]
    data: type[DataArgument]
    training: type[TrainingArguments]  # the keys that it adds define the loss, and so are part of a run's identity
    examples: Literal["single", "labelled", "ranked"]  # a reply to imitate; one that is good or bad; or several
    objective: str  # its class, as `module:name`. It gives the loss and the metrics, and is imported with Paddle
    reward_head: bool = False

    @property
    def groups(self) -> dict[str, type]:
        """By their names in `Settings`."""
        return {"model": self.model, "data": self.data, "training": self.training}

    @property
    def loss_keys(self) -> tuple[str, ...]:
        common = {field.name for field in fields(TrainingArguments)}
        return tuple(field.name for field in fields(self.training) if field.name not in common)


# Each name is a command, and a value of `stage`.
TASKS = {
    "dpo": Task(
        summary="Train on preferences with DPO or one of its family.",
        method="preference optimisation",
        model=DPOModelArgument,
        data=DPODataArgument,
        training=DPOTrainingArguments,
        examples="ranked",
        objective="paddle_post.objectives.preference:Preference",
    ),
    "sft": Task(
        summary="Train on conversations or text.",
        method="supervised fine-tuning",
        model=SFTModelArgument,
        data=SFTDataArgument,
        training=SFTTrainingArguments,
        examples="single",
        objective="paddle_post.objectives.supervised:Supervised",
    ),
    "kto": Task(
        summary="Train on replies labelled good or bad.",
        method="Kahneman-Tversky optimisation",
        model=KTOModelArgument,
        data=KTODataArgument,
        training=KTOTrainingArguments,
        examples="labelled",
        objective="paddle_post.objectives.kto:KTO",
    ),
    "rm": Task(
        summary="Train a reward model.",
        method="reward modelling",
        model=RMModelArgument,
        data=RMDataArgument,
        training=RMTrainingArguments,
        examples="ranked",
        objective="paddle_post.objectives.reward:Reward",
        reward_head=True,
    ),
}

"""The task table. A task is a row here, its argument classes, and its objective in `objectives/`."""

# ruff: noqa: RUF009  # `setting` returns a dataclass field, not a shared default

from dataclasses import dataclass, fields, replace
from typing import Literal

from paddle_post.arguments.distillation_options import DistillationOptions, TeacherOptions
from paddle_post.arguments.groups import DataArgument, ModelArgument, TrainingArguments, setting, source_setting
from paddle_post.arguments.objective_options import (
    DPOOptions,
    KTOOptions,
    ListDataOptions,
    ListLoss,
    ReferenceModelOptions,
    RMDataOptions,
    RMOptions,
)
from paddle_post.arguments.online_options import GRPOOptions, OnlineOptions, PromptDataOptions
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.tool_options import ToolOptions


@dataclass(kw_only=True)
class DPOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class DPODataArgument(ListDataOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class DPOTrainingArguments(RewardOptions, DPOOptions, TrainingArguments):
    pass


@dataclass(kw_only=True)
class SFTModelArgument(ModelArgument):
    pass


@dataclass(kw_only=True)
class _ScoredTurnOptions:
    train_on_inputs: bool | Literal["messages"] = source_setting(
        False,
        "Score the whole conversation, not just the assistant's turns. `messages` does so only where the row is one "
        "list of messages, with no separate prompt.",
    )
    last_turn_only: bool = source_setting(False, "Score only the last assistant turn.")


@dataclass(kw_only=True)
class SFTDataArgument(_ScoredTurnOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class SFTTrainingArguments(RewardOptions, TrainingArguments):
    learning_rate: float = setting(2e-5, "The peak learning rate.")


@dataclass(kw_only=True)
class KTOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class KTODataArgument(DataArgument):
    pass


@dataclass(kw_only=True)
class KTOTrainingArguments(RewardOptions, KTOOptions, TrainingArguments):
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


@dataclass(kw_only=True)
class GRPOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class GRPODataArgument(PromptDataOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class GRPOTrainingArguments(GRPOOptions, TrainingArguments):
    pass


@dataclass(kw_only=True)
class OnlineDPOModelArgument(ReferenceModelOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class OnlineDPODataArgument(PromptDataOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class OnlineDPOTrainingArguments(OnlineOptions, DPOOptions, TrainingArguments):
    list_loss: ListLoss = setting(
        "best_worst", "How a group trains: its untied pairs averaged, best against worst, or as one ranking."
    )


@dataclass(kw_only=True)
class DistillationModelArgument(TeacherOptions, ModelArgument):
    pass


@dataclass(kw_only=True)
class DistillationDataArgument(PromptDataOptions, _ScoredTurnOptions, DataArgument):
    pass


@dataclass(kw_only=True)
class DistillationTrainingArguments(DistillationOptions, TrainingArguments):
    pass


@dataclass(frozen=True, kw_only=True)
class Task:
    summary: str  # for `--help`
    method: str  # for the model card
    model: type[ModelArgument]
    data: type[DataArgument]
    training: type[TrainingArguments]  # the keys that it adds define the loss, and so are part of a run's identity
    # A reply to imitate; one that is good or bad; several in order; or none, because the policy samples them.
    examples: Literal["single", "labelled", "ranked", "prompt"]
    objective: str  # its class, as `module:name`. It gives the loss and the metrics, and is imported with Paddle
    reward_head: bool = False
    trains_on_rewards: bool = False  # in the other tasks, reward_funcs only score the replies to dev prompts
    main_metric: str = "loss"  # it picks the best step, unless metric_for_best_model names another
    reads_as: str = ""  # the task whose way of reading the data it borrows

    def for_arguments(self, training: TrainingArguments) -> "Task":
        """Distillation on the replies in the data samples nothing, and reads its files as SFT does."""
        if isinstance(training, DistillationOptions) and training.distill_on == "data":
            return replace(self, examples=TASKS["sft"].examples, reads_as="sft")
        return self

    @property
    def samples_replies(self) -> bool:
        """Whether the policy generates the replies that it trains on."""
        return self.examples == "prompt"

    @property
    def groups(self) -> dict[str, type]:
        """The argument classes, by their field names in `Settings`."""
        return {"model": self.model, "data": self.data, "training": self.training}

    @property
    def loss_keys(self) -> tuple[str, ...]:
        common = {field.name for field in fields(TrainingArguments)}
        if not self.trains_on_rewards:
            common |= {field.name for field in fields(RewardOptions)}
        if self.samples_replies:
            common -= {field.name for field in fields(ToolOptions)}
        added = (field for field in fields(self.training) if field.name not in common)
        return tuple(field.name for field in added if not field.metadata.get("is_side"))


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
    "grpo": Task(
        summary="Sample replies to prompts, reward them, and train on each group with GRPO.",
        method="group relative policy optimisation",
        model=GRPOModelArgument,
        data=GRPODataArgument,
        training=GRPOTrainingArguments,
        examples="prompt",
        objective="paddle_post.objectives.grpo:GRPO",
        trains_on_rewards=True,
        main_metric="reward",
    ),
    "online_dpo": Task(
        summary="Sample replies to prompts, rank them by reward, and train with a preference loss.",
        method="online preference optimisation",
        model=OnlineDPOModelArgument,
        data=OnlineDPODataArgument,
        training=OnlineDPOTrainingArguments,
        examples="prompt",
        objective="paddle_post.objectives.online_preference:OnlinePreference",
        trains_on_rewards=True,
        main_metric="reward",
    ),
    "distill": Task(
        summary="Train towards a teacher model's distribution, on sampled replies or on those in the data.",
        method="distillation",
        model=DistillationModelArgument,
        data=DistillationDataArgument,
        training=DistillationTrainingArguments,
        examples="prompt",
        objective="paddle_post.objectives.distillation:Distillation",
    ),
}
# Settings tell their task by their classes, so a task that borrowed another's would silently train that one's loss.
assert len({task.training for task in TASKS.values()}) == len(TASKS), "Give each task a separate training class"

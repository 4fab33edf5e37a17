"""All of a run's settings, and what follows from them."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from paddle_post.arguments.groups import SECRET, DataArgument, ModelArgument, Strategy, TrainingArguments
from paddle_post.arguments.loss_types import needs_reference
from paddle_post.arguments.objective_options import DPOOptions, KTOOptions
from paddle_post.arguments.online_options import GRPOOptions, OnlineOptions
from paddle_post.arguments.tasks import TASKS, Task

ATTENTION_KEYS = ("use_flash_attention", "use_attn_mask_start_row_indices")
SAVE_MINUTES = 30  # between temporary checkpoints, where save_minutes is unset


@dataclass(frozen=True)
class Settings:
    model: ModelArgument
    data: DataArgument
    training: TrainingArguments

    @property
    def task(self) -> str:
        """The task that most of the groups belong to. `validate` refuses groups of different tasks."""

        def fit(task: str) -> tuple[int, int]:
            pairs = [(getattr(self, name), group) for name, group in TASKS[task].groups.items()]
            return sum(isinstance(*pair) for pair in pairs), sum(type(given) is group for given, group in pairs)

        return max(TASKS, key=fit)

    def with_fastest_attention(self, given_keys: Collection[str]) -> "Settings":
        """Turns both attention keys on, unless the user set one of them to false."""
        if any(key in given_keys and not getattr(self.model, key) for key in ATTENTION_KEYS):
            return self
        return replace(self, model=replace(self.model, use_flash_attention=True, use_attn_mask_start_row_indices=True))

    def with_last_turns(self) -> "Settings":
        """Gives `prompt_turns` the default of the runs that began before calls were asked for."""
        return replace(self, data=replace(self.data, prompt_turns=self.data.prompt_turns or "last"))

    @property
    def task_row(self) -> Task:
        return TASKS[self.task].for_arguments(self.training)

    def as_dict(self) -> dict[str, Any]:
        """The settings as one flat dict, as in `args.json`. The hub token is left out."""
        return {**asdict(self.model), **asdict(self.data), **asdict(self.training), SECRET: None}

    @property
    def output_dir(self) -> Path:
        return Path(self.training.output_dir).expanduser()

    @property
    def cache_dir(self) -> Path:
        return Path(self.data.cache_dir).expanduser() if self.data.cache_dir else user_cache_path("paddle-post")

    @property
    def evaluation_strategy(self) -> Strategy:
        """When to evaluate during training."""
        training = self.training
        return training.evaluation_strategy or ("steps" if training.do_eval and training.eval_steps else "no")

    @property
    def timing_only(self) -> bool:
        return self.data.benchmark or self.data.autotuner_benchmark

    @property
    def saves_model(self) -> bool:
        return self.training.do_train and not self.timing_only

    @property
    def uploads(self) -> bool:
        return self.training.push_to_hub and self.saves_model

    @property
    def saves_checkpoints(self) -> bool:
        """Whether checkpoints are saved on a schedule. A signal triggers one either way."""
        return self.training.save_strategy != "no" and self.saves_model

    @property
    def tracks_best(self) -> bool:
        training = self.training
        asked = training.load_best_model_at_end or training.metric_for_best_model or training.early_stopping_patience
        return bool(asked) and training.do_train and self.evaluation_strategy != "no"

    @property
    def evaluates(self) -> bool:
        return self.training.do_eval or self.training.eval_on_start or self.evaluation_strategy != "no"

    @property
    def best_metric(self) -> str:
        return self.training.metric_for_best_model or self.task_row.main_metric

    @property
    def counts_packs(self) -> bool:
        """Whether a step is a number of packs. Otherwise it is a number of examples or prompts."""
        return self.data.zero_padding and not self.training.global_batch_size and not self.task_row.samples_replies

    @property
    def steps_use_seed(self) -> bool:
        return self.data.shuffle or self.model.lora or self.task_row.samples_replies

    @property
    def sampling(self) -> OnlineOptions:
        """The training arguments of a task that samples replies."""
        assert isinstance(self.training, OnlineOptions)
        return self.training

    @property
    def rollout_func(self) -> str | None:
        return getattr(self.training, "rollout_func", None) if self.task_row.samples_replies else None

    @property
    def decodes_in_steps(self) -> bool:
        return self.task_row.samples_replies and not self.rollout_func

    @property
    def steps_per_sample(self) -> int:
        return getattr(self.training, "num_iterations", 1)

    @property
    def reference_name(self) -> str | None:
        """The reference model, where the loss has one and it is not the starting policy."""
        return getattr(self.model, "ref_model_name_or_path", None) if self.has_reference else None

    @property
    def teacher_name(self) -> str | None:
        return getattr(self.model, "teacher_model_name_or_path", None)

    @property
    def teacher_top_k(self) -> int | None:
        """Where this is set, the teacher scores the data ahead of the steps and is not held."""
        return getattr(self.training, "teacher_top_k", None)

    @property
    def reference_update_steps(self) -> int:
        """The steps between updates of the reference, or 0 where it never changes."""
        return max(getattr(self.training, "ref_model_update_steps", 0), 0)

    @property
    def reply_room(self) -> int:
        """The tokens of `max_seq_len` that a prompt must leave for sampled replies. Ranked replies share one pack."""
        if not self.task_row.samples_replies:
            return 0
        training = self.sampling
        if not isinstance(training, DPOOptions):
            return training.max_completion_length
        return training.max_completion_length * (2 if training.list_loss == "best_worst" else training.num_generations)

    @property
    def has_reference(self) -> bool:
        training = self.training
        if isinstance(training, DPOOptions):
            return needs_reference(training)
        return training.grpo_beta > 0 if isinstance(training, GRPOOptions) else isinstance(training, KTOOptions)

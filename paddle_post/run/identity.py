"""The identity that makes two launches the same run. Layout, logging, saving and speed settings are not in it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddle_post.arguments import TASKS, Settings
from paddle_post.arguments.keys import KEYS
from paddle_post.weights.checkpoint_format import RunState

_SCHEDULE_KEYS = """num_train_epochs max_steps learning_rate lr_scheduler_type min_lr warmup_steps warmup_ratio
    optim weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm lora_plus_scale rslora_plus lora_dropout
    do_train benchmark load_best_model_at_end metric_for_best_model greater_is_better early_stopping_patience
    early_stopping_threshold layerwise_lr_decay_bound router_aux_loss_coef freeze_router"""
_PRECISION_KEYS = ("bf16", "fp16", "emulate_precision", "fp32_embeddings_and_head")
_USER_CODE = "user_code"
CODE_CHANGE = "the code or the settings of a reward, of a tool, of rollout_func or of a registered loss"
# These keys are in an identity only where they affect the run.
_CONDITIONAL_KEYS = ("start", _USER_CODE, "seed", "max_seq_len", "buffer_size", "greedy_intokens", "correction_mode")
# A stored run cannot tell an earlier default from a choice. So a key whose default has changed is recorded under a new
# name, and a run that lacks that name resumes with today's value.
_RECORDED_AS = {"vllm_importance_sampling_mode": "correction_mode"}
_CONTENT = {
    "model": "the model's weights, config or weight_quantize_algo",
    "data": "the training examples (the file, the tokenizer or a data setting)",
    "reference": "the reference model",
    "teacher": "the teacher's weights, config or teacher_quantize_algo",
    "adapter": "the LoRA settings",
    "rewards": "the rewards",
    _USER_CODE: CODE_CHANGE,
    "correction_mode": "vllm_importance_sampling_mode",
    "start": "the checkpoint that it started from",
}


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    steps: dict[str, Any]  # the model and each step's examples; this never changes within a run
    schedule: dict[str, Any]  # may change when a checkpoint is resumed on purpose
    batch_per_replica: int | None  # these two are None with a global_batch_size
    batch_per_step: int | None
    date: str  # what chat templates take for today
    asks_at_calls: bool = False  # whether that is the default of its prompt_turns, which it was not in earlier releases
    commits: dict[str, str] = field(default_factory=dict)  # of hub names; only their content is compared

    @classmethod
    def of(cls, settings: Settings, replicas: int, date: str, content: dict[str, str]) -> "RunIdentity":
        """`content` has the digests of the models, the adapter's form, the data and any starting checkpoint."""
        values, training = settings.as_dict(), settings.training
        keys = ["global_batch_size", "shuffle", "ref_model_update_steps", "num_iterations"]
        keys += ["seed"] if settings.steps_use_seed else []
        schedule = [
            key
            for key in (*_SCHEDULE_KEYS.split(), *_PRECISION_KEYS, *TASKS[settings.task].loss_keys)
            if key not in keys
        ]
        per_replica = None
        if training.global_batch_size is None:
            per_replica = training.per_device_train_batch_size * training.gradient_accumulation_steps
            keys += ["zero_padding", "max_seq_len", "buffer_size", "greedy_intokens"]
        return cls(
            steps={"task": settings.task, **content, **{key: values[key] for key in keys if key in values}},
            schedule={_RECORDED_AS.get(key, key): values[key] for key in schedule if key in values},
            batch_per_replica=per_replica,
            batch_per_step=per_replica and per_replica * replicas,
            date=date,
        )

    def with_code(self, digest: str | None) -> "RunIdentity":
        """Sets the digest of the user's code.

        Without one, as after that code has failed, any code may resume the run.
        """
        others = {key: value for key, value in self.schedule.items() if key != _USER_CODE}
        return replace(self, schedule=others | ({_USER_CODE: digest} if digest else {}))

    def changed_steps(self, earlier: "RunIdentity") -> list[str]:
        changes = self._changes(earlier.steps, self.steps)
        same_batch = (
            self.batch_per_replica == earlier.batch_per_replica or self.batch_per_step == earlier.batch_per_step
        )
        if self.batch_per_replica and earlier.batch_per_replica and not same_batch:
            changes.append(
                "per_device_train_batch_size x gradient_accumulation_steps "
                f"(was {earlier.batch_per_replica}, now {self.batch_per_replica})"
            )
        return changes

    def changed_schedule(self, earlier: "RunIdentity") -> list[str]:
        return self._changes(earlier.schedule, self.schedule)

    def changed_precision(self, settings: Settings) -> bool:
        values = settings.as_dict()
        return any(self.schedule.get(key, False) != values[key] for key in _PRECISION_KEYS)

    def _changes(self, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
        """Describes the differences. A key that an earlier release lacked counts as having today's default."""
        keys = KEYS[self.steps["task"]]
        defaults = {key: keys[key].default if key in keys else "" for key in now if key not in _CONDITIONAL_KEYS}
        before = defaults | before
        return [
            _CONTENT.get(key) or f"{key} (was {before[key]}, now {value})"
            for key, value in now.items()
            if _comparable(before.get(key, value)) != _comparable(value)
        ]


def _comparable(value: Any) -> Any:
    """Removes the numbers that tell functions of one name apart, which vary by process. Their code is compared."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return re.sub(r"^(<python>:.*?)(?:_\d+)+$", r"\1", value) if isinstance(value, str) else value


def identity_in(checkpoint: Path) -> RunIdentity | None:
    run = RunState.read(checkpoint).run
    return RunIdentity(**run) if run else None

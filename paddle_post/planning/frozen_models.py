"""The models that stay beside the policy while it trains: a reference, a teacher, and reward models."""

import math
from dataclasses import replace
from typing import NamedTuple

from paddle_post.arguments import Settings
from paddle_post.common.named_model import NamedModel
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.data import Datasets
from paddle_post.parallel.stages import Stage, stages_of
from paddle_post.planning.stages import PlannedJob
from paddle_post.rewards.finding import names_reward_model
from paddle_post.training.start.initial_model import InitialModel, describe_reference
from paddle_post.training.start.teacher_model import describe_teacher, find_teacher
from paddle_post.weights.loading.find import find_model


class FrozenModels(NamedTuple):
    reference: InitialModel | None = None  # divided as the policy is
    reward_bytes: float = 0  # whole on every rank
    teacher: InitialModel | None = None  # divided as the policy is; `planning/teacher.py` counts it

    @classmethod
    def of(cls, settings: Settings, policy: InitialModel, datasets: Datasets, device: str) -> "FrozenModels":
        """Finds the frozen models. `settings` must be ones under which no weights are read."""
        if files := find_teacher(settings, datasets.tokenizer):
            return cls(teacher=describe_teacher(files, policy.spec, settings, datasets, ONE_PROCESS))
        if not settings.task_row.samples_replies:
            return cls()
        reference = None
        if settings.reference_name:
            reference = describe_reference(settings, datasets, ONE_PROCESS)
        elif settings.has_reference and not policy.starts_as_its_base:
            reference = policy
        models = filter(names_reward_model, settings.sampling.reward_funcs or ())
        return cls(reference, sum(_reward_bytes(name, device) for name in models))

    def reference_bytes(self, job: PlannedJob, stage: int) -> float:
        if self.reference is None:
            return 0
        job = replace(job, model=replace(self.reference, quantization=job.model.quantization))
        return held_bytes(job, frozen_stages(job)[stage])


def frozen_stages(job: PlannedJob) -> list[Stage]:
    return stages_of(job.spec, replace(job.table, frozen=True), job.layout)


def held_bytes(job: PlannedJob, stage: Stage) -> float:
    """A rank's share of a frozen model's weights."""
    return stage.total(lambda parameter: parameter.weight_bytes * job.layout.share_of(parameter, 3))


def _reward_bytes(name: str, device: str) -> float:
    raw, spec, _ = find_model(NamedModel(name, "reward_funcs")).read_configs()
    is_half = device == "gpu" or "bfloat16" in (raw.get("dtype"), raw.get("torch_dtype"))
    return sum(map(math.prod, spec.tensor_shapes().values())) * (2 if is_half else 4)

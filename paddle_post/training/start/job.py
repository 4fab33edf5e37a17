"""Everything that can be read and checked before the model is built. Importing this does not import Paddle."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from paddle_post.arguments import Settings
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.ranks import Ranks
from paddle_post.common.runtime import start_paddle
from paddle_post.data import Datasets, Example, Examples, load_datasets
from paddle_post.data.example import Order
from paddle_post.episodes.toolbox import Toolbox, rewards_with
from paddle_post.models.hybrid_specs import fork_cost
from paddle_post.models.spec import ModelSpec, Work
from paddle_post.objectives import Objective
from paddle_post.packing import Batch, Batching, Costs
from paddle_post.packing.batch import batches_of
from paddle_post.parallel.layout import Layout, choose_layout
from paddle_post.rewards import Rewards
from paddle_post.rewards.user_code import UserFunction, find_function
from paddle_post.training.start.initial_model import InitialModel, describe_policy, describe_reference, policy_spec
from paddle_post.training.start.pinning import at_commits
from paddle_post.training.start.teacher_model import TeacherModel, describe_teacher, find_teacher
from paddle_post.weights.quantizing import check_widths

if TYPE_CHECKING:
    from paddle_post.ops import Precision

# Matmuls are at full speed by this size, and activations are a quarter of what 4,096 tokens take.
CPU_PACK_TOKENS = 768


@dataclass(frozen=True)
class Job:
    settings: Settings
    ranks: Ranks
    layout: Layout
    datasets: Datasets
    model: InitialModel
    reference_model: InitialModel | None  # only where ref_model_name_or_path names one
    device: str  # "cpu" or "gpu"
    teacher_model: TeacherModel | None = None
    toolbox: Toolbox | None = None

    @classmethod
    def prepare(
        cls, settings: Settings, ranks: Ranks, date: datetime.date, *, train: bool, dev: bool, as_task: str = ""
    ) -> "Job":
        """Read the data, describe the models and then start Paddle. Call `agree_on_commits` first."""
        layout = layout_for(settings, ranks)
        settings = ranks.each(lambda: at_commits(settings))
        toolbox = ranks.each(lambda: Toolbox.of(settings.training))
        tools = toolbox.offered if toolbox else None
        datasets = ranks.each(lambda: load_datasets(settings, date, train=train, dev=dev, as_task=as_task, tools=tools))
        seen = ranks.gather([data.fingerprint for data in filter(None, (datasets.train, *datasets.dev.values()))])
        if others := [rank for rank, prints in enumerate(seen) if prints != seen[0]]:
            raise InputError(f"Rank {others[0]} read other examples than rank 0. Give every node the same files.")
        teacher_files = ranks.each(lambda: find_teacher(settings, datasets.tokenizer))
        model, reference, teacher = describe_policy(settings, datasets, ranks), None, None
        if settings.reference_name:
            reference = describe_reference(settings, datasets, ranks)
            check_split_like_policy(settings, reference.spec, ranks.count, "ref_model_name_or_path")
        if teacher_files:
            teacher = describe_teacher(teacher_files, model.spec, settings, datasets, ranks)
            check_split_like_policy(settings, teacher.spec, ranks.count, "teacher_model_name_or_path")
        for each in (models := [*filter(None, (model, reference, teacher))]):
            check_widths(each.spec, each.quantization, layout.tensor)
        device = start_paddle(settings.training.device)
        for each in models:
            each.wait_for_digest()
        return cls(settings, ranks, layout, datasets, model, reference, device, teacher, toolbox)

    @cached_property
    def precision(self) -> "Precision":
        from paddle_post.ops import FLOAT32, Precision, cpu, devices

        training = self.settings.training
        if not training.bf16 and not training.fp16:
            return FLOAT32
        key, asked = ("bf16", Precision("bfloat16")) if training.bf16 else ("fp16", Precision("float16"))
        if devices.uses_gpu_forms() or training.emulate_precision or all(self.ranks.gather(cpu.matmul.has_fast(asked))):
            return asked
        logger.warning("%s has no effect: this CPU has no fast %s, so the run uses float32.", key, asked.name)
        return FLOAT32

    @cached_property
    def objective(self) -> Objective:
        return resolve_name(self.settings.task_row.objective).for_job(self.settings, self.datasets)

    @cached_property
    def rewards(self) -> Rewards:
        """The rewards that the task trains on, checked against its prompts. Distillation has none."""
        if not self.settings.task_row.trains_on_rewards:
            return Rewards(RewardOptions(), is_optional=True)
        options = self.settings.sampling
        rewards = rewards_with(self.toolbox, options, self.settings.training.device)
        for data in filter(None, (self.datasets.train, *self.datasets.dev.values())):
            examples = (data[index] for index in range(len(data)))
            prompts = ((example.row, example.prompt) for example in examples if example.prompt)
            rewards.check(prompts, may_gain_columns=bool(self.settings.rollout_func))
        return rewards

    @cached_property
    def rollout_function(self) -> UserFunction | None:
        entry = self.settings.rollout_func
        return find_function(entry, "rollout_func") if entry else None

    @cached_property
    def train(self) -> "ObjectiveExamples | None":
        return None if self.datasets.train is None else ObjectiveExamples(self.datasets.train, self.objective)

    @cached_property
    def dev(self) -> dict[str, "ObjectiveExamples"]:
        return {name: ObjectiveExamples(data, self.objective) for name, data in self.datasets.dev.items()}

    @cached_property
    def batching(self) -> Batching:
        """How to pack a batch that is not a training step."""
        return batching_for(self.settings, self.model.spec, self.layout, self.device)

    def dev_batches(self, data: Examples) -> Iterator[Batch]:
        return batches_of(data, self.batching, as_steps=self.objective.couples or self.objective.has_probes)

    def probes(self, batch: Batch) -> Batch | None:
        if not self.objective.has_probes:
            return None
        examples = self.objective.probes(batch.examples())
        return Batch.of(examples, range(len(examples)), self.batching)


class ObjectiveExamples:
    """A data set whose examples are prepared by the objective as they are read."""

    def __init__(self, original: Examples, objective: Objective) -> None:
        self.original, self._objective = original, objective
        self.fingerprint, self.max_token_id = original.fingerprint, original.max_token_id

    @property
    def report(self) -> dict[str, Any]:
        return self.original.report

    def __len__(self) -> int:
        return len(self.original)

    def __getitem__(self, index: int, /) -> Example:
        return self._objective.prepare(self.original[index])

    def epoch_order(self, epoch: int, seed: int | None) -> Order:
        return self.original.epoch_order(epoch, seed)


def layout_for(settings: Settings, ranks: Ranks) -> Layout:
    return choose_layout(settings, ranks.each(lambda: policy_spec(settings)), ranks.count)


def check_split_like_policy(settings: Settings, spec: ModelSpec, ranks: int, key: str) -> None:
    """A frozen model runs on the policy's layout. If it has no experts, expert ranks are just its data ranks."""
    if not spec.experts:
        settings = replace(settings, training=replace(settings.training, expert_parallel_degree=1))
    try:
        choose_layout(settings, spec, ranks)
    except InputError as error:
        raise InputError(f"{key} is split like the policy, and cannot be: {error}") from None


def batching_for(
    settings: Settings, spec: ModelSpec, layout: Layout, device: str, batch_per_step: int | None = None
) -> Batching:
    data, training = settings.data, settings.training
    return Batching(
        max_seq_len=data.max_seq_len,
        examples_per_step=training.global_batch_size or (None if settings.counts_packs else batch_per_step),
        repeats=settings.steps_per_sample,
        packs_per_step=batch_per_step or 1,
        buffer_size=data.buffer_size,
        greedy=data.greedy_intokens,
        seed=training.seed if data.shuffle else None,
        preferred_pack_tokens=CPU_PACK_TOKENS * layout.context if device == "cpu" else None,
        pack_multiple=layout.replicas * layout.pipeline,
        costs=costs_of(spec)._replace(fork=fork_cost(spec, device == "gpu")),
    )


def costs_of(spec: ModelSpec) -> Costs:
    works = (Work(tokens=1), Work(attended=1), Work(predictors=1, edges=1), Work(within_window=1))
    token, attended, scored, within_window = (spec.training_flops(work, frozen=False) for work in works)
    return Costs(attended / token, scored / token, within_window / token, spec.sliding_window or 0)

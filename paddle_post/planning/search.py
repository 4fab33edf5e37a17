"""Every layout that the trainer accepts on a cluster, with what it would cost."""

import datetime
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from paddle_post.arguments import Settings
from paddle_post.common.errors import InputError
from paddle_post.common.quantization import NF4, Quantization
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.data import load_datasets
from paddle_post.episodes.toolbox import offered_tools
from paddle_post.packing import Batching
from paddle_post.parallel.layout import Layout, choose_layout
from paddle_post.planning.cluster import Cluster
from paddle_post.planning.frozen_models import FrozenModels
from paddle_post.planning.groups import steps_of_groups
from paddle_post.planning.memory import Memory, stage_memory
from paddle_post.planning.sampling import PromptLengths, SamplingMemory, SamplingWork
from paddle_post.planning.stages import PlannedJob, precision_on
from paddle_post.planning.steps import SampledSteps, StepWork
from paddle_post.planning.tasks import passes_over_a_sample, scoring_passes
from paddle_post.planning.teacher import TeacherWork
from paddle_post.planning.timing import bubble, most_traffic, seconds_for
from paddle_post.planning.traffic import Traffic
from paddle_post.planning.whole_run import WholeRun
from paddle_post.run.checkpoints.save_options import save_options
from paddle_post.training.start.initial_model import TEACHER_KEY, describe_policy, policy_spec
from paddle_post.training.start.job import batching_for, check_split_like_policy
from paddle_post.weights.quantizing import check_widths

Changes = dict[str, Any]  # to a job's settings

_FLASH_ATTENTION = {"use_flash_attention": True, "use_attn_mask_start_row_indices": True}
_RECOMPUTE = {"recompute": True, "recompute_granularity": "full"}
_LEAST_CONTEXT_TOKENS = 4096  # per rank. Shorter packs are not worth dividing
_FEWEST_ROWS = 8  # the lowest that sampling_batch_size is set to
_FILLED_SHARE = 0.9  # how much of a rank's memory may be filled for the sake of speed alone


@dataclass(frozen=True, kw_only=True)
class LayoutEstimate:
    """A layout's costs. Each is that of the pipeline stage where it is largest."""

    job: PlannedJob
    changes: Changes
    memory: Memory
    largest_pack: int
    shared: float
    bubble: float
    traffic: Traffic
    cost: float  # seconds for a token's work, at the assumed rates
    idle_replicas: int
    sampling: SamplingMemory
    sampled_rows: int  # replies that a replica generates at once
    sample_seconds: float  # for each step: sampling its replies, and the passes of the frozen models that are held
    reference: float  # the bytes of a reference model that stays beside the policy
    teacher: TeacherWork | None

    @property
    def layout(self) -> Layout:
        return self.job.layout


class Planner:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self.settings, self.cluster = settings, cluster
        self.device = "cpu" if settings.training.device == "cpu" else "gpu"
        self.precision, self._save_options = precision_on(self.device, settings), save_options(settings)
        policy_spec(settings)  # so that a fault in the model is reported before the data is read
        datasets = load_datasets(settings, datetime.date.today(), train=True, dev=False, tools=offered_tools(settings))
        assert datasets.train is not None
        self.data = datasets.train
        weightless = replace(settings, data=replace(settings.data, autotuner_benchmark=True))  # it reads no weights
        self.model = describe_policy(weightless, datasets, ONE_PROCESS)
        self.spec = self.model.spec
        self.frozen = FrozenModels.of(weightless, self.model, datasets, self.device)
        self._prompt_lengths = PromptLengths.of(self.data) if settings.decodes_in_steps else None
        self._samples: dict[Batching, SampledSteps] = {}

    def estimates(self, given: Changes | None = None) -> list[LayoutEstimate]:
        """Estimates every layout, fastest first.

        Each layout gets the fewest memory savings that make it fit, or else all of them. Flash attention costs nothing,
        so every layout has it where it runs.
        """
        given = _FLASH_ATTENTION | (given or {})
        savings = [{}, _RECOMPUTE, *[_RECOMPUTE | {"offload_optim": True}] * (self.device == "gpu")]
        found = []
        for changes in self._layouts():
            with suppress(InputError):  # the trainer refuses that layout
                for saving in savings:
                    if self.fits(estimate := self._with_room_to_sample(given | changes | saving)):
                        break
                found.append(self._with_whole_gradients(estimate))
        return sorted(found, key=lambda estimate: (estimate.cost, estimate.memory.total))

    def _with_room_to_sample(self, changes: Changes) -> LayoutEstimate:
        """Halves the replies that are generated at once, for as long as sampling is what does not fit."""
        estimate = self.estimate(changes)
        while not self.fits(estimate) and estimate.sampled_rows >= 2 * _FEWEST_ROWS:
            fewer = self.estimate(changes | {"sampling_batch_size": estimate.sampled_rows // 2})
            if fewer.memory.total >= estimate.memory.total:
                break
            estimate = fewer
        return estimate

    def _with_whole_gradients(self, estimate: LayoutEstimate) -> LayoutEstimate:
        """Stage 2 spends its spare memory on layers that send their gradients only once per step."""
        room, counts = _FILLED_SHARE * self.cluster.memory, range(1, len(self.spec.layers) + 1)
        if estimate.layout.sharding_stage != 2 or estimate.memory.total > room:
            return estimate

        def keeping(layers: int) -> LayoutEstimate:
            return self.estimate(estimate.changes | {"whole_gradient_layers": layers})

        most = keeping(bisect_right(counts, room, key=lambda layers: keeping(layers).memory.total))
        return most if most.traffic.sharding < estimate.traffic.sharding * (1 - 1e-9) else estimate

    def fits(self, estimate: LayoutEstimate) -> bool:
        return estimate.memory.total <= self.cluster.memory

    def remedy(self) -> LayoutEstimate | None:
        """For a job that nothing fits, finds the fastest layout that does at a lower precision."""
        bf16: Changes = {"bf16": True} if self.device == "gpu" and self.precision == "fp32" else {}
        nf4: Changes = bf16 | {"weight_quantize_algo": NF4} if self.model.lora else {}
        tried = (estimate for changes in (bf16, nf4) if changes for estimate in self.estimates(changes))
        return next(filter(self.fits, tried), None)

    def estimate(self, changes: Changes) -> LayoutEstimate:
        """Estimates the job with these settings changed."""
        given = vars(self.settings.model) | vars(self.settings.training)
        changes = {key: value for key, value in changes.items() if value != given[key]}
        job = self._job(changes)
        sample = self._sample(job.layout)
        step, forward = sample.on(job.layout, self.device), 1 + scoring_passes(self.settings)
        work = self._sampling_work(job)
        samplings = [work.memory(stage) if work else SamplingMemory() for stage in job.stages]
        references = [self.frozen.reference_bytes(job, stage.number) for stage in job.stages]
        memories = (
            stage_memory(job, stage, step, sampling, reference + self.frozen.reward_bytes)
            for stage, sampling, reference in zip(job.stages, samplings, references, strict=True)
        )
        sample_seconds = self._sample_seconds(job, step, work)
        teacher = TeacherWork(job, self.frozen.teacher, step) if self.frozen.teacher else None
        if teacher:
            memories = (teacher.added_to(memory, number) for number, memory in enumerate(memories))
            sample_seconds += 0 if teacher.top_k else teacher.seconds(self.cluster)
        return LayoutEstimate(
            job=job,
            changes=changes,
            memory=max(memories, key=sum),
            largest_pack=step.largest_pack,
            shared=sample.shared,
            bubble=bubble(job.layout, step),
            traffic=most_traffic(job, step, forward, 1),
            cost=(seconds_for(job, self.cluster, step, forward, 1) + sample_seconds) / step.useful_work,
            idle_replicas=step.idle_replicas,
            sampling=max(samplings, key=sum),
            sampled_rows=work.fullest.rows if work else 0,
            sample_seconds=sample_seconds,
            reference=max(references),
            teacher=teacher,
        )

    def _sampling_work(self, job: PlannedJob) -> SamplingWork | None:
        if self._prompt_lengths is None:
            return None
        prompts = min(self._batching(job.layout).examples_per_step or 1, len(self.data.epoch_order(0, None)))
        return SamplingWork(job, self._prompt_lengths, prompts)

    def _sample_seconds(self, job: PlannedJob, step: StepWork, work: SamplingWork | None) -> float:
        if not self.settings.task_row.samples_replies:
            return 0
        scoring = seconds_for(job, self.cluster, step, passes_over_a_sample(self.settings), 0)
        return (scoring + (work.seconds(self.cluster) if work else 0)) / self._batching(job.layout).repeats

    def whole_run(self, estimate: LayoutEstimate) -> WholeRun:
        sample, teacher = self._sample(estimate.layout), estimate.teacher
        return WholeRun.of(estimate.job, self.cluster, sample, estimate.memory, estimate.sample_seconds, teacher)

    def _job(self, changes: Changes) -> PlannedJob:
        options, training = (_changed(group, changes) for group in (self.settings.model, self.settings.training))
        settings, model = replace(self.settings, model=options, training=training), self.model
        layout = choose_layout(settings, self.spec, self.cluster.ranks)
        if algorithm := changes.get("weight_quantize_algo"):
            model = replace(model, quantization=Quantization(algorithm))
        check_widths(self.spec, model.quantization, layout.tensor)
        if teacher := self.frozen.teacher:
            check_split_like_policy(settings, teacher.spec, self.cluster.ranks, TEACHER_KEY)
            check_widths(teacher.spec, teacher.quantization, layout.tensor)
        return PlannedJob(settings, model, layout, self.device, self._save_options)

    def _layouts(self) -> Iterator[Changes]:
        ranks, node = self.cluster.ranks, self.cluster.ranks_per_node
        most_context = max(self.settings.data.max_seq_len // _LEAST_CONTEXT_TOKENS, 1)
        contexts = {*_divisors(ranks, most_context), self.settings.training.context_parallel_degree}
        tensors, pipelines = _divisors(ranks, node), _divisors(ranks, len(self.spec.layers))
        for tensor, pipeline, virtual, context in product(tensors, pipelines, (1, 2), sorted(contexts)):
            if ranks % (tensor * pipeline * context):
                continue
            replicas, in_node = ranks // (tensor * pipeline * context), node // (tensor * context)
            # Over all replicas, or over those of a node.
            degrees = [-1] * (replicas * context > 1) + [in_node] * (1 < in_node < replicas)
            shardings = [("", -1), *product(("stage1", "stage2", "stage3"), degrees)]
            experts = _divisors(math.gcd(replicas, self.spec.experts or 1), replicas)
            for (sharding, degree), expert in product(shardings, experts):
                yield {
                    "tensor_parallel_degree": tensor,
                    "sequence_parallel": tensor > 1,
                    "pipeline_parallel_degree": pipeline,
                    "virtual_pp_degree": virtual,
                    "context_parallel_degree": context,
                    "expert_parallel_degree": expert,
                    "sharding": sharding,
                    "sharding_parallel_degree": degree,
                    "whole_gradient_layers": 0,
                }

    def _batching(self, layout: Layout) -> Batching:
        training = self.settings.training
        size = training.per_device_train_batch_size * training.gradient_accumulation_steps * layout.replicas
        return batching_for(self.settings, self.spec, layout, self.device, size)

    def _sample(self, layout: Layout) -> SampledSteps:
        training, batching = self.settings.training, self._batching(layout)
        key = replace(
            batching, packs_per_step=1, pack_multiple=batching.pack_multiple if batching.examples_per_step else 1
        )
        if key not in self._samples and self.settings.task_row.samples_replies:
            self._samples[key] = steps_of_groups(self.data, key, self.settings)
        elif key not in self._samples:
            self._samples[key] = SampledSteps.of(self.data, key, training.num_train_epochs, training.max_steps)
        return (
            self._samples[key]
            if batching.examples_per_step
            else self._samples[key].in_steps_of(batching.packs_per_step)
        )


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def _changed(group: Any, changes: Changes) -> Any:
    return replace(group, **{field.name: changes[field.name] for field in fields(group) if field.name in changes})

"""Every layout that the trainer accepts on a cluster, with what it would cost."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import accumulate, product
from operator import mul
from typing import Any, NamedTuple

from paddle_post.arguments import Settings
from paddle_post.common.errors import InputError
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.data import load_datasets
from paddle_post.models.spec import Work
from paddle_post.packing import Batching
from paddle_post.parallel.layout import Layout, choose_layout
from paddle_post.planning.memory import Memory, stage_memory
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import SampledSteps, StepWork
from paddle_post.planning.traffic import Traffic, stage_traffic
from paddle_post.training.initial_model import describe_model, open_initial_model
from paddle_post.training.job import batching_for, costs_of


class Rates(NamedTuple):
    """A second, for each rank. They are assumed, and serve only to put layouts in order."""

    flops: float
    within_node: float
    between_nodes: float
    to_host: float


RATES = {"gpu": Rates(400e12, 200e9, 25e9, 20e9), "cpu": Rates(50e9, 1e9, 1e9, 1e9)}
_RECOMPUTED = {"full": 1.0, "full_attn": 0.25}  # of a forward pass
_RECOMPUTE = {"recompute": True, "recompute_granularity": "full"}


@dataclass(frozen=True)
class Cluster:
    ranks: int
    memory: float  # bytes a rank
    ranks_per_node: int = 8


@dataclass(frozen=True, kw_only=True)
class LayoutEstimate:
    """For the pipeline stage that needs most of each."""

    layout: Layout
    changes: dict[str, Any]  # to the job's settings
    memory: Memory
    largest_pack: int
    shared: float
    bubble: float
    traffic: Traffic
    cost: float  # seconds for a token's work, at the assumed rates


class Planner:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self.settings, self.cluster = settings, cluster
        self.device = "cpu" if settings.training.device == "cpu" else "gpu"
        describe_model(settings)  # its faults come before the data is read
        datasets = load_datasets(settings, datetime.date.today(), train=True, dev=False)
        assert datasets.train is not None
        self.data = datasets.train
        weightless = replace(settings, data=replace(settings.data, autotuner_benchmark=True))  # it reads no weights
        source = open_initial_model(weightless, datasets, ONE_PROCESS)
        self.spec, self.lora = source.spec, source.lora
        self._samples: dict[Batching, SampledSteps] = {}

    def estimates(self) -> list[LayoutEstimate]:
        """Fastest first. Each layout has the fewest savings of memory that make it fit, or else all of them."""
        found = []
        for changes in self._layouts():
            savings = [{}, _RECOMPUTE, *[_RECOMPUTE | {"offload_optim": True}] * (self.device == "gpu")]
            with suppress(InputError):  # the trainer refuses that layout
                for saving in savings:
                    if self.fits(estimate := self.estimate(changes | saving)):
                        break
                found.append(estimate)
        return sorted(found, key=lambda estimate: (estimate.cost, estimate.memory.total))

    def fits(self, estimate: LayoutEstimate) -> bool:
        return estimate.memory.total <= self.cluster.memory

    def estimate(self, changes: dict[str, Any]) -> LayoutEstimate:
        """Of the job with these settings changed."""
        given = vars(self.settings.model) | vars(self.settings.training)
        changes = {key: value for key, value in changes.items() if value != given[key]}
        model, training = (_changed(group, changes) for group in (self.settings.model, self.settings.training))
        settings = replace(self.settings, model=model, training=training)
        layout = choose_layout(settings, self.spec, self.cluster.ranks)
        setup, sample = PlannedJob(settings, self.spec, self.lora, layout, self.device), self._sample(layout)
        stages, step = setup.stages(), sample.on(layout, self.device)
        memories = (stage_memory(setup, stage, step, sample.scored) for stage in stages)
        traffic = max((stage_traffic(setup, stage, step) for stage in stages), key=sum)
        bubble = (layout.pipeline - 1) / (layout.virtual * step.turns + layout.pipeline - 1)
        seconds = self._computing(setup, step, sample.scored) / (1 - bubble) + self._sending(setup, traffic)
        return LayoutEstimate(
            layout=layout,
            changes=changes,
            memory=max(memories, key=sum),
            largest_pack=step.largest_pack,
            shared=sample.shared,
            bubble=bubble,
            traffic=traffic,
            cost=seconds / step.useful_work,
        )

    def _layouts(self) -> Iterator[dict[str, Any]]:
        ranks, node = self.cluster.ranks, self.cluster.ranks_per_node
        tensors, pipelines = (
            [degree for degree in range(1, most + 1) if ranks % degree == 0] for most in (node, len(self.spec.layers))
        )
        for tensor, pipeline, virtual in product(tensors, pipelines, (1, 2)):
            if ranks % (tensor * pipeline):
                continue
            replicas = ranks // (tensor * pipeline)
            # Over all replicas, or over those of a node.
            degrees = [-1] * (replicas > 1) + [node // tensor] * (1 < node // tensor < replicas)
            for sharding, degree in [("", -1), *product(("stage1", "stage2", "stage3"), degrees)]:
                yield {
                    "tensor_parallel_degree": tensor,
                    "sequence_parallel": tensor > 1,
                    "pipeline_parallel_degree": pipeline,
                    "virtual_pp_degree": virtual,
                    "sharding": sharding,
                    "sharding_parallel_degree": degree,
                }

    def _sample(self, layout: Layout) -> SampledSteps:
        training = self.settings.training
        size = training.per_device_train_batch_size * training.gradient_accumulation_steps * layout.replicas
        batching = batching_for(self.settings, self.spec, layout, self.device, size)
        key = replace(
            batching, packs_per_step=1, pack_multiple=batching.pack_multiple if batching.examples_per_step else 1
        )
        if key not in self._samples:
            self._samples[key] = SampledSteps.of(self.data, key, training.num_train_epochs, training.max_steps)
        return self._samples[key] if batching.examples_per_step else self._samples[key].in_steps_of(size)

    def _computing(self, setup: PlannedJob, step: StepWork, scored: float) -> float:
        """The slowest stage sets the pace."""
        passes = 2 if self.lora else 3
        flops = self.spec.training_flops(Work(tokens=1), frozen=self.lora is not None) * step.work
        flops *= 1 + _RECOMPUTED.get(setup.recompute or "", 0) / passes
        head = scored * costs_of(self.spec).scored  # beside all the layers, which are 1
        share = max(len(stage.layers) / len(self.spec.layers) + head * stage.has_head for stage in setup.stages()) / (
            1 + head
        )
        return flops * share / setup.layout.tensor / RATES[self.device].flops

    def _sending(self, setup: PlannedJob, traffic: Traffic) -> float:
        """As if none of it overlapped with computing."""
        layout, rates = setup.layout, RATES[self.device]
        spans = accumulate((layout.tensor, layout.sharding, layout.pipeline, layout.data), mul)
        speeds = (rates.within_node if span <= self.cluster.ranks_per_node else rates.between_nodes for span in spans)
        seconds = sum(sent / speed for sent, speed in zip(traffic, speeds, strict=True))
        if self.device == "gpu" and setup.settings.training.offload_optim:  # both moments, there and back
            seconds += 4 * max(stage.size.gradients for stage in setup.stages()) / layout.sharding / rates.to_host
        return seconds


def _changed(group: Any, changes: dict[str, Any]) -> Any:
    return replace(group, **{field.name: changes[field.name] for field in fields(group) if field.name in changes})

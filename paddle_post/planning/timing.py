"""The seconds that passes over a step's packs take: arithmetic, memory traffic and what the ranks send."""

from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from paddle_post.models.block_specs import ExpertsSpec, LayerSpec
from paddle_post.models.spec import Work
from paddle_post.parallel.layout import Layout
from paddle_post.parallel.stages import Stage
from paddle_post.planning.cluster import Cluster, Rates
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import StepWork
from paddle_post.planning.traffic import Traffic, stage_traffic
from paddle_post.training.start.job import costs_of

_RECOMPUTED = {"full": 1.0, "full_attn": 0.25}  # the share of a forward pass that is repeated
_RESIDUAL_BYTES = 40  # moved by a layer's norms, casts and additions for each number of the residual stream
_UPDATE_BYTES = 36  # moved for each parameter by the gradient's norm, AdamW and the clearing of the gradient
_LAUNCH_SECONDS = 5e-4  # the host's time to queue one pass of one layer on a GPU


def bubble(layout: Layout, step: StepWork) -> float:
    return (layout.pipeline - 1) / (layout.virtual * step.turns + layout.pipeline - 1)


def most_traffic(job: PlannedJob, step: StepWork, forward: int, backward: int) -> Traffic:
    return max((stage_traffic(job, stage, step, forward, backward) for stage in job.stages), key=sum)


def seconds_for(job: PlannedJob, cluster: Cluster, step: StepWork, forward: int, backward: int) -> float:
    """Estimates the time as if no traffic overlapped with computing."""
    layout, rates = job.layout, cluster.rates(job.device, job.precision)
    slowest = max(_StageTime(job, stage, step, rates, forward, backward).seconds() for stage in job.stages)
    computing = slowest / (1 - bubble(layout, step))

    speeds = (rates.within_node if span <= cluster.ranks_per_node else rates.between_nodes for span in _spans(layout))
    traffic = most_traffic(job, step, forward, backward)
    sending = sum(sent / speed for sent, speed in zip(traffic, speeds, strict=True))
    if job.offloads:  # both moments, there and back
        moments = max(stage.moment_bytes(layout, job.settings.training.moment_bytes) for stage in job.stages)
        sending += backward * 2 * moments / rates.to_host
    return computing + sending


def _spans(layout: Layout) -> list[int]:
    """Over how many neighbouring ranks a group of each kind of `Traffic` is spread."""
    fleets = accumulate((layout.tensor, layout.shards(), layout.pipeline, layout.copies()), mul)
    carved = (layout.context, layout.context * layout.expert)
    return [*fleets, *(layout.tensor * size * (layout.pipeline if size > layout.shards() else 1) for size in carved)]


def flops_per_token(job: PlannedJob) -> float:
    """A tensor rank's FLOPs for one token's forward pass through every layer and the head."""
    return job.spec.training_flops(Work(tokens=1, predictors=1, edges=1), frozen=False) / 3 / job.layout.tensor


@dataclass(frozen=True)
class _StageTime:
    job: PlannedJob
    stage: Stage
    step: StepWork
    rates: Rates
    forward: int
    backward: int

    def seconds(self) -> float:
        job, step, speeds = self.job, self.step, self.rates.speeds
        passes = self._passes(1 if job.model.lora else 2)  # a frozen weight has no gradient
        dense, experts, attention = self._flops()
        dense, experts = passes * dense / speeds.matmul, passes * experts / speeds.experts
        attention *= self._passes(2) / speeds.attention
        if self.rates.arithmetic_only:
            return dense + experts + attention
        # A matmul is bound by its arithmetic or by reading its matrix, as happens when an expert has few tokens.
        matmuls = max(dense, self._matrix_bytes(False) / speeds.memory)
        matmuls += max(experts, self._matrix_bytes(True) / speeds.memory)
        launches = (job.device == "gpu") * self._passes(2) * step.turns * len(self.stage.layers) * _LAUNCH_SECONDS
        updated = self.stage.total(lambda each: each.size * each.trains * job.layout.share_of(each, 1))
        passing = max(matmuls + attention + self._passes(2) * self._activation_bytes() / speeds.memory, launches)
        return passing + self.backward * updated * _UPDATE_BYTES / speeds.memory

    def _passes(self, of_backward: int) -> float:
        """The step's work in forward passes, where a backward pass counts as `of_backward` of them."""
        return self.forward + self.backward * (of_backward + _RECOMPUTED.get(self.job.recompute or "", 0))

    def _flops(self) -> tuple[float, float, float]:
        """A tensor rank's FLOPs in one forward pass, for the dense matmuls, the experts and attention."""
        job, step, stage = self.job, self.step, self.stage
        token_flops = job.spec.training_flops(Work(tokens=1), frozen=False) / 3 / job.layout.tensor
        head = step.tokens * step.scored * costs_of(job.spec).scored
        attention = max(step.work - step.tokens - head, 0)  # a pack's work is counted in tokens
        routed = (layer.feed_forward for layer in stage.layers if isinstance(layer.feed_forward, ExpertsSpec))
        weights = sum(block.experts.active_weights() * block.chosen / block.count for block in routed)
        experts, share = 2 * weights * step.tokens / job.layout.tensor, len(stage.layers) / len(job.spec.layers)
        dense = token_flops * (step.tokens * share + head * stage.has_head) - experts
        return max(dense, 0), experts, token_flops * attention * share

    def _matrix_bytes(self, of_experts: bool) -> float:
        """Each pack reads the weights in each pass, and adds to their float32 gradients."""
        matrices = self.stage.parameters.items()
        chosen = [(each, count) for each, count in matrices if each.is_matrix and each.is_expert == of_experts]
        reads = self._passes(1) * sum(count * each.weight_bytes for each, count in chosen)
        return self.step.turns * (
            reads + self.backward * 2 * sum(count * each.gradient_bytes for each, count in chosen)
        )

    def _activation_bytes(self) -> float:
        """What a forward pass moves between its matmuls. Each result is written once and read once."""
        job, step = self.job, self.step
        residual = _RESIDUAL_BYTES * job.spec.width * len(self.stage.layers) / job.token_split
        logits = step.scored * job.spec.vocab_size * self.stage.has_head * (not job.spec.reward_head)
        results = (logits + sum(map(_inner_numbers, self.stage.layers))) / job.layout.tensor
        return step.tokens * (residual + 2 * job.activation_bytes * results)


def _inner_numbers(layer: LayerSpec) -> float:
    """How many numbers a token has in its column-split projections and in those of its experts."""
    chosen = layer.feed_forward.chosen if isinstance(layer.feed_forward, ExpertsSpec) else 0
    return sum(
        linear.outputs * chosen / linear.experts if linear.experts else linear.outputs * (linear.split == "column")
        for linear in layer.linears()
    )

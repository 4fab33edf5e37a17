"""The bytes that a rank sends in a step, by ring collectives and all-to-all."""

from typing import NamedTuple

from paddle_post.models.block_specs import BlockSpec, ExpertsSpec, LinearSpec
from paddle_post.models.parameters import Parameter
from paddle_post.parallel.stages import Stage, Unit
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import StepWork


class Traffic(NamedTuple):
    """Bytes sent along each axis, in the order of Fleet's groups, from neighbouring ranks to the furthest apart."""

    tensor: float
    sharding: float
    pipeline: float
    data: float
    context: float  # these two are carved out of the sharding and data ranks
    expert: float


def stage_traffic(job: PlannedJob, stage: Stage, step: StepWork, forward: int, backward: int) -> Traffic:
    """The traffic of that many passes over the step's packs. A backward pass includes the update."""
    layout, states = job.layout, 4 * step.tokens * _carried(job) / job.token_split
    # The first stage sends only forward, and the last only back.
    sends = forward * (layout.virtual - stage.has_head) + backward * (layout.virtual - (stage.number == 0))
    tied = stage.tied.gradient_bytes if stage.tied and layout.pipeline > 1 else 0

    def summed_by_copies(each: Parameter) -> float:
        return _ring(layout.copies(each.is_expert)) * each.gradient_bytes * layout.share_of(each, 1)

    return Traffic(
        tensor=2 * _ring(layout.tensor) * _summed_by_tensor_ranks(job, stage, step, forward, backward),
        sharding=_sharded(job, stage, step, forward, backward),
        pipeline=sends * states + backward * tied,
        data=backward * 2 * stage.total(summed_by_copies),
        context=_ring(layout.context) * _traded_by_context_ranks(job, stage, step, forward, backward),
        expert=_ring(layout.expert) * _traded_by_expert_ranks(job, stage, step, forward, backward),
    )


def _carried(job: PlannedJob) -> int:
    return sum(job.spec.carried_widths(job.layout.tensor, job.layout.sequence_parallel))


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends to gather, scatter or trade it. A sum does two of those."""
    return (ranks - 1) / ranks


def _sharded(job: PlannedJob, stage: Stage, step: StepWork, forward: int, backward: int) -> float:
    """Gradients go to the ranks that update them, once per step or per pack, and weights come back."""

    def ring(each: Parameter) -> float:
        return _ring(job.layout.shards(each.is_expert))

    def of_update(each: Parameter) -> float:
        by_stage = {0: (0, 0), 1: (1, 1), 2: (step.turns, 1), 3: (step.turns, 0)}
        reductions, gathers = by_stage[job.layout.stage_of(each)]
        return ring(each) * (reductions * each.gradient_bytes + gathers * each.weight_bytes)

    def gathered(unit: Unit) -> float:
        """Only layers gather twice. The head keeps its weights, and the embedding's backward pass needs none."""
        passes = forward + backward * (unit.layer is not None)
        return passes * sum(
            ring(each) * each.weight_bytes for each in unit.parameters if job.layout.stage_of(each) == 3
        )

    return backward * stage.total(of_update) + step.turns * sum(map(gathered, stage.units))


def _traded_by_context_ranks(job: PlannedJob, stage: Stage, step: StepWork, forward: int, backward: int) -> float:
    width = sum(job.cost(layer.mixer).traded for layer in stage.layers)
    return (forward + backward * (1 + bool(job.recompute))) * job.activation_bytes * step.tokens * width


def _traded_by_expert_ranks(job: PlannedJob, stage: Stage, step: StepWork, forward: int, backward: int) -> float:
    """A row for each choice goes out and comes back. Tokens are taken to choose evenly among the ranks."""
    chosen = sum(block.chosen for layer in stage.layers if isinstance(block := layer.feed_forward, ExpertsSpec))
    passes = forward + backward * (1 + (job.recompute == "full"))
    return 2 * passes * job.activation_bytes * step.tokens * chosen * job.spec.width


def _summed_by_tensor_ranks(job: PlannedJob, stage: Stage, step: StepWork, forward: int, backward: int) -> float:
    """A row-split linear sums its outputs in the forward pass, and a column-split one its inputs' gradient.

    Sequence parallelism gathers or scatters both in both passes, which is half a sum each time.
    """
    splits, scored = job.layout.sequence_parallel, step.scored_tokens

    def sums(linear: LinearSpec, forward: int) -> float:
        return (forward + backward) / 2 if splits else backward if linear.split == "column" else forward

    def of_block(block: BlockSpec, is_recomputed: bool, first_tokens: float, tokens: float) -> float:
        """The block's first linear runs on `first_tokens`. A shared expert adds no sum to the routed experts'."""
        numbers = (
            sums(linear, forward + backward * is_recomputed)
            * (linear.inputs if linear.split == "column" else job.spec.width)
            * (tokens if place else first_tokens)
            for place, linear in enumerate((block.experts if isinstance(block, ExpertsSpec) else block).linears())
            if linear.split != "whole"
        )
        return job.activation_bytes * sum(numbers)

    total = backward * step.turns * stage.total(lambda each: each.gradient_bytes * each.is_summed)
    for layer in stage.layers:
        skips = job.spec.skips_unscored and not splits and layer in job.spec.layers[job.spec.last_with_keys :]
        tokens = scored if skips else step.tokens
        first_tokens = tokens if job.computes_only_scored(layer) else step.tokens
        total += of_block(layer.mixer, job.recompute in ("full", "full_attn"), first_tokens, tokens)
        total += of_block(layer.feed_forward, job.recompute == "full", tokens, tokens)
    state = 4 * job.spec.width
    if stage.number == 0:
        trains = stage.units[0].parameters[0].trains
        total += state * step.tokens * ((forward + backward * trains) / 2 if splits else forward)
    if stage.has_head:  # it reads all tokens' states, and its ranks add up their gradient
        total += state * (splits * forward * step.tokens / 2 + backward * scored * (not job.spec.reward_head))
    return total

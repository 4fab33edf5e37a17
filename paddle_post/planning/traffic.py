"""The bytes that a rank sends in a step, by ring collectives."""

from typing import NamedTuple

from paddle_post.planning.stages import PlannedJob, Stage
from paddle_post.planning.steps import StepWork

_SUMS_A_LAYER = {"full": 6, "full_attn": 5}  # otherwise 4: one for each half of a layer, in each pass


class Traffic(NamedTuple):
    """In the order of Fleet's groups: a tensor group's ranks are neighbours, and a data group's are furthest apart."""

    tensor: float
    sharding: float
    pipeline: float
    data: float


def stage_traffic(setup: PlannedJob, stage: Stage, step: StepWork) -> Traffic:
    layout, size, states = setup.layout, stage.size, step.tokens * setup.spec.width
    sums = _SUMS_A_LAYER.get(setup.recompute or "", 4) * len(stage.layers)
    gathers = 3 if setup.recompute == "full" else 2
    sharded = {
        0: 0,
        1: 2 * size.gradients,  # to its owner, and the new weight back
        2: (step.turns + 1) * size.gradients,
        3: step.turns * (gathers * (size.weights - stage.tied.weights) + 2 * size.gradients),
    }[layout.sharding_stage]
    # The first stage sends only forward, and the last only back.
    sends = 2 * layout.virtual - (stage.index == 0) - stage.has_head
    return Traffic(
        tensor=2 * _ring(layout.tensor) * sums * states * setup.low_bytes,
        sharding=_ring(layout.sharding) * sharded,
        pipeline=sends * 4 * states / setup.token_split + stage.tied.gradients * (layout.pipeline > 1),
        data=2 * _ring(layout.data) * size.gradients / layout.sharding,
    )


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends to gather or to scatter it. A sum does both."""
    return (ranks - 1) / ranks

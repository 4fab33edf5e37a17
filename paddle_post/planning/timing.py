"""The seconds that passes over a step's packs take, at a cluster's assumed rates."""

from itertools import accumulate
from operator import mul

from paddle_post.models.spec import Work
from paddle_post.parallel.layout import Layout
from paddle_post.planning.cluster import Cluster
from paddle_post.planning.stages import PlannedJob, precision_on
from paddle_post.planning.steps import StepWork
from paddle_post.planning.traffic import Traffic, stage_traffic
from paddle_post.training.job import costs_of

_RECOMPUTED = {"full": 1.0, "full_attn": 0.25}  # of a forward pass


def bubble(layout: Layout, step: StepWork) -> float:
    return (layout.pipeline - 1) / (layout.virtual * step.turns + layout.pipeline - 1)


def most_traffic(job: PlannedJob, step: StepWork, forward: int, backward: int) -> Traffic:
    return max((stage_traffic(job, stage, step, forward, backward) for stage in job.stages), key=sum)


def seconds_for(job: PlannedJob, cluster: Cluster, step: StepWork, forward: int, backward: int) -> float:
    """As if no traffic overlapped with computing."""
    layout, rates = job.layout, cluster.rates(job.device, precision_on(job.device, job.settings))
    flops = _flops_a_rank(job, step, forward, backward)
    computing = flops / (rates.peak_flops * rates.utilisation) / (1 - bubble(layout, step))

    speeds = (rates.within_node if span <= cluster.ranks_per_node else rates.between_nodes for span in _spans(layout))
    traffic = most_traffic(job, step, forward, backward)
    sending = sum(sent / speed for sent, speed in zip(traffic, speeds, strict=True))
    if job.offloads:  # both moments, there and back
        moments = 2 * max(stage.total(lambda own: own.gradients * own.share(layout, 1)) for stage in job.stages)
        sending += backward * 2 * moments / rates.to_host
    return computing + sending


def _spans(layout: Layout) -> list[int]:
    """Over how many neighbouring ranks a group of each kind of `Traffic` is spread."""
    fleets = accumulate((layout.tensor, layout.shards(), layout.pipeline, layout.copies()), mul)
    carved = (layout.context, layout.context * layout.expert)
    return [*fleets, *(layout.tensor * size * (layout.pipeline if size > layout.shards() else 1) for size in carved)]


def flops_a_token(job: PlannedJob) -> float:
    """A tensor rank's, forward through every layer and the head."""
    return job.spec.training_flops(Work(tokens=1, predictors=1, edges=1), frozen=False) / 3 / job.layout.tensor


def _flops_a_rank(job: PlannedJob, step: StepWork, forward: int, backward: int) -> float:
    """On the slowest stage, which sets the pace. A backward pass is two forward ones, or one if frozen."""
    spec = job.spec
    passes = forward + backward * ((1 if job.model.lora else 2) + _RECOMPUTED.get(job.recompute or "", 0))
    one_pass = spec.training_flops(Work(tokens=1), frozen=False) / 3 * step.work
    head = step.scored * costs_of(spec).scored  # beside all the layers, which are 1
    share = max(len(stage.layers) / len(spec.layers) + head * stage.has_head for stage in job.stages) / (1 + head)
    return passes * one_pass * share / job.layout.tensor

"""A rank's peak memory in bytes: what `ParameterStore` and the optimizer hold, and the fullest moment of a step."""

from collections.abc import Iterator
from typing import NamedTuple

from paddle_post.models.parameters import Parameter
from paddle_post.parallel.stages import Stage, Unit
from paddle_post.planning.activations import Activations, embedding_activations, head_activations, layer_activations
from paddle_post.planning.sampling import SamplingMemory
from paddle_post.planning.saves import background_copy, writing_bytes
from paddle_post.planning.stages import PlannedJob
from paddle_post.planning.steps import StepWork

GIB = 2**30


class _Device(NamedTuple):
    process: float  # on a CPU: Python, Paddle and a tokenizer. On a GPU, assumed: CUDA's context
    collectives: float  # on a GPU, assumed: NCCL's buffers
    slack: float  # what the allocator holds beyond the tensors, as a share of those that come and go


DEVICES = {"cpu": _Device(0.45 * GIB, 0, 0.15), "gpu": _Device(0.75 * GIB, 1.25 * GIB, 0.25)}


class Memory(NamedTuple):
    weights: float  # with their masters, and any frozen models beside the policy
    gradients: float
    moments: float
    activations: float  # of a backward pass; or the cache and the logits, if sampling takes more
    buffers: float  # gathered weights and whole gradients, beside those activations
    overhead: float  # the process itself, the allocator's slack, and what an update or a save takes beyond a pass

    @property
    def total(self) -> float:
        return sum(self)


def stage_memory(job: PlannedJob, stage: Stage, step: StepWork, sampling: SamplingMemory, frozen: float) -> Memory:
    layout, device = job.layout, DEVICES[job.device]
    weights = frozen + stage.total(
        lambda each: each.weight_bytes * layout.share_of(each, 3) + job.master_bytes(each) * layout.share_of(each, 1)
    )
    gradients = stage.total(lambda each: each.gradient_bytes * layout.share_of(each, 2))
    all_moments = stage.moment_bytes(layout, moment_bytes := job.settings.training.moment_bytes)
    moments = 0 if job.offloads else all_moments
    while_sampling = sampling.cache + sampling.at_work, sampling.gathered
    activations, buffers = max(*_backward_pass(job, stage, step), while_sampling, key=sum)

    process = device.process + device.collectives * (layout.ranks > 1)
    if job.device == "cpu":
        process, after_pass = process + background_copy(job), writing_bytes(job)
    else:  # the offloaded moments of one parameter
        largest = max(each.size * each.trains for each in stage.parameters)
        after_pass = min(largest * moment_bytes, all_moments) * job.offloads
    passing = max(activations + buffers, after_pass) * (1 + device.slack)
    return Memory(weights, gradients, moments, activations, buffers, process + passing - activations - buffers)


def _backward_pass(job: PlannedJob, stage: Stage, step: StepWork) -> Iterator[tuple[float, float]]:
    """Yields the bytes of activations and of buffers during each unit's backward pass.

    The buffers hold the weights of the next unit, which are being gathered, and the gradient of the previous one, which
    is being reduced.
    """

    def whole_gradients(*parameters: Parameter) -> float:
        return sum(each.gradient_bytes for each in parameters if job.layout.stage_of(each) > 1)

    def gathered(unit: Unit) -> float:
        return sum(each.weight_bytes for each in unit.parameters if job.layout.stage_of(each) == 3)

    units = stage.units
    needs = [
        layer_activations(job, unit.layer, step.largest_pack, step.most_scored) if unit.layer else Activations()
        for unit in units
    ]
    if stage.number == 0:
        needs[0] = embedding_activations(job, step.largest_pack)
    if stage.has_head:
        needs[-1] = head_activations(job, min(step.scored, 1 / job.layout.context) * step.largest_pack)
    tied = whole_gradients(stage.tied) if stage.tied else 0  # it stays for the whole pass
    gradients = [whole_gradients(*unit.parameters) - (0 if unit.layer else tied) for unit in units] + [0]
    weights = [*map(gathered, units), 0]  # the 0 stands beyond either end

    kept = sum(each.kept for each in needs) * (_packs_in_flight(job, stage, step) - 1)
    for place, each in enumerate(needs):
        kept += each.kept
        fetched = weights[place] + max(weights[place - 1], weights[place + 1])
        yield kept + each.at_work, fetched + gradients[place] + gradients[place + 1] + tied


def _packs_in_flight(job: PlannedJob, stage: Stage, step: StepWork) -> float:
    """How many forward passes are waiting for their backward passes."""
    stages, chunks = job.layout.pipeline, job.layout.virtual
    later = stages - stage.number - 1
    return min(later + 1 if chunks == 1 else (2 * later + (chunks - 1) * stages + 1) / chunks, step.most_turns)

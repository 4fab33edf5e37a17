"""A rank's peak memory in bytes, from what the ops keep for their backward passes and what Fleet's wrappers hold."""

from typing import NamedTuple

from paddle_post.models.spec import BlockSpec, LayerSpec, LinearSpec, NormSpec
from paddle_post.packing.forest import SQUARE_TOKENS
from paddle_post.planning.stages import PlannedJob, Stage
from paddle_post.planning.steps import StepWork

GIB = 2**30


class _Device(NamedTuple):
    base: float  # on a CPU: Python, Paddle and a tokenizer. On a GPU, assumed: CUDA's and NCCL's own
    slack: float  # what the allocator holds beyond the tensors, as a share of those that come and go
    logits: int  # the most that the head holds at once
    logit_bytes: int


_DEVICES = {"cpu": _Device(0.45 * GIB, 0.15, 2**24, 5), "gpu": _Device(2 * GIB, 0.25, 2**26, 12)}


class Memory(NamedTuple):
    weights: float
    gradients: float
    moments: float
    activations: float
    other: float  # the process itself, buffers and the allocator's slack

    @property
    def total(self) -> float:
        return sum(self)


def stage_memory(setup: PlannedJob, stage: Stage, step: StepWork, scored: float) -> Memory:
    """`scored` is the share of tokens that the head reads."""
    layout, size, device = setup.layout, stage.size, _DEVICES[setup.device]
    weights, gradients, updated = size.weights, size.gradients, size.gradients
    if layout.sharding_stage == 3:
        weights = stage.tied.weights + (weights - stage.tied.weights) / layout.sharding
        gradients = updated = stage.tied.gradients + (gradients - stage.tied.gradients) / layout.sharding
    elif layout.sharding_stage:  # each tensor has one owner
        updated = max(gradients / layout.sharding, size.largest_gradient)
        gradients = updated if layout.sharding_stage == 2 else gradients
    offloads = setup.device == "gpu" and setup.settings.training.offload_optim

    activations = _activations(setup, stage, step)
    if stage.has_head and not setup.spec.reward_head:
        logits = scored * step.largest_pack * setup.spec.vocab_size / layout.tensor
        activations += min(logits, device.logits) * device.logit_bytes
    # The update comes when the activations are gone, and uses their room. It fetches one tensor's moments at a time.
    passing = max(activations + _pass_buffers(setup, stage), 3 * size.largest_gradient * offloads)
    other = device.base + passing * (1 + device.slack) - activations
    return Memory(weights, gradients, 0 if offloads else 2 * updated, activations, other)


def _activations(setup: PlannedJob, stage: Stage, step: StepWork) -> float:
    kept, at_work = zip(*(_layer_activations(setup, layer, step.largest_pack) for layer in stage.layers), strict=True)
    return step.largest_pack * (sum(kept) * _packs_in_flight(setup, stage, step) + max(at_work))


def _layer_activations(setup: PlannedJob, layer: LayerSpec, tokens: int) -> tuple[float, float]:
    """For each token: what the layer keeps for its backward pass, and what more it needs during that."""
    layout, low, heads = setup.layout, setup.low_bytes, layer.attention.heads / setup.layout.tensor

    def around(linear: LinearSpec) -> float:
        """A column's outputs feed the next op. Inputs are kept only for a weight's or an adapter's gradient."""
        is_column = linear.split == "column"
        inputs, outputs = (
            (linear.inputs, linear.outputs / layout.tensor) if is_column else (linear.inputs / layout.tensor, 0)
        )
        if linear is layer.attention.out:  # which attention keeps itself
            return low * inputs
        if setup.lora and not any(module in setup.lora.modules for module, _ in linear.modules):
            return low * outputs
        if setup.lora and setup.lora.dropout:
            return low * outputs + (low + 4) * inputs  # with its mask
        is_remade = setup.device == "cpu" and (layout.tensor == 1 or not is_column)  # unless a collective handed it on
        return low * (outputs + inputs * (not is_remade))

    def of_block(block: BlockSpec) -> float:
        norms = (part for part in block.parts() if isinstance(part, NormSpec))
        return sum(map(around, block.linears())) + sum(4 * norm.heads * norm.size / layout.tensor for norm in norms)

    residual, feed_forward = 4 * setup.spec.width / setup.token_split, of_block(layer.feed_forward)
    is_tiled = setup.settings.model.use_flash_attention and (setup.device == "cpu" or low == 2)
    square = 0 if is_tiled else 4 * heads * min(tokens, SQUARE_TOKENS**2 / tokens)
    kept_square = square * (tokens <= SQUARE_TOKENS)  # a longer pack never holds more than one block's weights
    whole = 2 * residual + of_block(layer.attention) + kept_square + feed_forward
    kept = {None: whole, "core_attn": whole - kept_square, "full_attn": 3 * residual + feed_forward, "full": residual}
    gradients = low * sum(max(linear.inputs, linear.outputs) for linear in layer.feed_forward.linears()) / layout.tensor
    return kept[setup.recompute], whole - kept[setup.recompute] + gradients + 2 * square


def _packs_in_flight(setup: PlannedJob, stage: Stage, step: StepWork) -> float:
    """Forward passes whose backward passes are still to come."""
    stages, chunks = setup.layout.pipeline, setup.layout.virtual
    later = stages - stage.index - 1
    return min(later + 1 if chunks == 1 else (2 * later + (chunks - 1) * stages + 1) / chunks, step.most_turns)


def _pass_buffers(setup: PlannedJob, stage: Stage) -> float:
    """A gradient that is made whole before it is added or reduced, and a weight that is gathered."""
    sharding_stage = setup.layout.sharding_stage
    in_place = setup.device == "cpu" and sharding_stage < 2
    return stage.size.largest_gradient * (not in_place) + stage.size.largest_weight * (sharding_stage == 3)

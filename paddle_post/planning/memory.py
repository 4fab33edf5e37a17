"""A rank's peak memory in bytes, from what the ops keep for their backward passes and what Fleet's wrappers hold."""

from typing import NamedTuple

from paddle_post.common.limits import SQUARE_TOKENS
from paddle_post.planning.stages import Setup, Stage
from paddle_post.planning.steps import Step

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


def stage_memory(setup: Setup, stage: Stage, step: Step, scored: float) -> Memory:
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
    if stage.has_head and not setup.config.reward_head:
        logits = scored * step.largest_pack * setup.config.vocab_size / layout.tensor
        activations += min(logits, device.logits) * device.logit_bytes
    # The update comes when the activations are gone, and uses their room. It fetches one tensor's moments at a time.
    passing = max(activations + _pass_buffers(setup, stage), 3 * size.largest_gradient * offloads)
    other = device.base + passing * (1 + device.slack) - activations
    if setup.device == "cpu" and layout.sharding_stage == 2:
        other += 2 * size.gradients  # fitted to measured ranks, which hold this much more than the tensors above
    return Memory(weights, gradients, 0 if offloads else 2 * updated, activations, other)


def _activations(setup: Setup, stage: Stage, step: Step) -> float:
    config, layout, tokens, low = setup.config, setup.layout, step.largest_pack, setup.low_bytes
    queries, keys = (heads * config.head_dim / layout.tensor for heads in (config.heads, config.kv_heads))
    ffn = config.ffn_width / layout.tensor

    def matmul_input(width: float, *projections: str) -> float:
        """Kept only for a weight's or an adapter's gradient. A CPU makes it again, unless a collective handed it on."""
        if setup.lora and not any(module.endswith(projections) for module in setup.lora.modules):
            return 0
        if setup.lora and setup.lora.dropout:
            return (low + 4) * width  # with its mask
        is_remade = setup.device == "cpu" and (layout.tensor == 1 or projections == ("down_proj",))
        return 0 if is_remade else low * width

    # For each token of each layer.
    residual = 4 * config.width / setup.token_split
    is_tiled = setup.settings.model.use_flash_attention and (setup.device == "cpu" or low == 2)
    is_blocked = not is_tiled and tokens > SQUARE_TOKENS  # then no more than one block's weights are ever held
    square = 0 if is_tiled else 4 * config.heads / layout.tensor * min(tokens, SQUARE_TOKENS**2 / tokens)
    attention = matmul_input(config.width, "q_proj", "k_proj", "v_proj") + 2 * low * (queries + keys)
    attention += 4 * (queries + keys) * config.qk_norm
    feed_forward = matmul_input(config.width, "gate_proj", "up_proj") + 2 * low * ffn + matmul_input(ffn, "down_proj")
    whole = 2 * residual + attention + square * (not is_blocked) + feed_forward
    kept = {
        None: whole,
        "core_attn": whole - square * (not is_blocked),
        "full_attn": 3 * residual + feed_forward,
        "full": residual,
    }[setup.recompute]
    at_work = whole - kept + 3 * low * ffn + 2 * square  # one layer is whole, and has its largest gradients
    return tokens * (kept * stage.layers * _packs_in_flight(setup, stage, step) + at_work)


def _packs_in_flight(setup: Setup, stage: Stage, step: Step) -> float:
    """Forward passes whose backward passes are still to come."""
    stages, chunks = setup.layout.pipeline, setup.layout.virtual
    later = stages - stage.index - 1
    return min(later + 1 if chunks == 1 else (2 * later + (chunks - 1) * stages + 1) / chunks, step.most_turns)


def _pass_buffers(setup: Setup, stage: Stage) -> float:
    """A gradient that is made whole before it is added or reduced, and a weight that is gathered."""
    sharding_stage = setup.layout.sharding_stage
    in_place = setup.device == "cpu" and sharding_stage < 2
    return stage.size.largest_gradient * (not in_place) + stage.size.largest_weight * (sharding_stage == 3)

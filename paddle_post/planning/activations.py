"""The bytes that a unit's ops take for one pack."""

from typing import NamedTuple

from paddle_post.common.quantization import WIDENED_AT_ONCE
from paddle_post.models.spec import BlockSpec, LayerSpec, LinearSpec, NormSpec
from paddle_post.packing.forest import SQUARE_TOKENS
from paddle_post.planning.parameters import own_sizes
from paddle_post.planning.stages import PlannedJob

# The most logits that a head holds at once, and the bytes that each takes with its copies.
_LOGITS = {"cpu": (2**24, 5), "gpu": (2**26, 12)}


class Activations(NamedTuple):
    kept: float = 0  # for its backward pass
    at_work: float = 0  # more, while that pass runs


def head_activations(job: PlannedJob, scored_tokens: float) -> Activations:
    states = 4 * job.spec.width * scored_tokens  # before the final norm and after it, and the gradient of each
    most, size = _LOGITS[job.device]
    logits = 0 if job.spec.reward_head else min(scored_tokens * job.spec.vocab_size / job.layout.tensor, most)
    return Activations(2 * states, 2 * states + logits * size)


def layer_activations(job: PlannedJob, layer: LayerSpec, tokens: int) -> Activations:
    low, tensor_ranks = job.activation_bytes, job.layout.tensor
    residual = 4 * tokens * job.spec.width / job.token_split
    attention, feed_forward = (_kept_by(job, layer, block, tokens) for block in (layer.attention, layer.feed_forward))
    is_tiled = job.settings.model.use_flash_attention and (job.device == "cpu" or low == 2)
    square = 0 if is_tiled else 4 * layer.attention.heads / tensor_ranks * min(tokens, SQUARE_TOKENS) ** 2
    kept_square = square * (tokens <= SQUARE_TOKENS)  # a longer pack never holds more than one block's weights
    whole = 2 * residual + attention + kept_square + feed_forward
    kept = {None: whole, "core_attn": whole - kept_square, "full_attn": 3 * residual + feed_forward, "full": residual}

    gradients = low * tokens * sum(max(own_sizes(linear, tensor_ranks)) for linear in layer.feed_forward.linears())
    widened = max(_widened(job, part) for part in layer.parts() if isinstance(part, LinearSpec))
    return Activations(kept[job.recompute], whole - kept[job.recompute] + residual + gradients + 2 * square + widened)


def _kept_by(job: PlannedJob, layer: LayerSpec, block: BlockSpec, tokens: int) -> float:
    norms = sum(part.heads * part.size for part in block.parts() if isinstance(part, NormSpec))
    linears = sum(_kept_around(job, layer, linear, tokens) for linear in block.linears())
    return linears + 4 * tokens * norms / job.layout.tensor


def _kept_around(job: PlannedJob, layer: LayerSpec, linear: LinearSpec, tokens: int) -> float:
    """A column's outputs feed the next op. Inputs are kept only for a weight's or an adapter's gradient."""
    low, lora, is_column, on_cpu = job.activation_bytes, job.model.lora, linear.split == "column", job.device == "cpu"
    (inputs, outputs), rank = own_sizes(linear, job.layout.tensor), job.storage.adapter_rank(linear)
    is_gate = is_column and linear not in layer.attention.linears()
    output_bytes = 2 if is_gate and job.precision == "bf16" else low  # a CPU's swiglu keeps a copy in bf16

    if rank and lora and lora.dropout:
        input_bytes = 8 + low  # as it came, its mask, and their product
    elif linear is layer.attention.out:  # which attention keeps itself
        input_bytes = low
    elif lora and not rank:
        input_bytes = 0
    else:  # a CPU makes them again, unless a collective handed them on
        input_bytes = 0 if on_cpu and (job.layout.tensor == 1 or not is_column) else low
    adapter = rank * (low * tokens + 4 * outputs)  # its narrow product, and its Bs along their diagonal
    return tokens * (input_bytes * inputs + output_bytes * outputs * is_column) + adapter


def _widened(job: PlannedJob, linear: LinearSpec) -> float:
    """A GPU multiplies by a whole copy of a quantized matrix. A slice on its way there takes 6 bytes a number."""
    if job.device == "cpu" or not job.storage.quantization_of(linear):
        return 0
    numbers = linear.inputs * linear.outputs / job.layout.tensor
    return job.activation_bytes * numbers + 6 * min(numbers, WIDENED_AT_ONCE)

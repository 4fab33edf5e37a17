"""Estimates the activation memory of a layer, or of the head, for one pack."""

import math
from typing import NamedTuple

from paddle_post.kernels.device import itemsize
from paddle_post.kernels.head_blocks import BLOCK_BYTES, CPU_BLOCK_LOGITS, CPU_KEPT_LOGITS, ROW_MULTIPLE
from paddle_post.kernels.scan_layout import CHUNK
from paddle_post.models.block_specs import (
    EMBEDDING,
    HEAD,
    BlockSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MLPSpec,
    NormSpec,
)
from paddle_post.models.gemma4_specs import Gemma4LayerSpec
from paddle_post.models.hybrid_specs import LinearAttentionSpec
from paddle_post.packing.forest import SQUARE_TOKENS
from paddle_post.planning.stages import PlannedJob


class Activations(NamedTuple):
    kept: float = 0  # bytes kept for the backward pass
    at_work: float = 0  # extra bytes while that pass runs


def head_activations(job: PlannedJob, scored_tokens: float) -> Activations:
    states = 4 * job.spec.width * scored_tokens  # before the final norm and after it, and the gradient of each
    size = 5 if job.device == "cpu" else itemsize(job.table.embedding_dtype)  # 5 allows for a CPU's temporary copies
    row = 0 if job.spec.reward_head else size * job.spec.vocab_size / job.layout.tensor
    block = size * CPU_KEPT_LOGITS if job.device == "cpu" else BLOCK_BYTES
    logits = min(scored_tokens * row, max(block, ROW_MULTIPLE * row))
    is_frozen = not job.table.trains(EMBEDDING if job.spec.tied else HEAD)
    if job.device == "cpu" and is_frozen and job.settings.task != "distill":  # it keeps none of its blocks
        logits = min(logits, 2 * size * CPU_BLOCK_LOGITS)
    return Activations(2 * states, 2 * states + logits)


def embedding_activations(job: PlannedJob, pack_tokens: int) -> Activations:
    """Embeddings for each layer keep their projection's input and result, and get several gradients as wide."""
    if not (by_layer := job.spec.layer_embeddings):
        return Activations()
    number = 4 * pack_tokens / job.layout.context / job.token_split
    return Activations(number * (job.spec.width + by_layer.project.outputs), 3 * number * by_layer.project.outputs)


def layer_activations(job: PlannedJob, layer: LayerSpec, pack_tokens: int, scored: float = 1.0) -> Activations:
    """`scored` is the share of the pack's tokens that are scored. One context rank may have all of those."""
    layout, all_tokens = job.layout, pack_tokens / job.layout.context
    tokens = min(scored * pack_tokens, all_tokens) if job.computes_only_scored(layer) else all_tokens
    residual = 4 * tokens * job.spec.width / job.token_split
    output_norms = residual * (bool(layer.mixer_output_norm) + bool(layer.feed_forward_output_norm))
    mixer, feed_forward = _mixer(job, layer.mixer, tokens), _feed_forward(job, layer.feed_forward, tokens)
    if tokens < all_tokens and (job.device == "gpu" or layout.context > 1):  # which keep a query for every token
        unscored = job.activation_bytes * (all_tokens - tokens) * job.cost(layer.mixer).traded
        mixer = Activations(mixer.kept + unscored * (job.device == "gpu"), mixer.at_work + unscored)
    is_tiled = job.settings.model.use_flash_attention
    heads = job.cost(layer.mixer).pair_heads / layout.context
    square = 0 if is_tiled else 4 * heads * min(pack_tokens, SQUARE_TOKENS) ** 2
    kept_square = square * (pack_tokens <= SQUARE_TOKENS)  # a longer pack never holds more than one block's weights
    around = (
        residual * sum(bool(block.parts()) for block in (layer.mixer, layer.feed_forward))
        + output_norms
        + feed_forward.kept
        + _other_branches(job, layer, residual)
    )
    whole = around + mixer.kept + kept_square
    kept = {None: whole, "core_attn": whole - kept_square, "full_attn": around + residual, "full": residual}

    widened = max(_widened(job, linear) for linear in layer.linears())
    # By the time of the mixer's backward pass, the feed-forward block has freed what it kept.
    at_work = residual + max(feed_forward.at_work, mixer.at_work - feed_forward.kept) + 2 * square + widened
    return Activations(kept[job.recompute], whole - kept[job.recompute] + at_work)


def _other_branches(job: PlannedJob, layer: LayerSpec, residual: float) -> float:
    """What a layer of Gemma 4 keeps beyond the usual: for its scale, its own input, and its experts' norms."""
    if not isinstance(layer, Gemma4LayerSpec):
        return 0
    gated = 2 + 3 * layer.layer_input.gate.outputs / job.spec.width if layer.layer_input else 0
    return residual * (1 + gated + 3 * isinstance(layer.feed_forward, ExpertsSpec))


def _mixer(job: PlannedJob, spec: MixerSpec, tokens: float) -> Activations:
    """A mixer's op keeps its inputs and its result. Under context parallelism the collectives copy them."""
    if isinstance(spec, LinearAttentionSpec):
        return _linear_attention(job, spec, tokens)
    low, mixed = job.activation_bytes, spec.output.inputs / job.layout.tensor
    is_copied = job.layout.context > 1
    inputs = sum(_inputs(job, linear, tokens, is_made_again=linear is not spec.output) for linear in spec.linears())
    if not is_copied and not _drops(job, spec.output):
        inputs -= _inputs(job, spec.output, tokens, is_made_again=False)
    norms = sum(_normed(job, part) for part in spec.parts() if isinstance(part, NormSpec))
    adapters = sum(_adapter(job, linear, tokens) for linear in spec.linears())
    is_tiled = job.settings.model.use_flash_attention and job.cost(spec).pair_heads
    held, read = 2 if is_tiled and job.precision == "bf16" else low, tokens * job.cost(spec).kept
    kept = held * (read + tokens * mixed) + 4 * tokens * norms + inputs + adapters
    return Activations(kept, low * read * (1 + is_copied))


def _linear_attention(job: PlannedJob, spec: LinearAttentionSpec, tokens: float) -> Activations:
    """The convolution and the gated norm keep their inputs. The scan keeps neither its input nor a state."""
    low, heads = job.activation_bytes, spec.local_heads(job.layout.tensor)
    channels, values = sum(heads.sections), heads.heads * heads.value_dim
    linears = sum(_inputs(job, linear, tokens) + _adapter(job, linear, tokens) for linear in spec.linears())
    kept, at_work = channels + 2 * values, 2 * channels + 2 * values
    if job.device == "gpu":  # each chunk's state and its gradient, and what the delta rule solves for
        at_work += 2 * math.prod(heads.state_shape) // CHUNK + heads.is_delta * (2 * values + 3 * heads.heads * CHUNK)
    return Activations(linears + (2 if job.precision == "bf16" else low) * tokens * kept, low * tokens * at_work)


def _normed(job: PlannedJob, norm: NormSpec) -> float:
    """How many numbers per token pass through a norm of heads or of a latent."""
    if not norm.heads:
        return norm.size / job.token_split
    return norm.size * (1 if norm.across_heads else norm.heads) / job.layout.tensor


def _feed_forward(job: PlannedJob, spec: BlockSpec, tokens: float) -> Activations:
    if isinstance(spec, MLPSpec):
        return _mlp(job, spec, tokens)
    if not isinstance(spec, ExpertsSpec):  # any other block is taken to keep what goes into and out of its linears
        sizes = [job.activation_bytes * tokens * sum(job.table.local_sizes(linear)[:2]) for linear in spec.linears()]
        return Activations(sum(sizes), max(sizes, default=0))
    # Expert ranks are taken to get equally many rows.
    routed = (_fused_experts if job.device == "gpu" else _experts_in_turn)(job, spec, tokens)
    shared = _mlp(job, spec.shared, tokens) if spec.shared else Activations()
    router = 4 * tokens * (2 * spec.count + job.spec.width * (job.device == "gpu"))
    gated = 4 * tokens * job.spec.width / job.token_split * bool(spec.shared_gate)
    return Activations(routed.kept + router + shared.kept + gated, max(routed.at_work, shared.at_work))


def _experts_in_turn(job: PlannedJob, spec: ExpertsSpec, tokens: float) -> Activations:
    mlp = _mlp(job, spec.experts, tokens * spec.chosen)
    outputs = (2 if job.precision == "bf16" else job.activation_bytes) * tokens * spec.chosen * job.spec.width
    return Activations(mlp.kept + outputs, mlp.at_work + outputs * (job.layout.expert > 1))


def _fused_experts(job: PlannedJob, spec: ExpertsSpec, tokens: float) -> Activations:
    """The kernels keep their input and its gate and up projections. Expert ranks also keep the rows that return."""
    low, rows, is_traded = job.activation_bytes, tokens * spec.chosen, job.layout.expert > 1
    inputs, outputs = low * tokens * job.spec.width, low * rows * job.spec.width
    projected = low * rows * job.table.local_sizes(spec.experts.gate_up)[1]
    adapters = sum(_adapter(job, linear, rows) for linear in spec.experts.linears())
    kept = projected + adapters + (2 * outputs if is_traded else inputs)
    return Activations(kept, projected + max(projected / 2, outputs) + (outputs if is_traded else 2 * inputs))


def _mlp(job: PlannedJob, spec: MLPSpec, rows: float) -> Activations:
    low, (_, gate_outputs, _) = job.activation_bytes, job.table.local_sizes(spec.gate_up)
    gate_bytes = 2 if job.precision == "bf16" else low  # a CPU's swiglu keeps a copy in bf16
    kept = sum(_inputs(job, linear, rows) + _adapter(job, linear, rows) for linear in spec.linears())
    gradients = sum(max(job.table.local_sizes(linear)[:2]) for linear in spec.linears())
    gradient_bytes = 2 if job.narrows and not spec.gate_up.bias else low
    return Activations(kept + gate_bytes * rows * gate_outputs, gradient_bytes * rows * gradients)


def _drops(job: PlannedJob, linear: LinearSpec) -> bool:
    return bool(job.model.lora and job.model.lora.dropout and job.table.adapter_rank(linear))


def _inputs(job: PlannedJob, linear: LinearSpec, rows: float, is_made_again: bool = True) -> float:
    """The bytes of a linear's inputs, which are kept only for a weight's or an adapter's gradient."""
    low, layout, numbers = job.activation_bytes, job.layout, rows * linear.local_inputs(job.layout.tensor)
    if _drops(job, linear):
        return (8 + low) * numbers  # the inputs, their dropout mask, and the product
    if job.model.lora and not job.table.adapter_rank(linear):
        return 0
    # A CPU recomputes the inputs, unless they came from a collective.
    is_handed_on = linear.split == "column" and (layout.expert if linear.experts else layout.tensor) > 1
    return 0 if job.device == "cpu" and is_made_again and not is_handed_on else low * numbers


def _adapter(job: PlannedJob, linear: LinearSpec, rows: float) -> float:
    """An adapter keeps its low-rank product, and the block-diagonal matrix of its B factors unless it remakes that."""
    _, outputs, experts = job.table.local_sizes(linear)
    keeps_factors = job.device == "gpu" or linear.experts > 0 or _drops(job, linear)
    return job.table.adapter_rank(linear) * (job.activation_bytes * rows + 4 * outputs * experts * keeps_factors)


def _widened(job: PlannedJob, linear: LinearSpec) -> float:
    """A GPU multiplies by a whole copy of a quantized matrix."""
    if job.device == "cpu" or not job.table.quantization_of(linear):
        return 0
    return job.activation_bytes * math.prod(job.table.local_sizes(linear))

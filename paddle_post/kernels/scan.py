"""The gated delta rule and Mamba 2 over a forest, a chunk of tokens at a time. `scan_tiles` states the recurrence.

Three steps make the forward pass. Each chunk prepares what needs no state, the states pass down the forest, and each
chunk computes its outputs. The first and the last take all chunks in one launch.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels import scan_states
from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
from paddle_post.kernels.scan_states import Prepared
from paddle_post.kernels.scan_tiles import (
    DECAY,
    EPSILON,
    FACTORS,
    KEY_READ,
    KEY_SCALE,
    KEY_WRITE,
    LEAST_LOG_DECAY,
    QUERY_READ,
    QUERY_SCALE,
    RATE,
    ScanSizes,
    chunk_program,
    decay_between,
    key_tile,
    load,
    product,
    row,
    rows_of,
    square,
    state_tile,
    store,
    value_tile,
)

_LOG2_E = tl.constexpr(1.4426950408889634)


class ScanInputs(NamedTuple):
    qkv: Array  # [tokens, row]
    log_decay: Array  # [tokens, heads], in float32
    rate: Array  # likewise
    skip: Array | None  # [heads]: how much of each value is added to the output


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + EPSILON)


@triton.jit
def _inverse(lower: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    No entry of either is much above 1, so float16 can stand in for bfloat16, with three more bits.
    """
    rows, columns = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    DTYPE: tl.constexpr = tl.float32 if S.is_wide else tl.float16
    lower = lower.to(DTYPE)
    for level in tl.static_range(1, 6):
        if (1 << level) < S.chunk:
            blocks = inverse.to(DTYPE)
            joined = tl.dot(tl.dot(blocks, lower, input_precision="tf32x3").to(DTYPE), blocks, input_precision="tf32x3")
            inverse = tl.where((rows ^ columns) >> level == 1, -joined, inverse)
    return inverse


@triton.jit
def scan_prepare(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    bounds: tl.tensor,
    S: tl.constexpr,
) -> None:
    chunk, head, span = chunk_program(bounds, S.heads)
    tokens = tl.arange(0, S.chunk)
    at, exists = (span[0] + tokens) * S.heads + head, tokens < span[1]
    steps = tl.load(log_decay + at, exists, 0.0)
    decay = tl.cumsum(tl.where(steps < LEAST_LOG_DECAY, LEAST_LOG_DECAY, steps) * _LOG2_E, 0)
    rates = tl.load(rate + at, exists, 0.0)
    if S.is_delta:
        k = load(key_tile(qkv, span, head, False, S))
        query_scale = _inverse_length(load(key_tile(qkv, span, head, True, S))) * S.key_dim**-0.5
        key_scale = _inverse_length(k)
    else:
        query_scale, key_scale = tl.full([S.chunk], 1.0, tl.float32), rates
    scales = rows_of(factors, chunk, head, FACTORS, S)
    tl.store(row(scales, DECAY, S), decay)
    tl.store(row(scales, RATE, S), rates)
    tl.store(row(scales, QUERY_SCALE, S), query_scale)
    tl.store(row(scales, KEY_SCALE, S), key_scale)
    tl.store(row(scales, QUERY_READ, S), query_scale * tl.exp2(decay))
    tl.store(row(scales, KEY_READ, S), key_scale * tl.exp2(decay))
    last = tl.sum(tl.where(tokens == S.chunk - 1, decay, 0.0))
    tl.store(row(scales, KEY_WRITE, S), key_scale * tl.exp2(last - decay))
    if S.is_delta:
        # A write depends on the chunk's earlier ones. The decays scale that system and its inverse in the same way.
        overlaps = product(k, tl.trans(k), None, S) * (rates * key_scale)[:, None] * key_scale[None, :]
        inverse = _inverse(tl.where(tokens[:, None] > tokens[None, :], overlaps, 0.0), S)
        tl.store(square(rows_of(inverses, chunk, head, S.chunk, S), S), inverse * decay_between(decay, False, S))


@triton.jit
def scan_outputs(
    qkv: tl.tensor,
    factors: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    BACKWARD: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The outputs `y`, from the writes `x` and the starting states.

    `BACKWARD` is the mirror image: the writes' gradient, from those of the outputs and of any final states.
    """
    chunk, part, span = chunk_program(bounds, S.heads // S.together)
    own = load(key_tile(qkv, span, part * S.together, not BACKWARD, S))
    scores = product(own, tl.trans(load(key_tile(qkv, span, part * S.together, BACKWARD, S))), None, S)
    for step in tl.range(S.together * S.blocks, num_stages=S.stages):
        head, block = part * S.together + step // S.blocks, tl.cast(step, tl.int32) % S.blocks
        scales = rows_of(factors, chunk, head, FACTORS, S)
        weights = scores * decay_between(tl.load(row(scales, DECAY, S)), BACKWARD, S)
        weights *= tl.load(row(scales, KEY_SCALE if BACKWARD else QUERY_SCALE, S))[:, None]
        weights *= tl.load(row(scales, QUERY_SCALE if BACKWARD else KEY_SCALE, S))[None, :]
        values = load(value_tile(x, span, head, block, not (S.is_delta or BACKWARD), S))
        total = tl.zeros((S.chunk, S.values), tl.float32)
        if states is not None:
            total = product(own, tl.trans(load(state_tile(states, chunk, head, block, True, S))), None, S)
            total *= tl.load(row(scales, KEY_WRITE if BACKWARD else QUERY_READ, S))[:, None]
        total = product(weights, values, total, S)
        if skip is not None:
            total += tl.load(skip + head).to(tl.float32) * values.to(tl.float32)
        store(value_tile(y, span, head, block, BACKWARD and not S.is_delta, S), total)


def chunk_bounds(forest: ForestSegments, sizes: ScanSizes) -> Array:
    return forest.table(("chunk bounds", sizes.chunk), lambda: forest.chunks(sizes.chunk).bounds)


def prepare(device: Device, sizes: ScanSizes, forest: ForestSegments, inputs: ScanInputs) -> Prepared:
    bounds = chunk_bounds(forest, sizes)
    chunks, heads = bounds.shape[0] - 1, sizes.heads
    factors = device.empty([chunks, heads, FACTORS.value, sizes.chunk], "float32")
    inverses = device.empty([chunks, heads, sizes.chunk, sizes.chunk], sizes.dtype) if sizes.is_delta else None
    arrays = (*inputs[:3], factors, inverses, bounds)
    replace(sizes, warps=4 if sizes.is_delta else 1).launch(device, scan_prepare, [chunks * heads], *arrays)
    return Prepared(factors, inverses)


def outputs(device: Device, sizes: ScanSizes, forest: ForestSegments, *arrays: Array | None, backward: bool) -> None:
    bounds, tiled = chunk_bounds(forest, sizes), sizes.tiled("outputs", device.card)
    grid = [(bounds.shape[0] - 1) * sizes.heads // tiled.together]
    tiled.launch(device, scan_outputs, grid, *arrays, bounds, backward)


def forward(
    device: Device, inputs: ScanInputs, heads: ScanHeads, forest: ForestSegments, initial: Array | None = None
) -> tuple[Array, Array | None]:
    """The outputs, and the states after the forest's `ends`, if it has any."""
    qkv, sizes = inputs.qkv, ScanSizes.of(heads, dtype_of(inputs.qkv))
    prepared = prepare(device, sizes, forest, inputs)
    states, writes, final = scan_states.forward(device, sizes, forest, qkv, prepared, initial)
    out = device.empty([forest.tokens, heads.heads * heads.value_dim], dtype_of(qkv))
    outputs(device, sizes, forest, qkv, prepared.factors, inputs.skip, states, writes, out, backward=False)
    return out, final

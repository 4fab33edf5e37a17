"""The gradients of the gated delta rule and of Mamba 2. The states are computed again, since they outweigh the inputs.

Once the states' gradients have passed up the forest, the chunks are independent. Each kernel writes its share of the
decays' and the rates' gradients to a table, and the last one adds the shares in a fixed order.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels import scan, scan_states
from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.norm import column_sums
from paddle_post.kernels.scan import ScanInputs
from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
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
    whole_decay,
)

# The rows of the shares that come from pairs of tokens: the gradients of the running decay, the rate and the skip.
_OF_DECAY, _OF_RATE, _OF_SKIP, _PAIR_SHARES = (tl.constexpr(index) for index in range(4))
# The rows of those that come from a block of the states: the gradients of three factors and of the chunk's decay.
_OF_QUERY_READ, _OF_KEY_WRITE, _OF_KEY_READ, _OF_WHOLE_DECAY, _STATE_SHARES = (tl.constexpr(i) for i in range(5))


@triton.jit
def _through_decays(terms: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The running decay's gradient. A token's pair with itself would cancel, and swamp a strong decay's gradient."""
    terms = tl.where(tl.arange(0, S.chunk)[:, None] > tl.arange(0, S.chunk)[None, :], terms, 0.0)
    return tl.sum(terms, 1) - tl.sum(terms, 0)


@triton.jit
def delta_pair_gradients(
    qkv: tl.tensor,
    factors: tl.tensor,
    dout: tl.tensor,
    dscores: tl.tensor,
    shares: tl.tensor,
    bounds: tl.tensor,
    writes: tl.tensor,
    dwrites: tl.tensor,
    doverlaps: tl.tensor,
    dqkv: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The gradients of the values, of the products of queries and keys, and of the products of keys."""
    chunk, head, span = chunk_program(bounds, S.heads)
    scales, own_shares = rows_of(factors, chunk, head, FACTORS, S), rows_of(shares, chunk, head, _PAIR_SHARES, S)
    rates, drate = tl.load(row(scales, RATE, S)), tl.zeros([S.chunk], tl.float32)
    dscore, doverlap = tl.zeros((S.chunk, S.chunk), tl.float32), tl.zeros((S.chunk, S.chunk), tl.float32)
    for block in tl.range(S.blocks, num_stages=S.stages):
        written = tl.trans(load(value_tile(writes, span, head, block, False, S)))
        dwritten = load(value_tile(dwrites, span, head, block, False, S))
        dscore = product(load(value_tile(dout, span, head, block, False, S)), written, dscore, S)
        doverlap = product(dwritten, written, doverlap, S)
        drate += tl.sum(dwritten.to(tl.float32) * load(value_tile(qkv, span, head, block, True, S)).to(tl.float32), 1)
        store(value_tile(dqkv, span, head, block, True, S), dwritten.to(tl.float32) * rates[:, None])
    key_scale, tokens = tl.load(row(scales, KEY_SCALE, S)), tl.arange(0, S.chunk)
    between = decay_between(tl.load(row(scales, DECAY, S)), False, S) * key_scale[None, :]
    dscore *= between * tl.load(row(scales, QUERY_SCALE, S))[:, None]
    doverlap = tl.where(tokens[:, None] > tokens[None, :], -doverlap * between * key_scale[:, None], 0.0)
    tl.store(square(rows_of(dscores, chunk, head, S.chunk, S), S), dscore)
    tl.store(square(rows_of(doverlaps, chunk, head, S.chunk, S), S), doverlap * rates[:, None])
    k = load(key_tile(qkv, span, head, False, S))
    doverlap *= product(k, tl.trans(k), None, S)
    dscore *= product(load(key_tile(qkv, span, head, True, S)), tl.trans(k), None, S)
    tl.store(row(own_shares, _OF_RATE, S), drate + tl.sum(doverlap, 1))
    tl.store(row(own_shares, _OF_DECAY, S), _through_decays(dscore + doverlap * rates[:, None], S))


@triton.jit
def _part_square(x: tl.tensor, chunk: tl.tensor, part: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """In an array that has one square for all the heads that are taken together."""
    return square(x + (chunk.to(tl.int64) * (S.heads // S.together) + part) * (S.chunk * S.chunk), S)


@triton.jit
def mamba_pair_gradients(
    qkv: tl.tensor,
    factors: tl.tensor,
    dout: tl.tensor,
    dscores: tl.tensor,
    shares: tl.tensor,
    bounds: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The gradient of the products of queries and keys, summed over several heads."""
    chunk, part, span = chunk_program(bounds, S.heads // S.together)
    q, k = load(key_tile(qkv, span, part * S.together, True, S)), load(key_tile(qkv, span, part * S.together, False, S))
    scores, total = product(q, tl.trans(k), None, S), tl.zeros((S.chunk, S.chunk), tl.float32)
    is_diagonal = tl.arange(0, S.chunk)[:, None] == tl.arange(0, S.chunk)[None, :]
    for head in tl.range(part * S.together, (part + 1) * S.together, num_stages=S.stages):
        scales, own_shares = rows_of(factors, chunk, head, FACTORS, S), rows_of(shares, chunk, head, _PAIR_SHARES, S)
        dscore = tl.zeros((S.chunk, S.chunk), tl.float32)
        for block in tl.static_range(S.blocks):
            v = load(value_tile(qkv, span, head, block, True, S))
            dscore = product(load(value_tile(dout, span, head, block, False, S)), tl.trans(v), dscore, S)
        tl.store(row(own_shares, _OF_SKIP, S), tl.sum(tl.where(is_diagonal, dscore, 0.0), 1))
        dscore *= decay_between(tl.load(row(scales, DECAY, S)), False, S)
        rates = tl.load(row(scales, RATE, S))[None, :]
        total += dscore * rates
        dscore *= scores
        tl.store(row(own_shares, _OF_RATE, S), tl.sum(dscore, 0))
        tl.store(row(own_shares, _OF_DECAY, S), _through_decays(dscore * rates, S))
    tl.store(_part_square(dscores, chunk, part, S), total)


@triton.jit
def _through_state(
    own: tl.tensor,
    state: tl.tensor,
    x: tl.tensor,
    factor: tl.tensor,
    share: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Of the sum of `factor * (own state) * x`: stores the factor's gradient, and adds that of `own` to `total`."""
    tl.store(share, tl.sum(product(own, tl.trans(state), None, S) * x.to(tl.float32), 1))
    return product(x.to(tl.float32) * factor[:, None], state, total, S)


@triton.jit
def scan_key_gradients(
    qkv: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    writes: tl.tensor,
    dout: tl.tensor,
    dwrites: tl.tensor,
    dscores: tl.tensor,
    doverlaps: tl.tensor,
    dqkv: tl.tensor,
    shares: tl.tensor,
    bounds: tl.tensor,
    OF_QUERIES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The gradient of a key head's keys or queries, from all the heads that share it."""
    chunk, key_head, span = chunk_program(bounds, S.heads // S.group)
    first_head, total = key_head * S.group, tl.zeros((S.chunk, S.keys), tl.float32)
    own = load(key_tile(qkv, span, first_head, OF_QUERIES, S))
    for step in tl.range(S.group * S.blocks, num_stages=S.stages):
        head, block = first_head + step // S.blocks, tl.cast(step, tl.int32) % S.blocks
        scales = rows_of(factors, chunk, head, FACTORS, S)
        rows = rows_of(shares, chunk, head, S.blocks * _STATE_SHARES, S) + block * (_STATE_SHARES * S.chunk)
        state = load(state_tile(states, chunk, head, block, True, S))
        if OF_QUERIES:
            x, factor = load(value_tile(dout, span, head, block, False, S)), tl.load(row(scales, QUERY_READ, S))
            total = _through_state(own, state, x, factor, row(rows, _OF_QUERY_READ, S), total, S)
        else:
            dstate = load(state_tile(dstates, chunk, head, block, True, S))
            tl.store(rows + _OF_WHOLE_DECAY * S.chunk, tl.sum(state.to(tl.float32) * dstate.to(tl.float32)))
            x = load(value_tile(writes, span, head, block, not S.is_delta, S))
            factor = tl.load(row(scales, KEY_WRITE, S))
            total = _through_state(own, dstate, x, factor, row(rows, _OF_KEY_WRITE, S), total, S)
            if S.is_delta:
                x = load(value_tile(dwrites, span, head, block, False, S))
                factor = -tl.load(row(scales, RATE, S)) * tl.load(row(scales, KEY_READ, S))
                total = _through_state(own, state, x, factor, row(rows, _OF_KEY_READ, S), total, S)
    dscore = _group_sum(dscores, chunk, key_head, S)
    other = load(key_tile(qkv, span, first_head, not OF_QUERIES, S))
    total = product(dscore if OF_QUERIES else tl.trans(dscore), other, total, S)
    if S.is_delta:
        if not OF_QUERIES:
            doverlap = _group_sum(doverlaps, chunk, key_head, S)
            total = product(tl.trans(doverlap), own, product(doverlap, own, total, S), S)
        wide = own.to(tl.float32)  # the normalization takes away the part along the vector itself
        total -= wide * (tl.sum(wide * total, 1) / (tl.sum(wide * wide, 1) + EPSILON))[:, None]
    store(key_tile(dqkv, span, first_head, OF_QUERIES, S), total)


@triton.jit
def _group_sum(x: tl.tensor, chunk: tl.tensor, key_head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    PARTS: tl.constexpr = S.group // S.together
    total = tl.load(_part_square(x, chunk, key_head * PARTS, S)).to(tl.float32)
    for part in range(1, PARTS):
        total += tl.load(_part_square(x, chunk, key_head * PARTS + part, S)).to(tl.float32)
    return total.to(x.dtype.element_ty)


@triton.jit
def _share(rows: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    total = tl.zeros([S.chunk], tl.float32)
    for block in tl.static_range(S.blocks):
        total += tl.load(row(rows, block * _STATE_SHARES + index, S))
    return total


@triton.jit
def scan_gate_gradients(
    log_decay: tl.tensor,
    factors: tl.tensor,
    pair_shares: tl.tensor,
    state_shares: tl.tensor,
    dlog_decay: tl.tensor,
    drate: tl.tensor,
    dskips: tl.tensor,
    bounds: tl.tensor,
    S: tl.constexpr,
) -> None:
    chunk, head, span = chunk_program(bounds, S.heads)
    scales, pairs = rows_of(factors, chunk, head, FACTORS, S), rows_of(pair_shares, chunk, head, _PAIR_SHARES, S)
    rows, tokens = rows_of(state_shares, chunk, head, S.blocks * _STATE_SHARES, S), tl.arange(0, S.chunk)
    ddecay = tl.load(row(pairs, _OF_DECAY, S)) + tl.load(row(scales, QUERY_READ, S)) * _share(rows, _OF_QUERY_READ, S)
    drates, dkey_write = tl.load(row(pairs, _OF_RATE, S)), _share(rows, _OF_KEY_WRITE, S)
    if S.is_delta:
        recalled = tl.load(row(scales, KEY_READ, S)) * _share(rows, _OF_KEY_READ, S)
        drates -= recalled
        ddecay -= recalled * tl.load(row(scales, RATE, S))
    else:
        last = tl.load(scales + DECAY * S.chunk + S.chunk - 1)
        drates += dkey_write * tl.exp2(last - tl.load(row(scales, DECAY, S)))
    dwhole = 0.0
    for block in tl.static_range(S.blocks):
        dwhole += tl.load(rows + (block * _STATE_SHARES + _OF_WHOLE_DECAY) * S.chunk)
    # A token's decay is in the running decay of every later one, and lies between the earlier writes and the end.
    written = dkey_write * tl.load(row(scales, KEY_WRITE, S))
    dsteps = tl.cumsum(ddecay, 0, reverse=True) + (tl.cumsum(written, 0) - written) + dwhole * whole_decay(scales, S)
    at, exists = (span[0] + tokens) * S.heads + head, tokens < span[1]
    tl.store(dlog_decay + at, tl.where(tl.load(log_decay + at, exists, 0.0) < LEAST_LOG_DECAY, 0.0, dsteps), exists)
    tl.store(drate + at, drates, exists)
    if dskips is not None:
        tl.store(dskips + chunk * S.heads + head, tl.sum(tl.load(row(pairs, _OF_SKIP, S))))


def backward(
    device: Device,
    inputs: ScanInputs,
    heads: ScanHeads,
    forest: ForestSegments,
    initial: Array | None,
    dout: Array,
) -> ScanInputs:
    """The gradient of each input. The initial and the final states have none."""
    qkv, skip, sizes = inputs.qkv, inputs.skip, ScanSizes.of(heads, dtype_of(inputs.qkv))
    bounds, prepared = scan.chunk_bounds(forest, sizes), scan.prepare(device, sizes, forest, inputs)
    factors, chunks, dqkv = prepared.factors, bounds.shape[0] - 1, device.empty(qkv.shape, dtype_of(qkv))
    states, writes, _ = scan_states.forward(device, sizes, forest, qkv, prepared, initial)

    of_pairs, of_keys = sizes.tiled("pair gradients", device.card), sizes.tiled("key gradients", device.card)
    of_keys = replace(of_keys, together=of_pairs.together)
    parts = sizes.heads // of_pairs.together
    dscores = device.empty([chunks, parts, sizes.chunk, sizes.chunk], sizes.dtype)
    pair_shares = device.empty([chunks, sizes.heads, _PAIR_SHARES.value, sizes.chunk], "float32")
    arrays: tuple[Any, ...] = (qkv, factors, dout, dscores, pair_shares, bounds)
    if sizes.is_delta:
        dwrites, doverlaps = device.empty(dout.shape, sizes.dtype), device.empty(dscores.shape, sizes.dtype)
        scan.outputs(device, sizes, forest, qkv, factors, None, None, dout, dwrites, backward=True)
        dstates = scan_states.backward(device, sizes, forest, qkv, prepared, dout, dwrites)
        of_pairs.launch(device, delta_pair_gradients, [chunks * parts], *arrays, writes, dwrites, doverlaps, dqkv)
    else:
        dwrites = doverlaps = None
        dstates = scan_states.backward(device, sizes, forest, qkv, prepared, dout, None)
        scan.outputs(device, sizes, forest, qkv, factors, skip, dstates, dout, dqkv, backward=True)
        of_pairs.launch(device, mamba_pair_gradients, [chunks * parts], *arrays)

    state_shares = device.empty([chunks, sizes.heads, of_keys.blocks, _STATE_SHARES.value, sizes.chunk], "float32")
    arrays = (qkv, factors, states, dstates, writes, dout, dwrites, dscores, doverlaps, dqkv, state_shares, bounds)
    for of_queries in (True, False):
        of_keys.launch(device, scan_key_gradients, [chunks * heads.key_heads], *arrays, of_queries)

    dlog_decay, drate = (device.empty(inputs.rate.shape, "float32") for _ in range(2))
    dskips = None if skip is None else device.empty([chunks, sizes.heads], "float32")
    arrays = (inputs.log_decay, factors, pair_shares, state_shares, dlog_decay, drate, dskips, bounds)
    replace(of_keys, warps=1).launch(device, scan_gate_gradients, [chunks * sizes.heads], *arrays)
    return ScanInputs(dqkv, dlog_decay, drate, None if skip is None else column_sums(device, dskips, skip))

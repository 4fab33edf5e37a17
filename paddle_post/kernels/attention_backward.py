"""The gradients of attention over a forest. They always repeat bit for bit, because nothing is added atomically.

One launch has programs for blocks of keys and programs for blocks of queries, and both kinds compute the weights again.
The keys of a shared prompt have by far the most work, so they start first, and the queries fill the card around them.
"""

from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels import attention_tiles as tiles
from paddle_post.kernels.attention_blocks import PADDING, BlockMask
from paddle_post.kernels.device import Array, Device, dtype_of

_TILE = 4096  # numbers, in the two small kernels


@triton.jit(do_not_specialize=["tokens"])
def attention_baselines(
    out: tl.tensor,
    dout: tl.tensor,
    baselines: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A softmax's gradient subtracts the mean of its weights' gradients, which equals `out` times `dout`."""
    token, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    at, exists = (
        (token[:, None] * tl.num_programs(1) + head) * WIDTH + column,
        (token[:, None] < tokens) & (column < WIDTH),
    )
    terms = tl.load(out + at, exists, 0.0).to(tl.float32) * tl.load(dout + at, exists, 0.0).to(tl.float32)
    tl.store(tiles.of_head(baselines, head, tokens) + token, tl.sum(terms, 1))


@triton.jit(do_not_specialize=["tokens"])
def attention_sink_gradient(
    sinks: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    dsinks: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    head, total = tl.program_id(0).to(tl.int64), tl.zeros((ROWS,), tl.float32)
    sink = tl.load(sinks + head).to(tl.float32) * 1.4426950408889634
    for first in range(0, tokens, ROWS):
        token = first + tl.arange(0, ROWS)
        weights = tl.exp2(sink - tl.load(tiles.of_head(log_totals, head, tokens) + token, token < tokens, float("inf")))
        total -= weights * tl.load(tiles.of_head(baselines, head, tokens) + token, token < tokens, 0.0)
    tl.store(dsinks + head, tl.sum(total, 0))


@triton.jit
def _score_gradients(scores: tl.tensor, weights: tl.tensor, centred: tl.tensor, S: tl.constexpr) -> Any:
    """The scale is left out here, and multiplies the finished sums once."""
    gradients = weights * centred
    if S.soft_cap > 0:
        gradients *= 1 - scores * scores
    return gradients


@triton.jit
def _key_gradients(
    inputs: tl.tuple,
    dk: tl.tensor,
    dv: tl.tensor,
    table: tl.tensor,
    mask: tl.tuple,
    program: tl.tensor,
    at_once: tl.tensor,
    S: tl.constexpr,
    OF_KEYS: tl.constexpr,
    OF_VALUES: tl.constexpr,
) -> None:
    """Scores are [key, query] here, so that no product transposes a computed matrix."""
    Q: tl.constexpr = S.q
    K: tl.constexpr = S.k
    V: tl.constexpr = S.v
    OUT: tl.constexpr = S.out
    q, k, v, dout, log_totals, baselines, tokens = inputs
    first, kv_head, bounds = tiles.assignment(table, program, tokens, at_once, K.rows)
    key = first + tl.arange(0, K.rows)
    k_block, v_block = tiles.locate(k, first, kv_head, tokens, K), tiles.locate(v, first, kv_head, tokens, V)
    k_tile, v_tile = tiles.load(k_block, K, True), tiles.load(v_block, V, True)
    dk_tile, dv_tile = tiles.zeros(K), tiles.zeros(V)

    for is_masked in tl.static_range(2):
        upcoming = tl.load(table + bounds[is_masked])
        for visit in range(bounds[is_masked] * S.group, bounds[is_masked + 1] * S.group):
            turn = tl.cast(visit, tl.uint32)  # which divides in fewer instructions and registers
            first_query, upcoming = upcoming * Q.rows, tl.load(table + (turn + 1) // S.group)
            head = kv_head * S.group + (turn % S.group).to(tl.int32)
            query = first_query + tl.arange(0, Q.rows)
            q_block = tiles.locate(q, first_query, head, tokens, Q)
            dout_block = tiles.locate(dout, first_query, head, tokens, OUT)
            q_tile, dout_tile = tiles.load(q_block, Q, is_masked), tiles.load(dout_block, OUT, is_masked)
            scores = tiles.capped(tiles.products(k_block, k_tile, q_block, q_tile, K, Q), S)
            weights = tl.exp2(scores * S.to_base_2 - tl.load(tiles.of_head(log_totals, head, tokens) + query)[None, :])
            if is_masked:
                weights = tl.where(tiles.sees(mask, query[None, :], key[:, None]), weights, 0.0)
            if OF_KEYS:  # first, so that the float32 weights need not outlive their rounded copy
                dweights = tiles.products(v_block, v_tile, dout_block, dout_tile, V, OUT)
                centred = dweights - tl.load(tiles.of_head(baselines, head, tokens) + query)[None, :]
                dscores = _score_gradients(scores, weights, centred, S)
            if OF_VALUES:
                dv_tile = tiles.add_product(dv_tile, weights, dout_tile, OUT)
            if OF_KEYS:
                dk_tile = tiles.add_product(dk_tile, dscores, q_tile, Q)

    if OF_KEYS:
        tiles.store(tiles.locate(dk, first, kv_head, tokens, K), dk_tile, S.scale, K)
    if OF_VALUES:
        tiles.store(tiles.locate(dv, first, kv_head, tokens, V), dv_tile, 1.0, V)


@triton.jit
def _query_gradients(
    inputs: tl.tuple,
    dq: tl.tensor,
    table: tl.tensor,
    mask: tl.tuple,
    program: tl.tensor,
    at_once: tl.tensor,
    S: tl.constexpr,
) -> None:
    Q: tl.constexpr = S.q
    K: tl.constexpr = S.k
    V: tl.constexpr = S.v
    OUT: tl.constexpr = S.out
    q, k, v, dout, log_totals, baselines, tokens = inputs
    first, head, bounds = tiles.assignment(table, program, tokens, at_once * S.group, Q.rows)
    query = first + tl.arange(0, Q.rows)
    q_block, dout_block = tiles.locate(q, first, head, tokens, Q), tiles.locate(dout, first, head, tokens, OUT)
    q_tile, dout_tile = tiles.load(q_block, Q, True), tiles.load(dout_block, OUT, True)
    log_total = tl.load(tiles.of_head(log_totals, head, tokens) + query)[:, None]
    baseline = tl.load(tiles.of_head(baselines, head, tokens) + query)[:, None]
    dq_tile = tiles.zeros(Q)

    for is_masked in tl.static_range(2):
        upcoming = tl.load(table + bounds[is_masked])
        for visit in range(bounds[is_masked], bounds[is_masked + 1]):
            first_key, upcoming = upcoming * K.rows, tl.load(table + visit + 1)
            k_block = tiles.locate(k, first_key, head // S.group, tokens, K)
            v_block = tiles.locate(v, first_key, head // S.group, tokens, V)
            k_tile, v_tile = tiles.load(k_block, K, is_masked), tiles.load(v_block, V, is_masked)
            scores = tiles.capped(tiles.products(q_block, q_tile, k_block, k_tile, Q, K), S)
            weights = tl.exp2(scores * S.to_base_2 - log_total)
            if is_masked:
                key = first_key + tl.arange(0, K.rows)
                weights = tl.where(tiles.sees(mask, query[:, None], key[None, :]), weights, 0.0)
            centred = tiles.products(dout_block, dout_tile, v_block, v_tile, OUT, V) - baseline
            dq_tile = tiles.add_product(dq_tile, _score_gradients(scores, weights, centred, S), k_tile, K)

    tiles.store(tiles.locate(dq, first, head, tokens, Q), dq_tile, S.scale, Q)


@triton.jit(do_not_specialize=["tokens", "at_once"])
def attention_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    key_table: tl.tensor,
    query_table: tl.tensor,
    start_rows: tl.tensor,
    depths: tl.tensor,
    depth_limits: tl.tensor,
    tokens: tl.tensor,
    at_once: tl.tensor,
    BY_KEYS: tl.constexpr,
    BY_QUERIES: tl.constexpr,
    APART: tl.constexpr,
) -> None:
    inputs, mask = (q, k, v, dout, log_totals, baselines, tokens), (start_rows, depths, depth_limits)
    program, key_programs = tl.program_id(0), tl.cdiv(tokens, BY_KEYS.k.rows) * BY_KEYS.k.heads
    if program >= (1 + APART) * key_programs:
        _query_gradients(inputs, dq, query_table, mask, program - (1 + APART) * key_programs, at_once, BY_QUERIES)
    elif not APART:
        _key_gradients(inputs, dk, dv, key_table, mask, program, at_once, BY_KEYS, True, True)
    elif program % 2 == 0:
        _key_gradients(inputs, dk, dv, key_table, mask, program // 2, at_once, BY_KEYS, True, False)
    else:
        _key_gradients(inputs, dk, dv, key_table, mask, program // 2, at_once, BY_KEYS, False, True)


def backward(
    device: Device,
    inputs: tuple[Array, Array, Array],
    results: tuple[Array, Array],
    dout: Array,
    mask: BlockMask,
    sinks: Array | None,
    soft_cap: float | None,
) -> list[Array]:
    """The gradients of the `inputs` q, k and v, and then of any sinks. `results` are those of the forward pass."""
    (q, k, v), (out, log_totals) = inputs, results
    (tokens, heads, dim), (_, kv_heads, value_dim) = q.shape, v.shape
    baselines, columns = device.empty([heads, mask.padded], "float32"), triton.next_power_of_2(value_dim)
    rows = min(_TILE // columns, PADDING)
    grid = [mask.padded // rows, heads]
    device.launch(attention_baselines, grid, out, dout, baselines, tokens, value_dim, rows, columns)

    tiling = tiles.backward_tiling(device.card, q, v)
    gradients, widest = [device.empty(x.shape, dtype_of(x)) for x in inputs], max(dim, value_dim)
    programs = triton.cdiv(tokens, tiling.rows) * ((1 + tiling.apart) * kv_heads + heads)
    device.launch(
        attention_backward,
        [programs, triton.cdiv(widest, tiling.part or widest)],
        *(q, k, v, dout, log_totals, baselines, *gradients),
        mask.table(tiling.step, tiling.rows, by_keys=True),
        mask.table(tiling.rows, tiling.step),
        *mask.arguments,
        tokens,
        tiles.heads_at_once(k, v),
        BY_KEYS=tiles.Shape.of(q, v, soft_cap, tiling.step, tiling.rows, tiling.part),
        BY_QUERIES=tiles.Shape.of(q, v, soft_cap, tiling.rows, tiling.step, tiling.part),
        APART=int(tiling.apart),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if sinks is not None:
        gradients.append(device.empty([heads], dtype_of(sinks)))
        device.launch(attention_sink_gradient, [heads], sinks, log_totals, baselines, gradients[-1], tokens, _TILE)
    return gradients

"""Attention over a forest, with an online softmax in float32. A program takes a block of one head's queries.

`q` is [tokens, heads, dim], `k` is [tokens, kv_heads, dim] and `v` is [tokens, kv_heads, value_dim].
"""

import triton
import triton.language as tl

from paddle_post.kernels import attention_tiles as tiles
from paddle_post.kernels.attention_blocks import BlockMask
from paddle_post.kernels.device import Array, Device, dtype_of


@triton.jit(do_not_specialize=["tokens", "at_once"])
def attention_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    table: tl.tensor,
    start_rows: tl.tensor,
    depths: tl.tensor,
    depth_limits: tl.tensor,
    tokens: tl.tensor,
    at_once: tl.tensor,
    S: tl.constexpr,
) -> None:
    Q: tl.constexpr = S.q
    K: tl.constexpr = S.k
    V: tl.constexpr = S.v
    OUT: tl.constexpr = S.out
    first, head, bounds = tiles.assignment(table, tl.program_id(0), tokens, at_once * S.group, Q.rows)
    query, mask = first + tl.arange(0, Q.rows), (start_rows, depths, depth_limits)
    q_block = tiles.locate(q, first, head, tokens, Q)
    q_tile, weighted = tiles.load(q_block, Q, True), tiles.zeros(OUT)
    # The maximum starts finite, because a query may see no key of the first blocks.
    top, total = tl.full((Q.rows,), -1e30, tl.float32), tl.full((Q.rows,), 0, tl.float32)
    if sinks is not None:
        top, total = total + tl.load(sinks + head).to(tl.float32) * 1.4426950408889634, total + 1

    for is_masked in tl.static_range(2):
        # A block's index is read one visit ahead. Otherwise Triton would not load its tiles during the visits before.
        upcoming = tl.load(table + bounds[is_masked])
        for visit in range(bounds[is_masked], bounds[is_masked + 1]):
            first_key, upcoming = upcoming * K.rows, tl.load(table + visit + 1)
            k_block = tiles.locate(k, first_key, head // S.group, tokens, K)
            v_block = tiles.locate(v, first_key, head // S.group, tokens, V)
            k_tile = tiles.load(k_block, K, is_masked)
            scores = tiles.capped(tiles.products(q_block, q_tile, k_block, k_tile, Q, K), S)
            if is_masked:
                key = first_key + tl.arange(0, K.rows)
                scores = tl.where(tiles.sees(mask, query[:, None], key[None, :]), scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * S.to_base_2)
            weights, shrink = tl.exp2(scores * S.to_base_2 - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * shrink + tl.sum(weights, 1)
            weighted = (weighted[0] * shrink[:, None], weighted[1] * shrink[:, None])
            weighted = tiles.add_product(weighted, weights, tiles.load(v_block, V, is_masked), V)

    tiles.store(tiles.locate(out, first, head, tokens, OUT), weighted, 1 / total[:, None], OUT)
    tl.store(tiles.of_head(log_totals, head, tokens) + query, top + tl.log2(total))


def forward(
    device: Device, q: Array, k: Array, v: Array, mask: BlockMask, sinks: Array | None, soft_cap: float | None
) -> tuple[Array, Array]:
    """Returns the result and, for the backward pass, the base-2 logarithm of each softmax's total, by head."""
    (tokens, heads, _), value_dim = q.shape, v.shape[2]
    tiling = tiles.forward_tiling(device.card, q, v)
    out, log_totals = (
        device.empty([tokens, heads, value_dim], dtype_of(q)),
        device.empty([heads, mask.padded], "float32"),
    )
    device.launch(
        attention_forward,
        [triton.cdiv(tokens, tiling.rows) * heads, triton.cdiv(value_dim, tiling.part or value_dim)],
        *(q, k, v, sinks, out, log_totals, mask.table(tiling.rows, tiling.step), *mask.arguments),
        tokens,
        tiles.heads_at_once(k, v),
        S=tiles.Shape.of(q, v, soft_cap, tiling.rows, tiling.step, tiling.part),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out, log_totals

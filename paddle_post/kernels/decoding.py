"""Attention of one new token per row, straight from the cache's pages, with scores in float32.

The rows that share a run of tokens, and the heads that share a key, form one tile of queries, so the run is read once.
"""

import math

import triton
import triton.language as tl

from paddle_post.kernels import decoding_schedule
from paddle_post.kernels.decoding_schedule import Heads, padded, tiling
from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.soft_cap import soft_capped

_PAGE = tl.constexpr(decoding_schedule.PAGE)
_TASK_FIELDS = tl.constexpr(decoding_schedule.TASK_FIELDS)
_JOINED_AT_ONCE = 4096  # numbers
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile(starts: tl.tensor, is_real: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, is_real[:, None] & (columns < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["rows", "tasks"])
def _attend_to_pages(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    schedule: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    rows: tl.tensor,
    tasks: tl.tensor,
    scale: tl.tensor,  # times log2(e)
    soft_cap: tl.tensor,  # likewise
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,  # VALUE_DIM for a latent cache, and otherwise 0
    BLOCK_HEADS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    GROUP_BLOCKS: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    head_block = tl.program_id(0) % (KV_HEADS * GROUP_BLOCKS)
    task = schedule + 2 * rows + 1 + tl.program_id(0) // (KV_HEADS * GROUP_BLOCKS) * _TASK_FIELDS
    first_row, readers, first_position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    length, first_page, first_part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    if length > 0:
        pages = schedule + 2 * rows + 1 + tasks * _TASK_FIELDS + first_page
        kv_head, query = head_block // GROUP_BLOCKS, tl.arange(0, BLOCK_QUERIES)
        row, member = first_row + query // BLOCK_HEADS, head_block % GROUP_BLOCKS * BLOCK_HEADS + query % BLOCK_HEADS
        is_query, head = (query // BLOCK_HEADS < readers) & (member < GROUP), kv_head * GROUP + member
        first_seen = tl.load(schedule + row, is_query, other=0) - first_position
        part = (tl.load(schedule + rows + row, is_query, other=0) + first_part).to(tl.int64) * HEADS + head
        query_starts = q + (row * HEADS + head) * (LATENT_DIM + KEY_DIM)
        for_keys = _tile(query_starts + LATENT_DIM, is_query, KEY_DIM, BLOCK_KEY_DIM)
        if LATENT_DIM:
            for_latents = _tile(query_starts, is_query, VALUE_DIM, BLOCK_VALUE_DIM)

        top, total = tl.full([BLOCK_QUERIES], -1e30, tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
        mixed = tl.zeros([BLOCK_QUERIES, BLOCK_VALUE_DIM], tl.float32)
        for start in range(0, length, BLOCK_KEYS):
            key = start + tl.arange(0, BLOCK_KEYS)
            is_key = key < length
            page = tl.load(pages + key // _PAGE, is_key, other=0)
            place = (page * _PAGE + key % _PAGE).to(tl.int64) * KV_HEADS + kv_head
            k = _tile(keys + place * KEY_DIM, is_key, KEY_DIM, BLOCK_KEY_DIM)
            v = _tile(values + place * VALUE_DIM, is_key, VALUE_DIM, BLOCK_VALUE_DIM)
            scores = tl.dot(for_keys, tl.trans(k), input_precision="tf32x3")
            if LATENT_DIM:
                scores = tl.dot(for_latents, tl.trans(v), scores, input_precision="tf32x3")
            scores *= scale
            if soft_cap is not None:
                scores = soft_capped(scores, soft_cap)
            scores = tl.where(is_key[None, :] & (key[None, :] >= first_seen[:, None]), scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="tf32x3")

        # A row whose window has passed these tokens gets a total of 0, and so no share of the joined result.
        columns = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
        mixed *= 1 / tl.maximum(total, 1e-30)[:, None]
        tl.store(parts + part[:, None] * VALUE_DIM + columns, mixed, is_query[:, None] & (columns < VALUE_DIM))
        tl.store(log_totals + part, top + tl.log2(total), is_query)


@triton.jit(do_not_specialize=["rows"])
def _join_parts(
    parts: tl.tensor,
    log_totals: tl.tensor,
    schedule: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    first, end, columns = tl.load(schedule + rows + row), tl.load(schedule + rows + row + 1), tl.arange(0, BLOCK_DIM)
    top, total = tl.full([BLOCK_HEADS], -1e30, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head, head < HEADS, other=0.0) * _LOG2_E, total + 1
    mixed = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[None, :]
        place, is_part = part.to(tl.int64) * HEADS + head[:, None], (part < end) & (head[:, None] < HEADS)
        logs = tl.load(log_totals + place, is_part, other=-float("inf"))
        is_number = is_part[:, :, None] & (columns < DIM)[None, None, :]
        numbers = tl.load(parts + place[:, :, None] * DIM + columns[None, None, :], is_number, other=0.0)
        new_top = tl.maximum(top, tl.max(logs, 1))
        weights, shrink = tl.exp2(logs - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + tl.sum(numbers * weights[:, :, None], 1)
    targets = out + (row * HEADS + head[:, None]) * DIM + columns[None, :]
    mixed /= tl.maximum(total, 1e-30)[:, None]
    tl.store(targets, mixed.to(out.dtype.element_ty), (head[:, None] < HEADS) & (columns[None, :] < DIM))


def attend(
    device: Device,
    q: Array,
    keys: Array,
    values: Array,
    schedule: Array,
    scale: float,
    sinks: Array | None = None,
    soft_cap: float | None = None,
) -> Array:
    """`q` is [rows, heads, dim] and the pools are [slots, heads, dim]. Rows of padding give zeros."""
    (rows, heads, query_dim), (_, kv_heads, key_dim), value_dim = q.shape, keys.shape, values.shape[2]
    tiles = tiling(device.card, Heads(heads, kv_heads, key_dim, value_dim, query_dim > key_dim, dtype_of(q)))
    parts = device.empty([tiles.parts(rows), heads, value_dim], "float32")
    log_totals, out = device.empty(parts.shape[:2], "float32"), device.empty([rows, heads, value_dim], dtype_of(q))
    device.launch(
        _attend_to_pages,
        [tiles.tasks(rows) * tiles.head_blocks],
        *(q, keys, values, schedule, parts, log_totals, rows, tiles.tasks(rows), scale * _LOG2_E.value),
        soft_cap=soft_cap and soft_cap * _LOG2_E.value,
        HEADS=heads,
        KV_HEADS=kv_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        LATENT_DIM=query_dim - key_dim,
        BLOCK_HEADS=tiles.heads,
        BLOCK_QUERIES=tiles.queries,
        BLOCK_KEYS=tiles.keys,
        BLOCK_KEY_DIM=padded(key_dim),
        BLOCK_VALUE_DIM=padded(value_dim),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    # Few rows have many parts each, and many rows have few.
    block_parts = min(32 if rows <= 16 else 4, _JOINED_AT_ONCE // padded(value_dim))
    block_heads = _JOINED_AT_ONCE // padded(value_dim) // block_parts
    device.launch(
        _join_parts,
        [rows, triton.cdiv(heads, block_heads)],
        *(parts, log_totals, schedule, sinks, out, rows),
        HEADS=heads,
        DIM=value_dim,
        BLOCK_HEADS=block_heads,
        BLOCK_PARTS=block_parts,
        BLOCK_DIM=padded(value_dim),
    )
    return out

"""The only sequential part of linear attention: the state at each chunk's start, and its gradient at each chunk's end.

A program takes some of a head's values through one segment of the forest, and a launch takes one level of segments. The
state is held transposed, so that it is the left side of every product and never leaves the registers.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.scan_layout import ForestSegments, Pieces
from paddle_post.kernels.scan_tiles import (
    FACTORS,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    RATE,
    ScanSizes,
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

_ENTRY = tl.constexpr(7)  # the numbers that describe a segment


class Prepared(NamedTuple):
    """What each chunk computes without a state."""

    factors: Array
    inverses: Array | None  # the delta rule's matrices from what each token would write by itself to what it writes


def _schedule(segments: Pieces, chunk: int, has_initial: bool) -> np.ndarray:
    """The segments by level, the longest first, and then the lists of their children.

    A segment has its first token, its length, its first chunk, the rows of the states that it starts from and ends
    with, or -1 for none, and the places in the table where its children begin and end.
    """
    lengths, parents, is_child = np.diff(segments.bounds), segments.parents, segments.parents >= 0
    chunks, order = -(-lengths // chunk), np.lexsort((-lengths, segments.levels))
    kept, rows = _kept(segments), np.full(len(lengths), -1)
    rows[kept] = np.arange(len(kept))
    sources = np.where(is_child, rows[parents.clip(0)], -1 - parents if has_initial else -1)
    counts = np.bincount(parents[is_child], minlength=len(lengths))
    lists = _ENTRY.value * len(lengths) + counts.cumsum()
    entries = [segments.bounds[:-1], lengths, chunks.cumsum() - chunks, sources, rows, lists - counts, lists]
    roots = len(lengths) - is_child.sum()
    children = np.argsort(order)[np.argsort(parents, kind="stable")[roots:]] - roots
    return np.concatenate([np.stack(entries, axis=1)[order].ravel(), children]).astype(np.int32)


def _kept(segments: Pieces) -> np.ndarray:
    """The segments whose final states are stored: those that were asked for, and then the other parents."""
    return np.concatenate([segments.ends, np.setdiff1d(segments.parents[segments.parents >= 0], segments.ends)])


def _levels(segments: Pieces) -> list[tuple[int, int]]:
    """The place in the schedule of each level's first segment, and the number of its segments."""
    counts = np.bincount(segments.levels)
    return list(zip((counts.cumsum() - counts).tolist(), counts.tolist(), strict=True))


@triton.jit
def _segment_program(schedule: tl.tensor, first_place: tl.tensor, S: tl.constexpr) -> Any:
    place, part = first_place + tl.program_id(0) // (S.heads * S.blocks), tl.program_id(0) % (S.heads * S.blocks)
    return place, schedule + place * _ENTRY, part // S.blocks, part % S.blocks


@triton.jit(do_not_specialize=["first_place"])
def scan_states(
    qkv: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    sources: tl.tensor,
    kept: tl.tensor,
    states: tl.tensor,
    writes: tl.tensor,
    schedule: tl.tensor,
    first_place: tl.tensor,
    S: tl.constexpr,
) -> None:
    _, entry, head, block = _segment_program(schedule, first_place, S)
    first, length, first_chunk = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    source, target = tl.load(entry + 3), tl.load(entry + 4)
    at, is_inside = state_tile(sources, source, head, block, False, S)
    state = tl.load(at, is_inside & (source >= 0), 0.0)
    for step in tl.range(tl.cdiv(length, S.chunk), num_stages=S.stages):
        chunk, span = first_chunk + step, (first + step * S.chunk, length - step * S.chunk)
        store(state_tile(states, chunk, head, block, True, S), state)
        scales, k = rows_of(factors, chunk, head, FACTORS, S), load(key_tile(qkv, span, head, False, S))
        written = tl.trans(load(value_tile(qkv, span, head, block, True, S))).to(tl.float32)
        if S.is_delta:
            recalled = product(state, tl.trans(k), None, S) * tl.load(row(scales, KEY_READ, S))[None, :]
            inverse = tl.load(square(rows_of(inverses, chunk, head, S.chunk, S), S))
            written = product((written - recalled) * tl.load(row(scales, RATE, S))[None, :], tl.trans(inverse), None, S)
            store(value_tile(writes, span, head, block, False, S), tl.trans(written))
        state = product(written * tl.load(row(scales, KEY_WRITE, S))[None, :], k, state * whole_decay(scales, S), S)
    if target >= 0:
        store(state_tile(kept, target, head, block, False, S), state)


@triton.jit(do_not_specialize=["first_place", "roots"])
def scan_state_gradients(
    qkv: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tensor,
    dout: tl.tensor,
    dwrites: tl.tensor,
    dstarts: tl.tensor,
    dstates: tl.tensor,
    schedule: tl.tensor,
    first_place: tl.tensor,
    roots: tl.tensor,
    S: tl.constexpr,
) -> None:
    place, entry, head, block = _segment_program(schedule, first_place, S)
    first, length, first_chunk = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    dstate = tl.zeros((S.values, S.keys), tl.float32)
    for child in range(tl.load(entry + 5), tl.load(entry + 6)):
        dstate += load(state_tile(dstarts, tl.load(schedule + child), head, block, True, S))
    chunks = tl.cdiv(length, S.chunk)
    for done in tl.range(chunks, num_stages=S.stages):
        step = chunks - 1 - done
        chunk, span = first_chunk + step, (first + step * S.chunk, length - step * S.chunk)
        store(state_tile(dstates, chunk, head, block, True, S), dstate)
        scales = rows_of(factors, chunk, head, FACTORS, S)
        if S.is_delta:
            k, tile = load(key_tile(qkv, span, head, False, S)), value_tile(dwrites, span, head, block, False, S)
            dwritten = product(dstate, tl.trans(k), None, S) * tl.load(row(scales, KEY_WRITE, S))[None, :]
            inverse = tl.load(square(rows_of(inverses, chunk, head, S.chunk, S), S))
            dwritten = product(dwritten + tl.trans(load(tile)).to(tl.float32), inverse, None, S)
            store(tile, tl.trans(dwritten))
            dwritten *= -(tl.load(row(scales, RATE, S)) * tl.load(row(scales, KEY_READ, S)))[None, :]
            dstate = product(dwritten, k, dstate * whole_decay(scales, S), S)
        else:
            dstate *= whole_decay(scales, S)
        upstream = tl.trans(load(value_tile(dout, span, head, block, False, S))).to(tl.float32)
        q = load(key_tile(qkv, span, head, True, S))
        dstate = product(upstream * tl.load(row(scales, QUERY_READ, S))[None, :], q, dstate, S)
    if place >= roots:
        store(state_tile(dstarts, place - roots, head, block, True, S), dstate)


def _uploaded(forest: ForestSegments, chunk: int, has_initial: bool) -> Array:
    return forest.table(("schedule", chunk, has_initial), lambda: _schedule(forest.segments, chunk, has_initial))


def forward(
    device: Device, sizes: ScanSizes, forest: ForestSegments, qkv: Array, prepared: Prepared, initial: Array | None
) -> tuple[Array, Array, Array | None]:
    """The chunks' starting states, the tokens' writes, and any final states. Mamba 2's writes are in `qkv`."""
    heads, key_dim, value_dim = sizes.heads, sizes.key_dim, sizes.value_dim
    states = device.empty([prepared.factors.shape[0], heads, value_dim, key_dim], sizes.dtype)
    writes = device.empty([forest.tokens, heads * value_dim], sizes.dtype) if sizes.is_delta else qkv
    kept = device.empty([max(len(_kept(forest.segments)), 1), heads, key_dim, value_dim], "float32")
    schedule, tiled = _uploaded(forest, sizes.chunk, initial is not None), sizes.tiled("states", device.card)
    for first, count in _levels(forest.segments):
        arrays = (qkv, *prepared, kept if first or initial is None else initial, kept, states, writes)
        tiled.launch(device, scan_states, [count * heads * tiled.blocks], *arrays, schedule, first)
    return states, writes, device.rows(kept, 0, len(forest.ends)) if len(forest.ends) else None


def backward(
    device: Device,
    sizes: ScanSizes,
    forest: ForestSegments,
    qkv: Array,
    prepared: Prepared,
    dout: Array,
    dwrites: Array | None,
) -> Array:
    """The gradients of the chunks' final states.

    The delta rule's `dwrites` comes with the part of the writes' gradient that stays inside a chunk. It is overwritten
    with the gradient of what each token would write by itself, which is `rate * (value - key state)` for the state
    at the chunk's start.
    """
    shape, levels = (sizes.heads, sizes.value_dim, sizes.key_dim), _levels(forest.segments)
    roots, tiled = levels[0][1], sizes.tiled("state gradients", device.card)
    dstates = device.empty([prepared.factors.shape[0], *shape], sizes.dtype)
    dstarts = device.empty([max(sum(levels[-1]) - roots, 1), *shape], "float32")
    arrays = (qkv, *prepared, dout, dwrites, dstarts, dstates, _uploaded(forest, sizes.chunk, False))
    for first, count in reversed(levels):
        tiled.launch(device, scan_state_gradients, [count * sizes.heads * tiled.blocks], *arrays, first, roots)
    return dstates

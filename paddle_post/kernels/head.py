"""The language-model head: log-probs, entropies and gradients, for one block of tokens at a time.

cuBLAS makes a block's logits, and one kernel reads them for the softmax and then overwrites them with their gradient.
Where a row of logits is in several parts, such as one on each tensor rank, that kernel is split in two, and the parts'
summaries are merged in between.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of, itemsize
from paddle_post.kernels.head_blocks import BLOCK_BYTES, ROW_MULTIPLE
from paddle_post.kernels.soft_cap import soft_capped

_ALIGNMENT = 8  # of a 16-bit matrix's rows, for the tensor cores
_TILE, _WARPS = 4096, 8
_LOWEST = tl.constexpr(-1e30)  # stands for minus infinity, which would turn differences into NaN


class Head(NamedTuple):
    """This rank's part of the vocabulary."""

    weight: Array  # [rows, width]; every rank has equally many rows
    ids: range  # the tokens of its first rows; any further rows are padding
    gather: Callable[[Array], Array] | None = None  # joins all ranks' arrays along the first axis
    block_rows: int | None = None  # the tokens in a block, if not as many as fit in `BLOCK_BYTES`
    soft_cap: float | None = None  # of the logits


class HeadScores(NamedTuple):
    """Each field has one float32 number for each token."""

    logps: Array
    entropies: Array
    hits: Array  # 1 where no other token's logit exceeds the target's, else 0
    log_totals: Array  # the log of the softmax's denominator


class Gradients(NamedTuple):
    logps: Array  # given, in float32
    hidden: Array  # overwritten; on tensor ranks it is this rank's term of a sum
    weight: Array | None  # added to, in float32


def forward(
    device: Device, head: Head, hidden: Array, targets: Array, gradients: Gradients | None = None
) -> tuple[HeadScores, list[Array]]:
    """With `gradients` this also runs the backward pass. Otherwise it keeps the last block's logits for that."""
    scores, kept = HeadScores(*(device.empty(targets.shape, "float32") for _ in HeadScores._fields)), list[Array]()
    for block in _blocks(device, head, hidden, targets):
        kept.clear()  # first, so that two blocks are never held at once
        kept += block.logits()
        block.score(kept, HeadScores(*map(block.rows, scores)), gradients)
        if gradients is not None:
            block.multiply_back(kept, gradients)
            kept.clear()
    return scores, kept


def backward(
    device: Device,
    head: Head,
    hidden: Array,
    targets: Array,
    log_totals: Array,
    kept: list[Array],
    gradients: Gradients,
) -> None:
    """Recomputes the logits of all blocks but the last, and empties `kept`."""
    for block in reversed(_blocks(device, head, hidden, targets)):
        kept += [] if kept else block.logits()
        block.differentiate(kept, block.rows(log_totals), block.rows(gradients.logps))
        block.multiply_back(kept, gradients)
        kept.clear()


def _blocks(device: Device, head: Head, hidden: Array, targets: Array) -> list["_Block"]:
    """Splits the tokens into blocks. The last is a full one, since `backward` gets its logits for free."""
    tokens, row_bytes = hidden.shape[0], head.weight.shape[0] * itemsize(dtype_of(hidden))
    size = head.block_rows or max(BLOCK_BYTES // row_bytes // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    ends = sorted({0, *range(tokens, 0, -size)})
    return [_Block(device, head, hidden, targets, *pair) for pair in pairwise(ends)]


class _Block:
    """A block of tokens. The last few rows of an odd vocabulary form a separate part, to keep the rest aligned."""

    def __init__(self, device: Device, head: Head, hidden: Array, targets: Array, start: int, stop: int) -> None:
        self._device, self._head, self._start, self._stop = device, head, start, stop
        self._hidden, self._targets, size = self.rows(hidden), self.rows(targets), head.weight.shape[0]
        self._parts = list(pairwise(sorted({0, size - size % _ALIGNMENT, size})))

    def rows(self, x: Array) -> Array:
        return self._device.rows(x, self._start, self._stop)

    def logits(self) -> list[Array]:
        return [self._device.matmul(self._hidden, weight, True) for weight in self._of_parts(self._head.weight)]

    def score(self, logits: list[Array], scores: HeadScores, gradients: Gradients | None) -> None:
        """With `gradients`, the logits are overwritten with their gradient."""
        device, gather, count = self._device, self._head.gather, self._stop - self._start
        dlogps = None if gradients is None else self.rows(gradients.logps)
        is_whole = gather is None and len(logits) == 1
        summaries = device.empty([len(logits), count, 4], "float32")
        for part, block in enumerate(logits):
            summary = device.rows(summaries, part, part + 1)
            self._launch(_head_softmax, part, block, summary, dlogps if is_whole else None)
        summaries = summaries if gather is None else gather(summaries)
        grid = [triton.cdiv(count, ROW_MULTIPLE)]
        device.launch(_head_scores, grid, summaries, *scores, count, PARTS=summaries.shape[0], ROWS=ROW_MULTIPLE)
        if dlogps is not None and not is_whole:
            self.differentiate(logits, scores.log_totals, dlogps)

    def differentiate(self, logits: list[Array], log_totals: Array, dlogps: Array) -> None:
        for part, block in enumerate(logits):
            self._launch(_head_gradient, part, block, log_totals, dlogps)

    def multiply_back(self, dlogits: list[Array], gradients: Gradients) -> None:
        device = self._device
        first, *others = map(device.matmul, dlogits, self._of_parts(self._head.weight))
        size, second = first.shape[0] * first.shape[1], others[0] if others else None
        grid = [triton.cdiv(size, _TILE)]
        device.launch(_head_sum, grid, first, second, self.rows(gradients.hidden), size, _TILE, num_warps=_WARPS)
        if gradients.weight is not None:
            for total, block in zip(self._of_parts(gradients.weight), dlogits, strict=True):
                device.add_product(total, block, self._hidden)

    def _of_parts(self, matrix: Array) -> list[Array]:
        return [matrix] if len(self._parts) == 1 else [self._device.rows(matrix, *part) for part in self._parts]

    def _launch(self, kernel: Any, part: int, logits: Array, *arrays: Array | None) -> None:
        (count, width), ids = logits.shape, self._head.ids[slice(*self._parts[part])]
        columns = min(max(triton.next_power_of_2(width), 32), _TILE)
        rows = _TILE // columns
        sizes = {"WIDTH": width, "REAL": len(ids), "ROWS": rows, "COLUMNS": columns, "num_warps": _WARPS}
        self._device.launch(
            kernel,
            [triton.cdiv(count, rows)],
            logits,
            self._targets,
            *arrays,
            count,
            ids.start,
            self._head.soft_cap,
            **sizes,
        )


@triton.jit
def _logit(product: tl.tensor, soft_cap: tl.tensor) -> tl.tensor:
    return product.to(tl.float32) if soft_cap is None else soft_capped(product.to(tl.float32), soft_cap)


@triton.jit(do_not_specialize=["count", "first_id"])
def _head_softmax(
    logits: tl.tensor,
    targets: tl.tensor,
    summaries: tl.tensor,
    dlogps: tl.tensor,
    count: tl.tensor,
    first_id: tl.tensor,
    soft_cap: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's summary: its largest logit m, the sums of e^(z - m) and of (z - m) e^(z - m), and the target's logit."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, starts = rows < count, logits + rows.to(tl.int64) * WIDTH
    places = tl.load(targets + rows, is_row, -1) - first_id
    picked = tl.load(starts + places, is_row & (places >= 0) & (places < REAL), 0)

    top = tl.full([ROWS], _LOWEST, tl.float32)
    totals, moments = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=3):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        z = tl.load(starts[:, None] + columns, is_row[:, None] & (columns < WIDTH), 0)
        z = tl.where(columns < REAL, _logit(z, soft_cap), _LOWEST)
        higher = tl.maximum(top, tl.max(z, 1))
        drop, shifted = (top - higher)[:, None], z - higher[:, None]
        shrink, terms = tl.exp(drop), tl.exp(shifted)
        moments = (moments + drop * totals) * shrink + shifted * terms
        totals, top = totals * shrink + terms, higher
    total = tl.sum(totals, 1)
    tl.store(summaries + 4 * rows, top, is_row)
    tl.store(summaries + 4 * rows + 1, total, is_row)
    tl.store(summaries + 4 * rows + 2, tl.sum(moments, 1), is_row)
    tl.store(summaries + 4 * rows + 3, _logit(picked, soft_cap), is_row)
    if dlogps is not None:
        tl.debug_barrier()  # another thread may overwrite the logit that this one picked
        factors = tl.load(dlogps + rows, is_row, 0)
        _overwrite(starts, is_row, places, top + tl.log(total), factors, soft_cap, WIDTH, REAL, COLUMNS)


@triton.jit(do_not_specialize=["count", "first_id"])
def _head_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    log_totals: tl.tensor,
    dlogps: tl.tensor,
    count: tl.tensor,
    first_id: tl.tensor,
    soft_cap: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, starts = rows < count, logits + rows.to(tl.int64) * WIDTH
    places = tl.load(targets + rows, is_row, -1) - first_id
    shifts, factors = tl.load(log_totals + rows, is_row, 0), tl.load(dlogps + rows, is_row, 0)
    _overwrite(starts, is_row, places, shifts, factors, soft_cap, WIDTH, REAL, COLUMNS)


@triton.jit
def _overwrite(
    starts: tl.tensor,
    is_row: tl.tensor,
    places: tl.tensor,
    log_totals: tl.tensor,
    factors: tl.tensor,
    soft_cap: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Logits become factor * (is the target - probability), from the row's end, which is still in the L2 cache."""
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for tile in tl.range(0, TILES, num_stages=3):
        columns = (TILES - 1 - tile) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        at, is_inside = starts[:, None] + columns, is_row[:, None] & (columns < WIDTH)
        z = _logit(tl.load(at, is_inside, 0), soft_cap)
        probabilities = tl.exp(z - log_totals[:, None])
        gradient = (tl.where(columns == places[:, None], 1.0, 0.0) - probabilities) * factors[:, None]
        if soft_cap is not None:
            gradient *= 1 - z * z * (1 / (soft_cap * soft_cap))
        gradient = tl.where(columns < REAL, gradient, 0.0)
        tl.store(at, gradient.to(at.dtype.element_ty), is_inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["count"])
def _head_scores(
    summaries: tl.tensor,
    logps: tl.tensor,
    entropies: tl.tensor,
    hits: tl.tensor,
    log_totals: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merges the parts' summaries, in the same order on every rank."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row, top = rows < count, tl.full([ROWS], _LOWEST, tl.float32)
    total, moment, picked = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    for part in range(PARTS):
        top = tl.maximum(top, tl.load(summaries + 4 * (part * count + rows), is_row, 0))
    for part in range(PARTS):
        at = summaries + 4 * (part * count + rows)
        drop, part_total = tl.load(at, is_row, 0) - top, tl.load(at + 1, is_row, 1)
        total += part_total * tl.exp(drop)
        moment += (tl.load(at + 2, is_row, 0) + drop * part_total) * tl.exp(drop)
        picked += tl.load(at + 3, is_row, 0)
    tl.store(logps + rows, picked - top - tl.log(total), is_row)
    tl.store(entropies + rows, tl.log(total) - moment / total, is_row)
    tl.store(hits + rows, tl.where(picked >= top, 1.0, 0.0), is_row)
    tl.store(log_totals + rows, top + tl.log(total), is_row)


@triton.jit
def _head_sum(first: tl.tensor, second: tl.tensor, total: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(first + places, places < size).to(tl.float32)
    if second is not None:
        values += tl.load(second + places, places < size).to(tl.float32)
    tl.store(total + places, values.to(total.dtype.element_ty), places < size)

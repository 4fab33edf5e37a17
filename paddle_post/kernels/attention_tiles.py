"""How forest attention cuts its arrays into tiles, and the steps that its forward and backward kernels share.

A tile is a pair of matrices: a head's first columns, and the rest. So a head of 192 is 128 and 64, with no padding.
A head that is too wide for shared memory is streamed: its products are summed over a few columns at a time, and each
program writes one part of the result's columns.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels.attention_blocks import PADDING
from paddle_post.kernels.device import Array, Card, dtype_of, itemsize

_PADDING = tl.constexpr(PADDING)
_CACHED_BYTES = 24 << 20  # of keys and values, which the programs that run together should find in the L2 cache


class ForestTiling(NamedTuple):
    rows: int  # the tokens whose results a program writes
    step: int  # the tokens that it visits at a time
    warps: int
    stages: int
    apart: bool = False  # keys' and values' gradients get separate programs, which halves their registers
    part: int = 0  # where heads are streamed, the columns that a program writes


# The forward and the backward tiling, by the widest head that they serve. On Hopper it takes three stages for a tile's
# loads to overlap a whole visit.
_Tilings = dict[float, tuple[ForestTiling, ForestTiling]]
_HOPPER: _Tilings = {
    64: (ForestTiling(128, 64, 4, 3), ForestTiling(64, 64, 4, 3)),
    128: (ForestTiling(64, 64, 4, 3), ForestTiling(64, 32, 4, 3)),
    192: (ForestTiling(128, 64, 8, 3), ForestTiling(128, 32, 8, 3)),
    256: (ForestTiling(128, 32, 8, 3), ForestTiling(128, 32, 8, 3, apart=True)),
    math.inf: (ForestTiling(128, 32, 8, 3, part=256), ForestTiling(128, 16, 8, 3, apart=True, part=256)),
}
_BLACKWELL: _Tilings = _HOPPER | {
    64: (ForestTiling(128, 128, 8, 3), ForestTiling(128, 64, 8, 3)),
    128: (ForestTiling(128, 64, 8, 3), ForestTiling(128, 64, 8, 3)),
    256: (ForestTiling(128, 32, 8, 3), ForestTiling(128, 32, 8, 2, apart=True)),
}
_AMPERE: _Tilings = {
    64: (ForestTiling(128, 64, 4, 3), ForestTiling(128, 32, 8, 3)),
    128: (ForestTiling(128, 64, 8, 2), ForestTiling(64, 32, 4, 2, apart=True)),
    192: (ForestTiling(64, 32, 4, 3), ForestTiling(64, 16, 4, 2, apart=True)),
    256: (ForestTiling(64, 32, 8, 2), ForestTiling(64, 16, 4, 2, apart=True, part=256)),
    math.inf: (ForestTiling(64, 16, 4, 2, part=256), ForestTiling(64, 16, 4, 2, apart=True, part=256)),
}
_FLOAT32: _Tilings = {
    32: (ForestTiling(128, 64, 8, 2), ForestTiling(128, 64, 8, 1)),
    math.inf: (ForestTiling(64, 32, 4, 2, part=128), ForestTiling(64, 32, 4, 2, apart=True, part=128)),
}


@dataclass(frozen=True)
class TileLayout:
    """A block of rows of an array of [tokens, heads, width]."""

    heads: int
    width: int
    rows: int
    columns: int
    rest: int
    is_streamed: bool

    @classmethod
    def of(cls, heads: int, width: int, rows: int, part: int) -> "TileLayout":
        whole = max(triton.next_power_of_2(width), 16)
        rest = max(triton.next_power_of_2(max(width - whole // 2, 1)), 16)
        if part or rest >= whole // 2:
            return cls(heads, width, rows, min(whole, part or whole), 0, part > 0)
        return cls(heads, width, rows, whole // 2, rest, False)


@dataclass(frozen=True)
class Shape:
    """All that a kernel knows when it is compiled. `out` and its gradient have one layout."""

    q: TileLayout
    k: TileLayout
    v: TileLayout
    out: TileLayout
    group: int  # the query heads of a key-value head
    scale: float
    soft_cap: float  # 0 for none
    to_base_2: float  # multiplies the result of `capped`

    @classmethod
    def of(cls, q: Array, v: Array, soft_cap: float | None, queries: int, keys: int, part: int) -> "Shape":
        (_, heads, dim), (_, kv_heads, value_dim) = q.shape, v.shape
        return cls(
            q=TileLayout.of(heads, dim, queries, part),
            k=TileLayout.of(kv_heads, dim, keys, part),
            v=TileLayout.of(kv_heads, value_dim, keys, part),
            out=TileLayout.of(heads, value_dim, queries, part),
            group=heads // kv_heads,
            scale=dim**-0.5,
            soft_cap=float(soft_cap or 0),
            to_base_2=(soft_cap or dim**-0.5) * math.log2(math.e),
        )


def _tilings(card: Card, q: Array, v: Array) -> tuple[ForestTiling, ForestTiling]:
    by_width = _FLOAT32 if dtype_of(q) == "float32" else {9: _HOPPER, 10: _BLACKWELL}.get(card.capability[0], _AMPERE)
    return next(pair for width, pair in by_width.items() if max(q.shape[2], v.shape[2]) <= width)


def forward_tiling(card: Card, q: Array, v: Array) -> ForestTiling:
    return _tilings(card, q, v)[0]


def backward_tiling(card: Card, q: Array, v: Array) -> ForestTiling:
    return _tilings(card, q, v)[1]


def heads_at_once(k: Array, v: Array) -> int:
    """The key-value heads whose programs run together."""
    tokens, heads, dim = k.shape
    fitting = _CACHED_BYTES // (tokens * (dim + v.shape[2]) * itemsize(dtype_of(k)))
    return max(count for count in range(1, max(fitting, 1) + 1)[:heads] if heads % count == 0)


@triton.jit
def assignment(table: tl.tensor, program: tl.tensor, tokens: tl.tensor, at_once: tl.tensor, ROWS: tl.constexpr) -> Any:
    """A program's first token, its head, and the places in `table` that bound its two kinds of visit."""
    together = tl.cdiv(tokens, ROWS) * at_once
    entry, head = table + program % together // at_once * 4, program // together * at_once + program % at_once
    return tl.load(entry) * ROWS, head, (tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))


@triton.jit
def locate(x: tl.tensor, first: tl.tensor, head: tl.tensor, tokens: tl.tensor, L: tl.constexpr) -> Any:
    """Returns a block: where it begins in `x`, and how many rows `x` has from there on."""
    return x + (first.to(tl.int64) * L.heads + head) * L.width, tokens - first


@triton.jit
def _pointers(block: tl.tuple, start: tl.tensor, COLUMNS: tl.constexpr, L: tl.constexpr, RAGGED: tl.constexpr) -> Any:
    row, column = tl.arange(0, L.rows)[:, None], start + tl.arange(0, COLUMNS)[None, :]
    exists = tl.full((L.rows, COLUMNS), True, tl.int1)
    if RAGGED:
        exists &= row < block[1]
    if L.is_streamed or L.columns + L.rest != L.width:
        exists &= column < L.width
    return block[0] + (row * (L.heads * L.width) + column), exists


@triton.jit
def _part(L: tl.constexpr) -> Any:
    return tl.program_id(1) * L.columns if L.is_streamed else 0


@triton.jit
def load(block: tl.tuple, L: tl.constexpr, RAGGED: tl.constexpr) -> Any:
    """This program's tile of a block. Only a `RAGGED` block may pass the last token."""
    pointers, exists = _pointers(block, _part(L), L.columns, L, RAGGED)
    first = tl.load(pointers, exists, 0.0)
    rest = first  # where there is no rest, nothing reads it
    if L.rest > 0:
        pointers, exists = _pointers(block, L.columns, L.rest, L, RAGGED)
        rest = tl.load(pointers, exists, 0.0)
    return first, rest


@triton.jit
def store(block: tl.tuple, tile: tl.tuple, factor: tl.tensor, L: tl.constexpr) -> None:
    pointers, exists = _pointers(block, _part(L), L.columns, L, True)
    tl.store(pointers, tile[0] * factor, exists)
    if L.rest > 0:
        pointers, exists = _pointers(block, L.columns, L.rest, L, True)
        tl.store(pointers, tile[1] * factor, exists)


@triton.jit
def zeros(L: tl.constexpr) -> Any:
    return tl.full((L.rows, L.columns), 0, tl.float32), tl.full((L.rows, L.rest if L.rest > 0 else 1), 0, tl.float32)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> Any:
    return tl.dot(left, right, total, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def add_product(total: tl.tuple, weights: tl.tensor, tile: tl.tuple, L: tl.constexpr) -> Any:
    weights = weights.to(tile[0].dtype)
    return _dot(weights, tile[0], total[0]), _dot(weights, tile[1], total[1]) if L.rest > 0 else total[1]


@triton.jit
def products(a_block: tl.tuple, a: tl.tuple, b_block: tl.tuple, b: tl.tuple, A: tl.constexpr, B: tl.constexpr) -> Any:
    """The dot product of each row of one block with each row of another. `a` and `b` are their tiles."""
    if A.is_streamed:
        COLUMNS: tl.constexpr = 1024 // a[0].dtype.primitive_bitwidth
        total = tl.full((A.rows, B.rows), 0, tl.float32)
        # The bound always equals the width. Given a constant, the compiler would unroll the loop and spill registers.
        for start in range(0, tl.minimum(A.width, b_block[1] * A.width), COLUMNS):
            left, left_exists = _pointers(a_block, start, COLUMNS, A, True)
            right, right_exists = _pointers(b_block, start, COLUMNS, B, True)
            total = _dot(tl.load(left, left_exists, 0.0), tl.trans(tl.load(right, right_exists, 0.0)), total)
    else:
        total = _dot(a[0], tl.trans(b[0]), None)
        if A.rest > 0:
            total = _dot(a[1], tl.trans(b[1]), total)
    return total


@triton.jit
def capped(scores: tl.tensor, S: tl.constexpr) -> Any:
    """Under a soft cap a score becomes a tanh, which `to_base_2` then multiplies by the cap."""
    if S.soft_cap > 0:
        scores = 1 - 2 / (tl.exp(scores * (2 * S.scale / S.soft_cap)) + 1)
    return scores


@triton.jit
def sees(mask: tl.tuple, query: tl.tensor, key: tl.tensor) -> Any:
    """Whether each query sees each key, for a column of queries and a row of keys, or the other way round."""
    start_rows, depths, depth_limits = mask
    is_within = (key <= query) & (query < tl.load(start_rows + key))
    return is_within & (tl.load(depths + query) < tl.load(depth_limits + key))


@triton.jit
def of_head(x: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> Any:
    """Where a head's numbers begin in an array of [heads, padded tokens]."""
    return x + head.to(tl.int64) * tl.cdiv(tokens, _PADDING) * _PADDING

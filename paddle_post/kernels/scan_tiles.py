"""What the kernels of linear attention share: their sizes, and the tiles in which they read and write.

The gated delta rule and Mamba 2 are one recurrence. Each token decays a head's state, adds to it, and reads it:

    state = exp(log_decay) * state + key' write
    output = query state

In Mamba 2 a token's write is its value, and its key is scaled by its rate. In the delta rule the write is
`rate * (value - key state)`, and queries and keys are normalized. Queries and keys are multiplied just as they lie in
their rows. Their scales, like the decays, are a few factors for each token, which are applied to the products.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels.device import Card
from paddle_post.kernels.scan_layout import CHUNK, L2_EPSILON, ScanHeads
from paddle_post.kernels.sizes import KernelSizes
from paddle_post.kernels.tiles import is_below, padded

# The rows of a chunk's factors, for one head. Past the chunk's last token the rate is 0 and the decay stays.
DECAY = tl.constexpr(0)  # the base 2 logarithm of the decay since the chunk began
RATE = tl.constexpr(1)
QUERY_SCALE = tl.constexpr(2)
KEY_SCALE = tl.constexpr(3)
QUERY_READ = tl.constexpr(4)  # the query's scale times the decay since the chunk began
KEY_READ = tl.constexpr(5)  # the same for the key
KEY_WRITE = tl.constexpr(6)  # the key's scale times the decay until the chunk ends
FACTORS = tl.constexpr(7)

# A stronger decay also leaves nothing that float32 can see, but it would cost the running sum its digits.
LEAST_LOG_DECAY = tl.constexpr(-30.0)
EPSILON = tl.constexpr(L2_EPSILON)


@dataclass(frozen=True)
class ScanSizes(KernelSizes):
    heads: int
    group: int  # the heads that share a key head
    key_dim: int
    value_dim: int
    is_delta: bool
    row: int  # the width of a token's queries, keys and values together
    queries_at: int
    keys_at: int
    values_at: int
    is_wide: bool  # products and intermediate arrays are in float32, not bfloat16. A state can overflow float16
    chunk: int  # tokens
    keys: int  # a tile's columns of a key, which are all of them
    values: int = 0  # a tile's columns of a value
    blocks: int = 0  # the tiles that cover a value
    together: int = 1  # the heads that one program takes, where it shares their products of queries and keys
    stages: int = 1

    @classmethod
    def of(cls, heads: ScanHeads, dtype: str) -> "ScanSizes":
        group, keys, is_wide = heads.heads // heads.key_heads, padded(heads.key_dim), dtype != "bfloat16"
        # The tiles must fit shared memory. In float32, a chunk of 64 made an illegal access on Hopper under Triton 3.6.
        chunk = min(max((2048 if is_wide else 8192) // keys, 16), 32 if is_wide else CHUNK)
        shape = (heads.heads, group, heads.key_dim, heads.value_dim, heads.is_delta)
        return cls(*shape, sum(heads.sections), *heads.offsets, is_wide, chunk, keys)

    @property
    def dtype(self) -> str:
        return "float32" if self.is_wide else "bfloat16"

    def tiled(self, kernel: str, card: Card) -> "ScanSizes":
        tile = _tile(kernel, card, self)
        values = min(tile.values, padded(self.value_dim))
        most = 1 if self.is_delta and kernel == "pair gradients" else tile.together  # the registers hold no more
        together = max(count for count in range(1, most + 1) if self.group % count == 0)
        blocks = -(-self.value_dim // values)
        return replace(self, values=values, blocks=blocks, together=together, stages=tile.stages, warps=tile.warps)


class ScanTile(NamedTuple):
    values: int
    warps: int
    stages: int
    together: int = 1


# For the delta rule, and for Mamba 2.
_HOPPER = {
    "states": (ScanTile(64, 4, 3), ScanTile(64, 4, 2)),
    "state gradients": (ScanTile(64, 4, 2), ScanTile(64, 4, 2)),
    "outputs": (ScanTile(64, 4, 2, 2), ScanTile(64, 4, 3, 8)),
    "pair gradients": (ScanTile(64, 4, 2), ScanTile(64, 4, 3, 8)),
    "key gradients": (ScanTile(32, 4, 3), ScanTile(32, 4, 3)),
    "step": (ScanTile(32, 4, 1), ScanTile(32, 4, 1)),
}
_OTHERS = {
    "states": (ScanTile(32, 4, 2), ScanTile(32, 4, 2)),
    "state gradients": (ScanTile(32, 4, 2), ScanTile(32, 4, 2)),
    "outputs": (ScanTile(32, 4, 2, 2), ScanTile(32, 4, 2, 8)),
    "pair gradients": (ScanTile(32, 8, 2), ScanTile(32, 8, 2, 8)),
    "key gradients": (ScanTile(16, 8, 2), ScanTile(32, 8, 2)),
    "step": _HOPPER["step"],
}


def _tile(kernel: str, card: Card, sizes: ScanSizes) -> ScanTile:
    if (sizes.is_wide or sizes.keys > 128) and kernel != "step":
        return ScanTile(16, 8 if sizes.keys > 128 or kernel == "key gradients" else 4, 1)
    return (_HOPPER if card.capability == (9, 0) else _OTHERS)[kernel][not sizes.is_delta]


@triton.jit
def chunk_program(bounds: tl.tensor, PARTS: tl.constexpr) -> Any:
    """The program's chunk, its part of that chunk, and the chunk's span: its first token and their number."""
    chunk = tl.program_id(0) // PARTS
    first = tl.load(bounds + chunk)
    return chunk, tl.program_id(0) % PARTS, (first.to(tl.int64), tl.load(bounds + chunk + 1) - first)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.is_wide:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="tf32x3")
    else:
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    return total


@triton.jit
def load(tile: tl.tuple) -> tl.tensor:
    """A tile is its pointers and their mask."""
    return tl.load(tile[0], tile[1], 0.0)


@triton.jit
def store(tile: tl.tuple, values: tl.tensor) -> None:
    tl.store(tile[0], values, tile[1])


@triton.jit
def key_tile(qkv: tl.tensor, span: tl.tuple, head: tl.tensor, OF_QUERIES: tl.constexpr, S: tl.constexpr) -> Any:
    """[chunk, keys] of the keys or the queries that a head uses."""
    rows, columns = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.keys)[None, :]
    start = qkv + span[0] * S.row + (S.queries_at if OF_QUERIES else S.keys_at) + head // S.group * S.key_dim
    return start + (rows * S.row + columns), (rows < span[1]) & is_below(columns, S.key_dim, S.keys)


@triton.jit
def value_tile(
    x: tl.tensor, span: tl.tuple, head: tl.tensor, block: tl.tensor, IN_QKV: tl.constexpr, S: tl.constexpr
) -> Any:
    """[chunk, values] of an array that holds either only values, or whole rows of queries, keys and values."""
    ROW: tl.constexpr = S.row if IN_QKV else S.heads * S.value_dim
    rows, columns = tl.arange(0, S.chunk)[:, None], block * S.values + tl.arange(0, S.values)[None, :]
    start = x + span[0] * ROW + (S.values_at if IN_QKV else 0) + head * S.value_dim
    return start + (rows * ROW + columns), (rows < span[1]) & is_below(columns, S.value_dim, S.values)


@triton.jit
def state_tile(
    states: tl.tensor, index: tl.tensor, head: tl.tensor, block: tl.tensor, OF_CHUNK: tl.constexpr, S: tl.constexpr
) -> Any:
    """[values, keys] of a state. A chunk's is stored that way round, and the others as the cache has them."""
    rows, columns = block * S.values + tl.arange(0, S.values)[:, None], tl.arange(0, S.keys)[None, :]
    start = states + (tl.cast(index, tl.int64) * S.heads + head) * (S.key_dim * S.value_dim)
    places = rows * S.key_dim + columns if OF_CHUNK else rows + columns * S.value_dim
    return start + places, is_below(rows, S.value_dim, S.values) & is_below(columns, S.key_dim, S.keys)


@triton.jit
def rows_of(table: tl.tensor, chunk: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Where a head's rows begin, in an array of [chunks, heads, ROWS, chunk]."""
    return table + (tl.cast(chunk, tl.int64) * S.heads + head) * (ROWS * S.chunk)


@triton.jit
def row(rows: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return rows + index * S.chunk + tl.arange(0, S.chunk)


@triton.jit
def square(rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[chunk, chunk]: a number for each pair of a chunk's tokens."""
    return rows + tl.arange(0, S.chunk)[:, None] * S.chunk + tl.arange(0, S.chunk)[None, :]


@triton.jit
def whole_decay(factors: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.exp2(tl.load(factors + DECAY * S.chunk + S.chunk - 1))


@triton.jit
def decay_between(decay: tl.tensor, BACKWARD: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The decay from each column's token to each row's, and 0 where the row's is earlier. `BACKWARD` transposes it."""
    rows, columns = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    if BACKWARD:
        between = tl.where(rows <= columns, tl.exp2(decay[None, :] - decay[:, None]), 0.0)
    else:
        between = tl.where(rows >= columns, tl.exp2(decay[:, None] - decay[None, :]), 0.0)
    return between

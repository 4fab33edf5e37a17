"""How a recurrence's tokens and channels are laid out. The host works this out once, for all layers of a pass."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paddle_post.kernels.device import Array

CHUNK = 64  # the tokens that a scan multiplies at once; the CPU's kernel has a size of its own
L2_EPSILON = 1e-6  # added to the squared length of the delta rule's queries and keys


class ScanHeads(NamedTuple):
    """The heads of a linear attention. Each has a state of [key_dim, value_dim], and neighbours share a key head.

    A token's queries, keys and values lie in one row, in the order in which each architecture is published. For the
    delta rule that is q, k, v. For Mamba 2 it is v, k, q, which its paper calls x, B and C.
    """

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    is_delta: bool

    @property
    def sections(self) -> list[int]:
        """The widths of a row's three parts."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        return [keys, keys, values] if self.is_delta else [values, keys, keys]

    @property
    def offsets(self) -> tuple[int, int, int]:
        """The columns at which the queries, the keys and the values begin."""
        first, second, _ = self.sections
        return (0, first, first + second) if self.is_delta else (first + second, first, 0)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim


class Pieces(NamedTuple):
    """A forest cut into runs of consecutive tokens, each of which starts from one state. Parents come first."""

    bounds: np.ndarray  # piece `i` has the tokens from `bounds[i]` up to `bounds[i + 1]`
    parents: np.ndarray  # the piece whose final state it starts from, or `-1 - row` for a row of the initial states
    levels: np.ndarray  # how many pieces lie above it
    ends: np.ndarray  # for each final state that is wanted, the piece that ends with it


class ForestSegments:
    """Token `i` continues from the state after token `parents[i]`, which comes before it.

    Where `parents[i]` is negative, it continues from row `-1 - parents[i]` of the initial states, or from zeros if the
    pass has none. The states after the distinct tokens `ends` are wanted. All arrays are int32.
    """

    def __init__(self, parents: np.ndarray, ends: np.ndarray, upload: Callable[[np.ndarray], Array]) -> None:
        self.parents, self.ends, self.tokens, self._upload = parents, ends, len(parents), upload
        self._chunks: dict[int, Pieces] = {}
        self._windows: dict[int, np.ndarray] = {}
        self._tables: dict[object, Array] = {}

    @cached_property
    def segments(self) -> Pieces:
        """The longest pieces: each stops only at a fork, at a leaf or at one of `ends`."""
        return self.chunks(self.tokens)

    def chunks(self, size: int) -> Pieces:
        """The segments, each cut after every `size` of its tokens."""
        if size not in self._chunks:
            tokens = np.arange(self.tokens)
            jumps = (self.parents != tokens - 1) | (self.parents < 0)
            begins = np.append(jumps, True)
            begins[self.parents[jumps & (self.parents >= 0)] + 1] = begins[self.ends + 1] = True
            begins[:-1] |= (tokens - np.maximum.accumulate(tokens * begins[:-1])) % size == 0
            bounds, piece_of = np.flatnonzero(begins), begins.cumsum() - 1
            before = self.parents[bounds[:-1]]
            parents, levels = np.where(before < 0, before, piece_of[before.clip(0)]), list[int]()
            for parent in parents.tolist():
                levels.append(0 if parent < 0 else levels[parent] + 1)
            self._chunks[size] = Pieces(
                *(np.array(x, np.int32) for x in (bounds, parents, levels, piece_of[self.ends]))
            )
        return self._chunks[size]

    def windows(self, taps: int) -> np.ndarray:
        """[tokens, taps]: what a convolution reads for each token, which is its ancestors and then the token itself.

        Numbers from `tokens` on count through the initial states, of which each is `taps - 1` inputs, oldest first.
        """
        if taps not in self._windows:
            columns = [np.arange(self.tokens)]
            before = np.where(self.parents < 0, self.tokens - self.parents * (taps - 1) - 1, self.parents)
            for _ in range(taps - 1):
                later = columns[0]
                columns.insert(0, np.where(later < self.tokens, before[later.clip(0, self.tokens - 1)], later - 1))
            self._windows[taps] = np.stack(columns, axis=1).astype(np.int32)
        return self._windows[taps]

    def table(self, key: object, make: Callable[[], np.ndarray]) -> Array:
        """An array on the device, which is made and uploaded once for each `key`."""
        if key not in self._tables:
            self._tables[key] = self._upload(make())
        return self._tables[key]

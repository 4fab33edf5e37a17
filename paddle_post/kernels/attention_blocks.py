"""The blocks of a forest's mask that attention must visit. The host lists them once, for all layers of a pass."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from paddle_post.kernels.device import Array

PADDING = 128  # per-token arrays are padded to the largest tile, so that they are read without masks


class BlockMask:
    """Query `i` sees key `j` when `j <= i < start_rows[j]` and `depths[i] - depths[j] < window`.

    Where only some `queries` are wanted, the others may get a wrong but finite result, whose gradient must be zero.
    """

    def __init__(
        self,
        start_rows: np.ndarray,
        depths: np.ndarray,
        window: int | None,
        upload: Callable[[np.ndarray], Array],
        queries: np.ndarray | None = None,
    ) -> None:
        self._queries = queries
        self._upload, self._start_rows, self._depths = upload, start_rows, depths
        self.tokens = len(start_rows)
        self.padded = self.tokens + -self.tokens % PADDING
        self.window = min(window or self.tokens, self.tokens)
        self._tables: dict[tuple[int, int, bool], Array] = {}

    @cached_property
    def arguments(self) -> tuple[Array, ...]:
        """The start rows, the depths, and the first depth that is too deep to see each key."""
        start_rows, depths = (np.pad(x, (0, self.padded - self.tokens)) for x in (self._start_rows, self._depths))
        return tuple(self._upload(x.astype(np.int32)) for x in (start_rows, depths, depths + self.window))

    def table(self, queries: int, keys: int, by_keys: bool = False) -> Array:
        """For each block of queries, the blocks of keys that it visits. With `by_keys` it is the other way round.

        The table opens with four numbers for each block, the busiest first: its index, and the places in the table
        where its visits begin, where those that need no mask end, and where they all end. It closes with a spare
        number, since the kernels read one visit ahead.
        """
        if (shape := (queries, keys, by_keys)) not in self._tables:
            visited, unmasked = self.blocks(queries, keys)
            self._tables[shape] = self._upload(_table(visited.T, unmasked.T) if by_keys else _table(visited, unmasked))
        return self._tables[shape]

    def blocks(self, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """[block of queries, block of keys]: whether any query may see a key, and whether all of them see all keys."""
        first_query = np.arange(0, self.tokens, queries, dtype=np.int32)[:, None]
        first_key = np.arange(0, self.tokens, keys, dtype=np.int32)
        earliest_end, latest_end = (join.reduceat(self._start_rows, first_key) for join in (np.minimum, np.maximum))
        visited = (first_key < first_query + queries) & (latest_end > first_query)
        unmasked = (first_key + keys <= first_query) & (earliest_end >= first_query + queries)
        if self.window < self.tokens:
            depths = np.pad(self._depths, (0, -self.tokens % queries), "edge").reshape(-1, queries)
            # Later blocks see only the keys whose subtrees leave their block, and only up to those subtrees' end. So a
            # block that holds the end of one tree and the start of the next does not widen the window.
            leaves_block = self._start_rows > (first_key + keys).repeat(keys)[: self.tokens]
            deepest_key = np.maximum.reduceat(self._depths * leaves_block, first_key)
            last_query = (latest_end - 1 - first_query).clip(0, queries - 1)
            shallowest_query = np.take_along_axis(np.minimum.accumulate(depths, axis=1), last_query, axis=1)
            visited &= (shallowest_query - deepest_key < self.window) | (first_key + keys > first_query)
            unmasked &= depths.max(axis=1, keepdims=True) - np.minimum.reduceat(self._depths, first_key) < self.window
        if self._queries is not None:
            # The forward and the backward pass have tiles of different sizes, and must skip the same pairs.
            is_wanted = np.isin(first_query // PADDING, self._queries // PADDING)
            visited &= is_wanted | (first_key // PADDING == first_query // PADDING)
        return visited, unmasked & visited


def _table(visited: np.ndarray, unmasked: np.ndarray) -> np.ndarray:
    blocks, others = visited.shape
    order = np.argsort(-visited.sum(axis=1), kind="stable")
    kinds = np.stack([unmasked[order], (visited & ~unmasked)[order]], axis=1)
    ends = 4 * blocks + kinds.sum(axis=2).cumsum().reshape(blocks, 2)
    header = np.column_stack([order, np.append(4 * blocks, ends[:-1, 1]), ends])
    return np.concatenate([header.ravel(), np.flatnonzero(kinds) % others, [0]]).astype(np.int32)

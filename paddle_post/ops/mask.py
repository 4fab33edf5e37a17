"""Which keys each query of a forest sees, in the forms that the attention kernels read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.kernels.attention_blocks import BlockMask
from paddle_post.packing.trie import Ints


def places_among(rows: Ints, tokens: int) -> Ints:
    """Each token's place among `rows`. The other tokens get any place, and spread evenly over them."""
    places = np.arange(tokens, dtype=np.int32) % max(len(rows), 1)
    places[rows] = np.arange(len(rows))
    return places


@dataclass(frozen=True, eq=False)
class ForestMask:
    """Query `i` sees key `j` when `j <= i < start_rows[j]` and `j` is less than `window` levels above `i`.

    All the layers of a pass that have one window share a mask, so each form of it is computed and uploaded once.
    """

    start_rows: Ints
    window: int | None = None
    to_device: Callable[[np.ndarray], Tensor] = paddle.to_tensor
    queries: Ints | None = None  # the tokens that have a query, in order, where those are not all

    @cached_property
    def depths(self) -> Ints:
        """A token's ancestors are the tokens before it whose subtrees have not ended."""
        tokens = len(self.start_rows)
        ended = np.bincount(self.start_rows, minlength=tokens)[:tokens].cumsum()
        return (np.arange(tokens) - ended).astype(np.int32)

    @cached_property
    def query_rows(self) -> Ints:
        return np.arange(len(self.start_rows), dtype=np.int32) if self.queries is None else self.queries

    @cached_property
    def query_depths(self) -> Ints:
        return self.depths[self.query_rows]

    @cached_property
    def query_ranges(self) -> tuple[Ints, ...]:
        """The first query in each key's subtree, and the first after it."""
        bounds = np.arange(len(self.start_rows)), self.start_rows
        return tuple(np.searchsorted(self.query_rows, rows).astype(np.int32) for rows in bounds)

    @cached_property
    def device_query_rows(self) -> Tensor:
        return self.to_device(self.query_rows)

    @cached_property
    def device_query_places(self) -> Tensor:
        return self.to_device(places_among(self.query_rows, len(self.start_rows)))

    @cached_property
    def is_windowed(self) -> bool:
        """Whether the window hides any ancestor."""
        return self.window is not None and bool(self.depths.max() >= self.window)

    @cached_property
    def device_start_rows(self) -> Tensor:
        return self.to_device(self.start_rows)

    @cached_property
    def device_depths(self) -> Tensor:
        return self.to_device(self.depths)

    @cached_property
    def blocks(self) -> BlockMask:
        return BlockMask(self.start_rows, self.depths, self.window, self.to_device, self.queries)

    @cached_property
    def square(self) -> Tensor:
        return self.dense(range(len(self.query_rows)))

    def dense(self, queries: range) -> Tensor:
        """[query, key], for the keys that those queries can see: 0 where one sees the key, else minus infinity."""
        end = int(self.query_rows[queries.stop]) if queries.stop < len(self.query_rows) else len(self.start_rows)
        chosen = self.device_query_rows[queries.start : queries.stop : queries.step].contiguous()
        keys, rows = paddle.arange(end, dtype="int32"), chosen.unsqueeze(1)
        sees = paddle.logical_and(keys <= rows, rows < self.device_start_rows[:end])
        if self.is_windowed:
            distances = paddle.gather(self.device_depths, chosen).unsqueeze(1) - self.device_depths[:end]
            sees = paddle.logical_and(sees, distances < self.window)
        return sees.astype("float32").log()

"""The keys and values of the replies being written, in pages. What several rows start with is held, and read, once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.inference.prefill import Prefilled
from paddle_post.models.context import Context, table_rows
from paddle_post.ops.paged import PAGE, Segments
from paddle_post.packing.trie import Ints
from paddle_post.parallel.decoding import Decoding

_GROWTH = 1.5


@dataclass(eq=False)
class Segment:
    """A run of tokens that follows its `parent`'s."""

    parent: "Segment | None"
    first_position: int
    length: int = 0
    pages: list[int] = field(default_factory=list)
    users: int = 1  # whoever made it, and the segments that follow it

    @property
    def end(self) -> int:
        return self.first_position + self.length

    def path(self) -> list["Segment"]:
        """From itself back to the first."""
        return [self, *(self.parent.path() if self.parent else ())]


class KeyValueCache:
    def __init__(self, model: Decoding) -> None:
        config = model.config
        self._config, self._forward, attention = config, model.forward, config.spec.attention
        self._slot_shape = [attention.kv_heads // config.tensor_parallel.degree, attention.head_dim]
        self._dtype = ops.cache_dtype(config.precision)
        layers = (layer.attention.index for chunk in model.chunks for layer in chunk.layers)
        self._pools: dict[int, list[Tensor]] = {layer: [] for layer in layers}  # its keys, then its values
        self._free: list[int] = []
        self.pages = 0

    def open(self, parent: Segment | None) -> Segment:
        """An empty one, to `release` when it is done with."""
        if parent:
            parent.users += 1
        return Segment(parent, parent.end if parent else 0)

    def release(self, segment: Segment | None) -> None:
        if segment:
            segment.users -= 1
            if not segment.users:
                self._free += segment.pages
                self.release(segment.parent)

    def copy_in(self, parent: Segment | None, pack: Prefilled, nodes: Ints) -> Segment:
        """Of a prefilled sequence, the tokens after `parent`'s."""
        segment = self.open(parent)
        if len(own := nodes[segment.first_position :]):
            slots, rows = ops.to_device(self._grow(segment, len(own)), "int32"), ops.to_device(own)
            for layer, (keys, values) in self._pools.items():
                k, v = (paddle.gather(x, rows) for x in pack.keys_and_values[layer])
                ops.cache_write(keys, values, slots, k, v)
        return segment

    def step(self, rows: Sequence[Segment], tokens: Sequence[int], is_long: Sequence[bool]) -> Tensor:
        """Adds a token to each row, and gives their final states. Rows that share a segment should be neighbours."""
        positions = np.array([row.end for row in rows])
        slots = ops.to_device([self._grow(row, 1)[0] for row in rows], "int32")
        segments = _segments(rows, positions)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self._pools[layer]
            ops.cache_write(keys, values, slots, k, v)
            return ops.cache_attention(q, keys, values, segments, self._config.spec.layers[layer].attention.window)

        context = Context(table_rows(self._config, positions, np.array(is_long)), attend)
        return self._forward(ops.to_device(tokens, "int32"), context)

    def _grow(self, segment: Segment, count: int) -> list[int]:
        """The slots of its new tokens."""
        places, segment.length = range(segment.length, segment.length + count), segment.length + count
        needed = -(-segment.length // PAGE) - len(segment.pages)
        if needed > len(self._free):
            self._add_pages(max(needed, int(self.pages * (_GROWTH - 1)), 8))
        segment.pages += (self._free.pop() for _ in range(needed))
        return [segment.pages[place // PAGE] * PAGE + place % PAGE for place in places]

    def _add_pages(self, count: int) -> None:
        """A layer at a time, so that the old and the new cache never both stand whole."""
        more = paddle.zeros([count * PAGE, *self._slot_shape], self._dtype)
        for pools in self._pools.values():
            pools[:] = [paddle.concat([pool, more]) for pool in pools] or [more.clone(), more.clone()]
        self._free, self.pages = [*range(self.pages + count - 1, self.pages - 1, -1), *self._free], self.pages + count


def _segments(rows: Sequence[Segment], positions: np.ndarray) -> Segments:
    paths, table, pages = [row.path() for row in rows], [], list[int]()
    for level in range(len(paths[0])):
        first = 0
        for segment, readers in groupby(path[level] for path in paths):
            end = first + len(list(readers))
            if segment.length:
                table.append((first, end, segment.first_position, segment.length, len(pages), level))
                pages += segment.pages
            first = end
    return Segments(np.array(table, np.int64), np.array(pages, np.int32), positions.astype(np.int64))

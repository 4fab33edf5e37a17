"""Attention over a paged cache of keys, on Paddle's plain ops. The pools are [slots, heads, dim]."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

PAGE = 16  # tokens


class _Level(NamedTuple):
    slots: Tensor  # [segments x keys]
    rows: Tensor  # [segments x readers]
    mask: Tensor  # [segments, 1, readers, 1, keys]


@dataclass(frozen=True)
class Segments:
    """Runs of cached tokens, each read by a run of rows. A row reads at most one segment of each level."""

    # A row for each: its first and end row, its first position, its length, its first place in `pages`, and its level.
    table: np.ndarray
    pages: np.ndarray
    positions: np.ndarray  # of each row's new token
    _levels: dict[int | None, list[tuple[_Level, Tensor]]] = field(default_factory=dict)

    def levels(self, window: int | None) -> list[tuple[_Level, Tensor]]:
        """Each level's segments padded to one size; and where each row is among its readers, or else just past them."""
        if window not in self._levels:
            tables = (self.table[self.table[:, 5] == level] for level in np.unique(self.table[:, 5]))
            self._levels[window] = [self._padded(table, window) for table in tables]
        return self._levels[window]

    def _padded(self, table: np.ndarray, window: int | None) -> tuple[_Level, Tensor]:
        first_row, end_row, first_position, length, first_page, _ = table.T[..., None]
        rows = first_row + np.arange((end_row - first_row).max())
        is_reader, rows = rows < end_row, np.minimum(rows, end_row - 1)
        first_seen = self.positions[rows] - (window or np.inf) + 1 - first_position  # counted within the segment
        skipped = np.clip(first_seen.min(axis=1, keepdims=True), 0, length - 1).astype(np.int64)
        keys = skipped + np.arange((length - skipped).max())
        sees = (keys < length)[:, None] & (keys[:, None] >= first_seen[..., None])
        keys = np.minimum(keys, length - 1)
        slots = self.pages[first_page + keys // PAGE] * PAGE + keys % PAGE
        places = np.full(len(self.positions), rows.size)
        places[rows[is_reader]] = np.flatnonzero(is_reader)
        mask = np.where(sees, 0, -1e30).astype(np.float32)[:, None, :, None]
        return _Level(*map(paddle.to_tensor, (slots.ravel(), rows.ravel(), mask))), paddle.to_tensor(places)


def cache_write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    keys.scatter_(slots, k.astype(keys.dtype))
    values.scatter_(slots, v.astype(values.dtype))


def cache_attention(q: Tensor, keys: Tensor, values: Tensor, segments: Segments, window: int | None) -> Tensor:
    """`q` is [rows, heads, dim]. Each level is one batch of matmuls, and their softmaxes are then joined."""
    (_, heads, dim), kv_heads, parts = q.shape, keys.shape[1], []
    for (slots, rows, mask), places in segments.levels(window):
        count, readers = mask.shape[0], mask.shape[2]
        k, v = (
            paddle.gather(x, slots).reshape([count, -1, kv_heads, dim]).transpose([0, 2, 1, 3]) for x in (keys, values)
        )
        own = paddle.gather(q, rows).reshape([count, readers, kv_heads, -1]).transpose([0, 2, 1, 3])
        scores = paddle.matmul(own.reshape([count, kv_heads, -1, dim]), k, transpose_y=True).astype("float32")
        scores = (scores.reshape([count, kv_heads, readers, heads // kv_heads, -1]) * dim**-0.5 + mask).flatten(2, 3)
        mixed = paddle.matmul(paddle.nn.functional.softmax(scores).astype(v.dtype), v).astype("float32")
        both = paddle.concat([mixed, scores.logsumexp(axis=3, keepdim=True)], axis=3)
        both = both.reshape([count, kv_heads, readers, -1]).transpose([0, 2, 1, 3]).reshape([-1, heads, dim + 1])
        parts.append(paddle.gather(paddle.concat([both, paddle.full([1, heads, dim + 1], -1e30)]), places))
    mixed, log_totals = paddle.stack(parts).split([dim, 1], axis=3)
    shares = (log_totals - log_totals.max(axis=0)).exp()
    return ((mixed * shares).sum(axis=0) / shares.sum(axis=0)).astype(q.dtype)

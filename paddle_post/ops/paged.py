"""Attention over a paged cache, on Paddle's plain ops. The pools of keys and of values are [slots, heads, dim].

A latent cache has one head. Its values are the latent, and its keys are the rotated part that all heads share. Its
queries are as wide as both together: their first numbers meet the latent, and the rest meet the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.kernels.decoding_schedule import PAGE, padded
from paddle_post.ops.reference import soft_capped
from paddle_post.ops.tensors import from_host

Upload = Callable[[np.ndarray], Tensor]


class _Level(NamedTuple):
    slots: Tensor  # [segments x keys]
    rows: Tensor  # [segments x readers]
    mask: Tensor  # [segments, 1, readers, 1, keys]
    places: Tensor  # where each row is among the readers, or else just past them


@dataclass(frozen=True)
class Segments:
    """Runs of cached tokens, each read by a run of rows. A row reads at most one segment of each level."""

    # A row for each: its first and end row, its first position, its length, its first place in `pages`, and its level.
    table: np.ndarray
    pages: np.ndarray
    positions: np.ndarray  # of each row's new token
    window: int | None = None
    schedule: Tensor | None = None  # the kernel's form of all this, where the step has uploaded it already
    _levels: list[_Level] = field(default_factory=list)

    def levels(self, upload: Upload) -> list[_Level]:
        """Each level's segments, padded to one size. Layers share the result."""
        if not self._levels:
            tables = (self.table[self.table[:, 5] == level] for level in np.unique(self.table[:, 5]))
            self._levels.extend(_Level(*map(upload, self._padded(table))) for table in tables)
        return self._levels

    def _padded(self, table: np.ndarray) -> tuple[np.ndarray, ...]:
        first_row, end_row, first_position, length, first_page, _ = table.T[..., None]
        rows = first_row + np.arange((end_row - first_row).max())
        is_reader, rows = rows < end_row, np.minimum(rows, end_row - 1)
        first_seen = self.positions[rows] - (self.window or np.inf) + 1 - first_position  # counted within the segment
        skipped = np.clip(first_seen.min(axis=1, keepdims=True), 0, length - 1).astype(np.int64)
        keys = skipped + np.arange(padded(int((length - skipped).max())))  # few sizes, which the allocator can reuse
        sees = (keys < length)[:, None] & (keys[:, None] >= first_seen[..., None])
        keys = np.minimum(keys, length - 1)
        slots = self.pages[first_page + keys // PAGE] * PAGE + keys % PAGE
        places = np.full(len(self.positions), rows.size)
        places[rows[is_reader]] = np.flatnonzero(is_reader)
        return slots.ravel(), rows.ravel(), np.where(sees, 0, -1e30).astype(np.float32)[:, None, :, None], places


def cache_write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    keys.scatter_(slots, k.astype(keys.dtype))
    values.scatter_(slots, v.astype(values.dtype))


def cache_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Segments,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    upload: Upload = from_host,
) -> Tensor:
    """`q` is [rows, heads, dim]. Each level is one batch of matmuls in float32, and their softmaxes are then joined."""
    (_, heads, dim), (_, kv_heads, value_dim), parts = q.shape, values.shape, []
    for slots, rows, mask, places in segments.levels(upload):
        count, readers = mask.shape[0], mask.shape[2]
        k, v = (
            paddle.gather(x, slots).astype("float32").reshape([count, -1, *x.shape[1:]]).transpose([0, 2, 1, 3])
            for x in (keys, values)
        )
        k = k if k.shape[3] == dim else paddle.concat([v, k], axis=3)
        queries = paddle.gather(q, rows).astype("float32").reshape([count, readers, kv_heads, -1])
        scores = paddle.matmul(queries.transpose([0, 2, 1, 3]).reshape([count, kv_heads, -1, dim]), k, transpose_y=True)
        scores = soft_capped(scores * scale, soft_cap)
        scores = (scores.reshape([count, kv_heads, readers, heads // kv_heads, -1]) + mask).flatten(2, 3)
        mixed = paddle.matmul(paddle.nn.functional.softmax(scores), v)
        both = paddle.concat([mixed, scores.logsumexp(axis=3, keepdim=True)], axis=3)
        both = both.reshape([count, kv_heads, readers, -1]).transpose([0, 2, 1, 3]).reshape([-1, heads, value_dim + 1])
        parts.append(paddle.gather(paddle.concat([both, paddle.full([1, heads, value_dim + 1], -1e30)]), places))
    if sinks is not None:  # one more part, whose values are zero
        parts.append(paddle.concat([paddle.zeros([heads, value_dim]), sinks.unsqueeze(1)], 1).expand_as(parts[0]))
    mixed, log_totals = paddle.stack(parts).split([value_dim, 1], axis=3)
    shares = (log_totals - log_totals.max(axis=0)).exp()
    return ((mixed * shares).sum(axis=0) / shares.sum(axis=0)).astype(q.dtype)

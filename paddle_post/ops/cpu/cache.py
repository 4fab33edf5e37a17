"""The cache of keys and values on a CPU. The C++ kernels arrange a page differently from the plain ops."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.common import machine
from paddle_post.kernels.decoding_schedule import LEVELS
from paddle_post.ops import paged
from paddle_post.ops.cpu import native
from paddle_post.ops.devices import Precision


def cache_dtype(precision: Precision) -> str:
    return "bfloat16" if precision.name == "bfloat16" and native.library() else "float32"


def cache_budget() -> float:
    """The bytes that a cache may take. This does not depend on what else runs, so that a run repeats exactly."""
    return machine.memory_per_rank() / 2


def cache_write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    if not native.serves(k):
        return paged.cache_write(keys, values, slots, k, v)
    pools = (keys, values, keys.dtype == paddle.bfloat16)
    native.call("cache_write", k.contiguous(), v.contiguous(), slots, *pools, *k.shape, v.shape[2])


def schedule(rows: int, segments: paged.Segments) -> np.ndarray:
    """The segments as the kernel reads them, in int32. Rows beyond theirs are padding, and get zeros.

    The size depends only on the numbers of rows and of pages.
    """
    table, positions = np.zeros((LEVELS * rows, segments.table.shape[1]), np.int32), np.zeros(rows, np.int32)
    table[: len(segments.table)], positions[: len(segments.positions)] = segments.table, segments.positions
    return np.concatenate([[len(segments.table)], positions, table.ravel(), segments.pages], dtype=np.int32)


def cache_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: paged.Segments,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    if not native.serves(q):
        return paged.cache_attention(q, keys, values, segments, scale, sinks, soft_cap)
    (rows, heads, dim), (_, kv_heads, key_dim), value_dim = q.shape, keys.shape, values.shape[2]
    out, pools = native.empty(rows, heads, value_dim), (keys, values, keys.dtype == paddle.bfloat16)
    table = native.to_device(schedule(rows, segments)) if segments.schedule is None else segments.schedule
    reads = (table, segments.window)
    sizes = (rows, heads, kv_heads, dim, key_dim, value_dim)
    native.call(
        "cache_attention", q.contiguous(), *pools, *reads, float(scale), sinks, float(soft_cap or 0), out, *sizes
    )
    return out

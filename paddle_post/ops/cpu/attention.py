"""Attention over a forest, or a cache. `q` is [tokens, heads, dim]; `k` and `v` may have fewer heads."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import paged, reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import has_fast, uses_amx
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.packing.forest import SQUARE_TOKENS


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, tiled: bool, precision: Precision = FLOAT32) -> Tensor:
    """`mask` is the int32 start rows or their `dense_mask`. The tiled kernel needs the start rows."""
    if (tiled or q.shape[0] > SQUARE_TOKENS) and mask.ndim == 1 and native.serves(q):
        in_amx = has_fast(precision) and uses_amx()  # elsewhere float32 is about as fast
        return _TiledAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), mask, in_amx)
    return reference.blocked_attention(q, k, v, mask)


class _TiledAttention(PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, start_rows: Tensor, in_amx: bool) -> Tensor:
        tokens, heads, dim = q.shape
        ctx.sizes = (tokens, heads, k.shape[1], dim, in_amx)
        out, log_totals = native.empty(tokens, heads, dim), native.empty(tokens, heads)
        native.call("attention_forward", q, k, v, start_rows, out, log_totals, *ctx.sizes)
        ctx.save_for_backward(q, k, v, start_rows, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensor()
        grads = [native.empty(*tensor.shape) for tensor in saved[:3]]
        native.call("attention_backward", *saved, dout.contiguous(), *grads, *ctx.sizes)
        return (*grads, None)


def cache_dtype(precision: Precision) -> str:
    return "bfloat16" if precision.name == "bfloat16" and native.library() else "float32"


def cache_write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """The kernels have their own order within a page."""
    if not native.serves(k):
        return paged.cache_write(keys, values, slots, k, v)
    native.call(
        "cache_write", k.contiguous(), v.contiguous(), slots, keys, values, keys.dtype == paddle.bfloat16, *k.shape
    )


def cache_attention(q: Tensor, keys: Tensor, values: Tensor, segments: paged.Segments, window: int | None) -> Tensor:
    if not native.serves(q):
        return paged.cache_attention(q, keys, values, segments, window)
    out, pools = native.empty(*q.shape), (keys, values, keys.dtype == paddle.bfloat16)
    places = (
        segments.table.ctypes.data,
        len(segments.table),
        segments.pages.ctypes.data,
        segments.positions.ctypes.data,
    )
    native.call("cache_attention", q.contiguous(), *pools, *places, window or 0, out, *q.shape, keys.shape[1])
    return out

"""Attention over a forest, or a cache. `q` is [tokens, heads, dim]; `k` and `v` may have fewer heads."""

import struct
from collections.abc import Callable
from itertools import chain
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import Arithmetic, arithmetic, has_fast
from paddle_post.ops.cpu.pointwise import added, typed
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import apply, contiguous, recipe_of
from paddle_post.ops.mask import ForestMask
from paddle_post.packing.forest import SQUARE_TOKENS


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ForestMask | Tensor,
    tiled: bool,
    precision: Precision = FLOAT32,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """As `reference.attention`. The tiled kernel needs a `ForestMask`. The inputs may have the `narrow_dtype`."""
    has_kernel = isinstance(mask, ForestMask) and native.serves(q, also_bfloat16=has_fast(precision))
    if has_kernel and (tiled or k.shape[0] > SQUARE_TOKENS):
        form, kept = (mask, soft_cap, arithmetic(precision)), list[Tensor]()
        keep = kept.append if has_fast(precision) and native.serves(q) and paddle.is_grad_enabled() else None
        out = apply(_TiledAttention, *contiguous(q, k, v), sinks, *form, keep)
        if kept:
            out.recipe = recipe_of(kept[0])
        return out
    if q.dtype == paddle.bfloat16:
        q, k, v = (x.astype("float32") for x in (q, k, v))
    return reference.blocked_attention(q, k, v, mask, sinks, soft_cap)


def _shape(q: Tensor, v: Tensor, mask: ForestMask) -> bytes:
    """As the kernel's struct. It points into the mask's arrays."""
    (queries, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    depths = [x.ctypes.data * mask.is_windowed for x in (mask.depths, mask.query_depths)]
    sizes = (mask.window or 0, queries, keys, heads, kv_heads, dim, value_dim)
    return struct.pack("4P7q", *(x.ctypes.data for x in mask.query_ranges), *depths, *sizes)


def _narrowed(x: Tensor) -> Tensor:
    return x if x.dtype == paddle.bfloat16 else added(x, None, paddle.bfloat16)


class _TiledAttention(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        mask: ForestMask,
        soft_cap: float | None,
        way: Arithmetic,
        keep: Callable[[Tensor], None] | None,
    ) -> Tensor:
        """`keep` gets the result in bfloat16, which is all that the backward pass then holds of it."""
        ctx.mask, ctx.sinks, ctx.settings = mask, sinks, (_shape(q, v, mask), float(soft_cap or 0), way.value)
        ctx.wanted = [not x.stop_gradient for x in (q, k, v, sinks) if x is not None]
        ctx.dtypes = [x.dtype for x in (q, k, v)]
        out, log_totals = native.empty(*q.shape[:2], v.shape[2], dtype=q.dtype), native.empty(*q.shape[:2])
        if way != Arithmetic.SINGLE:
            q, k, v = map(_narrowed, (q, k, v))
        low = None
        if keep:
            keep(low := native.empty(*out.shape, dtype=paddle.bfloat16))
        native.call("attention_forward", q, k, v, *typed(out), low, log_totals, sinks, *ctx.settings)
        ctx.save_for_backward(q, k, v, out if low is None else low, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved, sinks = ctx.saved_tensor(), ctx.sinks
        grads = [native.empty(*x.shape, dtype=dtype) for x, dtype in zip(saved[:3], ctx.dtypes, strict=True)]
        log_totals, dout = saved[4], dout.contiguous()
        dout = _narrowed(dout) if saved[0].dtype == paddle.bfloat16 else dout
        dlog_totals = None if sinks is None else native.empty(*log_totals.shape)
        native.call("attention_backward", *saved, dout, *chain(*map(typed, grads)), dlog_totals, *ctx.settings)
        if sinks is not None:
            grads.append(((sinks - log_totals).exp() * dlog_totals).sum(axis=0))
        return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, ctx.wanted, strict=True))

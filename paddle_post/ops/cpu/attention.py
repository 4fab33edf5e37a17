"""Attention over a forest, or a cache. `q` is [tokens, heads, dim]; `k` and `v` may have fewer heads."""

import struct
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import has_fast, uses_amx
from paddle_post.ops.devices import FLOAT32, Precision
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
    """As `reference.attention`. The tiled kernel needs a `ForestMask`."""
    has_kernel = isinstance(mask, ForestMask) and native.serves(q)
    if has_kernel and (tiled or k.shape[0] > SQUARE_TOKENS):
        arithmetic = 1 + uses_amx() if has_fast(precision) else 0  # `Arithmetic` in csrc/attention.cc
        return _TiledAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, mask, soft_cap, arithmetic)
    return reference.blocked_attention(q, k, v, mask, sinks, soft_cap)


def _shape(q: Tensor, v: Tensor, mask: ForestMask) -> bytes:
    """As the kernel's struct. It points into the mask's arrays."""
    (queries, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    depths = [x.ctypes.data * mask.is_windowed for x in (mask.depths, mask.query_depths)]
    sizes = (mask.window or 0, queries, keys, heads, kv_heads, dim, value_dim)
    return struct.pack("4P7q", *(x.ctypes.data for x in mask.query_ranges), *depths, *sizes)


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
        arithmetic: int,
    ) -> Tensor:
        ctx.mask, ctx.sinks, ctx.settings = mask, sinks, (_shape(q, v, mask), float(soft_cap or 0), arithmetic)
        ctx.wanted = [not x.stop_gradient for x in (q, k, v, sinks) if x is not None]
        out, log_totals = native.empty(*q.shape[:2], v.shape[2]), native.empty(*q.shape[:2])
        native.call("attention_forward", q, k, v, out, log_totals, sinks, *ctx.settings)
        ctx.save_for_backward(q, k, v, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved, sinks = ctx.saved_tensor(), ctx.sinks
        grads, log_totals = [native.empty(*tensor.shape) for tensor in saved[:3]], saved[4]
        dlog_totals = None if sinks is None else native.empty(*log_totals.shape)
        native.call("attention_backward", *saved, dout.contiguous(), *grads, dlog_totals, *ctx.settings)
        if sinks is not None:
            grads.append(((sinks - log_totals).exp() * dlog_totals).sum(axis=0))
        return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, ctx.wanted, strict=True))

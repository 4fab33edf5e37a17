"""Attention over a forest. `q` is [tokens, heads, dim]; `k` and `v` may have fewer heads."""

from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.packing.forest import SQUARE_TOKENS


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, tiled: bool) -> Tensor:
    """`mask` is the int32 start rows or their `dense_mask`. The tiled kernel needs the start rows."""
    if (tiled or q.shape[0] > SQUARE_TOKENS) and mask.ndim == 1 and native.serves(q):
        return _TiledAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), mask)
    return reference.blocked_attention(q, k, v, mask)


class _TiledAttention(PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, start_rows: Tensor) -> Tensor:
        tokens, heads, dim = q.shape
        ctx.sizes = (tokens, heads, k.shape[1], dim)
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

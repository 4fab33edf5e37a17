"""Attention over a forest. `q` is [tokens, heads, dim]; `k` and `v` may have fewer heads."""

from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute

from paddle_post.common.limits import SQUARE_TOKENS
from paddle_post.ops.cpu import native
from paddle_post.ops.devices import with_gpu_form


@with_gpu_form
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, tiled: bool) -> Tensor:
    """`mask` is the int32 start rows or their `dense_mask`. The tiled kernel needs the start rows."""
    if (tiled or q.shape[0] > SQUARE_TOKENS) and mask.ndim == 1 and native.serves(q):
        return _TiledAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), mask)
    return stock_attention(q, k, v, mask)


def stock_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """On Paddle's plain ops. A long pack goes a block of queries at a time, and keeps no block's weights."""
    tokens = q.shape[0]
    if tokens <= SQUARE_TOKENS or mask.ndim != 1:
        return reference_attention(q, k, v, mask)

    def block(queries: Tensor, keys: Tensor, values: Tensor, first: int) -> Tensor:
        end = first + queries.shape[0]
        return reference_attention(queries, keys[:end], values[:end], dense_mask(mask[:end], first))

    run = partial(recompute, block, preserve_rng_state=False) if paddle.is_grad_enabled() else block
    rows = max(SQUARE_TOKENS**2 // tokens, 1)
    return paddle.concat([run(q[first : first + rows], k, v, first) for first in range(0, tokens, rows)])


def dense_mask(start_rows: Tensor, first_query: int = 0) -> Tensor:
    """[query, key]: 0 where the query sees the key, minus infinity elsewhere."""
    index = paddle.arange(start_rows.shape[0], dtype=start_rows.dtype)
    queries = index[first_query:].unsqueeze(1)
    return paddle.logical_and(index <= queries, queries < start_rows).astype("float32").log()


def reference_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    (rows, heads, dim), (columns, kv_heads, _) = q.shape, k.shape
    if mask.ndim == 1:
        mask = dense_mask(mask)
    queries = (q * dim**-0.5).transpose([1, 0, 2]).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(queries, k.transpose([1, 2, 0])).reshape([heads, rows, columns])
    weights = paddle.nn.functional.softmax(scores + mask.astype(scores.dtype))
    out = paddle.matmul(weights.reshape([kv_heads, -1, columns]), v.transpose([1, 0, 2]))
    return out.reshape([heads, rows, dim]).transpose([1, 0, 2])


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

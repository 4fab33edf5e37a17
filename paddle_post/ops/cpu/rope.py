"""Rotary positions, with a head's two halves paired as in Hugging Face's weights."""

from collections.abc import Iterator, Sequence
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.reference import Rotation


def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
    """`x` is [tokens, heads, dim]. The int32 `positions` pick rows of `cos` and `sin`, [positions, dim / 2]."""
    if native.serves(x):
        return _FusedRope.apply(x.contiguous(), cos, sin, positions)
    return reference.rope(x, cos, sin, positions)


def split_qkv(qkv: Tensor, heads: int, kv_heads: int, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of queries, keys and values side by side, as three [tokens, heads, dim]. The first two get the rotation."""
    if native.serves(qkv):
        return _FusedSplit.apply(qkv.contiguous(), (heads, kv_heads, kv_heads), *rotation or ())
    q, k, v = reference.split_heads(qkv, heads, kv_heads)
    return (q, k, v) if rotation is None else (rope(q, *rotation), rope(k, *rotation), v)


class _FusedRope(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
        y, width = native.empty(*x.shape), x.shape[1] * x.shape[2]
        native.call("rope", x, width, y, width, cos, sin, positions, *x.shape, 1.0)
        ctx.save_for_backward(cos, sin, positions)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, width = native.empty(*dy.shape), dy.shape[1] * dy.shape[2]
        native.call("rope", dy.contiguous(), width, dx, width, *ctx.saved_tensor(), *dy.shape, -1.0)
        return dx, None, None, None


class _FusedSplit(PyLayer):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, counts: tuple[int, ...], *rotation: Tensor) -> tuple[Tensor, ...]:
        rows, width = qkv.shape
        parts = tuple(native.empty(rows, count, width // sum(counts)) for count in counts)
        for part, part_width, start, tables in _places(qkv, parts, rotation):
            native.call("rope", start, width, part, part_width, *tables, *part.shape, 1.0)
        ctx.save_for_backward(*rotation)
        ctx.shape, ctx.rotates = qkv.shape, bool(rotation)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dqkv, rotation = native.empty(*ctx.shape), ctx.saved_tensor() if ctx.rotates else ()
        for grad, grad_width, start, tables in _places(dqkv, grads, rotation):
            native.call("rope", grad.contiguous(), grad_width, start, ctx.shape[1], *tables, *grad.shape, -1.0)
        return dqkv, *[None] * len(rotation)


def _places(
    whole: Tensor, parts: Sequence[Tensor], rotation: Sequence[Tensor]
) -> Iterator[tuple[Tensor, int, int, Sequence[Tensor | None]]]:
    """Each part with its width, the address of its first column in `whole`, and its rotation."""
    start, unrotated = whole.data_ptr(), (None, None, None)
    for part, tables in zip(parts, (rotation, rotation, ()), strict=True):
        width = part.shape[1] * part.shape[2]
        yield part, width, start, tables or unrotated
        start += width * whole.element_size()

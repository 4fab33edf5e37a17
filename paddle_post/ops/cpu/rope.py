"""Rotary positions."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.pointwise import typed
from paddle_post.ops.gradients import apply, contiguous
from paddle_post.ops.reference import Rotation


def rope(x: Tensor, rotation: Rotation) -> Tensor:
    """`x` is [tokens, heads, dim]."""
    if not native.serves(x):
        return reference.rope(x, rotation)
    return apply(_FusedSplit, x.contiguous(), (x.shape[1],), rotation, x.dtype)[0]


def split_qkv(
    qkv: Tensor, heads: int, kv_heads: int, rotation: Rotation | None, narrow: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of queries, keys and values side by side, as three [tokens, heads, dim]. The first two get the rotation.

    With `narrow` they keep the type of `qkv`, which may be the `narrow_dtype`.
    """
    if native.serves(qkv, also_bfloat16=True):
        return apply(
            _FusedSplit,
            qkv.contiguous(),
            (heads, kv_heads, kv_heads),
            rotation,
            qkv.dtype if narrow else paddle.float32,
        )
    q, k, v = reference.split_heads(qkv, heads, kv_heads)
    return (q, k, v) if rotation is None else (rope(q, rotation), rope(k, rotation), v)


class _FusedSplit(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, whole: Tensor, counts: tuple[int, ...], rotation: Rotation | None, dtype: paddle.dtype
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dtype, ctx.rotation = whole.shape, whole.dtype, rotation
        rows, dim = ctx.shape[0], math.prod(ctx.shape[1:]) // sum(counts)
        parts = tuple(native.empty(rows, count, dim, dtype=dtype) for count in counts)
        _turn(whole, parts, rotation, joins=False)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        dwhole = native.empty(*ctx.shape, dtype=ctx.dtype)
        _turn(dwhole, contiguous(*grads), ctx.rotation, joins=True)
        return dwhole


def _turn(whole: Tensor, parts: Sequence[Tensor], rotation: Rotation | None, joins: bool) -> None:
    """`parts` are the queries alone, or with the keys and values."""
    q, (k, v) = parts[0], (*parts, None, None)[1:3]
    (rows, heads, dim), kv_heads = parts[0].shape, 0 if k is None else k.shape[1]
    turn: tuple[Any, ...] = (None, None, None, 0, False)
    if rotation:
        turn = (rotation.cos, rotation.sin, rotation.positions, rotation.cos.shape[1], rotation.interleaved)
    native.call("rope", *typed(whole), q, k, v, q.dtype == paddle.bfloat16, heads, kv_heads, *turn, rows, dim, joins)

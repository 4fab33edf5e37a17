"""Rotary positions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.gradients import apply
from paddle_post.ops.reference import Rotation


def rope(x: Tensor, rotation: Rotation) -> Tensor:
    """`x` is [tokens, heads, dim]."""
    if not native.serves(x):
        return reference.rope(x, rotation)
    return apply(_FusedSplit, x.contiguous(), (x.shape[1],), rotation)[0]


def split_qkv(qkv: Tensor, heads: int, kv_heads: int, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of queries, keys and values side by side, as three [tokens, heads, dim]. The first two get the rotation."""
    if native.serves(qkv):
        return apply(_FusedSplit, qkv.contiguous(), (heads, kv_heads, kv_heads), rotation)
    q, k, v = reference.split_heads(qkv, heads, kv_heads)
    return (q, k, v) if rotation is None else (rope(q, rotation), rope(k, rotation), v)


class _FusedSplit(PyLayer):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, counts: tuple[int, ...], rotation: Rotation | None) -> tuple[Tensor, ...]:
        ctx.shape, ctx.rotation, width = whole.shape, rotation, math.prod(whole.shape[1:])
        parts = tuple(native.empty(whole.shape[0], count, width // sum(counts)) for count in counts)
        for part, part_width, start, turn in _places(whole, parts, rotation):
            native.call("rope", start, width, part, part_width, *turn, *part.shape, 1.0)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        dwhole, width = native.empty(*ctx.shape), math.prod(ctx.shape[1:])
        for grad, grad_width, start, turn in _places(dwhole, grads, ctx.rotation):
            native.call("rope", grad.contiguous(), grad_width, start, width, *turn, *grad.shape, -1.0)
        return dwhole


def _places(
    whole: Tensor, parts: Sequence[Tensor], rotation: Rotation | None
) -> Iterator[tuple[Tensor, int, int, tuple[Any, ...]]]:
    """Each part with its width, the address of its first column in `whole`, and the kernel's form of its rotation."""
    start, still = 0, (None, None, None, 0, False)
    turn = None
    if rotation:
        turn = (rotation.cos, rotation.sin, rotation.positions, rotation.cos.shape[1], rotation.interleaved)
    for part, part_rotation in zip(parts, (turn, turn, None), strict=False):
        width = part.shape[1] * part.shape[2]
        yield part, width, native.pointer(whole, start), part_rotation or still
        start += width * whole.element_size()

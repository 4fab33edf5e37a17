"""Takes a projection's result apart. Paddle's own split, and the join that is its backward pass, use one thread."""

import struct
from collections.abc import Sequence
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.pointwise import typed
from paddle_post.ops.gradients import apply, contiguous
from paddle_post.ops.reference import Sections


def split_columns(x: Tensor, sections: Sections) -> Sequence[Tensor]:
    """As `reference.split_columns`. `x` may have the `narrow_dtype`, and the parts are then in float32."""
    if not native.serves(x, also_bfloat16=True):
        return reference.split_columns(x, sections)
    return apply(_Split, x.contiguous(), sections)


class _Split(PyLayer):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sections: Sections) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dtype, ctx.sections = whole.shape, whole.dtype, sections
        widths = [0] * (1 + max(part for part, _ in sections))
        for part, width in sections:
            widths[part] += width
        if sum(widths) != ctx.shape[1]:
            raise ValueError(f"Cannot split {ctx.shape[1]} columns into {widths}")
        parts = tuple(native.empty(ctx.shape[0], width) for width in widths)
        _move(whole, parts, sections, joins=False)
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        _move(dwhole := native.empty(*ctx.shape, dtype=ctx.dtype), contiguous(*grads), ctx.sections, joins=True)
        return dwhole


def _move(whole: Tensor, parts: Sequence[Tensor], sections: Sections, joins: bool) -> None:
    starts, strides, fields = [native.pointer(part) for part in parts], [part.shape[1] for part in parts], []
    for part, width in sections:
        fields += [starts[part], strides[part], width]
        starts[part] += 4 * width
    records = struct.pack("P2q" * len(sections), *fields)
    native.call("move_columns", *typed(whole), records, len(sections), *whole.shape, joins)

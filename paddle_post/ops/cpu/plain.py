"""Ops that Paddle has too. Where no gradient is needed they run on our kernels, so that a step can be replayed."""

import paddle
from paddle import Tensor

from paddle_post.ops.cpu import native


def add(x: Tensor, other: Tensor) -> Tensor:
    """`other` has the shape of `x`, or of one row."""
    if not (_serves(x) and native.serves(other) and other.shape in (x.shape, x.shape[1:])):
        return x + other
    y = native.empty(*x.shape)
    native.call("scale_and_add", x.contiguous(), 1.0, other.contiguous(), x.shape[1] * (other.ndim - 1), y, *y.shape)
    return y


def scale(x: Tensor, factor: float) -> Tensor:
    if not _serves(x):
        return x * factor
    y = native.empty(*x.shape)
    native.call("scale_and_add", x.contiguous(), float(factor), None, 0, y, *y.shape)
    return y


def look_up(tokens: Tensor, table: Tensor) -> Tensor:
    """Only for a recording, whose int32 tokens the model has drawn: Paddle's lookup refuses an id that is too high."""
    y = native.empty(tokens.shape[0], table.shape[1])
    native.call("look_up", tokens, table, table.dtype == paddle.bfloat16, table.shape[0], y, *y.shape)
    return y


def _serves(x: Tensor) -> bool:
    return not paddle.is_grad_enabled() and x.ndim == 2 and 0 not in x.shape and native.serves(x)

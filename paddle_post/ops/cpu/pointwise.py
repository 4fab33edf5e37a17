"""The root-mean-square norm over the last axis, and the feed-forward block's gated activation."""

import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.linear import Recipe
from paddle_post.ops.devices import FLOAT32, Precision


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not native.serves(x):
        return reference.rms_norm(x, weight, epsilon)
    x, epsilon = x.contiguous(), float(epsilon)
    y = _FusedNorm.apply(x, weight, epsilon)
    y.recipe = Recipe(lambda rows, scale: _normed(rows, scale, epsilon)[0], (x, weight))
    return y


def _sizes(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    y, inverse_rms = native.empty(*x.shape), native.empty(*x.shape[:-1])
    native.call("rms_norm_forward", x, weight, y, inverse_rms, *_sizes(x), epsilon)
    return y, inverse_rms


class _FusedNorm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y, inverse_rms = _normed(x, weight, epsilon)
        ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight, inverse_rms = ctx.saved_tensor()
        dx, dweight = native.empty(*x.shape), None if weight.stop_gradient else native.empty(*weight.shape)
        native.call("rms_norm_backward", x, weight, inverse_rms, dy.contiguous(), dx, dweight, *_sizes(x))
        return None if x.stop_gradient else dx, dweight


def swiglu(x: Tensor, precision: Precision = FLOAT32) -> Tensor:
    """Each row of `x` is the gate, then the up projection. They are half of all that a layer keeps."""
    if not native.serves(x):
        return reference.swiglu(x)
    x, keeps_low = x.contiguous(), precision.name == "bfloat16" and paddle.is_grad_enabled()
    low_copy = native.empty(*x.shape, dtype=paddle.bfloat16) if keeps_low else None
    y = _FusedSwiglu.apply(x, low_copy)
    y.recipe = Recipe(_gated, (x if low_copy is None else low_copy,))
    return y


def _gated(x: Tensor, low_copy: Tensor | None = None) -> Tensor:
    y = native.empty(x.shape[0], x.shape[1] // 2)
    native.call("swiglu_forward", x, x.dtype == paddle.bfloat16, y, low_copy, *y.shape)
    return y


class _FusedSwiglu(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low_copy: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if low_copy is None else low_copy)
        return _gated(x, low_copy)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | tuple[Tensor, None]:
        (x,) = ctx.saved_tensor()
        dx, is_low = native.empty(*x.shape), x.dtype == paddle.bfloat16
        native.call("swiglu_backward", x, is_low, dy.contiguous(), dx, *dy.shape)
        return (dx, None) if is_low else dx

"""The root-mean-square norm over the last axis, and the feed-forward block's gated activation."""

import math
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.linear import Recipe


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


def swiglu(x: Tensor) -> Tensor:
    """Each row of `x` is the gate, then the up projection."""
    if not native.serves(x):
        return reference.swiglu(x)
    x = x.contiguous()
    y = _FusedSwiglu.apply(x)
    y.recipe = Recipe(_gated, (x,))
    return y


def _gated(x: Tensor) -> Tensor:
    y = native.empty(x.shape[0], x.shape[1] // 2)
    native.call("swiglu_forward", x, y, *y.shape)
    return y


class _FusedSwiglu(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _gated(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensor()
        dx = native.empty(*x.shape)
        native.call("swiglu_backward", x, dy.contiguous(), dx, *dy.shape)
        return dx

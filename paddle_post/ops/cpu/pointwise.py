"""Ops that work a row at a time: the root-mean-square norm, activations, and the sums that experts need."""

import math
import struct
from dataclasses import astuple
from functools import cache, partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.kernels.activation_spec import SILU, Activation
from paddle_post.ops import reference
from paddle_post.ops.cpu import native, plain
from paddle_post.ops.derived import derived
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Recipe, apply


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0, dtype: str | None = None) -> Tensor:
    """Normalizes and scales by `weight + offset`. `dtype` is the result's type on a GPU; a CPU uses float32."""
    if offset:
        weight = derived(id(weight), partial(weight.__add__, offset)) if weight.persistable else weight + offset
    if not native.serves(x):
        return reference.rms_norm(x, weight, epsilon)
    x, epsilon = x.contiguous(), float(epsilon)
    y = apply(_FusedNorm, x, weight, epsilon)
    y.recipe = Recipe(lambda rows, scale: _normed(rows, scale, epsilon)[0], (x, weight))
    return y


def add_branch(residual: Tensor, branch: Tensor) -> Tensor:
    """On a GPU the branch may have a narrower type than the residual stream."""
    return plain.add(residual, branch)


def add_rms_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0, dtype: str | None = None
) -> tuple[Tensor, Tensor]:
    """The result of `add_branch`, and its norm."""
    total = add_branch(residual, branch)
    return total, rms_norm(total, weight, epsilon, offset, dtype)


def add_normed(residual: Tensor, branch: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """The residual stream plus the norm of `branch`."""
    return add_branch(residual, rms_norm(branch, weight, epsilon, offset))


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


def activate(x: Tensor, precision: Precision = FLOAT32, activation: Activation = SILU) -> Tensor:
    """`x` is half of all that a layer keeps. In bfloat16 it has been rounded, so a copy in that type is enough."""
    if not native.serves(x):
        return reference.activate(x, activation)
    x, keeps_low = x.contiguous(), precision.name == "bfloat16" and paddle.is_grad_enabled()
    low_copy = native.empty(*x.shape, dtype=paddle.bfloat16) if keeps_low else None
    y = apply(_FusedActivation, x, low_copy, activation)
    y.recipe = Recipe(partial(_activated, activation=activation), (x if low_copy is None else low_copy,))
    return y


@cache
def _settings(activation: Activation) -> bytes:
    """As the kernel's struct."""
    return struct.pack("6f", *astuple(activation))


def _activated(x: Tensor, activation: Activation, low_copy: Tensor | None = None) -> Tensor:
    y = native.empty(x.shape[0], x.shape[1] // activation.projections)
    native.call("activation_forward", x, x.dtype == paddle.bfloat16, _settings(activation), y, low_copy, *y.shape)
    return y


class _FusedActivation(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low_copy: Tensor | None, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x if low_copy is None else low_copy)
        return _activated(x, activation, low_copy)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | tuple[Tensor, None]:
        (x,) = ctx.saved_tensor()
        dx, is_low = native.empty(*x.shape), x.dtype == paddle.bfloat16
        native.call("activation_backward", x, is_low, _settings(ctx.activation), dy.contiguous(), dx, *dy.shape)
        return (dx, None) if is_low else dx


def sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    if not native.serves(x):
        return reference.sum_rows(x, rows, weights)
    y = native.empty(rows.shape[0], x.shape[1])
    native.call(
        "sum_rows",
        x.contiguous(),
        rows,
        weights if weights is None else weights.contiguous(),
        y,
        *rows.shape,
        x.shape[1],
    )
    return y


def row_products(x: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    if not native.serves(x):
        return reference.row_products(x, rows, others)
    products = native.empty(*rows.shape)
    native.call("row_products", x.contiguous(), rows, others.contiguous(), products, *rows.shape, x.shape[1])
    return products

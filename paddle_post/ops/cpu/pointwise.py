"""Ops that work a row at a time: the root-mean-square norm and activations."""

import math
import struct
from dataclasses import astuple, dataclass
from functools import cache, partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.kernels.activation_spec import SILU, Activation
from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.derived import derived
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Recipe, apply, contiguous, gradient_of, returned_gradients, wanted_gradients
from paddle_post.ops.tensors import alias


def typed(x: Tensor | None) -> tuple[Tensor | None, bool]:
    """As a kernel's `NUMBERS`."""
    return x, x is not None and x.dtype == paddle.bfloat16


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0, dtype: str | None = None) -> Tensor:
    """Normalizes and scales by `weight + offset`. `dtype` is the result's type. A CPU has float32 and bfloat16."""
    weight = _with_offset(weight, offset)
    if not native.serves(x):
        return reference.rms_norm(x, weight, epsilon)
    x, norm = x.contiguous(), _Norm.of(epsilon, dtype)
    y = apply(_FusedNorm, x, weight, norm)
    y.recipe = Recipe(norm.forward, (x, weight))
    return y


def add_branch(residual: Tensor, branch: Tensor) -> Tensor:
    """The branch may have a narrower type than the residual stream."""
    if not native.serves(residual):
        return residual + branch
    return apply(_AddBranch, residual.contiguous(), branch.contiguous())


def add_rms_norm(
    residual: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    epsilon: float,
    offset: float = 0.0,
    dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The result of `add_branch`, and its norm. Even without a branch, it adds the two's gradients in one pass."""
    if not native.serves(residual) or (branch is None and not paddle.is_grad_enabled()):
        total = residual if branch is None else residual + branch
        return total, rms_norm(total, weight, epsilon, offset, dtype)
    weight, norm = _with_offset(weight, offset), _Norm.of(epsilon, dtype)
    total, y = apply(_AddNorm, *contiguous(residual, branch), weight, norm)
    y.recipe = Recipe(norm.forward, (total, weight))
    return total, y


def add_normed(residual: Tensor, branch: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """The residual stream plus the norm of `branch`."""
    return add_branch(residual, rms_norm(branch, weight, epsilon, offset))


def _with_offset(weight: Tensor, offset: float) -> Tensor:
    if not offset:
        return weight
    return derived(id(weight), partial(weight.__add__, offset)) if weight.persistable else weight + offset


def _sizes(x: Tensor) -> tuple[int, int]:
    *rows, width = x.shape
    return math.prod(rows), width


@dataclass(slots=True)
class _Norm:
    epsilon: float
    dtype: paddle.dtype

    @classmethod
    def of(cls, epsilon: float, dtype: str | None) -> "_Norm":
        return cls(float(epsilon), paddle.bfloat16 if dtype == "bfloat16" else paddle.float32)

    def forward(self, x: Tensor, weight: Tensor, branch: Tensor | None = None, total: Tensor | None = None) -> Tensor:
        y = native.empty(*x.shape, dtype=self.dtype)
        native.call("rms_norm_forward", x, *typed(branch), total, weight, *typed(y), *_sizes(x), self.epsilon)
        return y

    def backward(
        self, x: Tensor, weight: Tensor, dy: Tensor, dtotal: Tensor | None = None, dbranch: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        dx = native.empty(*x.shape)

        def run(dweight: Tensor | None) -> None:
            gradients = (*typed(dy.contiguous()), dtotal, dx, *typed(dbranch), dweight)
            native.call("rms_norm_backward", x, weight, *gradients, *_sizes(x), self.epsilon)

        if weight.stop_gradient:
            run(None)
        return dx, gradient_of(weight, run)


class _FusedNorm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: _Norm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x, weight)
        return norm.forward(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensor()
        dx, dweight = ctx.norm.backward(x, weight, dy)
        return None if x.stop_gradient else dx, dweight


class _AddNorm(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor | None, weight: Tensor, norm: _Norm
    ) -> tuple[Tensor, Tensor]:
        ctx.norm, ctx.wanted = norm, wanted_gradients(residual, branch)
        ctx.branch_dtype = None if branch is None else branch.dtype
        total = alias(residual) if branch is None else native.empty(*residual.shape)
        ctx.save_for_backward(total, weight)
        return total, norm.forward(residual, weight, branch, total)

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        dbranch = native.empty(*dtotal.shape, dtype=ctx.branch_dtype) if ctx.wanted[1] else None
        dx, dweight = ctx.norm.backward(*ctx.saved_tensor(), dy, dtotal.contiguous(), dbranch)
        return *returned_gradients(ctx.wanted, dx, dbranch), dweight


def added(x: Tensor, other: Tensor | None, dtype: paddle.dtype) -> Tensor:
    """The float32 `x` plus any `other`, as a new tensor of `dtype`. It records no gradient."""
    y = native.empty(*(shape := x.shape), dtype=dtype)
    native.call("add_numbers", x, *typed(other), *typed(y), math.prod(shape))
    return y


class _AddBranch(PyLayer):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor) -> Tensor:
        if residual.shape != branch.shape:
            raise ValueError(f"Cannot add a branch of {branch.shape} to {residual.shape}")
        ctx.wanted, ctx.branch_dtype = wanted_gradients(residual, branch), branch.dtype
        return added(residual, branch, paddle.float32)

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        # The branch gets a copy, since autograd adds to a gradient in place.
        return returned_gradients(ctx.wanted, dtotal, added(dtotal.contiguous(), None, ctx.branch_dtype))


def activate(x: Tensor, precision: Precision = FLOAT32, activation: Activation = SILU) -> Tensor:
    """`x` is half of all that a layer keeps. In bfloat16 it has been rounded, so a copy in that type is enough."""
    if not native.serves(x, also_bfloat16=True):
        return reference.activate(x, activation)
    x, dtype = x.contiguous(), x.dtype
    copies = precision.name == "bfloat16" and dtype != paddle.bfloat16 and paddle.is_grad_enabled()
    low_copy = native.empty(*x.shape, dtype=paddle.bfloat16) if copies else None
    y = apply(_FusedActivation, x, low_copy, activation)
    y.recipe = Recipe(partial(_activated, activation=activation, dtype=dtype), (low_copy if copies else x,))
    return y


@cache
def _settings(activation: Activation) -> bytes:
    """As the kernel's struct."""
    return struct.pack("6f", *astuple(activation))


def _activated(x: Tensor, activation: Activation, dtype: paddle.dtype, low_copy: Tensor | None = None) -> Tensor:
    rows, inputs = x.shape
    y = native.empty(rows, width := inputs // activation.projections, dtype=dtype)
    native.call("activation_forward", *typed(x), _settings(activation), *typed(y), low_copy, rows, width)
    return y


class _FusedActivation(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low_copy: Tensor | None, activation: Activation) -> Tensor:
        ctx.activation, ctx.dtype = activation, x.dtype
        ctx.save_for_backward(x if low_copy is None else low_copy)
        return _activated(x, activation, x.dtype, low_copy)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | tuple[Tensor, None]:
        (x,) = ctx.saved_tensor()
        dx, settings = native.empty(*x.shape, dtype=ctx.dtype), _settings(ctx.activation)
        native.call("activation_backward", *typed(x), settings, *typed(dy.contiguous()), *typed(dx), *dy.shape)
        return dx if x.dtype == ctx.dtype else (dx, None)

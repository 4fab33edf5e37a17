"""Norms and residual adds. Each is one launch, which reads and writes the types that its neighbours use."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import kernels
from paddle_post.kernels.device import dtype_of
from paddle_post.ops import reference
from paddle_post.ops.gpu import triton_device
from paddle_post.ops.gradients import apply


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0, dtype: str | None = None) -> Tensor:
    if not triton_device.usable("norm"):
        return reference.rms_norm(x.astype("float32"), weight + offset, epsilon).astype(dtype or x.dtype)
    return apply(_Norm, x.contiguous(), weight, (epsilon, offset), dtype or dtype_of(x))


def add_branch(residual: Tensor, branch: Tensor) -> Tensor:
    if branch.dtype == residual.dtype or not triton_device.usable("norm"):
        return residual + branch.astype(residual.dtype)
    return apply(_AddBranch, residual.contiguous(), branch.contiguous())


def add_rms_norm(
    residual: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    epsilon: float,
    offset: float = 0.0,
    dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    if branch is None or not triton_device.usable("norm"):
        total = residual if branch is None else add_branch(residual, branch)
        return total, rms_norm(total, weight, epsilon, offset, dtype)
    inputs = (residual.contiguous(), branch.contiguous(), weight)
    return apply(_AddNorm, *inputs, (epsilon, offset), dtype or dtype_of(residual))


def add_normed(residual: Tensor, branch: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    if not triton_device.usable("norm") or paddle.is_grad_enabled():  # one launch fewer matters only to decoding
        return residual + rms_norm(branch, weight, epsilon, offset, "float32")
    arrays = (branch.contiguous(), None, weight)
    return kernels.norm.forward(triton_device.current(), *arrays, epsilon, offset, "float32", residual.contiguous())[1]


class _Norm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, options: tuple[float, float], dtype: str) -> Tensor:
        ctx.options, ctx.wants = options, {"wants_x": not x.stop_gradient, "wants_weight": not weight.stop_gradient}
        ctx.save_for_backward(x, weight)
        return kernels.norm.forward(triton_device.current(), x, None, weight, *options, dtype)[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensor()
        arrays = (x, weight, dy.contiguous(), None)
        dx, _, dweight = kernels.norm.backward(triton_device.current(), *arrays, *ctx.options, **ctx.wants)
        return dx, dweight


class _AddNorm(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, branch: Tensor, weight: Tensor, options: tuple[float, float], dtype: str
    ) -> tuple[Tensor, Tensor]:
        total, y = kernels.norm.forward(triton_device.current(), residual, branch, weight, *options, dtype)
        ctx.options, ctx.wants_residual = options, not residual.stop_gradient
        ctx.wants = {
            "wants_x": not (residual.stop_gradient and branch.stop_gradient),
            "wants_weight": not weight.stop_gradient,
            "branch_dtype": None if branch.stop_gradient else dtype_of(branch),
        }
        ctx.save_for_backward(total, weight)
        return total, y

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        arrays = (*ctx.saved_tensor(), dy.contiguous(), dtotal.contiguous())
        dx, dbranch, dweight = kernels.norm.backward(triton_device.current(), *arrays, *ctx.options, **ctx.wants)
        return dx if ctx.wants_residual else None, dbranch, dweight


class _AddBranch(PyLayer):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor) -> Tensor:
        ctx.wants_residual, ctx.branch_dtype = (
            not residual.stop_gradient,
            None if branch.stop_gradient else branch.dtype,
        )
        return kernels.norm.forward(triton_device.current(), residual, branch, None, 0.0, 0.0, dtype_of(residual))[0]

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, Tensor | None]:
        dbranch = None if ctx.branch_dtype is None else dtotal.astype(ctx.branch_dtype)
        return dtotal if ctx.wants_residual else None, dbranch

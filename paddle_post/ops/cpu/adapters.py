"""A dense linear layer with its LoRA adapters, as one call in each direction. Python would cost more than they do."""

import struct
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import Arithmetic, arithmetic, as_matrix, has_fast, uses_native_kernel
from paddle_post.ops.cpu.pointwise import typed
from paddle_post.ops.devices import Precision
from paddle_post.ops.gradients import apply, gradient_of, recipe_of, weight_gradients
from paddle_post.ops.reference import Weight

_ADAPTER = struct.Struct("3P3q")  # `Adapter` in csrc/adapters.cc, after its weight


def serves(precision: Precision) -> bool:
    """An emulated precision rounds each operand and each product by itself."""
    return native.library() is not None and uses_native_kernel() and (not precision.is_mixed or has_fast(precision))


def adapted_linear(
    x: Tensor,
    weight: Weight,
    a: Tensor,
    b: Tensor,
    diagonal: Tensor,
    precision: Precision,
    dtype: paddle.dtype,
    backward_only: bool,
) -> Tensor:
    return apply(_Adapted, x, weight, a, b, (diagonal, arithmetic(precision), dtype, backward_only))


def _adapter(weight: Weight, a: Tensor, b: Tensor, diagonal: Tensor, way: Arithmetic) -> bytes:
    addresses = native.pointer(a), native.pointer(b), native.pointer(diagonal)
    return as_matrix(weight, *weight.shape) + _ADAPTER.pack(*addresses, diagonal.shape[1], b.shape[1], way)


class _Adapted(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Tensor, b: Tensor, settings: tuple[Any, ...]) -> Tensor:
        diagonal, way, dtype, backward_only = settings
        (rows, inputs), (outputs, rank), width = x.shape, b.shape, a.shape[0]
        if (weight.shape, a.shape) != ([outputs, inputs], [diagonal.shape[1] * rank, inputs]):
            raise ValueError(f"Cannot multiply {x.shape} by {weight.shape}, adapted by {b.shape} and {a.shape}")
        ctx.weight, ctx.constants, ctx.needs_dx = weight, (diagonal, way), not x.stop_gradient
        (ctx.make_x, sources), ctx.dtype, x = recipe_of(x), x.dtype, x.contiguous()
        low = native.empty(rows, width, dtype=paddle.float32 if way is Arithmetic.SINGLE else paddle.bfloat16)
        y = None if backward_only else native.empty(rows, outputs, dtype=dtype)
        ctx.save_for_backward(a, b, low, *sources)
        native.call(
            "adapted_forward", _adapter(weight, a, b, *ctx.constants), as_matrix(x, rows, inputs), low, *typed(y)
        )
        return paddle.zeros([rows, outputs], dtype) if y is None else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *sources), dy = ctx.saved_tensor(), dy.contiguous()
        totals: dict[str, Tensor] = {}
        da, db = (
            gradient_of(a, lambda total: totals.update(a=total)),
            gradient_of(b, lambda total: totals.update(b=total)),
        )
        adapter, shape = _adapter(ctx.weight, a, b, *ctx.constants), (dy.shape[0], a.shape[1])
        dx = native.empty(*shape, dtype=ctx.dtype) if ctx.needs_dx else None
        gradients = (as_matrix(dy, *dy.shape), *typed(dx), totals.get("a"), totals.get("b"))
        returned = dx, *weight_gradients(ctx.weight, lambda _frozen: None), da, db
        x = ctx.make_x(*sources).contiguous()
        native.call("adapted_backward", adapter, as_matrix(x, *shape), low, *gradients)
        return returned

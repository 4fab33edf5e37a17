"""A linear layer in 16 bits whose weight gradient is summed in float32."""

from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Lookup, gradient_of

ALIGNMENT = 8  # of a 16-bit matrix's rows, for the tensor cores


def linear(x: Tensor, weight: Tensor, precision: Precision = FLOAT32) -> Tensor:
    return _Linear.apply(x.astype(precision.name), weight)


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    return Lookup.apply(tokens, weight, reference.add_rows)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left`, transposed, times `right` to the float32 `total`, in place."""
    if left.dtype != paddle.float32 and left.shape[-1] % ALIGNMENT == 0 and right.shape[-1] % ALIGNMENT == 0:
        return _C_ops.fused_linear_param_grad_add(left, right, total, None, True, False)[0]
    return total.add_(paddle.matmul(left.astype("float32"), right.astype("float32"), transpose_x=True))


class _Linear(PyLayer):
    """Lowers the weight in each pass. Kept between them, the copies would be a second model, whole under stage 3."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.needs_dx, ctx.trains = not x.stop_gradient, not weight.stop_gradient
        ctx.save_for_backward(*((weight, x) if ctx.trains else (weight,)))
        return paddle.matmul(x, weight.astype(x.dtype))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, *inputs = ctx.saved_tensor()
        dx = paddle.matmul(dy, weight.astype(dy.dtype), transpose_y=True) if ctx.needs_dx else None
        if not ctx.trains:
            return dx, None
        return dx, gradient_of(weight, lambda total: add_product(total, inputs[0], dy))

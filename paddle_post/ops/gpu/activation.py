"""A feed-forward block's activation: on Paddle's fused kernel for SiLU, and otherwise on our Triton kernel."""

from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import kernels
from paddle_post.kernels.activation_spec import SILU, Activation
from paddle_post.ops import reference
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gpu import pointwise, triton_device
from paddle_post.ops.gradients import apply


def activate(x: Tensor, precision: Precision = FLOAT32, activation: Activation = SILU) -> Tensor:
    if activation == SILU:
        return pointwise.swiglu(x)
    if not triton_device.usable("activation"):
        return reference.activate(x.astype("float32"), activation).astype(x.dtype)
    return apply(_Activate, x.contiguous(), activation)


class _Activate(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x)
        return kernels.activation.forward(triton_device.current(), x, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensor()
        return kernels.activation.backward(triton_device.current(), x, dy.contiguous(), ctx.activation)

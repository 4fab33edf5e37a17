"""The optimizer's arithmetic on a GPU."""

from collections.abc import Sequence

import paddle
from paddle import Tensor, _C_ops

from paddle_post import kernels
from paddle_post.kernels.adamw_step import AdamWStep
from paddle_post.ops import reference
from paddle_post.ops.gpu import triton_device
from paddle_post.ops.tensors import without_gradients


def sum_squares(x: Tensor) -> Tensor:
    return _C_ops.squared_l2_norm(x.astype("float32")).astype("float64").reshape([])


def zeros(sizes: Sequence[int], dtype: paddle.dtype | str) -> list[Tensor]:
    return [paddle.zeros([size], dtype) for size in sizes]


def master_dtype(_weight_dtype: paddle.dtype) -> str:
    return "float32"


@without_gradients
def adamw_update(
    weight: Tensor, master: Tensor | None, grad: Tensor, moments: Sequence[Tensor], step: AdamWStep
) -> None:
    """Moments in pinned memory are copied to the GPU and back. The host must synchronize before it reads them."""
    on_device = [moment.cuda(blocking=False) for moment in moments]
    if triton_device.usable("adamw"):
        kernels.adamw.update(triton_device.current(), weight, master, grad.contiguous(), on_device, step)
    else:
        reference.adamw_update(weight if master is None else master, grad, on_device, step)
        if master is not None:
            weight.copy_(master.astype(weight.dtype), False)
    for moment, updated in zip(moments, on_device, strict=True):
        if updated is not moment:
            moment.copy_(updated, False)

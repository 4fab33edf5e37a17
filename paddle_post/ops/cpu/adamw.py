"""The optimizer's arithmetic, for one tensor."""

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.reference import AdamWStep


def sum_squares(x: Tensor) -> Tensor:
    """Returns a float64 scalar."""
    if not native.serves(x, also_bfloat16=True):
        return reference.sum_squares(x)
    result = paddle.empty([], "float64")
    native.call("sum_squares", x.contiguous(), x.dtype == paddle.bfloat16, result, int(x.size))
    return result


def zeros(sizes: Sequence[int], dtype: paddle.dtype | str) -> list[Tensor]:
    """Flat buffers. All threads write them, since the first write to a page takes far longer than the zeros."""
    clear(buffers := [paddle.empty([size], dtype) for size in sizes])
    return buffers


def clear(tensors: Sequence[Tensor]) -> None:
    if not all(x.place.is_cpu_place() for x in tensors) or native.library() is None:
        return reference.clear(tensors)
    spans = [(native.pointer(x), size * x.element_size()) for x in tensors if (size := math.prod(x.shape))]
    native.call("clear", np.array(spans, np.int64).tobytes(), len(spans))


def master_dtype(weight_dtype: paddle.dtype) -> str:
    """A bfloat16 weight is the upper half of its float32 master, so only the remainder is kept beside it."""
    return "int16" if weight_dtype == paddle.bfloat16 and native.library() else "float32"


def adamw_update(
    weight: Tensor, master: Tensor | None, grad: Tensor, moments: Sequence[Tensor], step: AdamWStep
) -> None:
    """Updates flat tensors in place. A weight in 16 bits has a `master` of `master_dtype`.

    `moments` is two float32 tensors, or one int16 tensor of their codes.
    """
    if master is not None and master.dtype == paddle.float32:
        adamw_update(master, None, grad, moments, step)
        weight.copy_(master.astype(weight.dtype), True)
    elif native.serves(grad):
        native.call("adamw", weight, master, grad.contiguous(), *[*moments, None][:2], int(grad.size), *step.factors())
    else:
        reference.adamw_update(weight, grad, moments, step)

"""The optimizer's arithmetic, for one tensor."""

import paddle
from paddle import Tensor

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.reference import AdamWStep


def sum_squares(x: Tensor) -> Tensor:
    """As a float64 scalar."""
    if not native.serves(x):
        return reference.sum_squares(x)
    result = paddle.empty([], "float64")
    native.call("sum_squares", x.contiguous(), result, int(x.size))
    return result


def adamw_update(weight: Tensor, grad: Tensor, moment1: Tensor, moment2: Tensor, step: AdamWStep) -> None:
    """Update the weight and both moments, which are flat, in place."""
    if not native.serves(weight):
        return reference.adamw_update(weight, grad, moment1, moment2, step)
    factors = (
        step.grad_scale,
        step.beta1,
        step.beta2,
        step.epsilon,
        1 - step.learning_rate * step.weight_decay,
        step.learning_rate / (1 - step.beta1**step.number),
        1 / (1 - step.beta2**step.number),
    )
    native.call("adamw", weight, grad.contiguous(), moment1, moment2, int(weight.size), *map(float, factors))

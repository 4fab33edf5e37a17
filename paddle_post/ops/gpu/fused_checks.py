"""Checks of the fused kernels that we take from Paddle, whose behaviour a new version of Paddle may change."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle

from paddle_post.common.errors import RunError
from paddle_post.ops import parity, reference
from paddle_post.ops.devices import Precision
from paddle_post.ops.gpu import adamw as fused_adamw
from paddle_post.ops.gpu import pointwise, triton_device
from paddle_post.ops.gpu.first_contact import KernelCheck

_TOKENS = 256
_OUTLIERS = 30.0


def rope(head_dim: int, rotated: int, interleaved: bool, precision: Precision) -> KernelCheck:
    def error(rng: np.random.Generator) -> float:
        angles = rng.uniform(-np.pi, np.pi, (100, rotated // 2)).astype(np.float32)
        tables = (np.cos(angles), np.sin(angles), rng.integers(100, size=_TOKENS, dtype=np.int32))
        cos, sin, positions = map(paddle.to_tensor, tables)
        rotation = reference.Rotation(cos, sin, positions, interleaved)
        fused, plain = (partial(form, rotation=rotation) for form in (pointwise.rope, reference.rope))
        return parity.worst_error(fused, plain, [_activations(rng, precision, 2, head_dim)])

    return _check("rope", f"{rotated} of a head's {head_dim} numbers{', interleaved' * interleaved}", error, precision)


def swiglu(units: int, precision: Precision) -> KernelCheck:
    def error(rng: np.random.Generator) -> float:
        return parity.worst_error(pointwise.swiglu, reference.activate, [_activations(rng, precision, 2 * units)])

    return _check("swiglu", f"{units} units", error, precision)


def weight_gradient(width: int, precision: Precision) -> KernelCheck:
    def error(rng: np.random.Generator) -> float:
        left, right = (_activations(rng, precision, size).detach() for size in (256, width))
        product = paddle.matmul(left.astype("float64"), right.astype("float64"), transpose_x=True)
        total = product.astype("float32")
        triton_device.add_product(total, left, right)
        return parity.relative_error(total, 2 * product)

    return _check("weight gradient", f"a width of {width}", error, precision)


def adamw(precision: Precision) -> KernelCheck:
    def error(rng: np.random.Generator) -> float:
        actual = [paddle.to_tensor(rng.uniform(0.5, 1, 2145), "float32") for _ in range(4)]
        expected = [each.astype("float64") for each in actual]
        step = reference.AdamWStep(
            number=3, learning_rate=0.5, beta1=0.8, beta2=0.95, epsilon=0.1, weight_decay=0.5, grad_scale=0.3
        )
        master, grad, moment1, moment2 = actual
        fused_adamw.adamw_update(weight := master.astype(precision.name).clone(), master, grad, moment1, moment2, step)
        reference.adamw_update(expected[0], expected[1], expected[2], expected[3], step)
        return max(map(parity.relative_error, [weight, *actual], [expected[0], *expected]))

    return _check("adamw", "weights", error, precision)


def _activations(rng: np.random.Generator, precision: Precision, *shape: int) -> paddle.Tensor:
    values = rng.standard_normal((_TOKENS, *shape), np.float32)
    values[..., ::64] *= _OUTLIERS
    tensor = paddle.to_tensor(values).astype(precision.name)
    tensor.stop_gradient = False
    return tensor


def _check(kernel: str, shape: str, error: Callable[[np.random.Generator], float], precision: Precision) -> KernelCheck:
    def run() -> float:
        if (found := error(np.random.default_rng(0))) > parity.tolerance(precision):
            raise RunError(f"is off from its reference by {found:.1e}")
        return found

    return KernelCheck(kernel, f"{shape} in {precision.name}", run)

"""Checks of the fused kernels that we take from Paddle, whose behaviour a new version of Paddle may change."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle

from paddle_post.common.errors import RunError
from paddle_post.ops import parity, reference
from paddle_post.ops.devices import Precision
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

"""Matrix products that read a weight in the form that it is held in, and can add to their result."""

import ctypes
import math
import struct
import time
from enum import IntEnum
from functools import cache

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.common import machine
from paddle_post.common.quantization import NF4_LEVELS
from paddle_post.ops.cpu import native
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.reference import QuantizedMatrix, Weight, widened

_FORMS = {paddle.float32: 0, paddle.bfloat16: 1, paddle.int8: 2, paddle.uint8: 3}
_MATRIX = struct.Struct("3P4q")  # `Matrix` in csrc/matrix.h


class Arithmetic(IntEnum):
    """As in csrc/amx.h."""

    SINGLE, PAIRS, AMX, ROUNDED_SINGLE = range(4)


def as_matrix(x: Weight, rows: int, columns: int) -> bytes:
    if not isinstance(x, QuantizedMatrix):
        return _MATRIX.pack(native.pointer(x), 0, 0, _FORMS[x.dtype], rows, columns, 0)
    addresses = (native.pointer(x.codes), native.pointer(x.scales), NF4_LEVELS.ctypes.data)
    return _MATRIX.pack(*addresses, _FORMS[x.codes.dtype], rows, columns, columns // x.scales.shape[1])


def matmul(
    a: Tensor,
    b: Weight,
    layout: str = "NN",
    into: Tensor | None = None,
    add: bool = False,
    precision: Precision = FLOAT32,
    rounds: bool = False,
    plus: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Multiplies `a` by `b` into float32. Pass each as an `operand` of `precision`.

    `layout` has a T for each of the two that is transposed. With `rounds`, the result is rounded to `precision`, as on
    a GPU. `plus` are the factors of a thin product in the same layout, which is added. Where the CPU `has_fast`
    bfloat16, `a` may be in that type, and so may an `into` that is not added to.
    """
    a_turned, b_turned, a_shape, b_shape = layout[0] == "T", layout[1] == "T", a.shape, b.shape
    (rows, depth), (b_depth, width) = a_shape[:: -1 if a_turned else 1], b_shape[:: -1 if b_turned else 1]
    if depth != b_depth or (into is not None and into.shape != [rows, width]):
        raise ValueError(f"Cannot multiply {a.shape} by {b.shape} as {layout}")
    is_fast = has_fast(precision)
    if rounds and precision.is_mixed and not is_fast:
        product = rounded(matmul(a, b, layout), precision)
    elif native.serves(a, also_bfloat16=is_fast) and rows * width * depth and uses_native_kernel():
        a, b = a.contiguous(), b.contiguous() if isinstance(b, Tensor) else b
        into = native.empty(rows, width) if into is None else into
        factors = (as_matrix(a, *a_shape), a_turned, as_matrix(b, *b_shape), b_turned)
        form = arithmetic(precision).value, into.dtype == paddle.bfloat16, is_fast and rounds
        thin = [as_matrix(x, *x.shape) for x in plus] if plus else (None, None)
        native.call("matmul", *factors, into, add, *form, *thin)
        return into
    else:
        product = paddle.matmul(a, widened(b, a.dtype), a_turned, b_turned)
    if into is not None:
        into.add_(product) if add else into.copy_(product, True)
    result = product if into is None else into
    return matmul(*plus, layout, result, True, precision, rounds) if plus else result


def arithmetic(precision: Precision) -> Arithmetic:
    if not has_fast(precision):
        return Arithmetic.SINGLE
    return Arithmetic.AMX if uses_amx() else Arithmetic.PAIRS if uses_pairs() else Arithmetic.ROUNDED_SINGLE


@cache
def uses_pairs() -> bool:
    """Whether the vectors' bfloat16 products are worth using. If not, rounded numbers are multiplied in float32.

    A core runs them at about twice, once or half its float32 rate. The bound is between those, so every run agrees.
    """
    kernels, ratio = native.library(), ctypes.c_double()
    assert kernels is not None
    kernels.speed_of_pairs(ctypes.byref(ratio))
    return ratio.value > 0.8


@cache
def uses_native_kernel() -> bool:
    """Our matmul is tuned for x86's wide vectors. Elsewhere Paddle's BLAS multiplies a widened copy."""
    return machine.instruction_set() != "baseline"


@cache
def uses_amx() -> bool:
    """Whether bfloat16 is multiplied in Intel's tile registers, which are several times as fast as its vectors."""
    kernels = native.library()
    return kernels is not None and bool(kernels.request_amx())


def has_fast(precision: Precision) -> bool:
    """Whether the CPU multiplies in this low type. If not, it multiplies rounded copies in float32."""
    return precision.name == "bfloat16" and machine.has_bfloat16() and native.library() is not None


def narrow_dtype(precision: Precision) -> str:
    """The type of an activation that only our own ops read. Those take bfloat16 where the CPU multiplies in it."""
    return precision.name if has_fast(precision) else "float32"


def operand(x: Weight, precision: Precision) -> Weight:
    """Rounds `x` for a matmul in `precision`, unless the CPU's matmul in that type does so itself."""
    if not precision.is_mixed or has_fast(precision):
        return x
    is_rounded = precision.name == "bfloat16" and isinstance(x, Tensor) and x.dtype == paddle.bfloat16
    return x if is_rounded else rounded(widened(x, "float32"), precision)


def rounded(x: Tensor, precision: Precision) -> Tensor:
    """Rounds `x` to `precision`, and returns it in float32."""
    if not precision.is_mixed:
        return x
    if precision.name != "bfloat16" or not native.serves(x) or 0 in x.shape:
        return x.astype(precision.name).astype("float32")
    y = native.empty(*x.shape)
    native.call("round_as_bfloat16", x.contiguous(), y, math.prod(x.shape))
    return y


def add_weight_gradient(total: Tensor, left: Tensor, right: Tensor, precision: Precision) -> None:
    """Add `left`, transposed, times `right`. An emulated product is rounded, so that fp16 can overflow in it."""
    matmul(left, right, "TN", total, add=True, precision=precision, rounds=not has_fast(precision))


@cache
def peak_flops(precision: Precision) -> float | None:
    """This process's FLOP/s on a square product that stays in the cache: the median of those that fit in 20 ms."""
    size = 768 if machine.thread_count() <= 8 else 2048
    a, b, c = (paddle.ones([size, size], "float32") for _ in range(3))
    times: list[float] = []
    while sum(times) < 0.02 or len(times) < 5:
        began = time.perf_counter()
        matmul(a, b, into=c, precision=precision)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / float(np.median(times))

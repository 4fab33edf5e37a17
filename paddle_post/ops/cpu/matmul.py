"""Matrix products that can add to their result, as `paddle.matmul` cannot, on the libraries in Paddle's wheel."""

import ctypes
import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.common import machine
from paddle_post.common.log import logger
from paddle_post.ops.cpu import native
from paddle_post.ops.devices import Precision

_FEW_ROWS = 12  # above this, MKL's copy of the weight pays for itself
_ROW_MAJOR, _AS_IS = 101, 111  # from cblas.h, where the next number means transposed


def matmul(a: Tensor, b: Tensor, layout: str = "NN", into: Tensor | None = None, add: bool = False) -> Tensor:
    """`layout` has a T for each of the two that is transposed. The result is float32 also where they are `lowered`."""
    (rows, depth), (b_depth, width) = (
        x.shape[:: -1 if mark == "T" else 1] for x, mark in zip((a, b), layout, strict=True)
    )
    if depth != b_depth or a.dtype != b.dtype or (into is not None and into.shape != [rows, width]):
        raise ValueError(f"Cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape} as {layout}")
    is_low, sgemm = a.dtype == paddle.bfloat16, native.bundled("libmklml_intel.so", "cblas_sgemm")
    if not is_low and not (sgemm and native.serves(a) and rows * width * depth):
        product = paddle.matmul(a, b, layout[0] == "T", layout[1] == "T")
        return product if into is None else into.add_(product) if add else paddle.assign(product, into)
    a, b, c = a.contiguous(), b.contiguous(), native.empty(rows, width) if into is None else into

    def operands(whole: Callable[[int], object]) -> list[object]:
        """What follows the layout in a BLAS's arguments."""
        a_at, b_at, c_at = ([native.pointer(x), whole(x.shape[1])] for x in (a, b, c))
        return [*map(whole, (rows, width, depth)), ctypes.c_float(1), *a_at, *b_at, ctypes.c_float(add), *c_at]

    if is_low:
        if status := _bfloat16_gemm()(*(ctypes.c_char(mark.encode()) for mark in layout), *operands(ctypes.c_int64)):
            raise ArithmeticError(f"oneDNN's bfloat16 matmul failed with status {status}")
    elif rows <= _FEW_ROWS and layout[0] == "N" and not add:
        native.call("few_rows" if layout == "NN" else "few_rows_transposed", a, b, c, rows, width, depth)
    else:
        sgemm(_ROW_MAJOR, *(_AS_IS + (mark == "T") for mark in layout), *operands(ctypes.c_int))
    return c


def has_fast(precision: Precision) -> bool:
    """Whether matmuls in this low type beat float32 here. If not, they multiply rounded copies in float32."""
    return precision.name == "bfloat16" and has_bfloat16()


def operand(x: Tensor, precision: Precision) -> Tensor:
    """As a matmul in this precision reads it."""
    return lowered(x) if has_fast(precision) else rounded(x, precision)


def rounded(x: Tensor, precision: Precision) -> Tensor:
    """Still in float32."""
    if not precision.is_mixed:
        return x
    if precision.name != "bfloat16" or not native.serves(x) or 0 in x.shape:
        return x.astype(precision.name).astype("float32")
    y = native.empty(*x.shape)
    native.call("round_as_bfloat16", x.contiguous(), y, math.prod(x.shape))
    return y


def add_weight_gradient(total: Tensor, left: Tensor, right: Tensor, precision: Precision) -> None:
    """Add `left`, transposed, times `right`. An emulated product is rounded, so that fp16 can overflow in it."""
    if precision.is_mixed and not has_fast(precision):
        total.add_(rounded(matmul(left, right, "TN"), precision))
    else:
        matmul(left, right, "TN", total, add=True)


def lowered(x: Tensor) -> Tensor:
    """In bfloat16, for `matmul` on a CPU that `has_bfloat16`."""
    y = native.empty(*x.shape, dtype=paddle.bfloat16)
    native.call("to_bfloat16", x.contiguous(), y, math.prod(x.shape))
    return y


def _bfloat16_gemm() -> Any:
    return native.bundled("libdnnl.so.3", "dnnl_gemm_bf16bf16f32")


@cache
def has_bfloat16() -> bool:
    """Whether the CPU has the instructions, and oneDNN gives the right numbers with them."""
    if not (machine.has_bfloat16() and native.library() and _bfloat16_gemm()):
        return False
    if threads := native.bundled("libdnnl.so.3", "omp_set_num_threads"):  # its OpenMP is not MKL's
        threads(machine.thread_count())
    rng = np.random.default_rng(0)
    a, b, start = (rng.integers(-8, 8, shape).astype(np.float32) for shape in ((35, 70), (70, 19), (35, 19)))
    try:
        for layout, pair in {"NN": (a, b), "NT": (a, b.T), "TN": (a.T, b)}.items():
            result, left, right = (paddle.to_tensor(x.copy(), place="cpu") for x in (start, *pair))
            matmul(lowered(left), lowered(right), layout, result, add=True)
            if not np.array_equal(result.numpy(), start + a @ b):
                raise ArithmeticError(f"oneDNN's {layout} product is wrong")
    except ArithmeticError as error:
        logger.warning("This CPU's bfloat16 instructions are not used: %s.", error)
        return False
    return True


def peak_flops(precision: Precision) -> float | None:
    """This process's FLOP/s on a square product that stays in the cache: the median of those that fit in 0.1 s."""
    size = 768 if machine.thread_count() <= 8 else 2048
    a, b, c = (paddle.ones([size, size], "float32") for _ in range(3))
    if has_fast(precision):
        a, b = lowered(a), lowered(b)
    times: list[float] = []
    while sum(times) < 0.1 or len(times) < 3:
        began = time.perf_counter()
        matmul(a, b, into=c)
        times.append(time.perf_counter() - began)
    return 2 * size**3 / float(np.median(times))

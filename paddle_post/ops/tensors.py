"""Tensors made without Paddle's `Tensor` constructor, which leaks a Python object or two at every call.

`paddle.to_tensor` and `Tensor._slice` both reach that constructor, so code that runs at every step uses these instead.
"""

import ctypes
import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import paddle
from numpy.typing import DTypeLike
from paddle import Tensor

_CPU = paddle.CPUPlace()
Matrix = TypeVar("Matrix")

P = ParamSpec("P")
R = TypeVar("R")


def from_host(values: Any, dtype: str | None = None, place: Any = _CPU) -> Tensor:
    """A copy of an array, list or number. As in `paddle.to_tensor`, Python's floats become float32."""
    array = np.asarray(values, dtype)
    if dtype is None and array.dtype == np.float64 and not isinstance(values, np.ndarray | np.number):
        array = array.astype(np.float32)
    tensor = _blank()
    tensor.get_tensor().set(array, place)
    return tensor


def on_array(array: np.ndarray) -> Tensor:
    """A tensor on the array's memory. The array lives for as long as it or any view of it does."""
    tensor = _blank()
    tensor.get_tensor().set(array, _CPU, True)
    return tensor


def row_view(whole: Matrix, start: int, stop: int) -> Matrix:
    """Rows of a tensor or a quantized matrix that share its memory, outside autograd.

    Unlike `whole[start:stop]`, this is never a copy, whatever Paddle's flags say about strides.
    """
    if not isinstance(whole, Tensor):
        return whole.row_view(start, stop)  # type: ignore[attr-defined]
    view = _blank()
    view.get_tensor()._share_data_with(whole.get_tensor()._slice(start, stop))
    return view


def alias(x: Tensor) -> Tensor:
    """The same memory in a new tensor. Paddle takes a `PyLayer` that returns its input to have overwritten it."""
    return row_view(x.contiguous(), 0, x.shape[0])


def host_view(x: Tensor, dtype: DTypeLike) -> np.ndarray:
    """The memory of a contiguous tensor on the CPU, as a flat array. It is valid only while `x` keeps that memory."""
    memory = (ctypes.c_byte * (math.prod(x.shape) * x.element_size())).from_address(x.data_ptr())
    return np.frombuffer(memory, dtype)


def _blank() -> Tensor:
    return paddle._C_ops.empty([0], paddle.float32, _CPU)


def without_gradients(function: Callable[P, R]) -> Callable[P, R]:
    """Paddle's own decorator keeps one earlier mode for all calls, so a nested call would leave gradients off."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with paddle.no_grad():
            return function(*args, **kwargs)

    return wrapped

"""Load the compiled kernels and call them on Paddle's tensors."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import paddle
from platformdirs import user_cache_path

from paddle_post.common import machine
from paddle_post.common.log import logger
from paddle_post.ops.cpu import build
from paddle_post.ops.tensors import from_host

_CPU = paddle.CPUPlace()
_PLAIN = {bool, bytes, float, int, type(None)}


class Observer(Protocol):
    """It supplies the memory of results, and is told of every address and call, as a recording needs."""

    def empty(self, shape: Sequence[int], dtype: paddle.dtype) -> paddle.Tensor | None: ...

    def on_pointer(self, tensor: paddle.Tensor, address: int) -> None: ...

    def on_call(self, kernel: Any, arguments: Sequence[bytes | int | float | None]) -> None: ...


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


@cache
def library() -> ctypes.CDLL | None:
    """The kernels for this CPU: those built at installation, else built now, else None."""
    flags = build.INSTRUCTION_SETS[machine.instruction_set()]
    cache_folder = user_cache_path("paddle-post") / "kernels"
    built = [folder / build.library_name(flags) for folder in (Path(__file__).parent, cache_folder)]
    try:
        return load(next(filter(Path.exists, built), None) or build.compile_library(flags, cache_folder))
    except OSError as error:
        logger.warning(
            "The CPU kernels could not be built (%s). Paddle's stock ops give the same numbers, more slowly. "
            "Install a C++ compiler, such as g++, and run again.",
            error,
        )
        return None


def load(path: Path) -> ctypes.CDLL:
    kernels = ctypes.CDLL(str(path))
    kernels.use_threads(bundled("libiomp5.so", "GOMP_parallel"), ctypes.c_int64(machine.thread_count()))
    return kernels


@cache
def bundled(file: str, function: str) -> Any:
    """A function of a library that comes with Paddle; None where this build has none."""
    try:
        return getattr(ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / file)), function)
    except (OSError, AttributeError):
        return None


def to_device(values: Any, dtype: str | None = None) -> paddle.Tensor:
    """An array, list or number as a tensor, without waiting for the device's queued work."""
    return from_host(values, dtype)


def serves(tensor: paddle.Tensor, also_bfloat16: bool = False) -> bool:
    has_type = tensor.dtype == paddle.float32 or (also_bfloat16 and tensor.dtype == paddle.bfloat16)
    return has_type and tensor.place.is_cpu_place() and library() is not None


def empty(*shape: int, dtype: paddle.dtype = paddle.float32) -> paddle.Tensor:
    """Takes a quarter of the time of `paddle.empty`, which checks its arguments."""
    if (observer := _observer.get()) and (tensor := observer.empty(shape, dtype)) is not None:
        return tensor
    return paddle._C_ops.empty(list(shape), dtype, _CPU)


def pointer(tensor: paddle.Tensor, offset: int = 0) -> int:
    """The address of byte `offset`. Kernels get every tensor's address from here, or a replay would miss it."""
    if not (tensor.is_contiguous() and (address := tensor.data_ptr())):
        raise ValueError("A kernel needs contiguous tensors that hold data")
    if observer := _observer.get():
        observer.on_pointer(tensor, address + offset)
    return address + offset


def call(kernel: str, *arguments: paddle.Tensor | bytes | int | float | None) -> None:
    """Tensors and bytes go as pointers, ints as int64, floats as double and None as a null pointer."""
    function = getattr(library(), kernel)
    if function.argtypes is None:  # an int64 is passed just as a pointer is
        function.argtypes = [ctypes.c_double if isinstance(each, float) else ctypes.c_void_p for each in arguments]
    plain: list[Any] = [each if type(each) in _PLAIN else pointer(each) for each in arguments]
    if observer := _observer.get():
        observer.on_call(function, plain)
    function(*plain)

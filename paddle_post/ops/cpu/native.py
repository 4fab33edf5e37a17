"""Load the compiled kernels and call them on Paddle's tensors."""

import ctypes
from functools import cache
from pathlib import Path

import paddle
from platformdirs import user_cache_path

from paddle_post.common import machine
from paddle_post.common.log import logger
from paddle_post.ops.cpu import build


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
            "The CPU kernels could not be built (%s). Paddle's stock ops give the same numbers, more slowly and "
            "with a square attention mask. Install a C++ compiler, such as g++, and run again.",
            error,
        )
        return None


def load(path: Path) -> ctypes.CDLL:
    kernels = ctypes.CDLL(str(path))
    pool = Path(paddle.__file__).parent / "libs" / "libiomp5.so"
    entry = ctypes.CDLL(str(pool)).GOMP_parallel if pool.exists() else None
    kernels.use_threads(entry, ctypes.c_int64(machine.thread_count()))
    return kernels


def serves(tensor: paddle.Tensor) -> bool:
    return tensor.place.is_cpu_place() and tensor.dtype == paddle.float32 and library() is not None


def call(kernel: str, *arguments: paddle.Tensor | int | float) -> None:
    """Tensors go as pointers to their data, ints as int64 and floats as double."""
    converted: list[object] = []
    for argument in arguments:
        if isinstance(argument, int):
            converted.append(ctypes.c_int64(argument))
        elif isinstance(argument, float):
            converted.append(ctypes.c_double(argument))
        elif argument.is_contiguous() and argument.data_ptr():
            converted.append(ctypes.c_void_p(argument.data_ptr()))
        else:
            raise ValueError(f"{kernel} needs contiguous tensors that hold data")
    getattr(library(), kernel)(*converted)

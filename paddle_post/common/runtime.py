"""Imports Paddle with settings tuned for this machine. Every entry point that computes calls this first."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType

from packaging.version import Version

from paddle_post.common import machine
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger

TESTED_PADDLE = "3.3.1"

_OBJECTS_WHILE_STARTING = 100_000  # new ones, between two collections
_usual_thresholds: tuple[int, int, int] | None = None
_has_users_code = False


def require_paddle() -> None:
    if find_spec("paddle") is None:
        raise InputError(
            "PaddlePaddle is not installed. In the paddle-post folder run `pip install '.[cpu]'`; for a GPU, "
            f"install paddlepaddle-gpu {TESTED_PADDLE} from Paddle's package index, as the README shows."
        )


def may_use_gpu(device: str) -> bool:
    """Tells without importing Paddle."""
    return device != "cpu" and any(metadata.distributions(name="paddlepaddle-gpu"))


def is_untested(version: str) -> bool:
    """Return whether this Paddle is of a later series than the tested one, or a source build (version 0.0.0)."""
    series = Version(version).release[:2]
    return series > Version(TESTED_PADDLE).release[:2] or series == (0, 0)


@cache
def _warn_of_version(version: str) -> None:
    logger.warning(
        "This is Paddle %s, and paddle-post is tested with %s. Run `paddle-post doctor` before you trust a long job.",
        version,
        TESTED_PADDLE,
    )


def own_process() -> None:
    """For a process that runs one command. Its modules last until it ends, so the garbage collector can skip them."""
    global _usual_thresholds
    _usual_thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_WHILE_STARTING)
    atexit.register(lambda: gc.unfreeze() if _has_users_code else gc.freeze())


def expect_users_code() -> None:
    """Such code may leave a file open, which only the collector then flushes at the exit."""
    global _has_users_code
    _has_users_code = True


def _collect_as_usual() -> None:
    """From now on a cycle may hold tensors, so it must not wait long."""
    global _usual_thresholds
    if _usual_thresholds:
        gc.freeze()
        gc.set_threshold(*_usual_thresholds)
        _usual_thresholds = None


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause garbage collection, which only slows a large import: it makes many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _deferring(name: str) -> Iterator[None]:
    """Code that imports the module meanwhile gets a stand-in, which imports it on first use."""
    stand_in = ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def attribute(wanted: str) -> object:
        withdraw()
        return getattr(import_module(name), wanted)

    vars(stand_in)["__getattr__"] = attribute
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()


def start_paddle(device: str = "auto") -> str:
    """Import and configure Paddle, and return the device in use: "cpu" or "gpu"."""
    require_paddle()
    threads = machine.thread_count()
    machine.choose_matmul_path()
    os.environ.setdefault("GLOG_minloglevel", "1")  # warnings and errors
    chosen = os.environ.pop("OMP_NUM_THREADS", None)  # with it Paddle warns against using more than one core
    with warnings.catch_warnings(), _without_collecting(), _deferring("httpx"):  # Paddle needs it only to download
        warnings.filterwarnings("ignore", "No ccache found")
        import paddle

        _collect_as_usual()
    os.environ.pop("OMP_NUM_THREADS", None)  # otherwise the 1 that Paddle sets would reach the user's child processes
    if chosen is not None:
        os.environ["OMP_NUM_THREADS"] = chosen

    if is_untested(paddle.__version__):
        _warn_of_version(paddle.__version__)
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    if device == "gpu" and not has_gpu:
        raise InputError("device is gpu, but Paddle finds no GPU here. Install paddlepaddle-gpu, or set device to cpu.")
    if has_gpu and device != "cpu":
        paddle.set_device("gpu")
        return "gpu"
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(threads)
    machine.keep_freed_memory()
    machine.use_huge_pages()
    return "cpu"

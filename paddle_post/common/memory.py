"""Returns a finished job's memory to the system, for a program that goes on running."""

import functools
import gc
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paddle_post.common import machine
from paddle_post.common.errors import InputError, RunError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def giving_memory_back(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Both malloc and Paddle's GPU allocator keep freed memory for reuse, until they are told to release it."""

    @functools.wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return job(*arguments, **keywords)
        except (InputError, RunError, KeyboardInterrupt, SystemExit) as error:
            _clear_frames(error)  # a notebook keeps the last error, whose frames would keep the model
            raise
        finally:
            gc.collect()  # a model's layers and their hooks refer to one another
            if (paddle := sys.modules.get("paddle")) and paddle.get_device().startswith("gpu"):
                paddle.device.cuda.empty_cache()
            machine.release_freed_memory()

    return run


def _clear_frames(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

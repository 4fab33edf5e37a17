"""The errors that commands report without a traceback."""

import re

# From a backward pass, Paddle raises an OSError that only quotes the real one. CUDA has words of its own.
_OUT_OF_MEMORY = re.compile(r"MemoryError: |ResourceExhausted|std::bad_alloc|out of memory|_STATUS_ALLOC_FAILED")


class InputError(Exception):
    """A fault in what the user gave us. The message names the file, line or key, and the remedy. Status 2."""


class RunError(Exception):
    """A run that started well cannot go on, as with a full disk or a loss that is not finite. Status 1."""


class Diverged(RunError):
    """The loss, the gradient or the weights are no longer finite."""


class SamplingFailed(RunError):
    """A user's function could not supply or reward replies. The weights are whole."""


def is_out_of_memory(error: BaseException) -> bool:
    # The system's own errors have a number, and quote file names.
    return isinstance(error, MemoryError) or (
        not getattr(error, "errno", None) and bool(_OUT_OF_MEMORY.search(str(error)))
    )

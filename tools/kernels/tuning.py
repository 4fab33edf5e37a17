"""Time a case's kernel launches under other tile sizes. Processes compile together, and take turns on the GPU."""

import fcntl
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from triton.testing import do_bench

from paddle_post.kernels.checking import KernelCase
from tools.kernels import torch_device
from tools.kernels.bench import Bench

# Values for names in paddle_post.kernels. A function is replaced by one that returns the value.
Variant = dict[str, Any]
# The seconds of each launch, or why the variant cannot run.
Timing = tuple[Variant, dict[str, float] | str]
_VARIANTS_A_PROCESS = 3


class Sweep(NamedTuple):
    case: KernelCase
    kernels: tuple[str, ...]  # the functions to time
    variants: list[Variant]


def batches(sweep: Sweep) -> list[list[Variant]]:
    variants = [{}, *sweep.variants]
    return [variants[start : start + _VARIANTS_A_PROCESS] for start in range(0, len(variants), _VARIANTS_A_PROCESS)]


def time_launches(sweep: Sweep, variants: list[Variant], lock: str, interprets: bool) -> list[Timing]:
    device = torch_device.interpreter() if interprets else torch_device.gpu()
    timed, timings = Bench(device).seconds if interprets else _least_seconds, list[Timing]()
    arrays = {
        name: torch.randn(operand.shape, dtype=getattr(torch, operand.dtype), device=device.place)
        if "float" in operand.dtype
        else device.upload(operand.values(), operand.dtype)
        for name, operand in sweep.case.operands(np.random.default_rng(0)).items()
    }
    for variant in variants:
        try:
            with ExitStack() as stack:
                for name, value in variant.items():
                    path = f"paddle_post.kernels.{name}"
                    replacement = (lambda *_, value=value, **__: value) if callable(resolve_name(path)) else value
                    stack.enter_context(patch(path, replacement))
                recorded = stack.enter_context(patch.object(device, "_run", wraps=device._run))
                sweep.case.run(device, arrays)
        except Exception as error:  # most often, the tile does not fit in shared memory
            timings.append((variant, type(error).__name__))
            continue
        calls = [call.args for call in recorded.call_args_list if call.args[0].__name__ in sweep.kernels]
        with open(lock) as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            seconds = [timed(partial(device._run, *call)) for call in calls]
        names = [f"{number} {call[0].__name__}" for number, call in enumerate(calls, 1)]
        timings.append((variant, dict(zip(names, seconds, strict=True))))
    return timings


def _least_seconds(work: Callable[[], object]) -> float:
    """Not the median, as the other processes use the GPU for moments while they prepare."""
    return float(do_bench(work, warmup=2, rep=10, return_mode="min")) / 1e3


def ranking(find_timings: Callable[[], list[list[Timing]]]) -> Iterator[tuple[bool, str]]:
    """A line for each launch, and one for their sum. It is a fault only if the tiles in use cannot run."""
    by_launch = defaultdict[str, list[tuple[float, str]]](list)
    for variant, times in (timing for batch in find_timings() for timing in batch):
        label = " ".join(str(tuple(v) if isinstance(v, tuple) else v) for v in variant.values()) or "in use"
        if isinstance(times, str):
            yield not variant, f"{label} cannot run: {times}"
            continue
        for launch, seconds in (times | {"all": sum(times.values())} if len(times) > 1 else times).items():
            by_launch[launch].append((seconds, label))
    for launch, results in by_launch.items():
        listed = [results[0], *sorted(results[1:])]
        yield False, f"{launch}: " + "; ".join(f"{seconds * 1e6:.1f} us {label}" for seconds, label in listed)

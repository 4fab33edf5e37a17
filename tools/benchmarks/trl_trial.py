"""Find TRL's fastest variant for a job, by training one small step with each."""

import math
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]

from benchmarks import trl_peer

_WORTH_MORE_MEMORY = 0.97  # of the best time so far
_SHARE_OF_FREE_MEMORY = 0.75  # past which a variant fails, so that it cannot take the machine down


def choose(choices: dict[str, list[Any]], **job: Any) -> dict[str, Any]:
    """One choice after another: its next value is tried as long as the last was a gain."""
    trl_peer.classes(job["task"])  # once, before the forks
    largest = job["batch"] * job["keys"].get("num_generations", 1)
    best = _try({key: values[0] for key, values in choices.items()}, job)
    tried = [best]
    for key, values in choices.items():
        for value in values[1:]:
            if key == "micro_batch" and value > largest:
                break
            tried.append(_try(best["variant"] | {key: value}, job))
            if tried[-1].get("seconds", math.inf) >= _WORTH_MORE_MEMORY * best.get("seconds", math.inf):
                break
            best = tried[-1]
    if "error" in best:
        raise RuntimeError(f"No variant of TRL ran: {tried}")
    return {"best": best["variant"], "tried": tried}


def _try(variant: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """In a fork, so that none finds the memory or the kernels that another has made ready."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        try:
            return {"variant": variant} | fork.submit(_time_step, variant, job).result()
        except Exception as error:  # some variants do not run on a CPU
            return {"variant": variant, "error": f"{type(error).__name__}: {error}"[:300]}


def _time_step(variant: dict[str, Any], job: dict[str, Any]) -> dict[str, float]:
    limit = int(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    began = time.monotonic()
    trl_peer.make_trainer(**job, variant=variant).train()
    return {"seconds": time.monotonic() - began, "cpu_seconds": time.process_time()}

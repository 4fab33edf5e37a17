"""What this CPU can multiply, by torch's kernels and by ours. Each is measured in a process of its own."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from benchmarks.measure import measure_call
from paddle_post.common import machine
from paddle_post.common.runtime import start_paddle

_SIZES = (768, 2048)
_SECONDS_A_SIZE = 0.4


def rates(precision: str) -> dict[str, float]:
    """In GFLOP/s."""
    functions = {"torch": "torch_rate", "ours": "own_rate"}
    return {name: measure_call("matmul", function, precision=precision).result for name, function in functions.items()}


def torch_rate(precision: str) -> float:
    import torch

    torch.set_num_threads(machine.thread_count())

    def product(values: np.ndarray) -> Callable[[], object]:
        a, b, c = (torch.tensor(values, dtype=getattr(torch, precision)) for _ in range(3))
        return partial(torch.mm, a, b, out=c)

    return _best_rate(product)


def own_rate(precision: str) -> float:
    start_paddle("cpu")
    import paddle

    from paddle_post.ops import Precision
    from paddle_post.ops.cpu.matmul import matmul

    def product(values: np.ndarray) -> Callable[[], object]:
        a, b, c = (paddle.to_tensor(values) for _ in range(3))
        return partial(matmul, a, b.astype(precision), into=c, precision=Precision(precision))

    return _best_rate(product)


def _best_rate(product: Callable[[np.ndarray], Callable[[], object]]) -> float:
    """The median for each size of square, and the best of those."""
    found = []
    for size in _SIZES:
        multiply = product(np.random.default_rng(0).standard_normal((size, size), np.float32))
        times: list[float] = []
        while sum(times) < _SECONDS_A_SIZE or len(times) < 3:
            began = time.perf_counter()
            multiply()
            times.append(time.perf_counter() - began)
        found.append(2 * size**3 / median(times) / 1e9)
    return max(found)

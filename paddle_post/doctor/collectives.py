"""The collectives that the layouts use, on all launched ranks, each against what it should give."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_post.common.ranks import Ranks
from paddle_post.doctor.findings import CheckResult, Checks

_Exchange = Callable[[np.ndarray, int], tuple[Tensor, np.ndarray]]  # gives what a rank got, and what it should have

_TIMED_MEBIBYTES = {"cpu": 8, "gpu": 256}


def checks(ranks: Ranks, device: str) -> Checks:
    if ranks.count == 1:
        return {}
    exchanges: dict[str, _Exchange] = {
        "all-reduce": _all_reduce,
        "all-reduce of maxima": partial(_all_reduce, largest=True),
        "all-gather": _all_gather,
        "reduce-scatter": _reduce_scatter,
        "reduce": _reduce,
        "broadcast": _broadcast,
        "send and receive": _ring,
    }
    exact = {name: partial(_exact, exchange, ranks) for name, exchange in exchanges.items()}
    return {**exact, "all-reduce speed": partial(_speed, ranks, _TIMED_MEBIBYTES[device])}


def _exact(exchange: _Exchange, ranks: Ranks) -> CheckResult:
    """Every rank knows the whole table, [rank, rank, number], and contributes its own part. Sums of these are exact."""
    table = np.random.default_rng(0).integers(100, size=(ranks.count, ranks.count, 5)).astype(np.float32)
    actual, expected = exchange(table, ranks.rank)
    right = np.array_equal(actual.numpy().ravel(), expected.ravel())
    return CheckResult.of(right, f"on {ranks.count} ranks" if right else "gave wrong numbers")


def _all_reduce(table: np.ndarray, rank: int, largest: bool = False) -> tuple[Tensor, np.ndarray]:
    own = paddle.to_tensor(table[rank])
    dist.all_reduce(own, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
    return own, table.max(axis=0) if largest else table.sum(axis=0)


def _all_gather(table: np.ndarray, rank: int) -> tuple[Tensor, np.ndarray]:
    parts: list[Tensor] = []
    dist.all_gather(parts, paddle.to_tensor(table[rank]))
    return paddle.stack(parts), table


def _reduce_scatter(table: np.ndarray, rank: int) -> tuple[Tensor, np.ndarray]:
    own = paddle.empty([1, table.shape[2]], "float32")
    dist.stream.reduce_scatter(own, paddle.to_tensor(table[rank]))
    return own, table.sum(axis=0)[rank]


def _reduce(table: np.ndarray, rank: int) -> tuple[Tensor, np.ndarray]:
    parts = [paddle.to_tensor(part) for part in table[rank]]
    for target, part in enumerate(parts):
        dist.reduce(part, target)
    return parts[rank], table.sum(axis=0)[rank]


def _broadcast(table: np.ndarray, rank: int) -> tuple[Tensor, np.ndarray]:
    own = paddle.to_tensor(table[rank])
    dist.broadcast(own, len(table) - 1)
    return own, table[-1]


def _ring(table: np.ndarray, rank: int) -> tuple[Tensor, np.ndarray]:
    received = paddle.empty(table.shape[1:], "float32")
    send = partial(dist.send, paddle.to_tensor(table[rank]), (rank + 1) % len(table))
    receive = partial(dist.recv, received, (rank - 1) % len(table))
    for move in (receive, send) if rank % 2 else (send, receive):  # a send may wait for its receiver
        move()
    return received, table[rank - 1]


def _speed(ranks: Ranks, mebibytes: int) -> CheckResult:
    values, seconds = paddle.ones([mebibytes << 18], "float32"), []
    for _ in range(3):
        began = time.monotonic()
        dist.all_reduce(values)
        right = bool((values / ranks.count == 1).all())
        seconds.append(time.monotonic() - began)
        values.fill_(1)
    text = f"{mebibytes} MiB at {mebibytes / 1024 / min(seconds):.2f} GiB/s" if right else "gave wrong numbers"
    return CheckResult.of(right, text)

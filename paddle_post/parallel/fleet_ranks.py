"""The ranks that Paddle's launcher has started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.log import show_messages
from paddle_post.common.ranks import ONE_PROCESS, Ranks, T, launched_rank, launched_ranks
from paddle_post.common.runtime import require_paddle, start_paddle
from paddle_post.parallel.lifeline import Lifeline, wait_for_listener


class FleetRanks(Ranks):
    def __init__(self, device: str) -> None:
        import paddle

        if device == "cpu":
            from paddle_post.parallel import gloo

            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
            gloo.install()
        host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
        if launched_rank() and port.isdigit():
            wait_for_listener(host, int(port))
        paddle.distributed.init_parallel_env()
        self._paddle, self._dist = paddle, paddle.distributed
        self.rank, self.count = self._dist.get_rank(), self._dist.get_world_size()
        self._lifeline = Lifeline(paddle.base.core.create_or_get_global_tcp_store(), self.rank, self.count)
        self._depth = 0  # of `together`

    def sum(self, values: np.ndarray) -> np.ndarray:
        tensor = self._paddle.to_tensor(values)
        self._dist.all_reduce(tensor)
        return tensor.numpy()

    def gather(self, value: T) -> list[T]:
        values: list[T] = []
        self._dist.all_gather_object(values, value)
        return values

    def send(self, values: np.ndarray, rank: int) -> None:
        self._dist.send(self._paddle.to_tensor(np.ascontiguousarray(values)), rank)

    def receive(self, shape: tuple[int, ...], rank: int) -> np.ndarray:
        tensor = self._paddle.empty(shape, "float32")
        self._dist.recv(tensor, rank)
        return tensor.numpy()

    def each(self, work: Callable[[], T]) -> T:
        failure = None
        try:
            result = work()
        except (InputError, RunError) as error:
            failure = error
        for rank, other in enumerate(self._lifeline.gather(failure)):
            if other is not None:
                raise type(other)(f"On rank {rank}: {other}") if rank else other
        return result

    def _broadcast(self, value: T) -> T:
        values = [value]
        self._dist.broadcast_object_list(values, src=0)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        self._lifeline.needed, self._depth = True, self._depth + 1
        yield
        self._depth -= 1
        self._lifeline.needed = self._depth > 0


def join_ranks(device: str = "auto") -> Ranks:
    """Those that were launched. From here on only the first of them logs."""
    require_paddle()
    show_messages(logging.INFO if launched_rank() == 0 else logging.ERROR)
    return _connect(start_paddle(device)) if launched_ranks() > 1 else ONE_PROCESS


@cache  # once a process, however many jobs it runs
def _connect(device: str) -> Ranks:
    return FleetRanks(device)

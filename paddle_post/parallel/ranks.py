"""The job's processes, and the few things they say to each other outside the model. One process needs no Paddle."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np

from paddle_post.common.errors import InputError, RunError
from paddle_post.parallel.layout import launched_rank
from paddle_post.parallel.lifeline import Lifeline

T = TypeVar("T")


def wait_for_listener(host: str, port: int) -> None:
    """Paddle's store sleeps three seconds after each refused connection. Asking first is quicker."""
    for _ in range(200):
        with suppress(OSError), socket.create_connection((host, port), timeout=1):
            return
        time.sleep(0.05)


class Ranks:
    """A job of one process."""

    rank, count = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: np.ndarray) -> np.ndarray:
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def send(self, values: np.ndarray, rank: int) -> None:
        raise ValueError("a lone process has no rank to send to")

    def receive(self, shape: tuple[int, ...], rank: int) -> np.ndarray:
        raise ValueError("a lone process has no rank to receive from")

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank and wait for all, however long it takes. If one rank fails, all raise its error."""
        return work()

    def leader(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone, as `each` does, and give all its result."""
        result: Any = self.each(work if self.leads else lambda: None)
        return self._broadcast(result)

    def _broadcast(self, value: T) -> T:
        return value

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work that no rank may leave early. If one does, the others exit."""
        yield


class FleetRanks(Ranks):
    def __init__(self, device: str) -> None:
        import paddle

        if device == "cpu":
            from paddle_post.parallel import cpu_fleet

            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
            cpu_fleet.install()
        host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
        if launched_rank() and port.isdigit():
            wait_for_listener(host, int(port))
        paddle.distributed.init_parallel_env()
        self._paddle, self._dist = paddle, paddle.distributed
        self._store = paddle.base.core.create_or_get_global_tcp_store()
        self.rank, self.count = self._dist.get_rank(), self._dist.get_world_size()
        self._lifeline = Lifeline(self._store, self.rank, self.count)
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
        self._wait_for_all()
        for rank, other in enumerate(self.gather(failure)):
            if other is not None:
                raise type(other)(f"On rank {rank}: {other}") if rank else other
        return result

    def _wait_for_all(self) -> None:
        """A barrier without the collectives' time limit."""
        goal = -(-self._store.add("paddle_post/arrived", 1) // self.count) * self.count
        pause = 0.001
        while self._store.add("paddle_post/arrived", 0) < goal:
            time.sleep(pause := min(pause * 1.3, 0.5))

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


@cache
def connect(device: str) -> Ranks:
    """Once a process, however many jobs it runs."""
    return FleetRanks(device)

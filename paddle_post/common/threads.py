"""Work in the background that the process does not wait for."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from threading import Semaphore, Thread
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_daemon_thread(work: Callable[[], _Result]) -> "Future[_Result]":
    """A pool's thread would keep the process alive, even after Ctrl-C, for as long as its work hangs."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int) -> list[_Result]:
    """Like `map`, for work that lets go of Python's lock, such as hashing."""
    turns, futures = Semaphore(at_once), []
    for item in items:
        turns.acquire()
        futures.append(in_daemon_thread(partial(work, item)))
        futures[-1].add_done_callback(lambda _: turns.release())
    return [future.result() for future in futures]

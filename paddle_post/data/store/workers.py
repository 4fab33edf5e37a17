"""Runs an object's methods in other processes, and gives the results in order.

Forking is unsafe once Paddle or the tokenizer has started threads, and multiprocessing's other ways run the user's
script again. So each worker is a fresh interpreter. It ends when its input closes, even if the parent was killed.
"""

import gc
import os
import pickle
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.machine import thread_count

# For fewer, starting the workers takes longer than the work.
_FEWEST_JOBS = 8
_START = "import sys; sys.path[:] = sys.argv[1:]; from paddle_post.data.store.workers import serve; serve()"


def worker_count() -> int:
    """The other ranks of this machine are waiting, so their cores are free too."""
    return min(thread_count() * int(os.environ.get("PADDLE_LOCAL_SIZE", "1")), os.cpu_count() or 1)


def run_jobs(make: Callable[[], Any], method: str, jobs: Iterable[Any]) -> Generator[Any, None, None]:
    """`make().method(job)` for each job, with one object a process. `make` must pickle."""
    jobs, count = iter(jobs), worker_count()
    first = list(islice(jobs, _FEWEST_JOBS))
    if count == 1 or len(first) < _FEWEST_JOBS:
        yield from map(getattr(make(), method), chain(first, jobs))
        return
    pool = _Pool(pickle.dumps((make, method)))
    threads = ThreadPoolExecutor(count)
    pending: deque[Future[Any]] = deque()
    try:
        for job in chain(first, jobs):
            pending.append(threads.submit(pool.call, pickle.dumps(job)))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
        pool.close()


class _Pool:
    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def call(self, job: bytes) -> Any:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            worker = subprocess.Popen(
                [sys.executable, "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | one_thread,
                start_new_session=True,  # Ctrl-C is the parent's to report
            )
            self._started.append(worker)
            job = self._setup + job
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(job)
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError(
                "A process that prepares the data ended early, perhaps for lack of memory. Run again to go on from "
                "there; OMP_NUM_THREADS sets the number of processes."
            ) from None
        self._idle.put(worker)
        if isinstance(result, InputError):
            raise result
        return result

    def close(self) -> None:
        for worker in self._started:
            worker.kill()
            with suppress(OSError):
                worker.communicate()


def serve() -> None:
    requests, replies = sys.stdin.buffer, open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        make, method = pickle.load(requests)
        work = getattr(make(), method)
        gc.set_threshold(100_000)  # a batch makes many objects and few cycles
        while True:
            try:
                result = work(pickle.load(requests))
            except InputError as error:  # the parent reports it
                result = error
            replies.write(pickle.dumps(result))
            replies.flush()

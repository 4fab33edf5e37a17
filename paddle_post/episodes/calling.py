"""Runs the user's tools, concurrently where that is safe, and gives up on those that take too long."""

import asyncio
import contextlib
import copy
import ctypes
import dis
import inspect
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from paddle_post.common.threads import in_daemon_thread
from paddle_post.rewards.fingerprint import reached_values
from paddle_post.rewards.functions import event_loop
from paddle_post.rewards.user_code import keeping_directory

# Code with one of these names works only in the main thread, changes what all threads share, or may compute without
# ever releasing Python's lock, so that only a signal can stop it.
_MAIN_THREAD_NAMES = frozenset(
    """alarm setitimer sqlite3 sync_playwright run_until_complete chdir redirect_stdout redirect_stderr
    eval exec pow Pow factorial sympify parse_expr""".split()  # noqa: SIM905
)
# What sqlite3, signal, greenlet, asyncio and math-verify say in another thread. A library may hide its use of them.
_WRONG_THREAD = re.compile(
    "can only be used in that same thread|only works in main thread|switch to a different thread"
    "|no current event loop in thread|support threaded environment"
)
_LOOP_SECONDS = 1.0  # an event loop that takes longer to answer is blocked
_in_async_call = ContextVar("in_async_call", default=False)


class OutOfTime(BaseException):
    """Is raised inside the user's code, where `except Exception` must not catch it."""


class CallResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    needed_main_thread: bool = False  # it failed because it ran in another


class _AbandoningExecutor(ThreadPoolExecutor):
    """Runs `asyncio.to_thread`. A pool would lose a thread to each call that hangs, and wait for them all at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> "Future[Any]":
        work = partial(function, *arguments, **keywords)
        return in_daemon_thread(work) if _in_async_call.get() else super().submit(work)


_EXECUTOR = _AbandoningExecutor()


def main_thread_reason(code: Any) -> str | None:
    """Names what a function or an object uses that ties it to the main thread."""
    names = set()
    for value in reached_values(code):
        names.add(type(value).__module__.lstrip("_"))  # as of a connection that was opened earlier
        if isinstance(value, CodeType):
            names.update(value.co_names)
            if any((step.opname, step.argval) == ("STORE_ATTR", "stdout") for step in dis.get_instructions(value)):
                return "sys.stdout"
    return min(names & _MAIN_THREAD_NAMES, default=None)


class Caller:
    def __init__(self, seconds: float, concurrency: int) -> None:
        self.seconds, self._is_serial, self._slots = seconds, concurrency == 1, threading.Semaphore(concurrency)

    def start(self, calls: Sequence[Callable[[], Any]], needs_main_thread: bool) -> "Future[list[CallResult]]":
        """Runs one turn's calls in their order, except that the async ones run together."""
        future: Future[list[CallResult]] = Future()

        def in_background() -> None:
            try:
                with self._slots:
                    future.set_result(self._run(calls, self._in_thread))
            except RuntimeError as error:  # no more threads can be started
                future.set_result([CallResult(error=error)] * len(calls))

        if needs_main_thread or self._is_serial:
            future.set_result(self._run(calls, self._in_this_thread))
        else:
            event_loop()  # made now, before several threads race to do it
            threading.Thread(target=in_background, daemon=True).start()
        return future

    def call_now(self, call: Callable[[], Any]) -> CallResult:
        return self._run([call], self._in_this_thread)[0]

    def _run(
        self, calls: Sequence[Callable[[], Any]], run: Callable[[Callable[[], Any]], CallResult]
    ) -> list[CallResult]:
        outcomes, waiting = [], {}
        for number, call in enumerate(calls):
            outcomes.append(run(call))
            if inspect.isawaitable(value := outcomes[-1].value):
                future = asyncio.run_coroutine_threadsafe(_awaited(value), loop := event_loop())
                waiting[number] = partial(_collect, future, loop, time.monotonic() + self.seconds)
        return [waiting[number]() if number in waiting else outcome for number, outcome in enumerate(outcomes)]

    def _in_thread(self, call: Callable[[], Any]) -> CallResult:
        """A daemon thread, so that one which never returns does not keep the process alive."""
        outcomes: list[CallResult] = []
        thread = threading.Thread(target=lambda: outcomes.append(_caught(call, BaseException)), daemon=True)
        thread.start()
        thread.join(self.seconds)
        if outcomes:
            return outcomes[0]._replace(needed_main_thread=_blames_the_thread(outcomes[0]))
        # An endless loop would slow down the rest of the run. This ends it as soon as it runs Python code.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))
        _kill_awaited_process(thread)
        return CallResult(error=OutOfTime())

    def _in_this_thread(self, call: Callable[[], Any]) -> CallResult:
        is_main = threading.current_thread() is threading.main_thread()  # no other can have a signal

        def limited() -> Any:
            with _alarm(self.seconds) if is_main else contextlib.nullcontext():
                return call()

        with keeping_directory():
            return _caught(limited, Exception, SystemExit, OutOfTime)


def with_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
    """The function gets copies, so that editing them changes neither the conversation nor the row."""
    return partial(function, **copy.deepcopy(arguments))


def _caught(call: Callable[[], Any], *kinds: type[BaseException]) -> CallResult:
    try:
        return CallResult(call())
    except kinds as error:
        return CallResult(error=error)


def _blames_the_thread(outcome: CallResult) -> bool:
    """Many tools catch their own exceptions, and return the message."""
    said = outcome.error.args if outcome.error else (outcome.value,)
    parts = (part for one in said for part in (one.values() if isinstance(one, dict) else (one,)))
    return any(isinstance(part, str) and _WRONG_THREAD.search(part[:2000]) for part in parts)


def _kill_awaited_process(thread: threading.Thread) -> None:
    """No exception reaches a thread that waits for a process, and that process would outlive the run."""
    if innermost := sys._current_frames().get(thread.ident or 0):
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals is vars(subprocess) and isinstance(
                owner := frame.f_locals.get("self"), subprocess.Popen
            ):
                owner.kill()


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def interrupt(_: int, frame: FrameType | None) -> None:
        if frame and frame.f_code.co_filename not in (__file__, contextlib.__file__):  # or the timer would stay on
            raise OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # it repeats, for code that swallows anything
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)
        signal.signal(signal.SIGALRM, handler)


async def _awaited(result: Any) -> CallResult:
    _in_async_call.set(True)
    asyncio.get_running_loop().set_default_executor(_EXECUTOR)
    try:
        return CallResult(await result)
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # SystemExit would stop the loop
        return CallResult(error=error)


def _collect(future: "Future[CallResult]", loop: asyncio.AbstractEventLoop, deadline: float) -> CallResult:
    if wait([future], max(deadline - time.monotonic(), 0)).done:
        return future.result()
    future.cancel()
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(_LOOP_SECONDS) and loop is event_loop():
        event_loop.cache_clear()  # a tool blocks it, so later tools and rewards get a new one
    return CallResult(error=OutOfTime())

"""Runs chat templates in a worker process, where one that takes too much time or memory can be stopped."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle_post.common.errors import InputError, RunError
from paddle_post.data import limits
from paddle_post.data.tokens import template_worker


class TemplateFailure(Exception):
    """The template raised an error, whose text this holds."""


class RunawayTemplate(InputError):
    """A template exceeded a limit. This stops the run despite skip_invalid, since every row might do the same."""

    file = line = 0  # of the row, where there is one

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"The chat template {self.problem}. Take another with chat_template or tokenizer_name_or_path."


class _Sandbox:
    """Each process has one worker, which starts on first use and ends when its input closes."""

    _worker: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop_worker)

    def variable_names(self, source: str) -> set[str]:
        if len(source) > limits.TEMPLATE_CHARACTERS:
            raise RunawayTemplate(f"has over {limits.TEMPLATE_CHARACTERS:,} characters")
        return set(self._call("variable names", [source], limits.TEMPLATE_SECONDS))

    def render(self, source: str, variables: dict[str, Any], day: int) -> str:
        seconds = limits.TEMPLATE_SECONDS * (1 + len(variables["messages"]) / 500)
        text, most = self._call("render", [source, variables, day], seconds), limits.TEMPLATE_CHARACTERS
        if len(text) > most and len(text) > most + 10 * len(str(variables)):
            raise RunawayTemplate(f"writes over {most:,} characters more than ten times the conversation")
        return text

    @contextmanager
    def in_this_process(self) -> Iterator[None]:
        """Makes this process the worker, which saves a round trip for each of many renderings.

        The limits would also hit Paddle and other threads, so a process that has either keeps its separate worker.
        """
        others = [thread for thread in threading.enumerate() if not thread.daemon and thread != threading.main_thread()]
        if others or threading.current_thread() != threading.main_thread() or "paddle" in sys.modules:
            yield
            return
        handler = signal.signal(signal.SIGPROF, template_worker.interrupt)
        self._thread.is_worker = True
        try:
            yield
        finally:
            del self._thread.is_worker
            signal.signal(signal.SIGPROF, handler)

    def _call(self, action: str, arguments: list[Any], seconds: float) -> Any:
        request = (action, arguments, seconds, limits.TEMPLATE_BYTES)
        with self._lock:
            is_worker = hasattr(self._thread, "is_worker")
            outcome, result = template_worker.answer(*request) if is_worker else self._ask_worker(request)
        if outcome == "out of time":
            raise RunawayTemplate(f"runs for over {seconds:.0f} seconds on one conversation")
        if outcome == "out of memory":
            raise RunawayTemplate(f"takes over {limits.TEMPLATE_BYTES:,} bytes of memory on one conversation")
        if outcome == "failed":
            raise TemplateFailure(result)
        return result

    def start_worker(self) -> None:
        """Lets the worker start on another core, ahead of its first request."""
        with self._lock:
            self._running_worker()

    def _running_worker(self) -> subprocess.Popen[bytes]:
        self._worker = self._worker or subprocess.Popen(
            [sys.executable, template_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # only this process reports Ctrl-C
        )
        return self._worker

    def _ask_worker(self, request: tuple[Any, ...]) -> tuple[str, Any]:
        line, worker = json.dumps(request, default=str).encode() + b"\n", self._running_worker()
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(line)
            worker.stdin.flush()
            return json.loads(worker.stdout.readline())
        except BaseException as error:  # after Ctrl-C too, or the next request would get this one's answer
            self._stop_worker()
            if not isinstance(error, OSError | ValueError):
                raise
        if worker.returncode == -signal.SIGVTALRM:
            return "out of time", None
        raise RunError(f"The process that renders the chat template ended with status {worker.returncode}. Run again.")

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            worker.communicate()

    def _reset(self) -> None:
        self._lock, self._thread = threading.Lock(), threading.local()
        self._worker = None


sandbox = _Sandbox()

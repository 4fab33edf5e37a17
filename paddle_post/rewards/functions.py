"""A user's reward function, with the signature that TRL's `GRPOTrainer` calls."""

import asyncio
import copy
import functools
import importlib.util
import inspect
import math
import reprlib
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import file_digest, value_digest
from paddle_post.data.example import PromptRow
from paddle_post.rewards.scorer import Answered, RewardLog, Scorer, StepState

_IN_PYTHON = "<python>"
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_registered: dict[str, Callable[..., Any]] = {}


def register(function: Callable[..., Any]) -> str:
    """The entry of `reward_funcs` that stands for `function` in this process."""
    if not callable(function):
        raise InputError(f"reward_funcs: {reprlib.repr(function)} is neither a function nor a name. Give one of those.")
    entry, number = f"{_IN_PYTHON}:{_name_of(function)}", 1
    while _registered.setdefault(entry, function) != function:
        number += 1
        entry = f"{_IN_PYTHON}:{_name_of(function)}_{number}"
    return entry


def _unwrapped(function: Callable[..., Any]) -> Any:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _name_of(function: Callable[..., Any]) -> str:
    inner = _unwrapped(function)
    return getattr(inner, "__name__", type(inner).__name__)


def names_function(entry: str) -> bool:
    source = entry.rpartition(":")[0] or entry
    return source == _IN_PYTHON or source.endswith(".py")


def load_function(entry: str) -> "RewardFunction":
    function = find_function(entry, "reward_funcs")
    return RewardFunction(function, _name_of(function) if entry in _registered else entry.rpartition(":")[2])


def find_function(entry: str, key: str) -> Callable[..., Any]:
    """`entry` is a value of the setting `key`."""
    if entry in _registered:
        return _registered[entry]
    source, _, name = (f"{entry}:" if entry.endswith(".py") else entry).rpartition(":")
    if source == _IN_PYTHON:
        raise InputError(
            f"{key}: {entry} was given as a Python object, which only that program has. Write file.py:function."
        )
    if not source:
        raise InputError(f"{key}: {entry} names no file. Write file.py:function.")
    module = _import_file(Path(source).expanduser(), key)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = (found for found, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        raise InputError(
            f"{key}: {entry} names no function of that file. "
            f"Write {source}:FUNCTION, with one of its own: {', '.join(own) or 'it has none'}."
        )
    return function


def _import_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. A relative path starts from {Path.cwd()}.")
    try:
        path = path.resolve()
        name = f"reward_file_{value_digest([str(path), file_digest(path)])}"
        if name not in sys.modules:
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))  # for its neighbours; last, so that they hide no library
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)  # where dataclasses and pickle look for it
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {path} {what_was_raised(error)}. Mend the file.") from None


def what_was_raised(error: BaseException) -> str:
    """With the user's own line: the last in the first file that is not ours."""
    frames = traceback.extract_tb(error.__traceback__)
    folders = (
        Path(__file__).parents[1],
        Path(asyncio.__file__).parent,
        Path(asyncio.__file__).parents[1] / "concurrent",
    )
    plumbing = [f"{folder}/" for folder in folders]
    theirs = [frame for frame in frames if not frame.filename.startswith((*plumbing, "<frozen"))]
    lines = [f" ({frame.filename}, line {frame.lineno})" for frame in theirs if frame.filename == theirs[0].filename]
    return f"raised {type(error).__name__}: {str(error)[:500]}{lines[-1] if lines else ''}"


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since a function's client is bound to it; in a thread, since the caller may be in a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class _Fault(Exception):
    def __init__(self, what: str, row: int | None = None) -> None:
        self.what, self.row = what, row


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (SystemExit, asyncio.CancelledError) as error:  # the first would end the loop, with its caller waiting
        raise _Fault(what_was_raised(error)) from None


class RewardFunction(Scorer):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name = function, name
        inner = _unwrapped(function)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(inner.__call__)
        if self.is_async:
            _event_loop()  # before several threads ask for it
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            raise InputError(f"reward_funcs: {name} has no signature. Wrap it in a Python function.") from None
        if unnamed := [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY and one.default is one.empty]:
            raise InputError(f"reward_funcs: {name} takes {unnamed[0]} only by position, but is called by keyword.")
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self._accepted = {one.name for one in named}
        self._accepts_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._required = [one.name for one in named if one.default is one.empty and one.name not in _ALWAYS_GIVEN]
        self._columns = set(self._required)  # given at every call, even where none of its rows has them
        self._noticed: set[str] | None = None

    def notice(self, row: int, prompt: PromptRow) -> None:
        self._noticed = (self._noticed or set()).union(prompt.columns)

    def check(self) -> None:
        found, self._noticed = self._noticed, None
        if found is None:
            return
        self._columns |= found
        if missing := [name for name in self._required if name not in found]:
            raise InputError(
                f"reward_funcs: {self.name} requires `{missing[0]}`, but the rows have no such column. It can take "
                f"{', '.join([*_ALWAYS_GIVEN[:3], *sorted(found)])}. Rename the parameter or the column."
            )

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        try:
            return self._call(replies, state, log)
        except _Fault as fault:
            where = f"on row {fault.row}" if fault.row is not None else self._locate(replies, state)
            raise RunError(f"The reward function {self.name} failed {where}: it {fault.what}.") from None

    def _locate(self, replies: Sequence[Answered], state: StepState) -> str:
        groups = [list(group) for _, group in groupby(replies, lambda reply: reply.row)]
        if len(groups) == 1:
            return f"on row {replies[0].row}"
        for group in groups:
            try:
                self._call(group, state, RewardLog())
            except _Fault:
                return f"on row {group[0].row}"
        rows = ", ".join(str(group[0].row) for group in groups[:8]) + ", ..." * (len(groups) > 8)
        return f"on rows {rows} together, though on none of them alone"

    def _arguments(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> dict[str, Any]:
        rows = [reply.prompt for reply in replies]
        columns = sorted(self._columns.union(*(row.columns for row in rows)))
        data: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in columns}
        data["prompts"] = [row.prompt for row in rows]
        data["completions"] = [
            reply.text if isinstance(reply.prompt.prompt, str) else [{"role": "assistant", "content": reply.text}]
            for reply in replies
        ]
        data["completion_ids"] = [reply.ids for reply in replies]
        data |= {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        wanted = {name: value for name, value in data.items() if self._accepts_any or name in self._accepted}
        # Copies, so that a function that edits a prompt or the ids changes nothing that trains.
        return {
            name: list(map(copy.deepcopy, value)) if isinstance(value, list) else value
            for name, value in wanted.items()
        }

    def _call(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        arguments = self._arguments(replies, state, log)
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
            if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
                raise _Fault(f"returned {reprlib.repr(result)}. Return a list with a number for each completion")
            values = list(result)
        except _Fault:
            raise
        except (Exception, SystemExit) as error:
            raise _Fault(what_was_raised(error)) from None
        counts = {"returned": len(values)} | {f"logged, as {name},": len(extra) for name, extra in log.extras.items()}
        for did, count in counts.items():
            if count != len(replies):
                raise _Fault(f"{did} {count} values for {len(replies)} completions. Give one for each")
        return [_number(value, reply.row) for value, reply in zip(values, replies, strict=True)]


def _number(value: Any, row: int) -> float | None:
    try:
        if value is None or math.isfinite(value):  # which takes a tensor of one number, and no text
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise _Fault(f"returned {reprlib.repr(value)}. Return a finite number, or None to skip a completion", row)

"""A user's reward function, with the signature that TRL's `GRPOTrainer` calls."""

import asyncio
import copy
import functools
import inspect
import math
import reprlib
import threading
from collections.abc import Awaitable, Iterable, Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from itertools import groupby
from types import MappingProxyType
from typing import Any

from paddle_post.common.errors import InputError, RunError
from paddle_post.data.example import PromptRow
from paddle_post.rewards.correctness import purpose_of_function
from paddle_post.rewards.scorer import ENVIRONMENTS, Answered, RewardLog, Scorer, StepState
from paddle_post.rewards.text_or_messages import Text, expects_messages
from paddle_post.rewards.tool_calls import due_calls
from paddle_post.rewards.user_code import UserFunction, keeping_directory, unwrapped, what_was_raised

_EXPECTED_CALLS = "expected_tool_calls"  # given only to a function that names it
_ANSWER_COLUMNS = {"answer", "answers", "solution", "solutions", "ground_truth", "target", "label", "reward_model"}


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The event loop of all async functions.

    There is only one because a function's client is bound to its loop. It runs in a thread because the caller may
    already be inside a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Fault(Exception):
    def __init__(self, what: str, row: int | None = None, expects_messages: bool = False) -> None:
        self.what, self.row, self.expects_messages = what, row, expects_messages


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (SystemExit, asyncio.CancelledError) as error:  # SystemExit would stop the loop and hang the caller
        raise Fault(what_was_raised(error)) from None


class RewardFunction(Scorer):
    always_given: tuple[str, ...] = (
        *("prompts", "completions", "completion_ids"),
        *("trainer_state", "log_extra", "log_metric", _EXPECTED_CALLS),
    )

    def __init__(self, found: UserFunction, keywords: Mapping[str, Any] = MappingProxyType({})) -> None:
        """`keywords` are passed in every call."""
        function, name = found.function, found.name
        self._function, self.name, inner = found, name, unwrapped(function)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(inner.__call__)
        if self.is_async:
            event_loop()  # created now, before several threads race to do it
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            raise InputError(f"reward_funcs: {name} has no signature. Wrap it in a Python function.") from None
        if unnamed := [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY and one.default is one.empty]:
            raise InputError(f"reward_funcs: {name} takes {unnamed[0]} only by position, but is called by keyword.")
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self._accepted = {one.name for one in named}
        self._accepts_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        if unknown := [key for key in keywords if key not in self._accepted and not self._accepts_any]:
            raise InputError(f"reward_kwargs: {name} has no parameter `{unknown[0]}`. Remove it.")
        self._keywords = keywords
        self._needed = [one.name for one in named if one.default is one.empty and one.name not in keywords]
        self._required = [name for name in self._needed if name not in self.always_given]
        self._columns = set(self._required)  # passed in every call, even if no row of that call has them
        self._noticed: set[str] | None = None
        self._takes_messages = False  # whether it needs messages even for a plain-text prompt
        self.purpose = purpose_of_function(name, not self._accepted.isdisjoint({*_ANSWER_COLUMNS, _EXPECTED_CALLS}))

    def code(self) -> str:
        return self._function.digest

    def close(self) -> None:
        self._function.close()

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
                f"{', '.join([*self.always_given[:3], *sorted(found)])}. Rename the parameter or the column."
            )

    def score(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        try:
            return self._call(replies, state, log)
        except Fault as fault:
            if fault.expects_messages and not self._takes_messages:
                self._takes_messages = True
                log.metrics.clear()
                log.extras.clear()
                with suppress(Fault):
                    return self._call(replies, state, log)
                self._takes_messages = False
            where = f"on row {fault.row}" if fault.row is not None else self._locate(replies, state)
            raise RunError(f"The reward function {self.name} failed {where}: it {fault.what}.") from None

    def _locate(self, replies: Sequence[Answered], state: StepState) -> str:
        groups = [list(group) for _, group in groupby(replies, lambda reply: reply.row)]
        if len(groups) == 1:
            return f"on row {replies[0].row}"
        for group in groups:
            try:
                self._call(group, state, RewardLog())
            except Fault:
                return f"on row {group[0].row}"
        rows = ", ".join(str(group[0].row) for group in groups[:8]) + ", ..." * (len(groups) > 8)
        return f"on rows {rows} together, though on none of them alone"

    def _arguments(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> dict[str, Any]:
        rows = [reply.prompt for reply in replies]
        columns = sorted(self._columns.union(*(row.columns for row in rows)))
        data: dict[str, Any] = {name: [row.columns.get(name) for row in rows] for name in columns}
        data["prompts"] = [
            self._turn(row, row.prompt, "user") if isinstance(row.prompt, str) else row.prompt for row in rows
        ]
        data["completions"] = [
            reply.messages or self._turn(reply.prompt, reply.text, "assistant", reply.tool_calls) for reply in replies
        ]
        if _EXPECTED_CALLS in self._accepted and not any(_EXPECTED_CALLS in row.columns for row in rows):
            data[_EXPECTED_CALLS] = list(map(due_calls, rows))
        data["completion_ids"] = [reply.ids for reply in replies]
        data |= {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        return data

    def _wanted(self, data: Mapping[str, Any]) -> dict[str, Any]:
        wanted = {name: value for name, value in data.items() if self._accepts_any or name in self._accepted}
        # Copies, so that a function that edits a prompt or the ids changes nothing that trains.
        environments = {ENVIRONMENTS: wanted.pop(ENVIRONMENTS)} if ENVIRONMENTS in wanted else {}
        return environments | {
            name: list(map(copy.deepcopy, value)) if isinstance(value, list) else _copied_table(value)
            for name, value in (wanted | dict(self._keywords)).items()
        }

    def _finished(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), event_loop()).result()
        return result

    def _listed(self, data: Mapping[str, Any]) -> list[Any]:
        """Makes one call that returns a value for each reply."""
        result = self._finished(self._function(**self._wanted(data)))
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
            raise Fault(f"returned {reprlib.repr(result)}. Return a list with a number for each completion")
        return list(result)

    def _values(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[Any]:
        return self._listed(self._arguments(replies, state, log))

    def _turn(self, row: PromptRow, text: str, role: str, calls: Sequence[Any] = ()) -> Text | list[dict[str, Any]]:
        message = {"role": role, "content": text, **({"tool_calls": list(calls)} if calls else {})}
        return Text.of(message) if isinstance(row.prompt, str) and not self._takes_messages else [message]

    def _call(self, replies: Sequence[Answered], state: StepState, log: RewardLog) -> list[float | None]:
        try:
            # Async functions run concurrently, so the caller restores the directory once all of them are done.
            with nullcontext() if self.is_async else keeping_directory():
                values = self._values(replies, state, log)
        except Fault:
            raise
        except (Exception, SystemExit) as error:
            raise Fault(what_was_raised(error), expects_messages=expects_messages(error)) from None
        counts = {"returned": len(values)} | {f"logged, as {name},": len(extra) for name, extra in log.extras.items()}
        for did, count in counts.items():
            if count != len(replies):
                raise Fault(f"{did} {count} values for {len(replies)} completions. Give one for each")
        return [_number(value, reply.row) for value, reply in zip(values, replies, strict=True)]


def _copied_table(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict) else value


def _number(value: Any, row: int) -> float | None:
    try:
        if value is None or math.isfinite(value):  # isfinite accepts a one-element tensor, but not a string
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise Fault(f"returned {reprlib.repr(value)}. Return a finite number, or None to skip a completion", row)

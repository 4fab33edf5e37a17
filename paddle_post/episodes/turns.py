"""One episode, between its turns: it reads the model's calls, runs them, and gives the next turn its context."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from paddle_post.common.log import logger
from paddle_post.data.conversation import InvalidRow, Message, TemplateInputs, ToolCall, Turns, with_turns
from paddle_post.data.rollout import Episode
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.episodes.calling import CallResult, OutOfTime, with_arguments
from paddle_post.episodes.contexts import EpisodeText
from paddle_post.episodes.toolbox import Toolbox, text_of
from paddle_post.inference.requests import Completion, NextTurn
from paddle_post.rewards.user_code import what_was_raised

_reported: set[tuple[str, str]] = set()  # the tools and causes of failure that this process has logged


class Opening(NamedTuple):
    """An episode's prompt."""

    turns: Turns
    context: TemplateInputs
    ids: list[int]
    shorten: Callable[[list[int]], list[int]]


class ToolTurns:
    """The `Interaction` of a reply that may call tools. `limit` is the tokens that all turns and results may take."""

    def __init__(
        self, text: EpisodeText, toolbox: Toolbox, tools: Mapping[str, Callable[..., Any]], opening: Opening, limit: int
    ) -> None:
        self._text, self._toolbox, self._tools, self._opening, self._limit = text, toolbox, tools, opening, limit
        self._messages: list[Message] = []
        self._ids: list[int] = []
        self._outcomes: Future[list[CallResult]] | None = None
        self._used = self._calls = self._iterations = 0
        self._failures, self._cut = list[str](), ""

    def start_calls(self, turn: Completion) -> Future[Any] | None:
        context, sampled = turn.turns[-1]
        self._ids, self._used, self._outcomes = context + sampled, self._used + len(sampled), None
        self._messages.append(message := self._parse(context, sampled))
        if not message.tool_calls:
            return None
        if self._iterations == self._toolbox.max_iterations:
            self._cut = "iterations"
        elif self._used >= self._limit:
            self._cut = "length"
        else:
            self._iterations, self._calls = self._iterations + 1, self._calls + len(message.tool_calls)
            known = [call for call in message.tool_calls if call.name in self._tools]
            needs_main_thread = any(call.name in self._toolbox.in_main_thread for call in known)
            self._outcomes = self._toolbox.caller.start(list(map(self._bound, known)), needs_main_thread)
        return self._outcomes

    def next_turn(self) -> NextTurn | Episode:
        if self._outcomes:
            results = list(map(partial(self._result, self._outcomes.result()), self._messages[-1].tool_calls))
            if turn := self._after(results):
                self._messages += results
                return turn
        return Episode(list(map(message_fields, self._messages)), self._calls, self._failures, self._cut)

    def _bound(self, call: ToolCall) -> Callable[[], Any]:
        return with_arguments(self._tools[call.name], call.arguments)

    def _parse(self, context: list[int], sampled: list[int]) -> Message:
        last = self._opening.turns[-1]
        begun = last.content if last.role == "assistant" and not self._messages else ""
        return self._text.parser.parse(sampled, context, self._opening.context.tools, begun)

    def _after(self, results: list[Message]) -> NextTurn | None:
        turns, context, prompt_ids, shorten = self._opening
        try:
            rendered = self._text.ids(with_turns(turns, (*self._messages, *results)), context)
        except InvalidRow:  # as Llama 3's template does with two calls in one turn
            self._cut = "template"
            return None
        ids = self._text.keeping(self._ids, shorten(rendered))
        self._used = max(self._used, len(ids) - len(prompt_ids))  # thinking counts even if the template drops it
        if self._used >= self._limit:
            self._cut = "length"
            return None
        return NextTurn(np.array(ids, np.int32), self._limit - self._used)

    def _result(self, outcomes: list[CallResult], call: ToolCall) -> Message:
        """Takes the call's outcome from the start of `outcomes`. The errors have TRL's form."""
        text, cause, detail = f"Tool {call.name} not found.", "unknown_tool", ""
        if call.name in self._tools:
            value, error, needed_main_thread = outcomes.pop(0)
            if needed_main_thread:
                self._toolbox.move_to_main_thread([call.name], f"{call.name} fails in another thread")
                value, error, _ = self._toolbox.caller.call_now(self._bound(call))
            try:
                text = text_of(value) or text_of(str(error or value)) or ""
            except Exception as failure:
                text, error = str(failure), failure
            cause, detail = ("error", what_was_raised(error)) if error else ("", "")
            if isinstance(error, OutOfTime):
                detail = f"took over {self._toolbox.caller.seconds:g} seconds"
                text, cause = f"The tool {detail}.", "timeout"
                self._toolbox.discard(getattr(self._tools[call.name], "__self__", None))
        if len(text) > self._limit and len(self._text.vocabulary.head(text, self._limit + 1)[0]) > self._limit:
            detail = f"gave {len(text):,} characters, which is more than a whole reply may hold"
            text, cause = f"The result is too long: {len(text)} characters.", "too_long"
        if cause:
            self._failures.append(cause)
            text = str({"error": text})
        if detail and (call.name, cause) not in _reported:
            _reported.add((call.name, cause))
            logger.warning(
                "The tool %s %s. The model gets an error, and later ones are only counted.", call.name, detail
            )
        return Message("tool", text, name=call.name, call_id=call.id)

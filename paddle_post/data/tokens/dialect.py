"""How one template wants tool calls and reasoning, found by trying. What it has no place for becomes text."""

import datetime
import itertools
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from paddle_post.data.conversation import NO_CONTEXT, Context, Message, ToolCall, Turns, json_text
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal

# The same words as in templates/chatml.jinja, so that a model sees one convention.
_TOOLS_INTRODUCTION = (
    'You can call these functions. Write each call as JSON with "name" and "arguments" in <tool_call></tool_call>.'
)
_QUESTION = Message("user", "Zq7Question")
_CALL = ToolCall("Zq7Function", {"Zq7Key": "Zq7Value"})
TOOL_EXCHANGE = (_QUESTION, Message("assistant", "", tool_calls=(_CALL,)), Message("tool", "Zq7Result"))
_PARAMETERS = {"type": "object", "properties": {"Zq7Key": {"type": "string", "description": "A key."}}, "required": []}
_SCHEMA = {"type": "function", "function": {"name": "Zq7Schema", "description": "A tool.", "parameters": _PARAMETERS}}


class _CallStyle(NamedTuple):
    needs_ids: bool
    null_content: bool
    arguments_as_text: bool


class Dialect:
    def __init__(self, template: ChatTemplate, date: datetime.date) -> None:
        self._template, self._date = template, date
        self._content_as_parts = False
        exchange = (_QUESTION, Message("assistant", "Zq7Answer"))
        if not self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer"):  # as for models that see images
            self._content_as_parts = True
            self._content_as_parts = self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer")

    def render(self, turns: Turns, context: Context = NO_CONTEXT, prompt: bool = False) -> str:
        return self._template.render(self._as_dicts(turns), self._date, context, prompt)

    def adapt(self, turns: Turns, context: Context, notes: set[str]) -> tuple[Turns, Context]:
        if any(turn.reasoning for turn in turns) and self._reasoning_key is None:
            notes.add("reasoning_as_text")
            turns = tuple(map(_with_reasoning_as_text, turns))
        if any(turn.tool_calls or turn.role == "tool" for turn in turns) and self._call_style is None:
            notes.add("tools_as_text")
            turns = _with_calls_as_text(turns)
        if context.tools and not self._writes_tools:
            notes.add("tools_as_text")
            turns, context = _with_tools_as_text(turns, context.tools), context._replace(tools=None)
        if context.variables and not context.variables.keys() <= self._template.variable_names:
            notes.add("variables_not_read")
        return turns, context

    def _as_dicts(self, turns: Turns, style: _CallStyle | None = None) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        unanswered: list[dict[str, Any]] = []
        for turn in turns:
            content: Any = [{"type": "text", "text": turn.content}] if self._content_as_parts else turn.content
            message = {"role": turn.role, "content": content}
            if turn.name:
                message["name"] = turn.name
            if turn.reasoning:
                message[str(self._reasoning_key)] = turn.reasoning
            if turn.tool_calls or turn.role == "tool":
                style = style or self._call_style
                assert style is not None  # or `adapt` would have written them as text
                if turn.tool_calls:
                    calls = [
                        _call_dict(call, f"{len(messages):05}{i:04}", style) for i, call in enumerate(turn.tool_calls)
                    ]
                    message["tool_calls"], unanswered = calls, calls.copy()
                    if style.null_content and not turn.content:
                        message["content"] = None
                elif call_id := turn.call_id or (unanswered.pop(0).get("id") if unanswered else None):
                    message["tool_call_id"] = call_id
            messages.append(message)
        return messages

    def _writes(self, messages: list[dict[str, Any]], *texts: str, context: Context = NO_CONTEXT) -> bool:
        with suppress(TemplateRefusal):
            text = self._template.render(messages, self._date, context)
            # Python's way of printing an object, or JSON within JSON, shows that the template wanted another type.
            return all(part in text for part in texts) and "{'Zq7Key'" not in text and '\\"Zq7Key' not in text
        return False

    @cached_property
    def _reasoning_key(self) -> str | None:
        question, answer = self._as_dicts((_QUESTION, Message("assistant", "Zq7Answer")))
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if self._writes([question, {**answer, key: "Zq7Idea"}], "Zq7Idea")), None)

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        for style in itertools.starmap(_CallStyle, itertools.product((False, True), repeat=3)):
            if self._writes(self._as_dicts(TOOL_EXCHANGE, style), "Zq7Function", "Zq7Value", "Zq7Result"):
                return style
        return None

    @cached_property
    def _writes_tools(self) -> bool:
        return self._writes(self._as_dicts((_QUESTION,)), "Zq7Schema", context=Context([_SCHEMA]))


def _call_dict(call: ToolCall, spare_id: str, style: _CallStyle) -> dict[str, Any]:
    arguments = json_text(call.arguments) if style.arguments_as_text else call.arguments
    identity = {"id": call.id or spare_id} if call.id or style.needs_ids else {}
    return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_reasoning_as_text(turn: Message) -> Message:
    if not turn.reasoning:
        return turn
    return turn._replace(content=f"<think>\n{turn.reasoning}\n</think>\n\n{turn.content}", reasoning="")


def _with_calls_as_text(turns: Turns) -> Turns:
    plain: list[Message] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        if is_result:
            plain.append(Message("user", "\n".join(f"<tool_response>\n{one.content}\n</tool_response>" for one in run)))
            continue
        for turn in run:
            calls = [json_text({"name": call.name, "arguments": call.arguments}) for call in turn.tool_calls]
            parts = [turn.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append(turn._replace(content="\n".join(filter(None, parts)), tool_calls=()))
    return tuple(plain)


def _with_tools_as_text(turns: Turns, tools: list[dict[str, Any]]) -> Turns:
    text = "\n".join([_TOOLS_INTRODUCTION, "<tools>", *map(json_text, tools), "</tools>"])
    if turns and turns[0].role == "system":
        return (turns[0]._replace(content=f"{turns[0].content}\n\n{text}"), *turns[1:])
    return (Message("system", text), *turns)

"""Probes how a template takes tool calls and reasoning. Whatever it has no place for is written as text."""

import datetime
import itertools
import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from paddle_post.data.conversation import NO_CONTEXT, Message, TemplateInputs, ToolCall, Turns, json_text
from paddle_post.data.tokens import thoughts
from paddle_post.data.tokens.fallbacks import Fallbacks, with_calls_as_text, with_tools_as_text
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal

_ID_LENGTH = 9
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = re.compile(r"([<\[][^<>\[\]\s]+[>\]]\w*\s*)Zq7Idea(\s*[<\[][^<>\[\]\s]+[>\]]\s*)")
_QUESTION = Message("user", "Zq7Question")
_CALL = ToolCall("Zq7Function", {"Zq7Key": "Zq7Value"})
TOOL_EXCHANGE = (_QUESTION, Message("assistant", "", tool_calls=(_CALL,)), Message("tool", "Zq7Result"))
_PARAMETERS = {"type": "object", "properties": {"Zq7Key": {"type": "string", "description": "A key."}}, "required": []}
_SCHEMA = {"type": "function", "function": {"name": "Zq7Schema", "description": "A tool.", "parameters": _PARAMETERS}}


class _CallStyle(NamedTuple):
    needs_ids: bool
    null_content: bool
    arguments_as_text: bool
    takes_any_id: bool = True  # Mistral's templates accept only ids of `_ID_LENGTH` characters

    def id_of(self, given: str, spare: str) -> str:
        if given and (self.takes_any_id or len(given) == _ID_LENGTH):
            return given
        return spare if self.needs_ids or given else ""


class Dialect:
    def __init__(self, template: ChatTemplate, date: datetime.date) -> None:
        self._template, self._date = template, date
        self._content_as_parts = False
        exchange = (_QUESTION, Message("assistant", "Zq7Answer"))
        if not self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer"):  # vision templates need parts
            self._content_as_parts = True
            self._content_as_parts = self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer")

    def render(self, turns: Turns, context: TemplateInputs = NO_CONTEXT, prompt: bool = False) -> str:
        if turns and turns[-1].reasoning and self.deletes_reasoning and not prompt:
            return self._render_as_generated(turns, context)
        return self._template.render(self._as_dicts(turns), self._date, context, prompt)

    def _render_as_generated(self, turns: Turns, context: TemplateInputs) -> str:
        prompt = self.render(turns[:-1], context, prompt=True)
        if prompt.rstrip().endswith(thoughts.CLOSE):
            remedy = "Turn its thinking on with chat_template_kwargs"
            raise TemplateRefusal("closes the thinking block before the reply, which has reasoning", remedy)
        plain = self.render((*turns[:-1], turns[-1]._replace(reasoning="")), context)
        header = prompt.rstrip().removesuffix(thoughts.OPEN) if thoughts.opens_thought(prompt) else prompt
        if not plain.startswith(header):
            raise TemplateRefusal(f"leaves out the reasoning of turn {len(turns)} (assistant)")
        return thoughts.as_generated(prompt, turns[-1].reasoning, plain[len(header) :].removeprefix(thoughts.CLOSE))

    def adapt(self, turns: Turns, context: TemplateInputs, notes: set[str]) -> tuple[Turns, TemplateInputs]:
        if any(thoughts.CLOSE in turn.content for turn in turns):
            turns = tuple(map(self._with_thought_apart, turns))
        if any(turn.reasoning for turn in turns) and self._inlines_reasoning:
            notes.add("reasoning_as_text")
            turns = tuple(map(thoughts.inlined, turns))
        if any(turn.tool_calls or turn.role == "tool" for turn in turns) and self._call_style is None:
            notes.add("tools_as_text")
            turns = with_calls_as_text(turns)
        if context.tools and not self._writes_tools:
            notes.add("tools_as_text")
            if self._template.system_prompt and turns and turns[0].role != "system":  # or the tools would replace it
                turns = (Message("system", self._template.system_prompt), *turns)
            turns, context = with_tools_as_text(turns, context.tools), context._replace(tools=None)
        if context.variables and not context.variables.keys() <= self._template.variable_names:
            notes.add("variables_not_read")
        return turns, context

    def fallbacks(self, for_tools: bool, for_reasoning: bool) -> Fallbacks:
        """Return what `adapt` writes as text, for a run that has trained on tools or on reasoning."""
        return Fallbacks(
            reasoning=for_reasoning and self._inlines_reasoning,
            calls=for_tools and self._call_style is None,
            tools=for_tools and not self._writes_tools,
            content_as_parts=self._content_as_parts,
            reasoning_key=self._reasoning_key,
            null_content=bool(self._call_style and self._call_style.null_content),
            arguments_as_text=bool(self._call_style and self._call_style.arguments_as_text),
        )

    @property
    def _inlines_reasoning(self) -> bool:
        return self._reasoning_key is None and not self.deletes_reasoning

    def system_turn(self, text: str) -> dict[str, Any]:
        return self._as_dicts((Message("system", text),))[0]

    def _with_thought_apart(self, turn: Message) -> Message:
        """Separate inline reasoning from the content, but only if the template cannot take it inline."""
        if self.deletes_reasoning:
            return thoughts.set_apart(turn, empty="\n")
        if self._reasoning_key and (turn.tool_calls or self._inline_thought.count(thoughts.CLOSE) > 1):
            return thoughts.set_apart(turn)
        return turn

    def _as_dicts(self, turns: Turns, style: _CallStyle | None = None) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        unanswered: list[tuple[str, str]] = []  # each call's id in the row, and as it is written
        for turn in turns:
            content: Any = [{"type": "text", "text": turn.content}] if self._content_as_parts else turn.content
            message = {"role": turn.role, "content": self._result(turn.content, content) if turn.is_data else content}
            if turn.name:
                message["name"] = turn.name
            if turn.reasoning and self._reasoning_key:
                message[self._reasoning_key] = turn.reasoning
            if turn.tool_calls or turn.role == "tool":
                style = style or self._call_style
                assert style is not None  # otherwise `adapt` would have written them as text
                if turn.tool_calls:
                    ids = [style.id_of(call.id, f"{len(messages):05}{i:04}") for i, call in enumerate(turn.tool_calls)]
                    message["tool_calls"] = [
                        _call_dict(*call, style) for call in zip(turn.tool_calls, ids, strict=True)
                    ]
                    unanswered = [(call.id, written) for call, written in zip(turn.tool_calls, ids, strict=True)]
                    if style.null_content and not turn.content:
                        message["content"] = None
                elif call_id := _answered_id(turn.call_id, unanswered, style):
                    message["tool_call_id"] = call_id
            messages.append(message)
        return messages

    def _result(self, text: str, as_text: Any) -> Any:
        """Return a tool's result as data if the template serializes that type itself, and as JSON text otherwise."""
        with suppress(ValueError):  # a replacement may have made the JSON invalid
            data = json.loads(text)
            if type(data) in self._data_types:
                return data
        return as_text

    def _writes(self, messages: list[dict[str, Any]], *texts: str, context: TemplateInputs = NO_CONTEXT) -> bool:
        with suppress(TemplateRefusal):
            text = self._template.render(messages, self._date, context)
            # Python's way of printing an object, or JSON within JSON, shows that the template wanted another type.
            return all(part in text for part in texts) and "{'Zq7Key'" not in text and '\\"Zq7Key' not in text
        return False

    @cached_property
    def _reasoning_key(self) -> str | None:
        question, answer = self._as_dicts((_QUESTION, Message("assistant", "Zq7Answer")))
        keys = (key for key in _REASONING_KEYS if self._writes([question, {**answer, key: "Zq7Idea"}], "Zq7Idea"))
        return next(keys, None)

    @cached_property
    def thought_markers(self) -> tuple[str, str]:
        """The text before and after a reply's reasoning. Gemma 4's first templates show it only beside a call."""
        replies = [Message("assistant", "Zq7Answer"), *TOOL_EXCHANGE[1:2] * bool(self._call_style)]
        for reply, key in itertools.product(replies, _REASONING_KEYS):
            question, answer = self._as_dicts((_QUESTION, reply))
            with suppress(TemplateRefusal):
                if found := _THOUGHT.search(self._template.render([question, {**answer, key: "Zq7Idea"}], self._date)):
                    return found.group(1), found.group(2)
        return f"{thoughts.OPEN}\n", f"\n{thoughts.CLOSE}\n\n"

    @cached_property
    def _inline_thought(self) -> str:
        """The text of an exchange whose reply holds its reasoning inline."""
        with suppress(TemplateRefusal):
            return self.render((_QUESTION, thoughts.inlined(Message("assistant", "Zq7Answer", "Zq7Idea"))))
        return ""

    @cached_property
    def deletes_reasoning(self) -> bool:
        """Whether the template drops even the last reply's reasoning. DeepSeek-R1's does, as it is for prompts only."""
        is_deleted = "Zq7Answer" in self._inline_thought and "Zq7Idea" not in self._inline_thought
        return is_deleted and self._reasoning_key is None

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        for style in itertools.starmap(_CallStyle, itertools.product((False, True), repeat=3)):
            if self._writes(self._as_dicts(TOOL_EXCHANGE, style), "Zq7Function", "Zq7Value", "Zq7Result"):
                question, call, result = TOOL_EXCHANGE
                named = (question, call._replace(tool_calls=(_CALL._replace(id="call_Zq7OfAnyLength"),)), result)
                return style._replace(takes_any_id=self._writes(self._as_dicts(named, style), "Zq7Result"))
        return None

    @cached_property
    def _data_types(self) -> tuple[type, ...]:
        def writes(result: Any, text: str) -> bool:
            *earlier, last = self._as_dicts(TOOL_EXCHANGE)
            return self._writes([*earlier, last | {"content": result}], text)

        record = {"Zq7Key": "Zq7Result"}
        types: list[type] = [type(data) for data in (record, [record]) if writes(data, "Zq7Result")]
        quotes_text = not writes(json_text(record), "Zq7Result")
        return (*types, *([int, float, bool, type(None)] if quotes_text and writes(7357, "7357") else ()))

    @cached_property
    def _writes_tools(self) -> bool:
        return self._writes(self._as_dicts((_QUESTION,)), "Zq7Schema", context=TemplateInputs([_SCHEMA]))


def _call_dict(call: ToolCall, call_id: str, style: _CallStyle) -> dict[str, Any]:
    arguments = json_text(call.arguments) if style.arguments_as_text else call.arguments
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _answered_id(given: str, unanswered: list[tuple[str, str]], style: _CallStyle) -> str:
    """Return the rendered id of the call with the `given` id, or else of the first unanswered call."""
    place = next((index for index, (row_id, _) in enumerate(unanswered) if given and row_id == given), None)
    if place is None and (not unanswered or (given and style.id_of(given, "") == given)):
        return given
    return unanswered.pop(place or 0)[1]

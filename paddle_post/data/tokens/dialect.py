"""Probes how a template takes tool calls and reasoning. Whatever it has no place for is written as text."""

import datetime
import itertools
import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from paddle_post.data.conversation import NO_CONTEXT, Message, Role, TemplateInputs, ToolCall, Turns, json_text
from paddle_post.data.tokens import thoughts
from paddle_post.data.tokens.fallbacks import Fallbacks, with_calls_as_text, with_tools_as_text
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal

_ID_LENGTH = 9
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = re.compile(r"([<\[][^<>\[\]\s]+[>\]]\w*\s*)Zq7Idea(\s*[<\[][^<>\[\]\s]+[>\]]\s*)")
_QUESTION = Message("user", "Zq7Question")
_ANSWER = Message("assistant", "Zq7Answer")
_CALL = ToolCall("Zq7Function", {"Zq7Key": "Zq7Value"})
TOOL_EXCHANGE = (_QUESTION, Message("assistant", "", tool_calls=(_CALL,)), Message("tool", "Zq7Result"))
TWO_CALLS = (_QUESTION, Message("assistant", "", tool_calls=(_CALL, _CALL._replace(name="Zq7Later"))))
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
        exchange = (_QUESTION, _ANSWER)
        if not self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer"):  # vision templates need parts
            self._content_as_parts = True
            self._content_as_parts = self._writes(self._as_dicts(exchange), "Zq7Question", "Zq7Answer")

    def render(self, turns: Turns, context: TemplateInputs = NO_CONTEXT, prompt: bool = False) -> str:
        if turns and self.is_written_as_generated(turns[-1]) and not prompt:
            return self._render_as_generated(turns, context)
        return self._template.render(self._as_dicts(turns), self._date, context, prompt)

    def is_written_as_generated(self, last: Message) -> bool:
        """Whether the last turn has reasoning that the template would lose."""
        return bool(last.reasoning) and self._deletes_reasoning and not (last.tool_calls and self._key_beside_calls)

    def _render_as_generated(self, turns: Turns, context: TemplateInputs) -> str:
        prompt, markers = self.render(turns[:-1], context, prompt=True), self.thought_markers
        if markers.is_closed_by(prompt):
            remedy = "Turn its thinking on with chat_template_kwargs"
            raise TemplateRefusal("closes the thinking block before the reply, which has reasoning", remedy)
        plain = self.render((*turns[:-1], turns[-1]._replace(reasoning="")), context)
        header = prompt.rstrip().removesuffix(markers.opening.strip()) if markers.is_opened_by(prompt) else prompt
        if not plain.startswith(header):
            raise TemplateRefusal(f"leaves out the reasoning of turn {len(turns)} (assistant)")
        reply = plain[len(header) :].removeprefix(markers.opening).removeprefix(markers.closing.strip())
        return markers.as_generated(prompt, turns[-1].reasoning, reply)

    def adapt(self, turns: Turns, context: TemplateInputs, notes: set[str]) -> tuple[Turns, TemplateInputs]:
        if any(thoughts.CLOSE in turn.content for turn in turns):
            turns = tuple(map(self._with_thought_apart, turns))
        if any(turn.reasoning for turn in turns) and self._inlines_reasoning:
            notes.add("reasoning_as_text")
            turns = tuple(map(thoughts.inlined, turns))
        if any(turn.tool_calls or turn.role == "tool" for turn in turns) and self._call_style is None:
            notes.add("tools_as_text")
            turns = with_calls_as_text(turns)
        if any(len(turn.tool_calls) > 1 for turn in turns) and self._drops_later_calls:
            raise TemplateRefusal("writes only the first tool call of a turn", "Give each call a turn of its own")
        if any(turn.tool_calls and turn.content and turn.reasoning for turn in turns) and self._has_one_text_a_call:
            turns = tuple(map(_with_text_as_reasoning, turns))
        if context.tools and not self._writes_tools:
            notes.add("tools_as_text")
            if self._template.system_prompt and turns and turns[0].role != "system":  # or the tools would replace it
                turns = (Message("system", self._template.system_prompt), *turns)
            turns, context = with_tools_as_text(turns, context.tools, self._tools_role), context._replace(tools=None)
        if context.variables and not context.variables.keys() <= self._template.variable_names:
            notes.add("variables_not_read")
        return turns, context

    def fallbacks(self, for_tools: bool, for_reasoning: bool) -> Fallbacks:
        """Return what `adapt` writes as text, for a run that has trained on tools or on reasoning."""
        return Fallbacks(
            reasoning=for_reasoning and self._inlines_reasoning,
            calls=for_tools and self._call_style is None,
            tools=for_tools and not self._writes_tools,
            tools_role=self._tools_role,
            content_as_parts=self._content_as_parts,
            reasoning_key=self._reasoning_key,
            null_content=bool(self._call_style and self._call_style.null_content),
            arguments_as_text=bool(self._call_style and self._call_style.arguments_as_text),
        )

    @property
    def _inlines_reasoning(self) -> bool:
        return not (self._reasoning_key or self._reasoning_as_part or self._deletes_reasoning)

    def system_turn(self, text: str) -> dict[str, Any]:
        return self._as_dicts((Message("system", text),))[0]

    def _with_thought_apart(self, turn: Message) -> Message:
        """Separate inline reasoning from the content, but only if the template cannot take it inline."""
        if self._deletes_reasoning and not self.has_own_markers:
            return thoughts.set_apart(turn, empty="\n")
        if self.has_own_markers or (self._reasoning_key and (turn.tool_calls or self._repeats_inline_thought)):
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
            if turn.reasoning and (key := self._reasoning_key or (turn.tool_calls and self._key_beside_calls)):
                message[key] = turn.reasoning
            elif turn.reasoning and self._reasoning_as_part:
                message["content"] = _with_thinking_part(turn.reasoning, turn.content)
            if turn.tool_calls or turn.role == "tool":
                style = style or self._call_style
                assert style is not None  # otherwise `adapt` would have written them as text
                if turn.tool_calls:
                    ids = [style.id_of(call.id, f"{len(messages):05}{i:04}") for i, call in enumerate(turn.tool_calls)]
                    message["tool_calls"] = [
                        _call_dict(*call, style) for call in zip(turn.tool_calls, ids, strict=True)
                    ]
                    unanswered = [(call.id, written) for call, written in zip(turn.tool_calls, ids, strict=True)]
                    if style.null_content and not turn.content and message["content"] is content:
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

    def _with_idea(self, reply: Message, **fields: Any) -> str:
        """The text of an exchange whose reply also has these fields, or "" unless the template writes their idea."""
        question, answer = self._as_dicts((_QUESTION, reply))
        with suppress(TemplateRefusal):
            text = self._template.render([question, answer | fields], self._date)
            return text if "Zq7Idea" in text and "'Zq7Idea'" not in text and '"Zq7Idea"' not in text else ""
        return ""

    def _key_for(self, reply: Message) -> str | None:
        return next((key for key in _REASONING_KEYS if self._with_idea(reply, **{key: "Zq7Idea"})), None)

    @cached_property
    def _reasoning_key(self) -> str | None:
        return self._key_for(_ANSWER)

    @cached_property
    def _key_beside_calls(self) -> str | None:
        """Gemma 4's earlier templates write reasoning only in a turn that calls a tool."""
        return self._key_for(TOOL_EXCHANGE[1]) if self._deletes_reasoning and self._call_style else None

    @cached_property
    def _reasoning_as_part(self) -> bool:
        """Ministral's template takes reasoning as a part of the content."""
        parts = _with_thinking_part("Zq7Idea", _ANSWER.content)
        return not self._reasoning_key and bool(_THOUGHT.search(self._with_idea(_ANSWER, content=parts)))

    @cached_property
    def _written_thought(self) -> str:
        """What follows the question when the reply has reasoning. Of a template with no place for it, that is lost."""
        with suppress(TemplateRefusal):
            return self.render((_QUESTION, _ANSWER._replace(reasoning="Zq7Idea"))).partition(_QUESTION.content)[2]
        return ""

    @cached_property
    def has_own_markers(self) -> bool:
        """Whether the model sets its reasoning apart in another way than with <think> tags."""
        if self._deleted_markers:
            return self._deleted_markers != thoughts.THINK_TAGS
        return "Zq7Idea" in self._written_thought and thoughts.OPEN not in self._written_thought

    @cached_property
    def thought_markers(self) -> thoughts.Markers:
        """These are <think> tags unless the template has two markers that serve for nothing else."""
        if not self._deleted_markers and (found := _THOUGHT.search(self._written_thought)):
            plain = self.render((_QUESTION, _ANSWER)).partition(_QUESTION.content)[2]
            if not any(marker.strip() in plain for marker in found.groups()):
                return thoughts.Markers(*found.groups())
        return self._deleted_markers or thoughts.THINK_TAGS

    def _inline_thought(self, markers: thoughts.Markers) -> str:
        """The text of an exchange whose reply holds its reasoning inline."""
        with suppress(TemplateRefusal):
            return self.render((_QUESTION, _ANSWER._replace(content=markers.around("Zq7Idea") + _ANSWER.content)))
        return ""

    @cached_property
    def _repeats_inline_thought(self) -> bool:
        return self._inline_thought(thoughts.THINK_TAGS).count(thoughts.CLOSE) > 1

    @cached_property
    def _deleted_markers(self) -> thoughts.Markers | None:
        """DeepSeek-R1's template drops even the last reply's reasoning, and Nemotron Nano 2's opens it twice."""
        for markers in () if self._reasoning_key else thoughts.KNOWN_MARKERS:
            text = self._inline_thought(markers)
            if "Zq7Answer" in text and ("Zq7Idea" not in text or markers.opening * 2 in text):
                return markers
        return None

    @property
    def _deletes_reasoning(self) -> bool:
        return self._deleted_markers is not None

    @cached_property
    def _drops_later_calls(self) -> bool:
        messages = self._as_dicts(TWO_CALLS)
        return self._writes(messages, _CALL.name) and not self._writes(messages, "Zq7Later")

    @cached_property
    def _has_one_text_a_call(self) -> bool:
        """gpt-oss's template writes a call's text as its reasoning, and refuses a call that has both."""
        reply = TOOL_EXCHANGE[1]._replace(content="Zq7Answer", reasoning="Zq7Idea")
        return bool(self._reasoning_key) and not self._writes(self._as_dicts((_QUESTION, reply)))

    @cached_property
    def _tools_role(self) -> Role:
        """The turn that lists the tools, where the template does not. Gemma 2's has no system turn."""
        return (
            "system" if self._writes(self._as_dicts((Message("system", "Zq7Rule"), _QUESTION)), "Zq7Rule") else "user"
        )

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


def _with_thinking_part(reasoning: str, text: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, *[{"type": "text", "text": text}] * bool(text)]


def _with_text_as_reasoning(turn: Message) -> Message:
    has_both = turn.tool_calls and turn.content and turn.reasoning
    return turn._replace(content="", reasoning=f"{turn.reasoning}\n\n{turn.content}") if has_both else turn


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

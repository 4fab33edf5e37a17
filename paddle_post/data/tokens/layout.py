"""Finds where each message lies in a rendered conversation.

The template is rendered with placeholders for the messages. The text around them, called the frames, must surround the
real messages too. So no message's content can move a span, and a template that loses text is caught.
"""

import datetime
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from paddle_post.data.conversation import NO_CONTEXT, Message, Role, TemplateInputs, Turns, json_text
from paddle_post.data.tokens import thoughts
from paddle_post.data.tokens.dialect import TOOL_EXCHANGE, TWO_CALLS, Dialect
from paddle_post.data.tokens.template import ChatTemplate, TemplateRefusal

Span = tuple[int, int]
NO_SPAN = (0, 0)

# Letters and digits pass unchanged through trimming and escaping.
_PLACEHOLDER = "Zq7Turn{}Nx4Kw"
_PLACEHOLDERS = re.compile(_PLACEHOLDER.format(r"(\d+)"))
_OPEN_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_LONGEST_HEADER = 100


class Rendered(NamedTuple):
    turns: Turns
    context: TemplateInputs
    text: str
    spans: tuple[Span, ...] | None  # one per message, if the text is exactly the frames around the messages


@dataclass(frozen=True)
class TurnEnd:
    text: str  # what follows a reply and is scored with it
    opens_next_role: bool  # the template has no end marker, so the next role's header serves as one


def is_structured(turn: Message) -> bool:
    """Whether the template, not the row, decides the turn's text."""
    return bool(turn.reasoning or turn.tool_calls)


def _is_plain(turn: Message) -> bool:
    return bool(turn.content.strip()) and not is_structured(turn)


def missing_part(turn: Message, text: str) -> str | None:
    """Name the first part of a reply that the text lacks, apart from white space."""
    shown = "".join(text.split())
    parts = [("reasoning", turn.reasoning), ("text", turn.content), *(("tool call", c.name) for c in turn.tool_calls)]
    return next((name for name, part in parts if "".join(part.split()) not in shown), None)


class TemplateLayout:
    def __init__(
        self, template: ChatTemplate, date: datetime.date, added_tokens: Iterable[str], eos: str | None
    ) -> None:
        self.dialect = Dialect(template, date)
        self._cached_frames = lru_cache(maxsize=1024)(self._frames)
        known = [re.escape(token) for token in sorted(added_tokens, key=len, reverse=True) if token.strip()]
        self._marker = re.compile(r"\s*(?:" + "|".join([*known, r"<[^<>\s]+>", r"\[[^\[\]\s]+\]", r"\w+", r"\S"]) + ")")
        self._added_token = re.compile("|".join(known) or "(?!)")
        self.turn_end = self._find_turn_end(eos)

    def frames(self, roles: tuple[Role, ...], context: TemplateInputs = NO_CONTEXT) -> list[str] | None:
        """Return the text before, between and after the messages, or None unless each appears once and in order."""
        return self._cached_frames(roles, "" if context == NO_CONTEXT else json_text(context))

    def _frames(self, roles: tuple[Role, ...], context: str) -> list[str] | None:
        blanks = tuple(Message(role, _PLACEHOLDER.format(i)) for i, role in enumerate(roles))
        return _frames_in(self.dialect.render(blanks, TemplateInputs(*json.loads(context or "[]"))), range(len(roles)))

    def render(self, turns: Turns, context: TemplateInputs) -> Rendered:
        text, frames = self.dialect.render(turns, context), None
        roles = tuple([turn.role for turn in turns])
        if "tool" not in roles and not any(map(is_structured, turns)):
            frames = self.frames(roles, context)
        return Rendered(turns, context, text, _fit_frames(text, frames, turns) if frames else None)

    def span_by_frames(self, whole: Rendered, index: int) -> Span | None:
        """Return a reply's span if the frames show that later turns leave it unchanged, which saves rendering it."""
        if whole.spans is None:
            return None
        roles, end = tuple([turn.role for turn in whole.turns]), self.turn_end
        later, as_last = self.frames(roles, whole.context), self.frames(roles[: index + 1], whole.context)
        if not later or not as_last or as_last[:-1] != later[: index + 1] or not later[index + 1].startswith(end.text):
            return None
        if not (as_last[-1].startswith(end.text) or (end.opens_next_role and not as_last[-1].strip())):
            return None
        return self.reply_start(whole.text, whole.spans[index][0]), whole.spans[index][1] + len(end.text)

    def message_spans(self, rendered: Rendered, notes: set[str]) -> tuple[Span, ...]:
        """Return each message's span, and add the template's changes to `notes`. A lost message is refused."""
        spans = rendered.spans or self._spans_between_structured(rendered)
        # Without frames, the template moves the messages or depends on their content, such as a reply's reasoning.
        return spans or tuple(self._locate(rendered, i, notes) for i in range(len(rendered.turns)))

    def _spans_between_structured(self, rendered: Rendered) -> tuple[Span, ...] | None:
        """Locate all plain messages with one rendering, in which calls and reasoning are part of the frames."""
        turns = list(rendered.turns)
        plain = {index: turn for index, turn in enumerate(turns) if _is_plain(turn)}
        for index, turn in plain.items():
            turns[index] = turn._replace(content=_PLACEHOLDER.format(index), is_data=False)
        with suppress(TemplateRefusal):
            frames = _frames_in(self.dialect.render(tuple(turns), rendered.context), plain)
            if frames and (spans := _fit_frames(rendered.text, frames, tuple(plain.values()))):
                found = dict(zip(plain, spans, strict=True))
                return tuple(found.get(index, NO_SPAN) for index in range(len(turns)))
        return None

    def last_reply(self, rendered: Rendered, notes: set[str]) -> tuple[str, Span]:
        """Return the text, with an end marker added if needed, and the span of its last turn including that marker."""
        text, closing, count = rendered.text, self.turn_end, len(rendered.turns)
        if is_structured(rendered.turns[-1]):
            return self._structured_reply(rendered)
        start, end = rendered.spans[-1] if rendered.spans else self._locate(rendered, count - 1, notes)
        if closing.opens_next_role and not text[end:].strip():
            text = text[:end] + closing.text  # or the model would never learn to stop
        if not text.startswith(closing.text, end):
            raise TemplateRefusal(f"does not close turn {count} with {closing.text!r}")
        return text, (self.reply_start(text, start), end + len(closing.text))

    def reply_start(self, text: str, content_start: int) -> int:
        """Return where the model starts to write a plain reply."""
        return content_start - len(self.reply_opening) * text.endswith(self.reply_opening, 0, content_start)

    @cached_property
    def reply_opening(self) -> str:
        """What the model writes between its prompt and a plain reply's content, as gpt-oss names the final channel."""
        with suppress(TemplateRefusal):
            question = (Message("user", _PLACEHOLDER.format(0)),)
            prompt, frames = self.dialect.render(question, prompt=True), self.frames(("user", "assistant"))
            header = prompt.rpartition(question[0].content)[2]
            if not frames or not frames[1].startswith(header) or prompt == self.dialect.render(question):
                return ""
            opening = frames[1].removeprefix(header)
            is_thought = thoughts.OPEN in opening or thoughts.CLOSE in opening
            return opening if self._added_token.search(opening) and not is_thought else ""
        return ""

    def _around(self, rendered: Rendered, index: int) -> tuple[str, str]:
        """Return the text before and after a turn, rendered with a placeholder as the turn's only content."""
        turns, turn = rendered.turns, rendered.turns[index]
        blank = _PLACEHOLDER.format(index)
        while blank in rendered.text:
            blank += "x"
        placeholder = turn._replace(content=blank, reasoning="", tool_calls=(), is_data=False)
        swapped = (*turns[:index], placeholder, *turns[index + 1 :])
        before, *rest = self.dialect.render(swapped, rendered.context).split(blank)
        if not rest and turn.role == "system":
            raise TemplateRefusal("leaves out the system message", "Move its text into the first user turn")
        if len(rest) != 1:
            raise TemplateRefusal(f"{'repeats' if rest else 'leaves out'} turn {index + 1} ({turn.role})")
        return before, rest[0]

    def _locate(self, rendered: Rendered, index: int, notes: set[str]) -> Span:
        text, turn = rendered.text, rendered.turns[index]
        role, content = turn.role, turn.content
        if not _is_plain(turn):
            return NO_SPAN
        before, after = self._around(rendered, index)
        if turn.is_data and not text.startswith(before):  # the template puts quotes around text, as on the placeholder
            before, after = before.removesuffix('"'), after.removeprefix('"')
        start = len(before) if text.startswith(before) else None
        end = len(text) - len(after) if text.endswith(after) else None
        if turn.is_data:  # the template decides how it is written
            return NO_SPAN if start is None or end is None else (start, max(start, end))
        if start is not None and end is not None:
            shown = text[start:end].strip()
            if shown == content.strip() or (role == "tool" and shown == json_text(content)[1:-1].strip()):
                return start, end
        if end is not None and (found := _start_ignoring_spaces(text, end, content)) is not None:
            if text[found:end].strip() != content.strip():
                notes.add("spacing_changed")
            return found, end
        # Context is shown as it would be at inference, where templates drop earlier reasoning.
        is_context = role == "assistant" and index < len(rendered.turns) - 1
        if is_context and start is not None and end is not None and text[start:end].strip() in content:
            notes.add("earlier_turn_shortened")
            return start, max(start, end)
        raise TemplateRefusal(f"removes or rewrites part of turn {index + 1} ({role}), as some do with reasoning")

    def _structured_reply(self, rendered: Rendered) -> tuple[str, Span]:
        """Find everything that the model would generate: reasoning, content and calls, with their markers."""
        turns, context, text, _ = rendered
        turn, closing = turns[-1], self.turn_end
        before, after = self._around(rendered, len(turns) - 1)
        start = min(len(shared_start(text, before)), self.reply_start(before, len(before)))
        is_moved = len(before) - start > _LONGEST_HEADER  # gpt-oss drops earlier reasoning before a plain reply
        if turn.reasoning or is_moved:  # a plain reply's header may hold an empty thinking block, and the prompt none
            prompt = self.dialect.render(turns[:-1], context, prompt=True)
            header = len(shared_start(prompt, self.dialect.render(turns[:-1], context)))
            if header < (shared := len(shared_start(text, prompt))):
                start = min(start, shared)
            if is_moved and not text.startswith(prompt):
                raise TemplateRefusal(f"rewrites earlier turns because of turn {len(turns)}'s reasoning or tool calls")
            if is_moved or self.dialect.is_written_as_generated(turn):
                start = len(prompt)
        if closing.opens_next_role:
            text = text.rstrip() + (self._after_calls if turn.tool_calls else closing.text)
            end = len(text)
        else:
            rest = after.removeprefix(closing.text)
            end = len(text.removesuffix(rest).rstrip())
        if name := missing_part(turn, text[start:end]):
            raise TemplateRefusal(f"leaves out the {name} of turn {len(turns)} (assistant)")
        return text, (start, end)

    def reply_text(self, turns: Turns, context: TemplateInputs) -> str:
        """Return what the model writes for the last turn, including its end marker."""
        text, (start, end) = self.last_reply(self.render(*self.dialect.adapt(turns, context, set())), set())
        return text[start:end]

    @cached_property
    def call_end(self) -> str:
        """The text that ends a turn which calls a tool. gpt-oss, Gemma 4 and GLM have a token of its own for that."""
        for turns in (TWO_CALLS, TOOL_EXCHANGE[:-1]):
            with suppress(TemplateRefusal):
                text = self.reply_text(turns, NO_CONTEXT)
                last: str = self._marker.findall(text)[-1].strip()
                is_own = self._added_token.fullmatch(last) and text.count(last) == 1
                return last if is_own else self.turn_end.text
        return self.turn_end.text

    @cached_property
    def _after_calls(self) -> str:
        """The marker that opens a tool's result."""
        calls, answered = self.dialect.render(TOOL_EXCHANGE[:-1]).rstrip(), self.dialect.render(TOOL_EXCHANGE)
        found = self._marker.match(answered, len(calls)) if answered.startswith(calls) else None
        return found.group() if found else self.turn_end.text

    def _find_turn_end(self, eos: str | None) -> TurnEnd:
        """Find the text that closes a reply, by comparing a final reply with one that the user answers."""
        exchange = (Message("user", "Two words?"), Message("assistant", "Two more."))
        self.message_spans(self.render(exchange, NO_CONTEXT), set())
        last, continued = self.frames(("user", "assistant")), self.frames(("user", "assistant") * 2)
        if not last or not continued:
            raise TemplateRefusal("does not write each turn of a conversation once, in order")
        closing, between = self._marker.findall(last[2]), self._marker.findall(continued[2])
        if not closing:
            if not between:
                raise TemplateRefusal("writes nothing that tells the model where a reply ends")
            return TurnEnd(between[0], opens_next_role=True)
        # Further markers count while both replies have them. Some templates always open another turn.
        openers = [text.strip() for text in self._marker.findall(last[0])[:2]]  # the first may be BOS
        count = 1
        while closing[count - 1].strip() != eos and closing[: count + 1] == between[: count + 1]:
            if count == len(closing) or closing[count].strip() in openers:
                break
            count += 1
        return TurnEnd("".join(closing[:count]), opens_next_role=False)


def shared_start(*texts: str) -> str:
    """Return the texts' common prefix, without a partial marker at its end."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071  # texts, not paths
    found = _OPEN_MARKER.search(shared, max(len(shared) - 64, 0))
    return shared[: found.start()] if found else shared


def _frames_in(text: str, numbers: Iterable[int]) -> list[str] | None:
    parts = _PLACEHOLDERS.split(text)
    return parts[::2] if parts[1::2] == list(map(str, numbers)) else None


def _fit_frames(text: str, frames: Sequence[str], messages: Turns) -> tuple[Span, ...] | None:
    """Return the messages' spans if the text is exactly the frames around them, trimmed or not. Else return None."""
    if not text.startswith(frames[0]):
        return None
    position, spans = len(frames[0]), []
    for turn, frame in zip(messages, frames[1:], strict=True):
        shown = turn.content
        if not text.startswith(shown + frame, position):
            escaped = [json_text(shown)[1:-1]] if turn.role == "tool" and not turn.is_data else []
            for shown in (turn.content.strip(), turn.content.lstrip(), turn.content.rstrip(), *escaped):
                if text.startswith(shown + frame, position):
                    break
            else:
                return None
        spans.append((position, position + len(shown)))
        position += len(shown) + len(frame)
    return tuple(spans) if position == len(text) else None


def _start_ignoring_spaces(text: str, end: int, content: str) -> int | None:
    """Return where `content` starts, if the text before `end` equals it apart from white space."""
    position = end
    for character in reversed("".join(content.split())):
        position -= 1
        while position >= 0 and text[position].isspace():
            position -= 1
        if position < 0 or text[position] != character:
            return None
    return position

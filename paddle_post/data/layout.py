"""Where each message lies in a rendered conversation.

The template is rendered with placeholders in place of the messages. What it writes around them must frame the real
text too. So nothing that a message says can move a span, and a template that loses text is caught.
"""

import datetime
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from paddle_post.data.conversation import Message, Role, Turns
from paddle_post.data.template import ChatTemplate, TemplateRefusal

Span = tuple[int, int]

# Letters and digits pass unchanged through trimming and escaping.
_PLACEHOLDER = "Zq7Turn{}Nx4Kw"
_PLACEHOLDERS = re.compile(_PLACEHOLDER.format(r"(\d+)"))


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: tuple[Span, ...]  # one a message
    notes: frozenset[str] = frozenset()  # what the template changed, for the report


@dataclass(frozen=True)
class TurnEnd:
    text: str  # what follows a reply and is scored with it
    opens_next_role: bool  # the template has no marker of its own


class Layout:
    def __init__(self, template: ChatTemplate, date: datetime.date) -> None:
        self._template, self._date = template, date
        self.frames = lru_cache(maxsize=1024)(self._frames)

    def _frames(self, roles: tuple[Role, ...]) -> list[str] | None:
        """The template's text before, between and after the messages; None unless each comes once, in order."""
        blanks = [Message(role, _PLACEHOLDER.format(i)) for i, role in enumerate(roles)]
        parts = _PLACEHOLDERS.split(self._template.render(blanks, self._date))
        return parts[::2] if parts[1::2] == [str(i) for i in range(len(roles))] else None

    def render(self, messages: Turns) -> Rendered:
        text = self._template.render(messages, self._date)
        frames = self.frames(tuple(turn.role for turn in messages))
        if frames and (spans := _fit_frames(text, frames, messages)):
            return Rendered(text, spans)
        # The template reacts to what the messages say, as to reasoning in a reply, or moves them about.
        notes: set[str] = set()
        spans = tuple(self._locate(text, messages, i, notes) for i in range(len(messages)))
        return Rendered(text, spans, frozenset(notes))

    def _locate(self, text: str, messages: Turns, index: int, notes: set[str]) -> Span:
        role, content = messages[index]
        if not content.strip():
            return 0, 0
        blank = _PLACEHOLDER.format(index)
        while blank in text:
            blank += "x"
        swapped = (*messages[:index], Message(role, blank), *messages[index + 1 :])
        before, *rest = self._template.render(swapped, self._date).split(blank)
        if not rest and role == "system":
            raise TemplateRefusal("leaves out the system message", "Move its text into the first user turn")
        if len(rest) != 1:
            raise TemplateRefusal(f"{'repeats' if rest else 'leaves out'} turn {index + 1} ({role})")

        start = len(before) if text.startswith(before) else None
        end = len(text) - len(rest[0]) if text.endswith(rest[0]) else None
        if start is not None and end is not None and text[start:end].strip() == content.strip():
            return start, end
        if end is not None and (found := _start_ignoring_spaces(text, end, content)) is not None:
            if text[found:end].strip() != content.strip():
                notes.add("spacing_changed")
            return found, end
        # Context is shown as it would be at inference, where templates drop earlier reasoning.
        is_context = role == "assistant" and index < len(messages) - 1
        if is_context and start is not None and end is not None and text[start:end].strip() in content:
            notes.add("earlier_turn_shortened")
            return start, max(start, end)
        raise TemplateRefusal(f"removes or rewrites part of turn {index + 1} ({role}), as some do with reasoning")

    def turn_end(self, added_tokens: Iterable[str], eos: str | None) -> TurnEnd:
        """What closes a reply, found by comparing a last reply with one that the user answers."""
        self.render((Message("user", "Two words?"), Message("assistant", "Two more.")))
        last, continued = self.frames(("user", "assistant")), self.frames(("user", "assistant") * 2)
        if not last or not continued:
            raise TemplateRefusal("does not write each turn of a conversation once, in order")
        known = [re.escape(token) for token in sorted(added_tokens, key=len, reverse=True) if token.strip()]
        marker = re.compile(r"\s*(?:" + "|".join([*known, r"<[^<>\s]+>", r"\[[^\[\]\s]+\]", r"\w+", r"\S"]) + ")")
        closing, between = marker.findall(last[2]), marker.findall(continued[2])
        if not closing:
            if not between:
                raise TemplateRefusal("writes nothing that tells the model where a reply ends")
            return TurnEnd(between[0], opens_next_role=True)
        # Further markers count while both replies have them. Some templates always go on to open another turn.
        openers = [text.strip() for text in marker.findall(last[0])[:2]]  # the first may be BOS
        count = 1
        while closing[count - 1].strip() != eos and closing[: count + 1] == between[: count + 1]:
            if count == len(closing) or closing[count].strip() in openers:
                break
            count += 1
        return TurnEnd("".join(closing[:count]), opens_next_role=False)


def _fit_frames(text: str, frames: Sequence[str], messages: Turns) -> tuple[Span, ...] | None:
    """The spans, if the text is exactly the frames around the messages, trimmed or not."""
    if not text.startswith(frames[0]):
        return None
    position, spans = len(frames[0]), []
    for (_, content), frame in zip(messages, frames[1:], strict=True):
        for shown in (content, content.strip(), content.lstrip(), content.rstrip()):
            if text.startswith(shown + frame, position):
                break
        else:
            return None
        spans.append((position, position + len(shown)))
        position += len(shown) + len(frame)
    return tuple(spans) if position == len(text) else None


def _start_ignoring_spaces(text: str, end: int, content: str) -> int | None:
    """Where `content` starts, if the text before `end` is `content` but for white space."""
    position = end
    for character in reversed("".join(content.split())):
        position -= 1
        while position >= 0 and text[position].isspace():
            position -= 1
        if position < 0 or text[position] != character:
            return None
    return position

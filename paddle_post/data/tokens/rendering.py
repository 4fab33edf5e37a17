"""Renders a conversation as the texts that are trained on, with their scored spans."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paddle_post.data.conversation import NO_CONTEXT, InvalidRow, Message, TemplateInputs, ToolCall, Turns, json_text
from paddle_post.data.tokens import thoughts
from paddle_post.data.tokens.alike_replies import spans_of_alike
from paddle_post.data.tokens.layout import NO_SPAN, Rendered, Span, TemplateLayout, is_structured
from paddle_post.data.tokens.prerendered import Prerendered
from paddle_post.data.tokens.template import TemplateRefusal
from paddle_post.data.tokens.tokenizer import ChatTokenizer

_CUT_HERE, _SYSTEM_PROBE = "Zq7CutNx4Kw", "Zq7SystemNx4Kw"


@dataclass(slots=True)
class TextPath:
    text: str
    scored: list[Span]
    quoted: Sequence[Span]  # text from the row, in which a special token's text must stay text
    quotes_control: bool  # whether there is any such text
    rendered: Rendered | None = None


class Renderer:
    def __init__(self, tokenizer: ChatTokenizer, date: datetime.date, scores_inputs: bool) -> None:
        self._tokenizer, self._date, self._scores_inputs = tokenizer, date, scores_inputs
        self._layout = tokenizer.layout(tokenizer.template, date)
        self._control_text = tokenizer.vocabulary.control_text
        bare = tokenizer.layout(tokenizer.bare_template, date) if tokenizer.template.system_prompt else self._layout
        self.prerendered = Prerendered(bare, tokenizer.named_tokens.get("bos_token", ""), self._control_text)

    @cached_property
    def _tool_layout(self) -> TemplateLayout:
        """The layout for rows with tools. It is built on first use, so an unusable template refuses only those rows."""
        template = self._tokenizer.tool_template
        return self._tokenizer.layout(template, self._date) if template else self._layout

    def layout_for(self, context: TemplateInputs) -> TemplateLayout:
        return self._tool_layout if context.tools else self._layout

    def plain_text(self, text: str) -> TextPath:
        prefix, eos = self._tokenizer.text_prefix, self._tokenizer.eos_token
        if not eos:
            raise InvalidRow("plain text ends with eos_token, and the tokenizer names none. Name it in its config")
        whole, quoted = prefix + text + eos, (len(prefix), len(prefix) + len(text))
        return TextPath(whole, [(0, len(whole))], [quoted], bool(self._control_text.search(text)))

    def paths(self, turns: Turns, context: TemplateInputs, notes: set[str]) -> list[TextPath]:
        """Render each trained turn in its context at inference. It joins a later path that renders it the same way."""
        layout = self.layout_for(context)
        if context != NO_CONTEXT or any(map(_needs_adapting, turns)):
            turns, context = layout.dialect.adapt(turns, context, notes)
        whole = layout.render(turns, context)
        spans = layout.message_spans(whole, notes)
        last = self._path(layout, whole)
        paths = [last]
        alike = spans_of_alike(whole, spans, lambda index: _span_in_whole(layout, whole, index, notes))
        elsewhere: list[int] = []  # turns that the last path must not score with the inputs
        for index in range(len(turns) - 1, -1, -1):
            if not turns[index].trained:
                elsewhere.append(index)
            elif turns[index].role != "assistant":
                continue
            elif index == len(turns) - 1:
                last.text, span = layout.last_reply(whole, notes)
                last.scored.append(span)
            elif known := alike.get(index) or layout.span_by_frames(whole, index):
                last.scored.append(known)
            else:
                as_last = layout.render(turns[: index + 1], context)
                text, span = layout.last_reply(as_last, notes)
                path = next((path for path in (last, paths[0]) if path.text.startswith(text[: span[1]])), None)
                if path is None:
                    paths.insert(0, path := self._path(layout, as_last))
                    path.text = text
                path.scored.append(span)
                if path is not last:
                    elsewhere.append(index)
        if self._scores_inputs:
            holes = [self._extent(layout, whole, spans, index) for index in reversed(elsewhere)]
            edges = [0, *(edge for hole in holes if hole != NO_SPAN for edge in hole), len(last.text)]
            last.scored = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        return paths if last.scored else paths[:-1]

    def replies(self, conversations: Sequence[Turns], context: TemplateInputs, notes: set[str]) -> list[list[TextPath]]:
        """Render replies to be compared. They are scored from the same point, even if only one opens with reasoning."""
        replies = [self.paths(turns, context, notes) for turns in conversations]
        openings: dict[Turns, list[TextPath]] = {}
        for turns, paths in zip(conversations, replies, strict=True) if len(replies) > 1 else ():
            first = next(index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.trained)
            openings.setdefault(turns[:first], []).append(paths[0])
        for paths in openings.values():
            earliest = min(paths, key=lambda path: min(path.scored))
            point = min(earliest.scored)[0]
            for path in paths:
                (start, end), *later = sorted(path.scored)
                if start > point and path.text[:point] == earliest.text[:point]:
                    path.scored = [(point, end), *later]
        return replies

    def prompt(self, turns: Turns, context: TemplateInputs, notes: set[str] | None = None) -> TextPath:
        """The text from which the assistant's reply to `turns` is sampled. Nothing in it is scored.

        A last turn that is the assistant's is left open, to be continued, and a rendered prompt keeps its ending.
        """
        notes = set() if notes is None else notes
        read = self.prerendered.prompt(turns, context)
        if read and not read.turns:
            return TextPath(read.ending or "", [], (), False)
        turns, ending = read or (turns, None)
        return self.prompt_ending_with(turns, ending, context, notes)

    def prompt_ending_with(
        self, turns: Turns, ending: str | None, context: TemplateInputs, notes: set[str]
    ) -> TextPath:
        """An `ending` takes the place of what the template writes after the assistant's header."""
        layout = self.layout_for(context)
        if is_begun := turns[-1].role == "assistant":
            if turns[-1].tool_calls:
                raise InvalidRow("the prompt ends with a tool call, which cannot be continued. Add the tool's result")
            turns = (*turns[:-1], turns[-1]._replace(content=f"{turns[-1].content}{_CUT_HERE} "))
        turns, context = layout.dialect.adapt(turns, context, notes)
        text = layout.dialect.render(turns, context, prompt=not is_begun)
        if turns[0].role == "system" and turns[0].content.strip() not in text:
            # Some templates only take a switch such as /no_think out of it.
            probed = layout.dialect.render((Message("system", _SYSTEM_PROBE), *turns[1:]), context, not is_begun)
            if _SYSTEM_PROBE not in probed:
                raise TemplateRefusal("leaves out the system message", "Move its text into the first user turn")
        path = self._path(layout, Rendered(turns, context, text, None), prompt=not is_begun)
        if is_begun:
            text, found, rest = text.rpartition(_CUT_HERE)
            if not found:
                raise TemplateRefusal("leaves out the start of the reply")
            text = text if rest.startswith(" ") else text.rstrip()  # as a template that trims would have
        elif ending is not None:
            text = self.prerendered.up_to_reply(text) + ending
        # The start of the reply is not among the turns that may be cut from a long prompt.
        return replace(path, text=text, rendered=Rendered(turns[:-1] if is_begun else turns, context, text, None))

    def _extent(self, layout: TemplateLayout, whole: Rendered, spans: Sequence[Span], index: int) -> Span:
        """Return the span of an assistant turn in the whole conversation, including its end marker."""
        if spans[index] != NO_SPAN:
            start, end = spans[index]
            start = layout.reply_start(whole.text, start)
            return start, end + len(layout.turn_end.text) * whole.text.startswith(layout.turn_end.text, end)
        if not is_structured(whole.turns[index]):
            return NO_SPAN
        if span := _span_in_whole(layout, whole, index, set()):
            return span
        if not whole.turns[index].trained:
            raise TemplateRefusal(f"moves turn {index + 1}, so its mask cannot be kept", "Turn train_on_inputs off")
        return NO_SPAN

    def _path(self, layout: TemplateLayout, rendered: Rendered, prompt: bool = False) -> TextPath:
        turns, context, text, spans = rendered
        if spans and context == NO_CONTEXT:
            quotes = bool(self._control_text.search("".join([turn.content for turn in turns])))
            return TextPath(text, [], spans, quotes, rendered)
        words = [turn.content + turn.reasoning + turn.name + turn.call_id for turn in turns]
        if not self._control_text.search("".join(words) + json_text([context, [turn.tool_calls for turn in turns]])):
            return TextPath(text, [], spans or (), False, rendered)
        # Render again with the row's special-token text disguised. Any special token that remains is the template's.
        disguised = layout.dialect.render(self._disguised(turns), self._disguised(context), prompt)
        if len(disguised) != len(text):
            raise TemplateRefusal("acts on a special token's text in a message", "Name the token in add_tokens")
        quoted = [
            found.span()
            for found in self._control_text.finditer(text)
            if disguised[found.start()] != text[found.start()]
        ]
        return TextPath(text, [], quoted, True, rendered)

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_text.sub(_disguise, value)
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        if isinstance(value, Message | ToolCall | TemplateInputs):
            return type(value)(*map(self._disguised, value))
        return type(value)(map(self._disguised, value)) if isinstance(value, list | tuple) else value


def _span_in_whole(layout: TemplateLayout, whole: Rendered, index: int, notes: set[str]) -> Span | None:
    """Return a reply's span, unless later turns change how the conversation is written up to its end."""
    if span := layout.span_by_frames(whole, index):
        return span
    text, span = layout.last_reply(layout.render(whole.turns[: index + 1], whole.context), notes)
    return span if whole.text.startswith(text[: span[1]]) else None


def _needs_adapting(turn: Message) -> bool:
    return is_structured(turn) or turn.role == "tool" or thoughts.CLOSE in turn.content


def _disguise(found: re.Match[str]) -> str:
    return "~" + found.group()[1:]

"""Parses a reply in the format of the model's own template. Nothing in a reply is ever evaluated."""

import itertools
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from paddle_post.data.conversation import NO_CONTEXT, Message, ToolCall
from paddle_post.data.replies import channels
from paddle_post.data.replies.calls import CallFormat, Tools
from paddle_post.data.tokens import thoughts
from paddle_post.data.tokens.dialect import TOOL_EXCHANGE
from paddle_post.data.tokens.fallbacks import with_calls_as_text
from paddle_post.data.tokens.template import TemplateRefusal
from paddle_post.data.tokens.tokenizer import ChatTokenizer

_QUOTED = "\U0010fffb"  # put inside a special token's text where ordinary tokens spell it


class ReplyParser:
    """Making one tries out the template, so keep it."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._vocabulary = tokenizer.vocabulary
        self._layout = tokenizer.tool_layout
        self._opening, self._closing = (marker.strip() for marker in self._layout.dialect.thought_markers)
        self._turn_end = self._layout.turn_end.text.strip()
        self._call_end = self._layout.call_end.strip()
        self._has_channels = self._layout.reply_opening == channels.FINAL
        self.has_think_tags = self._opening == thoughts.OPEN and not self._has_channels
        self.call_end_ids = frozenset(() if tokenizer.call_end_id is None else [tokenizer.call_end_id])

    def parse(
        self, ids: Sequence[int], prompt_ids: Sequence[int] = (), tools: Tools | None = (), begun: str = ""
    ) -> Message:
        """Parse one turn's sampled ids, with or without the token that stopped it.

        The prompt says whether the reply starts inside a thought. The tools' schemas give bare values their types.
        With `tools` None, calls are not looked for. `begun` is the start of the turn, where the prompt has that.
        """
        if begun:
            return self.parse_text(begun + self._decode(ids), "", tools)
        return self.parse_text(self._decode(ids), self._decode(prompt_ids), tools)

    def parse_text(self, text: str, prompt: str = "", tools: Tools | None = ()) -> Message:
        """Like `parse`, for text that was decoded with its special tokens."""
        for ending in (self._call_end, self._turn_end):
            text = text.rstrip().removesuffix(ending) if text.rstrip().endswith(ending) else text
        text = self._without_specials(text, self._markers)
        if self._has_channels:
            begun = prompt.rpartition("<|start|>")[2] if prompt.rfind("<|message|>") > prompt.rfind("<|start|>") else ""
            header = "".join(begun.partition("<|message|>")[:2])
            reply = channels.read_channels(header + text, with_calls=tools is not None)
        else:
            reasoning, rest = self._split_thought(text, prompt)
            content, calls = (rest, ()) if tools is None else self._split_calls(rest, tools)
            reply = Message("assistant", content, reasoning, calls)
        content, reasoning = (self._without_specials(part).strip() for part in (reply.content, reply.reasoning))
        calls = tuple(ToolCall(*map(_unquoted, call)) for call in reply.tool_calls)
        return Message("assistant", _unquoted(content), _unquoted(reasoning), calls)

    def with_think_tags(self, text: str) -> str:
        """Write a reply's reasoning between <think> tags, whatever the model's markers. It may still be growing."""
        if self._has_channels:
            return channels.as_text(text)
        marker = self._opening.rstrip(string.ascii_letters)  # Gemma 4 names the channel after it
        text = re.sub(re.escape(marker) + r"\w*" * (marker != self._opening), thoughts.OPEN, text)
        return text.replace(self._closing, thoughts.CLOSE)

    def _split_thought(self, text: str, prompt: str) -> tuple[str, str]:
        _, is_opened, since = prompt.rpartition(self._opening)
        is_begun = is_opened and self._closing not in since and not self._has_turn_marker(since)
        if not is_begun and not text.lstrip().startswith(self._opening):
            return "", text
        reasoning, _, rest = text.lstrip().removeprefix(self._opening).partition(self._closing)
        return reasoning, rest

    def _has_turn_marker(self, text: str) -> bool:
        """Whether a turn ends in this text. A plain header, such as "ASSISTANT:", may be all that shows it."""
        header = (self._layout.frames(("user", "assistant")) or ["", ""])[1].split()[-1:]
        return any(marker in text for marker in (self._turn_end, *header)) or bool(
            self._vocabulary.control_text.search(text)
        )

    def _split_calls(self, text: str, tools: Tools) -> tuple[str, tuple[ToolCall, ...]]:
        for call_format in self._formats:
            if runs := list(call_format.find(text, tools)):
                edges = [0, *(edge for run in runs for edge in (run.start, run.end)), len(text)]
                around = (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
                return "\n".join(filter(None, around)), tuple(call for run in runs for call in run.calls)
        return text, ()

    @cached_property
    def _formats(self) -> list[CallFormat]:
        """The template's own format, and the one that our list of tools asks for where the template writes no list."""
        formats = [CallFormat(self._write_calls)]
        if self._layout.dialect.fallbacks(for_tools=True, for_reasoning=False).tools:
            formats.append(
                CallFormat(lambda calls: with_calls_as_text((Message("assistant", "", "", calls),))[0].content)
            )
        return formats

    def _write_calls(self, calls: tuple[ToolCall, ...]) -> str | None:
        with suppress(TemplateRefusal):
            text = self._layout.reply_text((TOOL_EXCHANGE[0], Message("assistant", "", "", calls)), NO_CONTEXT)
            return text.rpartition(self._closing)[2].rstrip().removesuffix(self._call_end)
        return None

    @cached_property
    def _markers(self) -> frozenset[str]:
        """The special tokens that give a reply its structure."""
        formats = [channels.MARKERS] if self._has_channels else [one.text for one in self._formats]
        return frozenset(self._vocabulary.control_text.findall(" ".join([self._opening, self._closing, *formats])))

    def _without_specials(self, text: str, kept: frozenset[str] = frozenset()) -> str:
        return self._vocabulary.control_text.sub(lambda found: found.group() * (found.group() in kept), text)

    def _decode(self, ids: Sequence[int]) -> str:
        vocabulary = self._vocabulary
        ids = [token for token in map(int, ids) if token < len(vocabulary.is_control)]  # the head may be padded
        text = vocabulary.decode(ids)
        if len(vocabulary.control_text.findall(text)) == vocabulary.is_control[ids].sum():
            return text
        runs = (
            (is_control, vocabulary.decode(list(run)))
            for is_control, run in itertools.groupby(ids, vocabulary.is_control.item)
        )
        return "".join(run if is_control else vocabulary.control_text.sub(_quoted, run) for is_control, run in runs)


def _quoted(found: re.Match[str]) -> str:
    return found.group()[0] + _QUOTED + found.group()[1:]


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unquoted(key): _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unquoted, value))
    return value.replace(_QUOTED, "") if isinstance(value, str) else value

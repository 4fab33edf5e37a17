"""gpt-oss's replies, which are several messages on channels.

The template puts a call's recipient before the channel and the model usually puts it after, which no probe can show.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from paddle_post.data.conversation import Message, ToolCall
from paddle_post.data.replies.calls import as_arguments
from paddle_post.data.tokens.thoughts import THINK_TAGS

FINAL = "<|channel|>final<|message|>"
MARKERS = "<|start|><|channel|><|constrain|><|message|><|end|><|call|>"
_MESSAGE_END = re.compile(r"<\|(?:end|call)\|>")
_HEADER = re.compile(r"<\|(?:start|channel)\|>|\A to(?:=\S*)?\Z")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class _Part(NamedTuple):
    recipient: str
    is_thought: bool
    text: str


def _parts(text: str) -> Iterator[_Part]:
    for message in _MESSAGE_END.split(text):
        header, has_body, body = message.partition("<|message|>")
        if has_body:
            recipient = found.group(1) if (found := _RECIPIENT.search(header)) else ""
            yield _Part(recipient, "<|channel|>analysis" in header and not recipient, body)
        else:  # a header that was cut off, or a model that has not learnt the channels
            yield _Part("", False, "" if _HEADER.search(header) else header)


def read_channels(text: str, with_calls: bool) -> Message:
    reasoning, content, calls = list[str](), list[str](), list[ToolCall]()
    for part in _parts(text):
        if part.recipient and with_calls:
            with suppress(ValueError):
                calls.append(ToolCall(part.recipient, as_arguments(part.text)))
                continue
        (reasoning if part.is_thought else content).append(part.text)
    return Message("assistant", "\n".join(filter(None, content)), "\n".join(reasoning), tuple(calls))


def as_text(text: str) -> str:
    """The messages without their headers. Reasoning stands between <think> tags, and a call starts with its name."""
    parts, pieces = list(_parts(text)), []
    for count, part in enumerate(parts, 1):
        if part.is_thought:
            pieces.append(THINK_TAGS.around(part.text) if count < len(parts) else THINK_TAGS.opening + part.text)
        else:
            pieces.append(f"{part.recipient} {part.text}" if part.recipient else part.text)
    return "".join(pieces)

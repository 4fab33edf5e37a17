"""gpt-oss's replies, which are several messages on channels.

The template puts a call's recipient before the channel and the model usually puts it after, which no probe can show.
"""

import re
from contextlib import suppress

from paddle_post.data.conversation import Message, ToolCall
from paddle_post.data.replies.calls import as_arguments

FINAL = "<|channel|>final<|message|>"
MARKERS = "<|start|><|channel|><|constrain|><|message|><|end|><|call|>"
_MESSAGE_END = re.compile(r"<\|(?:end|call)\|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def read_channels(text: str, with_calls: bool) -> Message:
    reasoning, content, calls = [], [], []
    for message in _MESSAGE_END.split(text):
        header, has_body, body = message.partition("<|message|>")
        if recipient := _RECIPIENT.search(header) if has_body and with_calls else None:
            with suppress(ValueError):
                calls.append(ToolCall(recipient.group(1), as_arguments(body)))
                continue
        if not has_body:  # a header that was cut off, or a model that has not learnt the channels
            content.append("" if "<|channel|>" in header or "<|start|>" in header else header)
        elif "<|channel|>analysis" in header and not recipient:
            reasoning.append(body)
        else:
            content.append(body)
    return Message("assistant", "\n".join(filter(None, content)), "\n".join(reasoning), tuple(calls))

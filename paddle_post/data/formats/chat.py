"""A list of messages: OpenAI's, ShareGPT's and their relatives."""

from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Sample, TemplateInputs, single
from paddle_post.data.formats.fields import (
    Row,
    as_list,
    as_object,
    first_key,
    is_blank,
    optional_text,
    required,
    text_field,
    unpacked,
)
from paddle_post.data.formats.format import Format, Priority, Reading
from paddle_post.data.formats.tools import as_tools
from paddle_post.data.formats.turns import as_messages

_SHAREGPT_KEYS = ("conversations", "conversation")


def _thinking_switch(row: Row) -> bool | None:
    value = row.get("reasoning")
    return {"on": True, "off": False}.get(value.strip().lower()) if isinstance(value, str) else None


def _read_messages(row: Row, reading: Reading) -> Sample:
    return single(as_messages(required(row, "messages"), "'messages'", reading))


def _read_nemotron(row: Row, reading: Reading) -> Sample:
    turns = as_messages(required(row, "messages"), "'messages'", reading)
    sample = single(tuple(turn for turn in turns if turn.role != "system" or turn.content.strip()))
    if (thinking := _thinking_switch(row)) is None:
        raise InvalidRow("'reasoning' is neither on nor off. Give one of them")
    metadata = unpacked(row.get("metadata"))
    tools = metadata.get("tools") if isinstance(metadata, dict) else None
    sample.context = TemplateInputs(as_tools(tools or [], "the tools in 'metadata'"), {"enable_thinking": thinking})
    return sample


def _listed(row: Row) -> Any:
    return row.get(first_key(row, _SHAREGPT_KEYS))


def _has_exchanges(row: Row) -> bool:
    items = unpacked(_listed(row))
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and {"input", "output"} <= {str(key).lower() for key in first}


def _read_sharegpt(row: Row, reading: Reading) -> Sample:
    key = first_key(row, _SHAREGPT_KEYS) or _SHAREGPT_KEYS[0]
    return single(as_messages(required(row, key), repr(key), reading))


def _read_nous(row: Row, reading: Reading) -> Sample:
    turns = []
    for item in as_list(_listed(row), "'conversation'"):
        exchange = as_object(item, "an item of 'conversation'")
        if system := optional_text(exchange, "system"):
            turns.append(Message("system", system))
        turns += [Message("user", text_field(exchange, "input")), Message("assistant", text_field(exchange, "output"))]
    return single(tuple(turns))


MESSAGES = Format(
    name="messages",
    aliases=("openai",),
    fields=("messages",),
    marks=("messages",),
    priority=Priority.CONVERSATION,
    matches=lambda row: not is_blank(row["messages"]) and _thinking_switch(row) is None,
    read=_read_messages,
)
NEMOTRON_POST_TRAINING = Format(
    name="nemotron_post_training",
    fields=("messages", "reasoning", "metadata"),
    marks=("reasoning",),
    priority=Priority.CONVERSATION,
    matches=lambda row: not is_blank(row.get("messages")) and _thinking_switch(row) is not None,
    read=_read_nemotron,
)
SHAREGPT = Format(
    name="sharegpt",
    aliases=("guanaco", "openthoughts3"),
    fields=_SHAREGPT_KEYS,
    marks=_SHAREGPT_KEYS,
    priority=Priority.CONVERSATION,
    matches=lambda row: not is_blank(_listed(row)) and not _has_exchanges(row),
    read=_read_sharegpt,
)
NOUS = Format(
    name="nous",
    fields=_SHAREGPT_KEYS,
    marks=_SHAREGPT_KEYS,
    priority=Priority.CONVERSATION,
    matches=_has_exchanges,
    read=_read_nous,
)

"""Llama-Nemotron's post-training set. The first release's `input` is already rendered with Llama 3's markers."""

import re

from paddle_post.data.conversation import InvalidRow, Message, Sample, Turns, single
from paddle_post.data.formats.fields import Row, as_text, from_cell, has, required, text_field
from paddle_post.data.formats.format import Format, Priority, Reading
from paddle_post.data.formats.turns import as_role, as_turns

_BEGIN, _END = "<|begin_of_text|>", "<|eot_id|>"
_HEADER = re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}")


def _after_begin(text: str) -> str:
    return text.lstrip().removeprefix(_BEGIN).lstrip()


def _is_rendered(value: object) -> bool:
    return isinstance(value, str) and bool(_HEADER.match(_after_begin(value)))


def _matches(row: Row) -> bool:
    if not has(row, "input", "output") or row.get("instruction") or "prompt" in row:
        return False
    return _is_rendered(row["input"]) or isinstance(from_cell(row["input"]), list)


def _parsed(text: str, reading: Reading) -> Turns:
    _, *parts = _HEADER.split(_after_begin(text))
    turns = []
    for role, body in zip(parts[::2], parts[1::2], strict=True):
        content, end, rest = body.rpartition(_END)
        if rest.strip():
            raise InvalidRow(f"a turn of 'input' does not end with {_END}. Close it, or give a list of messages")
        if end:  # the last header only opens the reply
            turns.append(Message(as_role(role, "a turn of 'input'", reading), content))
    return tuple(turns)


def _read(row: Row, reading: Reading) -> Sample:
    given = required(row, "input")
    prompt = (
        _parsed(as_text(given, "'input'"), reading)
        if _is_rendered(given)
        else as_turns(given, "'input'", "user", reading)
    )
    reply = text_field(row, "output")
    if reply.rstrip().endswith(_END):
        reply = reply.rstrip().removesuffix(_END)
    return single((*prompt, Message("assistant", reply)))


LLAMA_NEMOTRON = Format(
    name="llama_nemotron",
    fields=("input", "output"),
    marks=("input",),
    priority=Priority.CONVERSATION,
    matches=_matches,
    read=_read,
)

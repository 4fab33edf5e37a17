"""The file that `generate` writes, with one reply per line."""

from dataclasses import replace

from paddle_post.data.conversation import Message, Sample, UselessRow, as_context, single, with_reply, with_turns
from paddle_post.data.formats.fields import Row, has, optional_text, text_field
from paddle_post.data.formats.format import Format, Priority, Reading
from paddle_post.data.formats.turns import as_messages

GENERATED_KEYS = ("row", "sample", "model", "prompt", "reply", "finish", "token_ids")  # of every line
# A line has these keys only if its prompt is more than a single user message.
REQUEST_KEYS = ("turns", "tools", "chat_template_kwargs")
EPISODE_KEY = "episode"  # the messages of a reply that was offered tools
LOGPROBS_KEY = "logprobs"  # with --logprobs


def _read(row: Row, reading: Reading) -> Sample:
    if has(row, "turns"):
        turns = as_messages(row["turns"], "'turns'", reading)
    else:
        turns = (Message("user", text_field(row, "prompt")),)
    if has(row, EPISODE_KEY):
        return single(with_turns(as_context(turns), as_messages(row[EPISODE_KEY], repr(EPISODE_KEY), reading)))
    return single(with_reply(as_context(turns), optional_text(row, "reply")))


def is_cut_off(row: Row) -> bool:
    return row.get("finish") in ("length", "context")


def _read_finished(row: Row, reading: Reading) -> Sample:
    """Training closes a reply with the end token, so one that was cut off would teach the model to stop there."""
    if reading.trains and is_cut_off(row):
        raise UselessRow("cut_off")
    return _read(row, reading)


GENERATED = Format(
    name="generated",
    fields=("prompt", "reply", "turns"),
    fields_read=lambda row: (*GENERATED_KEYS, "turns", EPISODE_KEY, LOGPROBS_KEY),
    marks=("finish",),
    priority=Priority.CONVERSATION,
    matches=lambda row: row.keys() >= {*GENERATED_KEYS},
    read=_read_finished,
)
# This variant keeps the replies that were cut off, which `score` needs. It is never detected automatically.
GENERATED_ALL = replace(GENERATED, name="generated_all", marks=(), read=_read)

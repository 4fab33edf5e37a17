"""The file that `generate` writes: a reply a line."""

from paddle_post.data.conversation import Message, Sample, single
from paddle_post.data.formats.fields import Row, has, optional_text, text_field
from paddle_post.data.formats.format import Format, Priority, Reading
from paddle_post.data.formats.turns import as_messages

GENERATED_KEYS = ("row", "sample", "model", "prompt", "reply", "finish", "token_ids")  # of every line
# Where the prompt is more than a user's message.
REQUEST_KEYS = ("turns", "tools", "chat_template_kwargs")


def _read(row: Row, reading: Reading) -> Sample:
    if has(row, "turns"):
        turns = as_messages(row["turns"], "'turns'", reading)
    else:
        turns = (Message("user", text_field(row, "prompt")),)
    context = (turn._replace(trained=False) if turn.role == "assistant" else turn for turn in turns)
    return single((*context, Message("assistant", optional_text(row, "reply"))))


GENERATED = Format(
    name="generated",
    fields=("prompt", "reply", "turns"),
    fields_read=lambda row: (*GENERATED_KEYS, "turns"),
    marks=("finish",),
    priority=Priority.CONVERSATION,
    matches=lambda row: row.keys() >= {*GENERATED_KEYS},
    read=_read,
)

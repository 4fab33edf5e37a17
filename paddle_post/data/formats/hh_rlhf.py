"""Anthropic's transcripts: `Human:` and `Assistant:` turns, each after a blank line."""

import re
from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Sample, Turns, ranked
from paddle_post.data.formats.fields import Row, is_blank, optional_text, text_field
from paddle_post.data.formats.format import Format, Priority, Reading

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A|\n\r?\n)(Human|Assistant):")


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENING.match(value)) and "Assistant" in _SPEAKER.findall(value)


def awaits_reply(prompt: Any) -> bool:
    return _is_transcript(prompt) and prompt.rstrip().endswith("Assistant:")


def transcript_turns(text: str) -> Turns:
    _, *parts = _SPEAKER.split(text.lstrip())
    return tuple(
        Message("user" if speaker == "Human" else "assistant", said.strip())
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    )


def _matches(row: Row) -> bool:
    prompt, sides = row.get("prompt"), (row.get("chosen"), row.get("rejected"))
    if all(map(_is_transcript, sides)) or (is_blank(prompt) and any(map(_is_transcript, sides))):
        return True
    return awaits_reply(prompt) and all(isinstance(side, str) for side in sides)


def _read(row: Row, reading: Reading) -> Sample:
    prompt = optional_text(row, "prompt")
    return ranked([_turns(prompt, text_field(row, name), name) for name in ("chosen", "rejected")])


def _turns(prompt: str, side: str, name: str) -> Turns:
    if not _is_transcript(side):
        side = prompt + side
    elif prompt.strip() not in side:
        raise InvalidRow(f"'prompt' is not part of the transcript in {name!r}. Remove it, or make them agree")
    if not _is_transcript(side):
        raise InvalidRow(f"{name!r} is not a transcript. Start it with 'Human:', and 'Assistant:' after a blank line")
    return transcript_turns(side)


HH_RLHF = Format(
    name="hh_rlhf",
    fields=("prompt", "chosen", "rejected"),
    marks=("chosen", "rejected"),
    priority=Priority.PREFERENCE,
    matches=_matches,
    read=_read,
)

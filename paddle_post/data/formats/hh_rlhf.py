"""Anthropic's transcripts: `Human:` and `Assistant:` turns, each after a blank line."""

import re
from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Turns
from paddle_post.data.fields import Row, as_text, is_blank, required

FIELDS = ("prompt", "chosen", "rejected")

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A|\n\r?\n)(Human|Assistant):")


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENING.match(value)) and "Assistant" in _SPEAKER.findall(value)


def matches(row: Row) -> bool:
    prompt, sides = row.get("prompt"), (row.get("chosen"), row.get("rejected"))
    if all(map(_is_transcript, sides)) or (is_blank(prompt) and any(map(_is_transcript, sides))):
        return True
    awaits_reply = isinstance(prompt, str) and _is_transcript(prompt) and prompt.rstrip().endswith("Assistant:")
    return awaits_reply and all(isinstance(side, str) for side in sides)


def conversations(row: Row) -> list[Turns]:
    prompt = "" if is_blank(row.get("prompt")) else as_text(row["prompt"], "'prompt'")
    return [_turns(prompt, as_text(required(row, name), repr(name)), name) for name in ("chosen", "rejected")]


def _turns(prompt: str, side: str, name: str) -> Turns:
    if not _is_transcript(side):
        side = prompt + side
    elif prompt.strip() not in side:
        raise InvalidRow(f"'prompt' is not part of the transcript in {name!r}. Remove it, or make them agree")
    if not _is_transcript(side):
        raise InvalidRow(f"{name!r} is not a transcript. Start it with 'Human:', and 'Assistant:' after a blank line")
    _, *parts = _SPEAKER.split(side.lstrip())
    return tuple(
        Message("user" if speaker == "Human" else "assistant", text.strip())
        for speaker, text in zip(parts[::2], parts[1::2], strict=True)
    )

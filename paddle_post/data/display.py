"""Examples as `inspect` shows them."""

import re
from typing import Any

import numpy as np

from paddle_post.data.example import Example, TokenPath
from paddle_post.data.length import example_length
from paddle_post.data.tokenizer import ChatTokenizer

_OPEN, _CLOSE = "⟦", "⟧"
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
# Control and direction characters, line separators, and our own marks.
_UNSAFE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{_OPEN}{_CLOSE}]")


def example_record(example: Example) -> dict[str, Any]:
    """A line of `inspect --json`."""
    paths = [
        {"input_ids": path.input_ids.tolist(), "scored": path.scored.astype(int).tolist()}
        for reply in example.replies
        for path in reply
    ]
    return {"row": example.row, "paths": paths}


def render_example(example: Example, tokenizer: ChatTokenizer, colour: bool) -> str:
    """The paths decoded from their ids, best first, with scored tokens between ⟦ and ⟧."""
    lines = [f"=== row {example.row}: {example_length(example.replies)} tokens, scored ones in {_OPEN} {_CLOSE}"]
    for rank, reply in enumerate(example.replies, 1):
        name = ("chosen", "rejected")[rank - 1] if len(example.replies) == 2 else f"reply {rank}"
        for number, path in enumerate(reply, 1):
            part = f", path {number} of {len(reply)}" if len(reply) > 1 else ""
            lines.append(f"--- {name}{part}: {len(path.input_ids)} tokens, {int(path.scored.sum())} scored")
            lines.append(_marked_text(path, tokenizer, colour).removesuffix("\n"))
    return "\n".join(lines)


def _marked_text(path: TokenPath, tokenizer: ChatTokenizer, colour: bool) -> str:
    ids = path.input_ids.tolist()
    ends = [*(np.flatnonzero(np.diff(path.scored)) + 1).tolist(), len(ids)]
    shown, pieces = "", []
    for end in ends:
        # Decoded from the start each time: alone, a piece would lose its leading space.
        text = tokenizer.vocabulary.decode(ids[:end])
        piece = _UNSAFE.sub(lambda found: ascii(found.group())[1:-1], text[len(shown) :])
        if path.scored[end - 1]:
            piece = f"{_GREEN}{_OPEN}{piece}{_CLOSE}{_RESET}" if colour else f"{_OPEN}{piece}{_CLOSE}"
        shown = text
        pieces.append(piece)
    return "".join(pieces)

"""Formats examples for `inspect`."""

import math
import re
from typing import Any

import numpy as np

from paddle_post.data.example import Example, TokenPath
from paddle_post.data.report import length_advice
from paddle_post.data.tokens.length import example_length
from paddle_post.data.tokens.tokenizer import ChatTokenizer

_BAR_WIDTH = 40
_OPEN, _CLOSE = "⟦", "⟧"
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
# Control and direction characters, line separators, and the marks that we put around scored tokens.
_UNSAFE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{_OPEN}{_CLOSE}]")


def example_record(example: Example, source: str = "") -> dict[str, Any]:
    """Return one line of `inspect --json`. `source` is the name of the example's source in a mixture."""
    paths = [
        {"input_ids": path.input_ids.tolist(), "scored": path.scored.astype(int).tolist()}
        for reply in example.replies
        for path in reply
    ]
    details = {"source": source, "ranks": list(example.ranks), "weight": example.weight if example.weight < 1 else None}
    kind: dict[str, Any] = {} if example.label is None else {"label": example.label}
    details["margin"] = example.margin
    if row := example.prompt:
        kind = {"prompt": row.prompt, "columns": row.columns, "answer": row.answer}
    return {"row": example.row, "paths": paths, **{key: value for key, value in details.items() if value}, **kind}


def render_lengths(report: dict[str, Any], key: str, value: int) -> str:
    """Render a histogram of the lengths before truncation, with how many examples each limit would keep."""
    kept = report["kept_by_max_seq_len"]
    total = max(kept.values())
    counts = np.diff([0, *kept.values()]).tolist()
    lines = [
        f"{length_advice(report, key)}. It is {value} now.",
        f"{key:>11} {'keeps':>12} {'':7} examples up to this length",
    ]
    for (limit, within), count in zip(kept.items(), counts, strict=True):
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(counts))
        lines.append(f"{limit:>11} {within:>12,} {math.floor(1000 * within / total) / 1000:>7.1%} {bar} {count:,}")
    return "\n".join(lines)


def render_example(example: Example, tokenizer: ChatTokenizer, colour: bool, source: str = "") -> str:
    """Decode the example's paths, best reply first, with scored tokens between ⟦ and ⟧."""
    place = f"{source}, row {example.row}" if source else f"row {example.row}"
    if row := example.prompt:
        ((path,),) = example.replies
        answer = "none" if row.answer is None else repr(row.answer)
        rewarded = f"--- answer: {answer}; other columns: {', '.join(map(repr, row.columns)) or 'none'}"
        text = _marked_text(path, tokenizer, colour).removesuffix("\n")
        return f"=== {place}: a prompt of {len(path.input_ids)} tokens\n{text}\n{rewarded}"
    weight = f" (part of a list, weight {example.weight:.3g})" if example.weight < 1 else ""
    lines = [f"=== {place}{weight}: {example_length(example.replies)} tokens, scored ones in {_OPEN} {_CLOSE}"]
    for name, reply in zip(_reply_names(example), example.replies, strict=True):
        for number, path in enumerate(reply, 1):
            part = f", path {number} of {len(reply)}" if len(reply) > 1 else ""
            lines.append(f"--- {name}{part}: {len(path.input_ids)} tokens, {int(path.scored.sum())} scored")
            lines.append(_marked_text(path, tokenizer, colour).removesuffix("\n"))
    return "\n".join(lines)


def _reply_names(example: Example) -> list[str]:
    if len(example.replies) == 1:
        return [{None: "conversation", True: "desirable", False: "undesirable"}[example.label]]
    if len(example.replies) == 2:
        return ["chosen", "rejected"]
    return [f"rank {rank + 1}" for rank in example.ranks or range(len(example.replies))]


def _marked_text(path: TokenPath, tokenizer: ChatTokenizer, colour: bool) -> str:
    ids = path.input_ids.tolist()
    ends = [*(np.flatnonzero(np.diff(path.scored)) + 1).tolist(), len(ids)]
    shown, pieces = "", []
    for end in ends:
        # Decode from the start each time, because a piece decoded alone would lose its leading space.
        text = tokenizer.vocabulary.decode(ids[:end])
        piece = _UNSAFE.sub(lambda found: ascii(found.group())[1:-1], text[len(shown) :])
        if path.scored[end - 1]:
            piece = f"{_GREEN}{_OPEN}{piece}{_CLOSE}{_RESET}" if colour else f"{_OPEN}{piece}{_CLOSE}"
        shown = text
        pieces.append(piece)
    return "".join(pieces)

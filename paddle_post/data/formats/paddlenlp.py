"""PaddleNLP's `src`, `tgt`, `response` and `sort`. The larger `sort` wins."""

import math
from contextlib import suppress
from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Turns, UselessRow
from paddle_post.data.fields import Row, as_texts, is_blank, required, unsupported

FIELDS = ("src", "tgt", "response", "sort", "is_system")


def matches(row: Row) -> bool:
    return row.get("src") is not None and (row.get("response") is not None or row.get("sort") is not None)


def conversations(row: Row) -> list[Turns]:
    if row.get("is_system"):
        raise unsupported("the field 'is_system'")
    questions = as_texts(required(row, "src"), "'src'")
    answers = [] if is_blank(row.get("tgt")) else as_texts(row["tgt"], "'tgt'")
    if len(questions) != len(answers) + 1:
        raise InvalidRow(f"'src' has {len(questions)} turns and 'tgt' has {len(answers)}. Give 'src' one more")
    history = [text for exchange in zip(questions, answers, strict=False) for text in exchange] + questions[-1:]
    # ERNIE nests each response in a list, which may go on for further turns.
    sides = [_alternating(history + as_texts(response, "a response")) for response in _pair(row, "response")]
    first, second = map(_rank, _pair(row, "sort"))
    if first == second:
        raise UselessRow("tie")
    return sides if first > second else sides[::-1]


def _alternating(texts: list[str]) -> Turns:
    return tuple(Message("assistant" if i % 2 else "user", text) for i, text in enumerate(texts))


def _pair(row: Row, name: str) -> list[Any]:
    value = required(row, name)
    if not isinstance(value, list) or len(value) != 2:
        raise InvalidRow(f"{name!r} is not a list of two. Give one item for each of two replies")
    return value


def _rank(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(rank := float(value)):
            return rank
    raise InvalidRow("'sort' holds something that is not a number. Give the better reply the larger number")

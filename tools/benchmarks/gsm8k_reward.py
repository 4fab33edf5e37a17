"""The reward and the tool of the GRPO cases, which both trainers load from this file."""

import re
from typing import Any


def calculate(expression: str) -> str:
    """Evaluate arithmetic.

    Args:
        expression: Such as (2+3)*4.
    """
    if not re.fullmatch(r"[\d\s.+*/()-]{1,80}", expression) or "**" in expression:
        raise ValueError("Use only numbers, brackets and + - * /.")
    return f"{eval(expression):.10g}"


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """One for the right last number, less a little for length.

    A small model is seldom right, and we would skip the backward pass of a group whose rewards are all equal.
    """
    texts = [completion[-1]["content"] for completion in completions]
    return [
        (re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:] == [right]) - len(text) / 10_000
        for text, right in zip(texts, answer, strict=True)
    ]

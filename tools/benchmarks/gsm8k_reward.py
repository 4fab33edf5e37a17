"""The reward of the GRPO cases, which both trainers load from this file."""

import re
from typing import Any


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """One for the right last number, less a little for length.

    A small model is seldom right, and we would skip the backward pass of a group whose rewards are all equal.
    """
    texts = [completion[-1]["content"] for completion in completions]
    return [
        (re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:] == [right]) - len(text) / 10_000
        for text, right in zip(texts, answer, strict=True)
    ]

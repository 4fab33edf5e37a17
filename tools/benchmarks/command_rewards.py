"""The reward of the cases of tools/benchmark_commands.py."""

from typing import Any


def reward(completions: list[Any], **_: Any) -> list[float]:
    """It differs within every group, so that no backward pass is skipped."""
    return [float(place % 3) for place in range(len(completions))]

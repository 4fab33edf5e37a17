"""The settings that say every how many steps something happens."""

import math


def in_steps(interval: float, total_steps: int) -> int:
    """An interval below 1 is a share of the run, rounded up as in transformers."""
    return max(math.ceil(interval * total_steps), 1) if interval < 1 else int(interval)

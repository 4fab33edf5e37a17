"""Ranges, contradictions and idle keys among the settings of tools."""

from collections.abc import Callable, Iterator
from typing import Any

from paddle_post.arguments.settings import Settings
from paddle_post.arguments.tool_options import TOOL_LIMITS, ToolOptions

TOOL_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("at least 0", lambda value: value >= 0, "max_tool_calling_iterations"),
    ("at least 1", lambda value: value >= 1, "tool_concurrency"),
    ("above 0, and at most a day", lambda value: 0 < value <= 86400, "tool_timeout"),
]


def tool_contradictions(settings: Settings) -> Iterator[tuple[list[str], str]]:
    training = settings.training
    if isinstance(training, ToolOptions) and training.has_tools and settings.rollout_func:
        key = "tools" if training.tools else "environment_factory"
        yield (
            [key, "rollout_func"],
            f"rollout_func supplies whole replies, so {key} would never be called. Remove one of them; rollout_func "
            "can run tools itself, and mark their results in env_mask.",
        )


def idle_tool_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    training = settings.training
    if not isinstance(training, ToolOptions):
        return
    if not training.has_tools:
        yield " ".join(TOOL_LIMITS), "neither tools nor environment_factory is set"
    elif not settings.task_row.samples_replies and not (settings.evaluates and training.eval_replies != 0):
        yield " ".join(("tools", "environment_factory", *TOOL_LIMITS)), "only dev replies would call them"

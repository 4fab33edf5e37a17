"""The settings that say how a sampled reply is scored."""

# ruff: noqa: RUF009  # `setting` returns a dataclass field, not a shared default

from dataclasses import dataclass
from typing import Any

from paddle_post.arguments.groups import setting
from paddle_post.arguments.tool_options import ToolOptions


@dataclass(kw_only=True)
class RewardOptions(ToolOptions):
    """Whatever samples replies to score them can offer tools too."""

    reward_funcs: list[str] | None = setting(
        None, "What scores a reply: a built-in reward such as math, a reward model, or file.py:function."
    )
    reward_weights: list[float] | None = setting(None, "A weight for each of reward_funcs. Default: 1 each.")
    reward_kwargs: dict[str, Any] | None = setting(
        None, 'Keyword arguments for each reward, under its name, such as {"cosine": {"max_len": 2000}}.'
    )
    reward_pattern: str | None = setting(None, "The regular expression that the reward `pattern` looks for.")
    reward_length: int | None = setting(
        None, "The tokens that the reward `length` aims for. Without it, that reward is the count of tokens."
    )
    pass_reward: str | None = setting(
        None, "The reward that says whether a reply is correct, for pass@k and sample. Default: the one that checks it."
    )
    pass_threshold: float = setting(1.0, "The value of that reward, before its weight, at which a reply is correct.")

"""The titles of the logged metrics, and which runs mean the same thing by one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from paddle_post.common.files import value_digest
from paddle_post.report.runs import RunRecord


class Metric(NamedTuple):
    title: str
    percent: bool = False
    from_zero: bool = False


# These are in the page's order. Any other metric that a run logs is drawn with its key as the title.
METRICS = {
    "reward": Metric("Reward"),
    "pass@K": Metric("pass@{}", percent=True),
    "rewards/NAME/mean": Metric("Reward from {}"),
    "reward_std": Metric("Spread of the reward", from_zero=True),
    "frac_reward_zero_std": Metric("Groups whose rewards are all equal", percent=True, from_zero=True),
    "completions/mean_length": Metric("Length of sampled replies", from_zero=True),
    "completions/clipped_ratio": Metric("Sampled replies that were cut off", percent=True, from_zero=True),
    "tools/call_frequency": Metric("Tool calls in an episode", from_zero=True),
    "tools/failure_frequency": Metric("Tool calls that failed", percent=True, from_zero=True),
    "tools/unanswered_ratio": Metric("Episodes that end at a call", percent=True, from_zero=True),
    "entropy": Metric("Entropy", from_zero=True),
    "clip_ratio/region_mean": Metric("Tokens that were clipped", percent=True, from_zero=True),
    "loss": Metric("Loss"),
    "kl": Metric("KL to the reference"),
    "rewards/accuracies": Metric("Reward accuracy", percent=True),
    "accuracy": Metric("Accuracy", percent=True),
    "rewards/margins": Metric("Reward margin"),
    "logps/chosen": Metric("Log-prob of chosen replies"),
    "logps/rejected": Metric("Log-prob of rejected replies"),
    "logps/chosen_per_token": Metric("Log-prob of a chosen token"),
    "replies/reward": Metric("Reward of dev replies"),
    "replies/stopped": Metric("Dev replies that stop", percent=True, from_zero=True),
    "replies/repetition": Metric("Repetition in dev replies", percent=True, from_zero=True),
    "replies/mean_length": Metric("Length of dev replies", from_zero=True),
    "tokens_per_second": Metric("Tokens a second", from_zero=True),
    "rewards/chosen": Metric("Reward of chosen replies"),
    "rewards/rejected": Metric("Reward of rejected replies"),
    "mfu": Metric("Model FLOPs utilisation", percent=True, from_zero=True),
    "grad_norm": Metric("Gradient norm", from_zero=True),
    "learning_rate": Metric("Learning rate", from_zero=True),
}
# Metrics with a part that varies, which goes into the title.
_FAMILIES = {"pass@K": re.compile(r"pass@(\d+)"), "rewards/NAME/mean": re.compile(r"rewards/(.+)/mean")}
_LOSS_KEYS = ("dpo_loss_type", "grpo_loss_type", "distill_beta", "sft_loss_ratio")
_REWARD_KEYS = ("reward_funcs", "reward_weights", "reward_kwargs", "reward_pattern", "reward_length")
_BY_TASK = (
    "accuracy",
    "kl",
    "grad_norm",
    "rewards/accuracies",
    "rewards/margins",
    "rewards/chosen",
    "rewards/rejected",
)


def family_of(key: str) -> tuple[str, str]:
    """The metric's key in `METRICS`, and the part of its name that varies."""
    matches = ((family, pattern.fullmatch(key)) for family, pattern in _FAMILIES.items())
    return next(((family, match[1]) for family, match in matches if match), (key, ""))


def metric(key: str) -> Metric:
    family, part = family_of(key)
    known = METRICS.get(family)
    return known._replace(title=known.title.format(part)) if known else Metric(key, percent="accurac" in key)


def alike(key: str, runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Groups the runs that logged a metric by what it means in each, under an ending for its title."""
    groups: dict[str, list[RunRecord]] = {}
    for run in runs:
        if any(key in curves for curves in (run.train, *run.dev_curves.values())):
            groups.setdefault(_meaning(key, run), []).append(run)
    if len(groups) == 1:
        return {"": next(iter(groups.values()))}
    return {f" ({', '.join(run.name for run in group)})": group for group in groups.values()}


def _meaning(key: str, run: RunRecord) -> str:
    if key in ("reward", "reward_std", "replies/reward"):
        return value_digest([run.settings.get(name) for name in (*_REWARD_KEYS, "environment_factory")])
    if key == "loss":
        return value_digest([run.task, *(run.settings.get(name) or None for name in _LOSS_KEYS)])
    return run.task if key in _BY_TASK else ""

"""Several rewards, and their weighted sum."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.threads import in_daemon_thread
from paddle_post.data.example import PromptRow
from paddle_post.rewards.built_in import NeedsAnswer
from paddle_post.rewards.correctness import Correctness
from paddle_post.rewards.finding import CHOICES, find_rewards
from paddle_post.rewards.functions import RewardFunction
from paddle_post.rewards.scorer import ENVIRONMENTS, Answered, RewardLog, StepState
from paddle_post.rewards.user_code import UserFunction, keeping_directory


class Scored(NamedTuple):
    by_function: np.ndarray  # [replies, functions], NaN where a function gave None
    total: np.ndarray  # the weighted sum, NaN where all gave None
    metrics: dict[str, float]  # from log_metric
    extras: dict[str, list[Any]]  # from log_extra, with one value per reply


def _check_options(options: RewardOptions, is_optional: bool) -> None:
    entries, weights = options.reward_funcs or [], options.reward_weights
    if not entries and not is_optional:
        raise InputError(f"reward_funcs is not set. {CHOICES}")
    if twice := [entry for entry in entries if entries.count(entry) > 1]:
        raise InputError(f"reward_funcs has {twice[0]} twice. Give it once, with a larger weight in reward_weights.")
    if weights is not None and len(weights) != len(entries):
        raise InputError(f"reward_weights has {len(weights)} numbers for {len(entries)} reward_funcs. Give one each.")
    if weights is not None and not any(weights):
        raise InputError("reward_weights are all 0, so every reply would get the same reward. Raise one.")
    for reward, value in ("pattern", options.reward_pattern), ("length", options.reward_length):
        if value is not None and reward not in entries:
            raise InputError(f"reward_{reward} is set, but reward_funcs lacks {reward}. Add it, or remove the setting.")


def _numbered(names: Iterable[str]) -> list[str]:
    """Adds a number to repeated names, since two files may define functions with the same name."""
    distinct: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in distinct:
            number += 1
            candidate = f"{name}_{number}"
        distinct.append(candidate)
    return distinct


class Rewards:
    def __init__(
        self,
        options: RewardOptions,
        device: str = "auto",
        is_optional: bool = False,
        of_environments: Sequence[UserFunction] | None = None,
    ) -> None:
        """Finds and checks the rewards. A reward model's weights are loaded only when it first scores.

        With `is_optional` there may be no reward, and then every reply's total is NaN. `of_environments` is None
        unless the replies act in environments, whose own rewards it then lists. Each has a weight of 1.
        """
        _check_options(options, is_optional or bool(of_environments))
        self._scorers = find_rewards(options, device)
        weights = (options.reward_weights or [1] * len(self._scorers)) + [1] * len(of_environments or ())
        self._scorers += map(RewardFunction, of_environments or ())
        self._weights, self._has_environments = np.array(weights, np.float64), of_environments is not None
        self._options = options
        self.names = _numbered(scorer.name for scorer in self._scorers)
        self.correctness = Correctness(self._scorers, self.names, replace(options, reward_weights=weights))

    @property
    def digest(self) -> str:
        """Identifies the rewards. It leaves out their code, so that a function can be fixed after a failure."""
        each = [scorer.identity() for scorer in self._scorers]
        options = self._options
        arguments = [options.reward_kwargs] if options.reward_kwargs else []
        return value_digest([each, self._weights.tolist(), options.reward_pattern, options.reward_length, *arguments])

    @property
    def code_digest(self) -> str:
        """A digest of the rewards' code. It is empty if all of them are built in."""
        codes = [scorer.code() for scorer in self._scorers]
        return value_digest(codes) if any(codes) else ""

    def check(self, prompts: Iterable[tuple[int, PromptRow]], may_gain_columns: bool = False) -> None:
        """Raises an error if a reward needs something that the prompts lack. Each comes with its row number."""
        scorers = [scorer for scorer in self._scorers if not may_gain_columns or isinstance(scorer, NeedsAnswer)]
        for row, prompt in prompts:
            if self._has_environments:
                prompt = prompt._replace(columns=prompt.columns | {ENVIRONMENTS: None})
            for scorer in scorers:
                scorer.notice(row, prompt)
        for scorer in scorers:
            scorer.check()

    def score(self, replies: Sequence[Answered], step: int = 0, total_steps: int = 0) -> Scored:
        """Scores the replies on this rank alone. The replies to one prompt must be adjacent."""
        if not replies or not self.names:
            return Scored(np.zeros((len(replies), len(self.names))), np.full(len(replies), np.nan), {}, {})
        state, logs = StepState(step, total_steps), {scorer: RewardLog() for scorer in self._scorers}
        with keeping_directory():
            waiting = {
                one: in_daemon_thread(partial(one.score, replies, state, logs[one])) for one in logs if one.is_async
            }
            done = {one: one.score(replies, state, log) for one, log in logs.items() if not one.is_async}
            done |= {one: future.result() for one, future in waiting.items()}
        by_function = np.array([done[one] for one in self._scorers], np.float64).T  # None becomes NaN
        total = np.where(np.isnan(by_function).all(axis=1), np.nan, np.nansum(by_function * self._weights, axis=1))

        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}
        for name, log in zip(self.names, logs.values(), strict=True):
            for key, values in log.metrics.items():
                metrics.setdefault(key, []).extend(values)
            extras |= {f"{name}/{key}" if key in extras else key: column for key, column in log.extras.items()}
        return Scored(by_function, total, {key: float(np.mean(values)) for key, values in metrics.items()}, extras)

    def close(self) -> None:
        for scorer in self._scorers:
            scorer.close()

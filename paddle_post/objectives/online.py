"""Sampled replies, and what an objective that trains on them adds."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_post.arguments.online_options import OnlineOptions
from paddle_post.common.errors import InputError
from paddle_post.data import Example, Reply, TokenPath
from paddle_post.objectives.base import Objective


@dataclass(kw_only=True, eq=False)
class Rollout:
    """A reply in the ids that were sampled. Its lists of log-probs have a number for each token that is scored."""

    prompt_ids: list[int]
    ids: list[int]  # with the stop token
    scored: list[bool]  # false for what a tool or an environment wrote
    stopped: bool
    text: str
    entropy: float | None = None  # summed over its tokens
    reward: float = np.nan  # which it stays where no reward applies
    sampler_logps: list[float] | None = None  # by a serving engine
    old_logps: list[float] | None = None  # by the policy that sampled it, where that trains on it more than once
    reference_logps: list[float] | None = None

    @property
    def length(self) -> int:
        return sum(self.scored)

    def as_reply(self) -> Reply:
        scored = np.concatenate([np.zeros(len(self.prompt_ids), bool), self.scored])
        return (TokenPath(np.array(self.prompt_ids + self.ids, np.int32), scored),)


class ReplyGroup(NamedTuple):
    """The replies to one prompt."""

    row: int
    rollouts: list[Rollout]

    @property
    def rewards(self) -> np.ndarray:
        return np.array([rollout.reward for rollout in self.rollouts])

    @property
    def is_tied(self) -> bool:
        return len(np.unique(self.rewards[~np.isnan(self.rewards)])) < 2


@dataclass(frozen=True, eq=False)
class SampledExample(Example):
    rollouts: tuple[Rollout, ...] = ()  # of its first replies


class OnlineObjective(Objective):
    @abstractmethod
    def examples(self, groups: Sequence[ReplyGroup]) -> Sequence[SampledExample]:
        """What a step trains on. Replies that would have no gradient are left out."""


def check_group_size(options: OnlineOptions) -> None:
    if options.num_generations < 2:
        raise InputError("num_generations is 1, but a reply is learnt from by comparing it with others. Raise it.")


def is_trainable(rollout: Rollout, options: OnlineOptions) -> bool:
    return rollout.length > 0 and (rollout.stopped or not options.mask_truncated_completions)

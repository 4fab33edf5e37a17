"""Sampled replies, as rewards score them and objectives train on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from paddle_post.data.example import PromptRow, Reply, TokenPath, common_length

FAILURES = ("error", "unknown_tool", "timeout", "too_long")  # of a call


class Episode(NamedTuple):
    """What happened in a reply that could call tools."""

    messages: list[dict[str, Any]]  # the assistant's and the tools', in OpenAI's layout
    calls: int = 0  # that were run
    failures: Sequence[str] = ()  # the cause of each call that failed
    cut: str = ""  # why its last calls got no result, if they got none


class TokenLogprob(NamedTuple):
    """A token's log-prob under the model itself: at a temperature of 1, and before any penalty or cut-off."""

    id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens in its place, each with its log-prob


@dataclass(kw_only=True, eq=False)
class Rollout:
    """A tree of turns, in the ids that were sampled.

    Turns that continue one another form the path `prompt_ids + ids`. A turn that was sampled after the earlier text
    was rewritten starts one of the `branches`. Each list of log-probs has a number for each scored token.
    """

    prompt_ids: list[int]
    ids: list[int]  # with the stop token
    scored: list[bool]  # false for what a tool or an environment wrote
    branches: list[tuple[list[int], list[bool]]] = field(default_factory=list)  # whole paths: ids, and scored
    text: str  # this field and the next three describe the last turn
    stopped: bool
    stop_id: int | None = None
    fills_context: bool = False  # the context left it fewer tokens than were asked for
    entropy: float | None = None  # summed over its tokens
    logprobs: Sequence[TokenLogprob] = ()  # of each sampled token, where its prompt asked for them
    episode: Episode | None = None  # where tools were on offer
    calling_turn: dict[str, Any] | None = None  # the reply as a parsed message, if it has calls that are not run
    environment: Any = None  # the user's object. Only the rank `host` has it, and only until the next sample
    host: int | None = None
    observation: str = ""  # what the environment added to the prompt's last message
    columns: dict[str, Any] = field(default_factory=dict)  # what rollout_func adds to the row, for the rewards
    reward: float = np.nan  # the weighted sum of `rewards`, or NaN where none applies
    rewards: list[float] = field(default_factory=list)  # by reward function
    logged: dict[str, Any] = field(default_factory=dict)  # by those functions, with log_extra
    sampler_logps: list[float] | None = None  # by a serving engine
    old_logps: list[float] | None = None  # by the policy that sampled it, where that trains on it more than once
    reference_logps: list[float] | None = None

    @property
    def length(self) -> int:
        return sum(self.scored) + sum(sum(scored) for _, scored in self.branches)

    @property
    def tokens_after_prompt(self) -> int:
        """The tokens of its tree, without the prompt. A branch shares its start with the path before it."""
        paths = [np.array(ids) for ids in (self.prompt_ids + self.ids, *(ids for ids, _ in self.branches))]
        return len(self.ids) + sum(len(path) - common_length(before, path) for before, path in pairwise(paths))

    @property
    def ids_before_stop(self) -> list[int]:
        """The ids of the last turn."""
        ids, scored = self.branches[-1] if self.branches else (self.ids, self.scored)
        first = len(ids) - scored[::-1].index(False) if False in scored else 0
        return ids[first : None if self.stop_id is None else -1]

    @property
    def messages(self) -> list[dict[str, Any]] | None:
        """The reply as parsed messages, if it is an episode or has calls."""
        return self.episode.messages if self.episode else [self.calling_turn] if self.calling_turn else None

    @property
    def finish(self) -> str:
        return "stop" if self.stopped else "context" if self.fills_context else "length"

    def as_reply(self) -> Reply:
        first = (self.prompt_ids + self.ids, [False] * len(self.prompt_ids) + self.scored)
        return tuple(TokenPath(np.array(ids, np.int32), np.array(scored)) for ids, scored in (first, *self.branches))


def tool_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The first two are TRL's. There are none for replies that were offered no tools."""
    if not (episodes := [rollout.episode for rollout in rollouts if rollout.episode]):
        return {}
    calls, failures = sum(one.calls for one in episodes), [cause for one in episodes for cause in one.failures]
    return {
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": len(failures) / max(calls, 1),
        **{f"tools/failures/{cause}": failures.count(cause) / max(calls, 1) for cause in FAILURES},
        "tools/unanswered_ratio": sum(bool(one.cut) for one in episodes) / len(episodes),
    }


class ReplyGroup(NamedTuple):
    """The replies to one prompt."""

    row: int
    rollouts: list[Rollout]
    prompt: PromptRow | None = None  # what the reward functions are told about it

    @property
    def rewards(self) -> np.ndarray:
        return np.array([rollout.reward for rollout in self.rollouts])

    @property
    def host(self) -> int | None:
        """The rank that holds its replies' environments, if they have any."""
        return self.rollouts[0].host

    @property
    def is_tied(self) -> bool:
        return len(np.unique(self.rewards[~np.isnan(self.rewards)])) < 2

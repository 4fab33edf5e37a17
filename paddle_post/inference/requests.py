"""Requests to a model and its answers, in token ids."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from paddle_post.data.example import PromptRow
from paddle_post.data.rollout import Episode, TokenLogprob
from paddle_post.inference.sampling import Sampling
from paddle_post.packing.trie import Ints


class Continuation(NamedTuple):
    ids: Ints  # with the context
    scored: int  # how many of the last ids are scored: at least one, and not all


class Likelihood(NamedTuple):
    logp: float
    is_greedy: bool


class NextTurn(NamedTuple):
    ids: Ints  # its whole context. What that shares with the text so far is not computed again
    max_new_tokens: int


class Interaction(Protocol):
    """What happens between the turns of a reply. Only the first rank of the reply's replica calls it."""

    def start_calls(self, turn: "Completion") -> Future[Any] | None:
        """Is called when a turn ends. The reply waits for the future, while the others decode."""

    def next_turn(self) -> NextTurn | Episode:
        """Is called after that wait. An `Episode` ends the reply."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    ids: Ints
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    seed: tuple[int, ...] = ()  # with `ids` it decides the random draws, so that they do not depend on the batch
    ends_after: Callable[[list[int]], bool] = lambda reply: False  # called after each token, except a stop token
    logprobs: int | None = None  # asks for each token's log-prob, and for this many of the likeliest tokens
    row: PromptRow | None = None  # the conversation and its columns, which an episode needs
    interaction: Interaction | None = None  # without one, the reply has a single turn
    replica: int | None = None  # set where an environment ties the reply to the replica that holds it


class SampledTurn(NamedTuple):
    context: list[int]
    sampled_ids: list[int]


class Completion(NamedTuple):
    """A reply, or the last of its turns."""

    ids: list[int]  # without the stop token
    stopped: bool  # false where it reached `max_new_tokens`
    stop_id: int | None = None
    entropy: float = 0.0  # summed over all turns' draws, each over the whole vocabulary at its temperature
    turns: Sequence[SampledTurn] = ()  # all of them, where the prompt had an `interaction`
    episode: Episode | None = None
    logprobs: Sequence[TokenLogprob] = ()  # of all turns' sampled tokens, where the prompt asked for them

    @property
    def sampled_ids(self) -> list[int]:
        return self.ids if self.stop_id is None else [*self.ids, self.stop_id]


def replica_share(requests: Sequence[Continuation | Prompt], replica: int, replicas: int) -> list[int]:
    """The requests that a replica answers: a run of them in sorted order, so that shared tokens stay together."""
    chosen = [request.replica if isinstance(request, Prompt) else None for request in requests]
    if None not in chosen:
        return [number for number, one in enumerate(chosen) if one == replica]
    order = sorted(range(len(requests)), key=lambda number: requests[number].ids.astype(">i4").tobytes())
    return np.array_split(np.array(order, int), replicas)[replica].tolist()

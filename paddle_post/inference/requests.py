"""What a model is asked in token ids, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from paddle_post.inference.sampling import Sampling
from paddle_post.packing.trie import Ints


class Continuation(NamedTuple):
    ids: Ints  # with the context
    scored: int  # how many of the last ones: at least one, and not all


class Likelihood(NamedTuple):
    logp: float
    is_greedy: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    ids: Ints
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    seed: tuple[int, ...] = ()  # with `ids` it decides the draws, so that the batch does not
    ends_after: Callable[[list[int]], bool] = lambda reply: False  # asked after each token but a stop token


class Completion(NamedTuple):
    ids: list[int]  # without the stop token
    stopped: bool  # or else it ran into `max_new_tokens`

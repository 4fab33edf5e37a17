"""What a model is asked in token ids, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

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
    stop_id: int | None = None
    entropy: float = 0.0  # summed over its draws, each of the whole vocabulary at its temperature

    @property
    def sampled_ids(self) -> list[int]:
        return self.ids if self.stop_id is None else [*self.ids, self.stop_id]


def own_run(requests: Sequence[Continuation | Prompt], replica: int, replicas: int) -> list[int]:
    """The requests that a replica answers: a run of them in sorted order, so that shared tokens stay together."""
    order = sorted(range(len(requests)), key=lambda number: requests[number].ids.astype(">i4").tobytes())
    return np.array_split(np.array(order, int), replicas)[replica].tolist()

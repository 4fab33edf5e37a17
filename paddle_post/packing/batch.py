"""A batch is the examples that are scored together. It is packed, and its packs are dealt to the replicas."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.data.example import Example, Examples, permutation
from paddle_post.packing.forest import Edges, Forest, marked_long
from paddle_post.packing.plan import Batching, Pack, StepPlan, pack_examples
from paddle_post.packing.trie import computed_ids

_SCORING_BATCH = 64
_DIVIDED_FROM = 256  # examples; with fewer, reading them all is faster than dividing them among the ranks


@dataclass(frozen=True)
class MicroBatch:
    """A pack on the replica that runs it. A micro-batch without examples is padding, and scores nothing."""

    examples: list[Example]
    replies: np.ndarray  # the indices of its replies among the batch's replies
    forest: Forest
    edges: Edges


class Batch:
    """The examples that are scored together. They stay in the order of `indices`, however they are packed.

    In a large batch, each of the `readers` reads only its `part` and its packs, so all must make the same calls.
    """

    def __init__(
        self,
        data: Examples | Sequence[Example],
        indices: Sequence[int],
        pack: Callable[[Ranks], Sequence[Pack]],
        readers: Ranks = ONE_PROCESS,
    ) -> None:
        self._data, self.indices, self.pack = data, indices, pack
        self._read: dict[int, Example] = {}
        self.readers = readers if len(indices) >= max(_DIVIDED_FROM, readers.count) else ONE_PROCESS
        self.part = range(self.readers.rank, len(indices), self.readers.count)
        self.micro_batches: list[MicroBatch] = []  # this replica's, once the engine has dealt them

    @classmethod
    def of(cls, data: Examples | Sequence[Example], indices: Sequence[int], batching: Batching) -> "Batch":
        return cls(data, indices, partial(pack_examples, data, indices, batching))

    @classmethod
    def of_step(cls, data: Examples, plan: StepPlan, step: int, readers: Ranks = ONE_PROCESS) -> "Batch":
        return cls(data, plan.examples(step), partial(plan.packs, step), readers)

    def __len__(self) -> int:
        return len(self.indices)

    def examples(self, places: Sequence[int] | None = None) -> list[Example]:
        """Return the examples at `places`, or all of them."""
        places = range(len(self)) if places is None else places
        self._read |= {place: self._data[self.indices[place]] for place in places if place not in self._read}
        return [self._read[place] for place in places]

    @cached_property
    def first_replies(self) -> list[int]:
        """The index of each example's first reply, followed by the total number of replies."""
        counts = np.zeros(len(self), np.int64)
        counts[self.part] = [len(example.replies) for example in self.examples(self.part)]
        return [0, *self.readers.sum(counts).cumsum().tolist()]

    def replies(self, places: Sequence[int]) -> np.ndarray:
        """Return the indices of these examples' replies."""
        return np.array([reply for place in places for reply in range(*self.first_replies[place : place + 2])], int)

    def members(self, packs: Sequence[Pack]) -> list[list[int]]:
        """Return, for each pack, the positions of its examples in the batch."""
        places: dict[int, deque[int]] = defaultdict(deque)  # a mixture may repeat an example
        for place, index in enumerate(self.indices):
            places[index].append(place)
        return [[places[index].popleft() for index in pack.examples] for pack in packs]

    def micro_batch(
        self, places: Sequence[int], length: int, multiple: int, long_from: int | None = None, fork_cost: float = 0
    ) -> MicroBatch:
        examples = self.examples(places)
        replies = [reply for example in examples for reply in example.replies]
        paths = (path for reply in replies for path in reply)
        sequences = [marked_long(computed_ids(path), len(path.input_ids), long_from) for path in paths]
        forest = Forest.of(sequences, length, multiple, fork_cost)
        return MicroBatch(examples, self.replies(places), forest, Edges.of(replies, forest.nodes))

    def by_example(self, scores: np.ndarray) -> list[np.ndarray]:
        return np.split(scores, self.first_replies[1:-1])

    def rows_text(self, replies: np.ndarray) -> str:
        """Describe, for a message, the rows of the replies that the mask selects. Return "" if it selects none."""
        owners = np.searchsorted(self.first_replies, np.flatnonzero(replies), side="right") - 1
        rows = sorted({example.row for example in self.examples(owners.tolist())})
        more = f" and {len(rows) - 20} more" if len(rows) > 20 else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:20]))}{more}" if rows else ""


def batches_of(data: Examples | Sequence[Example], batching: Batching, as_steps: bool = False) -> Iterator[Batch]:
    """Yield every example once, in file order. With `as_steps`, batches are shuffled and independent of the layout."""
    order = permutation(len(data), 0 if as_steps else None, 0).tolist()
    size = (batching.examples_per_step or _SCORING_BATCH) if as_steps else _SCORING_BATCH * batching.pack_multiple
    return (Batch.of(data, order[first : first + size], batching) for first in range(0, len(order), size))


def deal(packs: Sequence[Pack], replicas: int) -> list[list[int]]:
    """Assign the packs' indices to replicas: the costliest first, each to the least loaded replica that has room."""
    turns = -(-len(packs) // replicas)
    dealt: list[list[int]] = [[] for _ in range(replicas)]
    loads = [(0.0, replica) for replica in range(replicas)]
    for index in sorted(range(len(packs)), key=lambda index: -packs[index].work):
        load, replica = heapq.heappop(loads)
        dealt[replica].append(index)
        if len(dealt[replica]) < turns:
            heapq.heappush(loads, (load + packs[index].work, replica))
    return dealt

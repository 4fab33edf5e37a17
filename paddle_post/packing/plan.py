"""Which examples each step trains on. A step is a function of the seed and its number, so resuming replays nothing."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from paddle_post.data.example import Examples
from paddle_post.data.shuffling import permutation
from paddle_post.packing.packer import Packer

_SCORING_BATCH = 64


@dataclass(frozen=True)
class Pack:
    examples: tuple[int, ...]
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Batching:
    max_seq_len: int
    examples_per_step: int | None = None  # None: a step is `packs_per_step` packs
    packs_per_step: int = 1
    buffer_size: int = 500
    greedy: bool = True
    seed: int | None = 0  # None keeps file order
    # Hints, which change how given examples are packed but never which step they are in.
    preferred_pack_tokens: int | None = None
    pack_multiple: int = 1


class StepPlan:
    """The packs of steps 1 to `total_steps`. No step spans two epochs, so an epoch's last may be short."""

    def __init__(self, data: Examples, batching: Batching, epochs: float = 1.0, max_steps: int = -1) -> None:
        self._data, self._batching = data, batching
        self._cached_order = (-1, np.zeros(0, np.int64))
        self._packed_steps: list[list[Pack]] = []
        self._epoch_starts = [0]  # steps before each epoch; the last entry may lie beyond the run
        self.total_steps = 0
        while self.total_steps < max_steps if max_steps > 0 else len(self._epoch_starts) - 1 < epochs:
            epoch = len(self._epoch_starts) - 1
            wanted = max_steps - self.total_steps if max_steps > 0 else None
            steps = self._plan_epoch(epoch, wanted)
            self._epoch_starts.append(self.total_steps + steps)
            # Rounded first, because 1.1 - 1 is a little over 0.1.
            self.total_steps += min(steps, wanted or max(math.ceil(round((epochs - epoch) * steps, 9)), 1))

    def packs(self, step: int) -> list[Pack]:
        if self._batching.examples_per_step is None:
            return self._packed_steps[step - 1]
        return _pack_batch(self._data, self.examples(step), self._batching)

    def examples(self, step: int) -> list[int]:
        size = self._batching.examples_per_step
        if size is None:
            return [index for pack in self.packs(step) for index in pack.examples]
        epoch = self._epoch_of(step)
        first = (step - 1 - self._epoch_starts[epoch]) * size
        return self._order(epoch)[first : first + size].tolist()

    def ends_epoch(self, step: int) -> bool:
        return step == self._epoch_starts[self._epoch_of(step) + 1]

    def _epoch_of(self, step: int) -> int:
        return bisect_right(self._epoch_starts, step - 1) - 1

    def _order(self, epoch: int) -> np.ndarray:
        if self._cached_order[0] != epoch:
            self._cached_order = (epoch, self._data.epoch_order(epoch, self._batching.seed))
        return self._cached_order[1]

    def _plan_epoch(self, epoch: int, wanted: int | None) -> int:
        """Count the epoch's steps, or stop at more than `wanted`."""
        if self._batching.examples_per_step is not None:
            return -(-len(self._order(0)) // self._batching.examples_per_step)
        packs = self._buffered_packs(epoch)
        steps = 0
        while (wanted is None or steps <= wanted) and (step := list(islice(packs, self._batching.packs_per_step))):
            self._packed_steps.append(step)
            steps += 1
        return steps

    def _buffered_packs(self, epoch: int) -> Iterator[Pack]:
        batching, order = self._batching, self._order(epoch)
        for first in range(0, len(order), batching.buffer_size):
            window = order[first : first + batching.buffer_size].tolist()
            packer = Packer([self._data[index] for index in window])
            if not batching.greedy:
                packer.fill_in_order(batching.max_seq_len)
                yield from _packs_of(packer, window)
                continue
            packer.fill_tightly(batching.max_seq_len)
            packs = _packs_of(packer, window)
            # Otherwise packs of many short examples would tend to come first.
            yield from (packs[index] for index in permutation(len(packs), batching.seed, epoch, first + 1))


def scoring_batches(data: Examples, batching: Batching) -> Iterator[list[Pack]]:
    """Every example once, in batches that follow file order."""
    size = _SCORING_BATCH * batching.pack_multiple
    for first in range(0, len(data), size):
        yield _pack_batch(data, range(first, min(first + size, len(data))), batching)


def _pack_batch(data: Examples, indices: Sequence[int], batching: Batching) -> list[Pack]:
    packer = Packer([data[index] for index in indices])
    capacity = batching.max_seq_len
    if batching.preferred_pack_tokens:
        capacity = min(capacity, packer.capacity_near(batching.preferred_pack_tokens))
    if batching.greedy:
        packer.fill_evenly(capacity, batching.pack_multiple)
    else:
        packer.fill_in_order(capacity)
    return _packs_of(packer, indices)


def _packs_of(packer: Packer, indices: Sequence[int]) -> list[Pack]:
    """In the order of their first examples."""
    filled = sorted((sorted(members), load) for members, load in zip(packer.members, packer.loads, strict=True))
    return [Pack(tuple(indices[member] for member in members), int(load)) for members, load in filled if members]

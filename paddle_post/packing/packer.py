"""Assigns examples to packs. An example adds to a pack only the tokens that the pack does not have yet."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_post.data.example import Example, common_length
from paddle_post.packing.trie import build_trie, computed_ids

_TOKENS, _WORK = 0, 1  # the rows of a table that has a column for each pack
_NONE = np.zeros(0, np.int64)


class Costs(NamedTuple):
    """The costs of attention, the head and forks, relative to one token's matmuls in the layers, which count as 1."""

    attended: float = 0.0  # a query with one key that it sees, in the layers that have no window
    scored: float = 0.0  # the head, for one token
    within_window: float = 0.0  # a query with one key of its window, in the other layers
    window: int = 0
    fork: float = 0.0  # the layers with state, for each place where paths part

    def of_run(self, start: int, end: int) -> float:
        """Return the work for the tokens of a path from depth `start` to depth `end`."""
        work = (end - start) * (1 + self.attended * (start + end + 1) / 2)
        return work + self.within_window * (self._pairs_in_window(end) - self._pairs_in_window(start))

    def _pairs_in_window(self, tokens: int) -> float:
        """Count the query-key pairs of a path's first tokens. Each sees one more key, until the window is full."""
        rising = min(tokens, self.window)
        return rising * (rising + 1) / 2 + (tokens - rising) * self.window

    def estimate(self, example: Example) -> float:
        """Estimate an example's work quickly, assuming that each path shares tokens only with the one before it."""
        work, previous = 0.0, np.zeros(0, np.int32)
        for path in (path for reply in example.replies for path in reply):
            work += self.of_run(common_length(previous, path.input_ids), len(path.input_ids))
            work += self.scored * np.count_nonzero(path.scored)
            work += self.fork * bool(len(previous))
            previous = path.input_ids
        return work


class Packer:
    """Packs one group of examples. `members` holds positions in that group, and `loads` tokens and work."""

    def __init__(self, examples: Sequence[Example], costs: Costs) -> None:
        owners, sequences, head_work = [], [], [0.0] * len(examples)
        for index, example in enumerate(examples):
            for path in (path for reply in example.replies for path in reply):
                owners.append(index)
                sequences.append(computed_ids(path))
                head_work[index] += costs.scored * np.count_nonzero(path.scored)
        trie = build_trie(sequences)
        # A run of tokens is shared entirely or not at all, so an example is a few runs, keyed by their last nodes.
        runs: list[dict[int, tuple[int, float]]] = [{} for _ in examples]
        for owner, nodes in zip(owners, trie.nodes, strict=True):
            start = 0
            for last in trie.ends_run[nodes].nonzero()[0].tolist():
                runs[owner][nodes.item(last)] = (last + 1 - start, costs.of_run(start, last + 1))
                start = last + 1
        users = Counter(run for example_runs in runs for run in example_runs)

        self.total_tokens = trie.size
        self.sizes = [sum(tokens for tokens, _ in each.values()) for each in runs]
        self.works = [sum(work for _, work in each.values()) + head for each, head in zip(runs, head_work, strict=True)]
        for index, paths in Counter(owners).items():
            self.works[index] += costs.fork * (paths - 1)
        self._fork_cost = costs.fork
        self._shared = [{run: cost for run, cost in each.items() if users[run] > 1} for each in runs]
        self._common_work = sum(work for run, (_, work) in runs[0].items() if users[run] == len(runs))
        self._empty(0)

    def capacity_near(self, preferred: int) -> int:
        """Return a pack size that holds any example, and has `preferred` tokens of room after a shared prefix."""
        longest_shared = max(sum(tokens for tokens, _ in runs.values()) for runs in self._shared)
        return max(*self.sizes, preferred + longest_shared)

    def fill_in_order(self, capacity: int) -> None:
        for example in range(len(self.sizes)):
            added = self._added(example)
            fits = self.members and self.loads[_TOKENS, -1] + added[_TOKENS, -1] <= capacity
            self._place(example, len(self.members) - 1 if fits else None, added)

    def fill_tightly(self, capacity: int) -> None:
        """Pack by best fit, longest first, but prefer a pack that shares more tokens over a tighter one."""
        for example in _largest_first(self.sizes):
            added = self._added(example)
            costs = added[_TOKENS] * (capacity + 1) - self.loads[_TOKENS]
            self._place(example, self._cheapest(costs, added, capacity), added)

    def fill_evenly(self, capacity: int, multiple: int = 1) -> None:
        """Fill as few packs as the tokens need, rounded up to a `multiple`, with about equal work in each."""
        needed = -(-self.total_tokens // capacity)
        while True:
            self._empty(-(-needed // multiple) * multiple)
            for example in _largest_first(self.works):
                added = self._added(example)
                # Added work counts twice: once as this pack's load, once as work that sharing would have saved.
                # What all examples share can't be saved, except by leaving a pack empty and its rank idle.
                unsaved = np.minimum(added[_WORK], self.works[example] - self._common_work)
                self._place(example, self._cheapest(self.loads[_WORK] + added[_WORK] + unsaved, added, capacity), added)
            needed = len(self.members)
            if needed % multiple == 0:
                return

    def _empty(self, count: int) -> None:
        self.members: list[list[int]] = [[] for _ in range(count)]
        self.loads = np.zeros((2, count))
        self._packs_with: dict[int, NDArray[np.int64]] = {}
        self._runs_in: dict[int, set[int]] = defaultdict(set)

    def _added(self, example: int) -> NDArray[np.float64]:
        added = np.empty_like(self.loads)
        added[_TOKENS], added[_WORK] = self.sizes[example], self.works[example]
        for run, (tokens, work) in self._shared[example].items():
            if (packs := self._packs_with.get(run)) is not None:
                added[_TOKENS][packs] -= tokens
                added[_WORK][packs] -= work
        if self._fork_cost:  # an example that shares tokens with a pack has to leave them again
            added[_WORK] += self._fork_cost * (added[_TOKENS] < self.sizes[example])
        return added

    def _cheapest(self, costs: NDArray[np.float64], added: NDArray[np.float64], capacity: int) -> int | None:
        """Return the cheapest pack with room, or None. An empty pack accepts any example, as a new one would."""
        tokens = self.loads[_TOKENS]
        (fitting,) = ((tokens + added[_TOKENS] <= capacity) | (tokens == 0)).nonzero()
        return int(fitting[costs[fitting].argmin()]) if len(fitting) else None

    def _place(self, example: int, pack: int | None, added: NDArray[np.float64]) -> None:
        if pack is None:
            pack = len(self.members)
            self.members.append([])
            self.loads = np.append(self.loads, [[self.sizes[example]], [self.works[example]]], axis=1)
        else:
            self.loads[:, pack] += added[:, pack]
        self.members[pack].append(example)
        for run in self._shared[example].keys() - self._runs_in[pack]:
            self._runs_in[pack].add(run)
            self._packs_with[run] = np.concatenate([self._packs_with.get(run, _NONE), [pack]])


def _largest_first(values: Sequence[float]) -> list[int]:
    return sorted(range(len(values)), key=lambda index: -values[index])

"""Which examples go in which pack. An example costs a pack only the tokens that the pack lacks."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paddle_post.data.example import Example
from paddle_post.packing.trie import build_trie, computed_ids


class Packer:
    """Packs one group of examples, once. `members` holds positions in that group, and `loads` tokens."""

    def __init__(self, examples: Sequence[Example]) -> None:
        owners, sequences = [], []
        for index, example in enumerate(examples):
            for path in (path for reply in example.replies for path in reply):
                owners.append(index)
                sequences.append(computed_ids(path))
        trie = build_trie(sequences)
        # A run of tokens is shared whole or not at all, so an example is a few runs: {last node: length}.
        runs: list[dict[int, int]] = [{} for _ in examples]
        for owner, nodes in zip(owners, trie.nodes, strict=True):
            ends = np.flatnonzero(trie.ends_run[nodes])
            runs[owner].update(zip(nodes[ends].tolist(), np.diff(ends, prepend=-1).tolist(), strict=True))
        users = Counter(run for example_runs in runs for run in example_runs)

        self.total_tokens = trie.size
        self.sizes = [sum(example_runs.values()) for example_runs in runs]
        self._shared = [{run: length for run, length in each.items() if users[run] > 1} for each in runs]
        self._packs_with: dict[int, list[int]] = defaultdict(list)
        self.members: list[list[int]] = []
        self.loads = np.zeros(0, np.int64)

    def capacity_near(self, preferred: int) -> int:
        """A pack size near `preferred` that holds every example, and leaves that room after a long shared prefix."""
        longest_shared = max(sum(runs.values()) for runs in self._shared)
        return max(*self.sizes, preferred + longest_shared)

    def fill_in_order(self, capacity: int) -> None:
        for example in range(len(self.sizes)):
            added = self._added(example)
            fits = len(added) > 0 and self.loads[-1] + added[-1] <= capacity
            self._place(example, len(added) - 1 if fits else None, added)

    def fill_tightly(self, capacity: int) -> None:
        """Best fit, longest first; but a pack that shares more wins over a tighter one."""
        for example in self._longest_first():
            added = self._added(example)
            self._place(example, self._cheapest(added * (capacity + 1) - self.loads, added, capacity), added)

    def fill_evenly(self, capacity: int, multiple: int = 1) -> None:
        """As few packs as the tokens need, rounded up to a `multiple`, and of about equal size."""
        count = -(-self.total_tokens // (capacity * multiple)) * multiple
        self.members = [[] for _ in range(count)]
        self.loads = np.zeros(count, np.int64)
        for example in self._longest_first():
            added = self._added(example)
            # Added tokens count twice: once as this pack's load, once as work that sharing would have saved.
            self._place(example, self._cheapest(self.loads + 2 * added, added, capacity), added)

    def _longest_first(self) -> list[int]:
        return sorted(range(len(self.sizes)), key=lambda example: -self.sizes[example])

    def _added(self, example: int) -> NDArray[np.int64]:
        added = np.full(len(self.members), self.sizes[example], np.int64)
        for run, length in self._shared[example].items():
            added[self._packs_with[run]] -= length
        return added

    def _cheapest(self, costs: NDArray[np.int64], added: NDArray[np.int64], capacity: int) -> int | None:
        fitting = np.flatnonzero(self.loads + added <= capacity)
        return int(fitting[costs[fitting].argmin()]) if len(fitting) else None

    def _place(self, example: int, pack: int | None, added: NDArray[np.int64]) -> None:
        if pack is None:
            pack = len(self.members)
            self.members.append([])
            self.loads = np.append(self.loads, self.sizes[example])
        else:
            self.loads[pack] += added[pack]
        self.members[pack].append(example)
        for run in self._shared[example]:
            if pack not in self._packs_with[run]:
                self._packs_with[run].append(pack)

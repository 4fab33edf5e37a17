"""`dev_fraction`: a dev set taken from the training sources, by whole prompts or by the groups of a column."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.example import Example, permutation
from paddle_post.data.report import report_of
from paddle_post.data.store.prepared import PreparedData
from paddle_post.data.tally import Tally, count_repeats

_FEW = 10  # a small dev set may miss its target size by this many examples without a warning
_COUNTED_COLUMNS = ("records", "lengths", "scored_counts", "labels", "pairs", "longer_wins")


class Subset:
    """Some of a store's examples. The training subset's report still accounts for all of the source's rows."""

    def __init__(self, whole: PreparedData, chosen: np.ndarray, is_held_out: bool) -> None:
        self._whole, self._indices, self._is_held_out = whole, np.flatnonzero(chosen), is_held_out
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + np.packbits(chosen).tobytes()).hexdigest()[:32]
        self.max_token_id, self.folder = whole.max_token_id, whole.folder

    @cached_property
    def tally(self) -> Tally:
        tally = Tally() if self._is_held_out else copy.deepcopy(self._whole.tally)
        tally.count_examples({name: self.column(name) for name in _COUNTED_COLUMNS})
        tally.totals["duplicates"] = count_repeats(self.column("digests"))
        tally.notes["truncated"] = len(np.unique(self.column("rows")[self.column("is_cut")]))
        if self._is_held_out:
            tally.lengths = Counter(self.column("lengths").tolist())
        else:
            tally.dropped["held_out"] = self._whole.tally.totals["rows_used"] - tally.totals["rows_used"]
        return tally

    @cached_property
    def report(self) -> dict[str, Any]:
        return report_of(self.tally, self._whole.files)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Example:
        return self._whole[int(self._indices[index])]

    def epoch_order(self, epoch: int, seed: int | None) -> np.ndarray:
        return permutation(len(self), seed, epoch)

    def column(self, name: str) -> np.ndarray:
        return self._whole.column(name)[self._indices]

    def skipped_rows(self) -> Iterator[dict[str, Any]]:
        return iter(()) if self._is_held_out else self._whole.skipped_rows()


def hold_out(stores: Sequence[PreparedData], fraction: float) -> tuple[list[Subset], list[Subset]]:
    """Return the training and the held-out part of each store.

    Groups are ordered by their digests, and the first are held out. So a group falls on one side in every source,
    whatever the seed and the order of the rows.
    """
    groups = np.concatenate([store.column("groups") for store in stores])
    count = int(fraction) if fraction >= 1 else min(max(round(fraction * len(groups)), 1), len(groups))
    if fraction >= 1 and count >= len(groups):
        raise InputError(f"dev_fraction holds out {count:,} examples, and there are only {len(groups):,}. Lower it.")
    alike = "have the same dev_group_by" if any(store.has_groups for store in stores) else "open with the same question"
    remedy = "Set dev_group_by to a column that tells them apart, such as a ticket's number, or give a dev file."
    last = np.partition(groups, count - 1)[count - 1]
    if last == groups.max():
        earlier = groups[groups < last]
        if not len(earlier):
            raise InputError(f"dev_fraction: all the examples {alike}. {remedy}")
        last = earlier.max()
    held = [store.column("groups") <= last for store in stores]
    taken = sum(int(mask.sum()) for mask in held)
    if abs(taken - count) > max(count / 2, _FEW):
        logger.warning("dev_fraction holds out %d examples in place of %d, as many %s. %s", taken, count, alike, remedy)
    return (
        [Subset(store, ~mask, is_held_out=False) for store, mask in zip(stores, held, strict=True)],
        [Subset(store, mask, is_held_out=True) for store, mask in zip(stores, held, strict=True)],
    )

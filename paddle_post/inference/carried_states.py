"""The recurrent states on the last path of one pack, from which the next pack's prefill continues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.packing.trie import Ints


@dataclass(frozen=True)
class CarriedStates:
    """A state cannot be cut back, so one is held for each depth at which a later sequence may leave the path.

    A pack that is given the path's first tokens has them in its first rows, so its row `i` has the depth `i + 1`.
    """

    depths: Ints = field(default_factory=lambda: np.zeros(1, np.int32))  # ascending from 0, whose state is zeros
    by_layer: Mapping[int, Sequence[Tensor]] = field(default_factory=dict)  # a row for each depth

    def longest_start(self, parents: Ints, most: int) -> int:
        """The most of a pack's first tokens that can be left out, because the others need only states that are held."""
        starts = self.depths[self.depths <= most][::-1].tolist()
        return next(n for n in starts if np.isin(parents[n:][parents[n:] < n] + 1, self.depths).all())

    def parents_after(self, parents: Ints, start: int) -> Ints:
        """The parents of the tokens from `start` on, as `ForestSegments` numbers them when `by_layer` is its past."""
        rest = parents[start:]
        return np.where(rest < start, -1 - self.depths.searchsorted(rest + 1), rest - start).astype(np.int32)

    def next(
        self, start: int, stops: Ints, depths: Ints, ends: Ints, kept: Mapping[int, Sequence[Tensor]]
    ) -> "CarriedStates":
        """The states after a pack's rows `stops`, which have `depths`. Its pass `kept` the states after `ends`."""
        is_new = stops >= start
        old = np.flatnonzero(np.isin(self.depths, [0, *depths[~is_new]]))
        old_rows, new_rows = ops.to_device(old), ops.to_device(ends.searchsorted(stops[is_new]))

        def joined(layer: int, part: int, new: Tensor) -> Tensor:
            held = paddle.gather(self.by_layer[layer][part], old_rows) if start else paddle.zeros_like(new[:1])
            return paddle.concat([held, paddle.gather(new, new_rows)])

        by_layer = {layer: [joined(layer, *part) for part in enumerate(parts)] for layer, parts in kept.items()}
        return CarriedStates(np.append(self.depths[old], depths[is_new]), by_layer)

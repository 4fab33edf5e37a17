"""Run a batch of packs on all ranks, and give every rank every reply's log-prob."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from paddle import Tensor

from paddle_post.data.example import Example, Examples
from paddle_post.packing import Batching, Pack, build_forest, deal, scoring_batches
from paddle_post.parallel.model import ParallelModel
from paddle_post.parallel.pipeline import micro_batch_count

# From a pack's examples, the place of their replies among the batch's, and those replies' log-probs.
Loss = Callable[[Sequence[Example], slice, Tensor], Tensor]


class Batch:
    """`indices`, `examples` and all scores go pack by pack."""

    def __init__(self, data: Examples, packs: Sequence[Pack]) -> None:
        self.packs = packs
        self.indices = [index for pack in packs for index in pack.examples]
        self._by_pack = [[data[index] for index in pack.examples] for pack in packs]
        self.examples = [example for examples in self._by_pack for example in examples]
        counts = (sum(len(example.replies) for example in examples) for examples in self._by_pack)
        self._firsts = list(accumulate(counts, initial=0))
        self.computed_tokens = 0  # on all replicas, padding included; known after `run`

    def run(self, model: ParallelModel, loss: Loss | None = None) -> np.ndarray:
        """Given a `loss`, the model also gains its gradient."""
        layout = model.layout
        hands = deal(self.packs, layout.replicas)
        turns = micro_batch_count(max(map(len, hands)), layout)
        multiple = layout.tensor if layout.sequence_parallel else 1
        length = max(pack.tokens for pack in self.packs) if layout.pipeline > 1 else 1
        # A replica with too few packs runs empty ones, so that all take part in every collective.
        hand = hands[model.replica]
        groups = [self._by_pack[index] for index in hand] + [[]] * (turns - len(hand))
        places = [slice(self._firsts[index], self._firsts[index + 1]) for index in hand]

        def pack_loss(turn: int, logps: Tensor) -> Tensor:
            return loss(groups[turn], places[turn], logps) if loss and groups[turn] else logps.sum() * 0

        forests = [build_forest(examples, length, multiple) for examples in groups]
        pack_logps = model.run(forests, pack_loss if loss else None)

        results = np.zeros(self._firsts[-1] + 1)
        if model.reports_scores:
            for place, logps in zip(places, pack_logps, strict=False):
                results[place] = logps.numpy()
            results[-1] = sum(len(forest.tokens) for forest in forests)
        results = model.ranks.sum(results)
        self.computed_tokens = int(results[-1])
        return results[:-1]

    def split(self, scores: np.ndarray) -> list[np.ndarray]:
        """By example."""
        return np.split(scores, np.cumsum([len(example.replies) for example in self.examples])[:-1])

    def rows_not_finite(self, scores: np.ndarray) -> str:
        """As text; empty when there are none."""
        pairs = zip(self.examples, self.split(scores), strict=True)
        return describe_rows([example for example, own in pairs if not np.isfinite(own).all()])


def describe_rows(examples: Sequence[Example]) -> str:
    rows = sorted({example.row for example in examples})
    more = f" and {len(rows) - 20} more" if len(rows) > 20 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:20]))}{more}" if rows else ""


def whole_data(data: Examples, batching: Batching) -> Iterator[Batch]:
    return (Batch(data, packs) for packs in scoring_batches(data, batching))

"""An objective applied to batches: the loss that trains, and the sums that are logged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.data.example import Example, Examples
from paddle_post.objectives import Objective, Scores
from paddle_post.packing import Batching
from paddle_post.scoring.batch import Batch, Loss, whole_data
from paddle_post.scoring.reference import ReferenceScores


@dataclass(frozen=True)
class Measure:
    objective: Objective
    reference: ReferenceScores | None

    def loss(self, batch: Batch) -> Loss:
        """Each pack's share of the step's loss. The divisor is the whole step's, so packing can't change the sum."""
        weight = self.objective.weight(batch.examples)
        reference = self.reference.of(batch.examples) if self.reference else None

        def of_pack(examples: Sequence[Example], place: slice, logps: Tensor) -> Tensor:
            own = None if reference is None else paddle.to_tensor(reference[place])
            return self.objective.loss(Scores(examples, logps, own)) / paddle.to_tensor(float(weight), "float64")

        return of_pack

    def sums(self, batch: Batch, logps: np.ndarray) -> dict[str, float]:
        """Add these over batches, then take their `means`."""
        reference = paddle.to_tensor(self.reference.of(batch.examples)) if self.reference else None
        scores = Scores(batch.examples, paddle.to_tensor(logps), reference)
        values = {"loss": self.objective.loss(scores), **self.objective.metrics(scores)}
        counts = {"weight": self.objective.weight(batch.examples), "examples": len(batch.examples)}
        return {name: float(value) for name, value in values.items()} | counts

    def evaluate(self, data: Examples, batching: Batching, score: Callable[[Batch], np.ndarray]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for batch in whole_data(data, batching):
            add_to(totals, self.sums(batch, score(batch)))
        return means(totals)


def add_to(totals: dict[str, float], sums: Mapping[str, float]) -> None:
    totals.update({name: totals.get(name, 0) + value for name, value in sums.items()})


def means(sums: Mapping[str, float]) -> dict[str, float]:
    values = {name: value / sums["weight"] for name, value in sums.items() if name != "weight"}
    return values | {"examples": sums["examples"]}

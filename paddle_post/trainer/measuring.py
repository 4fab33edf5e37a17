"""An objective applied to batches: the gradient that trains, and the sums that are logged."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.data.example import Example, Examples
from paddle_post.objectives import Counts, Objective, Ratio, Scores
from paddle_post.ops import to_device
from paddle_post.packing import ALONE, Batching
from paddle_post.parallel.model import ParallelModel
from paddle_post.scoring.batch import Batch, Loss, whole_data
from paddle_post.scoring.reference import ReferenceScores

Policy = Callable[[Batch], np.ndarray]

_DIVISOR = "|divisor"  # ends the name under which a metric's own divisor is added up


@dataclass(frozen=True)
class Scored:
    """A batch's scores, as every rank has them."""

    batch: Batch
    policy: np.ndarray
    reference: np.ndarray | None
    probes: "Scored | None" = None
    counts: Counts | None = None  # of the step or the dev set that the batch belongs to

    def as_scores(self, part: range | None = None) -> Scores:
        batch, probes = self.batch, self.probes.as_scores() if self.probes else None
        part = part or range(len(batch.examples))
        replies = batch.replies_of(part)
        reference = None if self.reference is None else to_device(self.reference[replies])
        return Scores(batch.examples_at(part), to_device(self.policy[replies]), reference, probes, self.counts)


@dataclass(frozen=True)
class Measure:
    objective: Objective
    batching: Batching
    reference: ReferenceScores | None = None  # without them, the policy is its own reference

    def batches(self, data: Examples) -> Iterator[Batch]:
        """A whole data set, grouped as it is evaluated."""
        return whole_data(data, self.batching, self.objective.couples or bool(self.objective.probes([data[0]])))

    def probes(self, batch: Batch) -> Batch | None:
        examples = self.objective.probes(batch.examples)
        return Batch.packed(examples, range(len(examples)), self.batching) if examples else None

    def counts(self, batches: Iterable[Batch]) -> Counts:
        totals: dict[str, float] = {}
        for batch in batches:
            own = self.objective.counts(batch.examples_at(batch.part))
            summed = batch.team.sum(np.array(list(own.values()), np.float64))
            add_to(totals, dict(zip(own, summed.tolist(), strict=True)))
        return totals

    def score(self, batch: Batch, policy: Policy, counts: Counts) -> Scored:
        return self._scored(batch, policy(batch), self._score_probes(batch, policy), counts)

    def backpropagate(
        self, batch: Batch, model: ParallelModel, loss_scale: float, meanwhile: Callable[[], None]
    ) -> Scored:
        """The divisor is the whole step's, so neither packs nor ranks can change the gradient."""
        counts = self.counts([batch])
        factor = to_device(loss_scale / counts["weight"], "float64")
        probes = self._score_probes(batch, lambda each: each.run(model))
        if self.objective.couples:
            loss = self._linearised(self._scored(batch, batch.run(model), probes, counts), factor)
        else:
            loss = self._separable(batch, probes, counts, factor)
        return self._scored(batch, batch.run(model, loss, meanwhile=meanwhile), probes, counts)

    def sums(self, scored: Scored) -> dict[str, float]:
        """Add these over batches, then take their `means`."""
        team, part = (ALONE, None) if self.objective.couples else (scored.batch.team, scored.batch.part)
        scores = scored.as_scores(part)
        values: dict[str, Tensor | float] = {"loss": self.objective.loss(scores)}
        for name, metric in self.objective.metrics(scores).items():
            values |= (
                {name: metric.total, name + _DIVISOR: metric.divisor} if isinstance(metric, Ratio) else {name: metric}
            )
        values |= {"weight": self.objective.weight(scores.examples)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        read = paddle.concat([value.astype("float64").reshape([1]) for value in tensors.values()]).numpy()
        values |= dict(zip(tensors, read.tolist(), strict=True))
        totals = team.sum(np.array(list(values.values()), np.float64)).tolist()
        return dict(zip(values, totals, strict=True)) | {"examples": len(scored.batch.examples)}

    def _scored(
        self, batch: Batch, policy: np.ndarray, probes: Scored | None = None, counts: Counts | None = None
    ) -> Scored:
        if not self.objective.needs_reference:
            return Scored(batch, policy, None, probes, counts)
        return Scored(batch, policy, self.reference.of(batch.keys) if self.reference else policy, probes, counts)

    def _score_probes(self, batch: Batch, policy: Policy) -> Scored | None:
        probes = self.probes(batch)
        return self._scored(probes, policy(probes)) if probes else None

    def _separable(self, batch: Batch, probes: Scored | None, counts: Counts, factor: Tensor) -> Loss:
        known = self.reference.of(batch.keys) if self.reference else None
        probe_scores = probes.as_scores() if probes else None

        def of_pack(examples: Sequence[Example], places: np.ndarray, policy: Tensor) -> Tensor:
            reference = policy.detach() if self.objective.needs_reference else None
            if known is not None:
                reference = to_device(known[places])
            scores = Scores(examples, policy, reference, probe_scores, counts)
            return self.objective.loss(scores) * factor

        return of_pack

    def _linearised(self, scored: Scored, factor: Tensor) -> Loss:
        """A loss of the whole step has the gradient of its scores, each weighted by the loss's slope there."""
        scores = scored.as_scores()
        policy = scores.policy.clone().detach()
        policy.stop_gradient = False
        (slopes,) = paddle.grad(self.objective.loss(replace(scores, policy=policy)) * factor, policy)
        return lambda _examples, places, own: (own * paddle.gather(slopes.detach(), to_device(places))).sum()


def add_to(totals: dict[str, float], sums: Mapping[str, float]) -> None:
    totals.update({name: totals.get(name, 0) + value for name, value in sums.items()})


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """A metric that had nothing to count is left out."""
    divisors = {name: sums.get(name + _DIVISOR, sums["weight"]) for name in sums if not name.endswith(_DIVISOR)}
    values = {name: sums[name] / divisor for name, divisor in divisors.items() if divisor and name != "weight"}
    return values | {"examples": sums["examples"]}

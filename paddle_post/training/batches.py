"""Batches of the replies that a data set holds. `SampledBatches` offers the same methods for sampled replies."""

import numpy as np

from paddle_post.packing import Batch, StepPlan
from paddle_post.parallel.engine import Engine
from paddle_post.training.loss import ReferenceScoring
from paddle_post.training.reference.reference import Reference
from paddle_post.training.start.job import Job

_CANDIDATES = 16


class StoredBatches:
    def __init__(self, job: Job, plan: StepPlan, engine: Engine, reference: Reference | None) -> None:
        assert job.train
        self._job, self._data, self._plan, self._engine, self._reference = job, job.train, plan, engine, reference
        self._batches: dict[int, Batch] = {}

    def batch(self, step: int) -> Batch:
        if step not in self._batches:
            self._batches = {step: Batch.of_step(self._data, self._plan, step, self._job.ranks)}
            self._engine.micro_batches(self._batches[step])
        return self._batches[step]

    def reference_scores(self, step: int) -> ReferenceScoring | None:
        """Returns None where the loss has no reference, or the policy still equals it."""
        return self._reference.scores_for(step, self._engine) if self._reference else None

    def look_ahead(self, step: int) -> None:
        """Packs the next step while a GPU still works on this one."""
        self.batch(min(step, self._plan.total_steps))

    def finish_step(self, step: int, sums: dict[str, float], scored: list[tuple[Batch, np.ndarray]]) -> None:
        """Called after the update, with the policy's scores. A source may add to the step's `sums` or stop the run."""
        if self._reference:
            self._reference.keep(step, scored)

    def small_batch(self, step: int) -> Batch:
        """Returns a batch of one short example, for checking that the weights give finite scores."""
        batching, candidates = self._job.batching, self._plan.examples(step)[:_CANDIDATES]
        cheapest = min(candidates, key=lambda index: batching.costs.estimate(self._data[index]))
        return Batch.of(self._data, [cheapest], batching)

"""Score the reference before training, on the run's own packs, and only where no cache has the score."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from paddle_post.checkpoint.format import REFERENCE_SCORES
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import Progress, logger
from paddle_post.packing import Batching, StepPlan
from paddle_post.parallel.model import ParallelModel
from paddle_post.scoring.batch import Batch, whole_data
from paddle_post.scoring.reference import CACHE_VERSION, ReferenceCache, ReferenceScores, make_entries, reply_keys
from paddle_post.trainer.identity import identity_in
from paddle_post.trainer.job import Job
from paddle_post.trainer.resuming import Start

_SECONDS_BETWEEN_WRITES = 20


class ReferencePass:
    def __init__(self, job: Job, start: Start, plan: StepPlan | None, batching: Batching) -> None:
        self._job, self._plan, self._batching = job, plan, batching
        self._steps = range(start.state.step + 1, plan.total_steps + 1) if plan else range(0)
        self._cache = None
        if job.ranks.leads and not job.settings.data.autotuner_benchmark:
            key = value_digest([CACHE_VERSION, job.source.digest, "float32"])
            self._cache = ReferenceCache(job.settings.cache_dir / "reference" / key)
        self.scores = job.ranks.leader(lambda: self._known_scores(start))

    def _known_scores(self, start: Start) -> ReferenceScores:
        train, plan = self._job.datasets.train, self._plan
        keys = [reply_keys(data[index] for index in range(len(data))) for data in self._job.datasets.dev.values()]
        if train and plan:
            used = {index for step in self._steps for index in plan.examples(step)}
            keys.append(reply_keys(train[index] for index in used))
        scores = ReferenceScores(np.concatenate(keys))
        if start.checkpoint and (start.checkpoint / REFERENCE_SCORES).exists():
            earlier = identity_in(start.checkpoint)
            if earlier and earlier.steps["model"] == self._job.source.digest:
                scores.fill(np.load(start.checkpoint / REFERENCE_SCORES))
        if self._cache:
            self._cache.read_into(scores)
        return scores

    def run(self, model: ParallelModel, check_stop: Callable[[], None]) -> None:
        """`model` holds the reference's weights."""
        scores, plain = self.scores, self._job.settings.training.disable_tqdm
        logger.info("Scoring %d replies with the reference model.", scores.missing)
        unwritten: list[np.ndarray] = []
        written_at = time.monotonic()
        try:
            with Progress("Reference", scores.missing, "reply", plain=plain) as progress:
                for batch in self._batches():
                    if not np.isnan(scores.of(batch.examples)).any():
                        continue
                    logps = batch.run(model)
                    if rows := batch.rows_not_finite(logps):
                        raise InputError(f"The model gives no finite score for {rows}. Check its weights for NaN.")
                    unwritten.append(scores.fill(make_entries(reply_keys(batch.examples), logps)))
                    progress.advance(len(unwritten[-1]))
                    if time.monotonic() - written_at > _SECONDS_BETWEEN_WRITES:
                        self._write(unwritten)
                        written_at = time.monotonic()
                    check_stop()
                    if not scores.missing:
                        break
        finally:
            self._write(unwritten)

    def _write(self, entries: list[np.ndarray]) -> None:
        if self._cache and entries:
            self._cache.add(np.concatenate(entries))
        entries.clear()

    def _batches(self) -> Iterator[Batch]:
        train, plan = self._job.datasets.train, self._plan
        # Dev last: a reply in both must have the score from its training pack, for step 1's rewards to be zero.
        if train and plan:
            for step in self._steps:
                if np.isnan(self.scores.of([train[index] for index in plan.examples(step)])).any():
                    yield Batch(train, plan.packs(step))
        for data in self._job.datasets.dev.values():
            yield from whole_data(data, self._batching)

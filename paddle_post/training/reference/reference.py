"""Computes the reference's scores before the steps that need them, unless a cache already has them.

A reference that follows the policy needs no second model either. At each update it equals the policy, so the policy
then scores everything that is needed until the next update.
"""

import gc
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import Progress, logger
from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.packing import Batch, StepPlan
from paddle_post.parallel.engine import Engine
from paddle_post.run.checkpoints.resuming import StartingPoint
from paddle_post.run.identity import identity_in
from paddle_post.training.loss import ReferenceScoring
from paddle_post.training.reference.frozen_model import FrozenModel
from paddle_post.training.reference.reference_scores import (
    CACHE_VERSION,
    ENTRY,
    ReferenceCache,
    ReferenceScores,
    make_entries,
    reply_keys,
)
from paddle_post.training.start.building import head_precision
from paddle_post.training.start.initial_model import RANDOM
from paddle_post.training.start.job import Job
from paddle_post.weights.checkpoint_format import REFERENCE_SCORES

_SECONDS_BETWEEN_WRITES = 20


class Reference:
    def __init__(self, job: Job, start: StartingPoint, plan: StepPlan | None, is_watched: bool) -> None:
        """With `is_watched`, a callback may edit the weights before step 1, so they cannot serve as the reference."""
        self._job, self._plan = job, plan
        self._period = job.settings.reference_update_steps if plan else 0
        self._digest = (job.reference_model or job.model).digest
        done = start.state.step
        self._updated_after = (done - 1) // self._period * self._period if self._period and done else 0
        self._cache, rounding = None, arithmetic(job)  # on every rank, since CPU ranks must agree on their precision
        if job.ranks.leads and not self._updated_after and self._digest != RANDOM:
            key = value_digest([CACHE_VERSION, self._digest, rounding])
            self._cache = ReferenceCache(job.settings.cache_dir / "reference" / key)
        self._begin(done, is_policy=start.checkpoint is None and self.is_starting_model and not is_watched)
        self.scores = job.ranks.leader(lambda: self._known_scores(start))
        if self._updated_after and self.scores.missing and (self._steps or start.state.owes_evaluation):
            raise InputError(
                f"{start.checkpoint} lacks scores that the added steps or dev rows need from the reference of step "
                f"{self._updated_after}, which is gone. Restore the settings, or resume from a checkpoint whose "
                "step is a multiple of ref_model_update_steps."
            )

    @property
    def is_starting_model(self) -> bool:
        return not self._updated_after and self._digest == self._job.model.digest

    @property
    def needs_original(self) -> bool:
        """Whether scores are still needed from the original reference model."""
        return self.scores.missing > 0 and not self._updated_after

    def scores_for(self, step: int, policy: Engine) -> ReferenceScoring | None:
        """Call it before `step`. It returns None where the policy equals the reference at that step."""
        if self._period and step > 1 and (step - 1) % self._period == 0:
            self._updated_after, self._cache = step - 1, None
            self._begin(step - 1, is_policy=True)
            self.scores = self._wanted_scores()
            # A stop waits for the step's end, where a checkpoint is saved.
            self.score(FrozenModel(policy), lambda: None)
        return None if step == self._policy_step else self.scores.of_batch

    def keep(self, step: int, scored: Iterable[tuple[Batch, np.ndarray]]) -> None:
        """Takes the policy's scores of a step as the reference's, if the two were equal then."""
        if step == self._policy_step:
            self._write([self.scores.fill(make_entries(reply_keys(batch), scores)) for batch, scores in scored])

    def score_with_separate_model(self, check_stop: Callable[[], None]) -> None:
        """A reference that is not the starting policy is loaded, used and freed before the policy is built."""
        job, model = self._job, self._job.reference_model
        if not self.scores.missing:
            logger.info("All reference scores were known already.")
        elif model and self.needs_original:
            logger.info("Loading the reference model.")
            self.score(FrozenModel.load(job, model), check_stop)
            gc.collect()  # its layers and their hooks refer to one another

    def score(self, model: FrozenModel, check_stop: Callable[[], None]) -> None:
        scores, plain = self.scores, self._job.settings.training.disable_tqdm
        if not scores.missing:
            return
        logger.info("Scoring %d replies with the reference model.", scores.missing)
        unwritten: list[np.ndarray] = []
        written_at = time.monotonic()
        try:
            with Progress("Reference", scores.missing, "reply", plain=plain) as progress:
                for batch in self._batches():
                    if not scores.lacks(keys := reply_keys(batch)):
                        continue
                    missing = scores.missing
                    unwritten.append(scores.fill(make_entries(keys, model.reply_scores(batch))))
                    progress.advance(missing - scores.missing)
                    if time.monotonic() - written_at > _SECONDS_BETWEEN_WRITES:
                        self._write(unwritten)
                        written_at = time.monotonic()
                    check_stop()
                    if not scores.missing:
                        break
        finally:
            self._write(unwritten)

    def _begin(self, done: int, is_policy: bool) -> None:
        last = self._plan.total_steps if self._plan else 0
        self._steps = range(done + 1, (min(last, self._updated_after + self._period) if self._period else last) + 1)
        has_dropout = self._job.model.lora is not None and self._job.model.lora.dropout > 0
        self._policy_step = done + 1 if is_policy and self._steps and not has_dropout else None

    def _with_probes(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield from filter(None, (batch, self._job.probes(batch)))

    def _step_batches(self, steps: Iterable[int], readers: Ranks = ONE_PROCESS) -> Iterator[Batch]:
        data, plan = self._job.train, self._plan
        return self._with_probes(Batch.of_step(data, plan, step, readers) for step in steps if data and plan)

    def _dev_batches(self) -> Iterator[Batch]:
        return self._with_probes(batch for data in self._job.dev.values() for batch in self._job.dev_batches(data))

    def _wanted_scores(self) -> ReferenceScores:
        dev, later = _keys(self._dev_batches()), _keys(self._step_batches(filter(None, [self._policy_step])))
        keys = np.concatenate([dev, _keys(self._step_batches(self._steps))])
        return ReferenceScores(keys, later=np.setdiff1d(later, dev))

    def _known_scores(self, start: StartingPoint) -> ReferenceScores:
        scores = self._wanted_scores()
        if start.checkpoint and (start.checkpoint / REFERENCE_SCORES).exists() and self._has_same_reference(start):
            scores.fill(np.load(start.checkpoint / REFERENCE_SCORES))
        if self._cache:
            self._cache.read_into(scores)
        return scores

    def _has_same_reference(self, start: StartingPoint) -> bool:
        """Whether the checkpoint's scores are this reference's."""
        if self._updated_after:
            return True  # a resumed run has the reference and the period that it had
        earlier = identity_in(start.checkpoint) if start.checkpoint else None
        if earlier is None or (earlier.steps.get("reference") or earlier.steps["model"]) != self._digest:
            return False
        followed_policy = earlier.steps.get("ref_model_update_steps", -1) > 0
        same_rounding = not earlier.changed_precision(self._job.settings)
        return same_rounding and (not followed_policy or start.restores_optimizer)

    def _write(self, entries: list[np.ndarray]) -> None:
        if self._cache and any(map(len, entries)):
            self._cache.add(np.concatenate(entries))
        entries.clear()

    def _batches(self) -> Iterator[Batch]:
        # The dev sets come last. A reply in both then gets the score from its training pack, which rounds as its step
        # will.
        yield from self._step_batches((step for step in self._steps if step != self._policy_step), self._job.ranks)
        yield from self._dev_batches()


def _keys(batches: Iterable[Batch]) -> np.ndarray:
    return np.concatenate([np.zeros(0, ENTRY["key"]), *map(reply_keys, batches)])


def arithmetic(job: Job) -> str:
    """Describes the settings that change how scores round, apart from float32's last digits."""
    name = job.precision.name
    return f"{name} on {job.device}, head {head_precision(job).name}" if job.precision.is_mixed else name

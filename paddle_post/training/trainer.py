"""The training step: get a batch, score it with the reference, compute the gradient, and update the weights."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post import ops
from paddle_post.common.errors import Diverged
from paddle_post.common.log import logger
from paddle_post.packing import Batch, StepPlan
from paddle_post.parallel.engine import BatchOutput, Engine
from paddle_post.run.checkpoints.resuming import StartingPoint
from paddle_post.run.records.metrics import Throughput, add_to, means
from paddle_post.training.balancing import LoadBalancing
from paddle_post.training.batches import StoredBatches
from paddle_post.training.loss import BatchLoss, ReferenceScoring
from paddle_post.training.online.sampled_batches import SampledBatches
from paddle_post.training.optimizer import AdamW
from paddle_post.training.reference.frozen_model import FrozenModel
from paddle_post.training.reference.reference import Reference
from paddle_post.training.start.building import build_engine
from paddle_post.training.start.job import Job
from paddle_post.training.teacher.teachers import load_teacher
from paddle_post.weights.checkpoint_format import RunState
from paddle_post.weights.loading.build import load_weights


class Trainer:
    """The policy, its optimizer, and any reference or teacher. Every rank calls each method, in the same order."""

    def __init__(
        self, job: Job, start: StartingPoint, plan: StepPlan | None, check_stop: Callable[[], None], is_watched: bool
    ) -> None:
        """`check_stop` may raise while the reference or the teacher scores ahead.

        `is_watched` means that callbacks can see the weights.
        """
        self.job, self._start, self.step = job, start, start.state.step
        scores_ahead = job.objective.needs_reference and not job.settings.task_row.samples_replies
        self.reference = Reference(job, start, plan, is_watched) if scores_ahead else None
        teacher = load_teacher(job, plan, self.step, check_stop)
        self.engine = self._load(check_stop)
        self.engine.teacher = teacher
        self.engine.parameters.defers_gathering = not is_watched
        self.optimizer = AdamW(self.engine, job.settings, plan.total_steps if plan else 0, start.state)
        if start.checkpoint and start.restores_optimizer:
            job.ranks.each(partial(self.optimizer.load, start.checkpoint))
        resumed = start.checkpoint if start.restores_optimizer else None
        self.balancing = LoadBalancing(job.model.spec, job.settings.training.router_aux_loss_coef, resumed)
        self._not_finite_at_start = self._count_not_finite()  # a published model may have such rows for unused tokens

        self._source: StoredBatches | SampledBatches | None = None
        if plan and job.settings.task_row.samples_replies:
            self._source = SampledBatches(job, plan, self.engine, start)
        elif plan:
            self._source = StoredBatches(job, plan, self.engine, self.reference)
        self._unlogged = dict(start.state.unlogged)
        self._last_step: dict[str, Any] = {}
        rates = job.ranks.gather(ops.peak_flops(job.precision) if plan else None)
        self._peak_flops = sum(filter(None, rates)) if all(rates) else None
        self.throughput, self._recent = Throughput(), Throughput()

    def train_step(self, step: int) -> None:
        source = self._source
        assert source
        if isinstance(source, SampledBatches) and source.needs_sample(step):  # in GRPO, online DPO and distillation
            groups = source.sample(step)  # the policy generates several replies to each prompt
            source.reward(step, groups)  # any reward functions score each reply
        batch = source.batch(step)  # the data set's examples, or those that the objective makes from the rewards
        reference = source.reference_scores(step)  # a frozen model's log-probs of the same replies

        self.optimizer.reserve_moments()
        began = time.monotonic()
        if batch:
            loss, output = self._forward_backward(step, batch, reference, partial(source.look_ahead, step + 1))
            update = self.optimizer.step(step)
            sums, scored = loss.sums(output), loss.scored_batches(output)  # while a GPU updates
            self.balancing.finish_step(output, sums)
            if not math.isfinite(sums["loss"]) or update.diverged:
                raise self._divergence(step, batch, output)
        else:  # No sampled reply was better than another. Momentum and weight decay still move the weights.
            self.engine.parameters.expect_backward_passes(0)
            update = self.optimizer.step(step)
            sums, scored, output = {"loss": 0.0, "weight": self.job.objective.empty_weight}, [], BatchOutput({})
        source.finish_step(step, sums, scored)
        self._record(step, sums, update.metrics, output, time.monotonic() - began)

    def _forward_backward(
        self, step: int, batch: Batch, reference: ReferenceScoring | None, meanwhile: Callable[[], None]
    ) -> tuple[BatchLoss, BatchOutput]:
        """Leaves the gradient of the objective's loss in the engine."""
        engine, scale, dropout = self.engine, self.optimizer.loss_scale, self.engine.config.dropout
        with dropout.during(step) if dropout else nullcontext():
            loss = BatchLoss(self.job, batch, engine.forward, reference, scale)
            router_gradients = self.balancing.router_gradients(batch, scale)
            return loss, engine.forward_backward(batch, loss.terms, loss.of_packs(), meanwhile, router_gradients)

    def take_metrics(self) -> dict[str, Any]:
        """Returns a line of metrics.jsonl for the steps since the last call."""
        line = {"step": self.step, **means(self._unlogged), **self._last_step, **self._recent.metrics(self._peak_flops)}
        self._unlogged, self._recent = {}, Throughput()
        return line

    def check_weights(self, on_an_example: bool = False) -> None:
        """Checks the weights before a save, since no loss has tested the last update.

        Finite weights can still overflow, which `on_an_example` detects.
        """
        is_finite = self._count_not_finite() <= self._not_finite_at_start
        if is_finite and on_an_example and self._source:
            is_finite = np.isfinite(self.engine.forward(self._source.small_batch(self.step)).scores).all()
        if not is_finite:
            raise Diverged(
                f"After step {self.step} the model's numbers are not finite, so it was not saved. Lower learning_rate."
            )

    def run_state(self) -> RunState:
        run, unlogged = asdict(self._start.identity), dict(self._unlogged)
        return RunState(step=self.step, run=run, unlogged=unlogged, **self.optimizer.state())

    def pending_sample(self) -> dict[str, Any] | None:
        """The sampled replies that the next step still trains on, for a checkpoint."""
        return self._source.pending_sample(self.step) if isinstance(self._source, SampledBatches) else None

    def load_checkpoint(self, folder: Path, engine: Engine) -> None:
        """Loads all the weights, or with LoRA only those that train."""
        model = self.job.model
        self.job.ranks.each(lambda: engine.parameters.load(model.trained_tensors(folder), model.lora is not None))

    def _load(self, check_stop: Callable[[], None]) -> Engine:
        """Builds the policy. The reference is scored first, and the policy's weights then replace the reference's."""
        job, reference, checkpoint = self.job, self.reference, self._start.checkpoint
        if reference:
            reference.score_with_separate_model(check_stop)
        engine = build_engine(job, job.model)
        scores_reference = reference is not None and reference.needs_original
        if checkpoint is None or scores_reference or job.model.lora:
            load_weights(engine, job.model)
        if reference and scores_reference:
            reference.score(FrozenModel(engine), check_stop)
        if checkpoint:
            logger.info("Resuming from %s, after step %d.", checkpoint, self.step)
            self.load_checkpoint(checkpoint, engine)
        return engine

    def _record(
        self, step: int, sums: dict[str, float], metrics: dict[str, Any], output: BatchOutput, seconds: float
    ) -> None:
        self.step, self._last_step = step, metrics
        add_to(self._unlogged, sums)
        flops = self.job.model.spec.training_flops(output.work, frozen=self.job.model.lora is not None)
        for throughput in (self.throughput, self._recent):
            throughput.add(output.work, flops, seconds)

    def _divergence(self, step: int, batch: Batch, output: BatchOutput) -> Diverged:
        rows = batch.rows_text(~np.isfinite(output.scores)) or batch.rows_text(np.ones(len(output.scores)))
        return Diverged(
            f"The loss or gradient of step {step} is not finite, on {rows}. Nothing from that step was saved. "
            f"Check those rows, or lower learning_rate{', or use bf16' * (self.job.precision.name == 'float16')}."
        )

    def _count_not_finite(self) -> int:
        squares = [ops.sum_squares(shard.tensor) for shard in self.engine.parameters.owned]  # all queued, then read
        count = sum(not math.isfinite(square) for square in squares)
        return int(self.job.ranks.sum(np.array([float(count)]))[0])

"""The model in training: its steps and evaluations. When each happens is the loop's business."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.checkpoint.format import REFERENCE_SCORES, RunState
from paddle_post.checkpoint.loading import load_checkpoint, load_moments, load_weights
from paddle_post.checkpoint.paddlenlp.training_state import StepScalars
from paddle_post.common.errors import Diverged
from paddle_post.common.log import logger
from paddle_post.models.flops import training_flops
from paddle_post.ops import AdamWStep, sum_squares
from paddle_post.packing import StepPlan
from paddle_post.parallel.model import ParallelModel
from paddle_post.parallel.optimizer import Update
from paddle_post.scoring.batch import Batch, describe_rows
from paddle_post.trainer.building import Builder
from paddle_post.trainer.evaluating import Evaluator
from paddle_post.trainer.job import Job
from paddle_post.trainer.measuring import Measure, Scored, add_to, means
from paddle_post.trainer.precision import LossScale
from paddle_post.trainer.reference_pass import Reference
from paddle_post.trainer.resuming import Start
from paddle_post.trainer.schedule import learning_rate
from paddle_post.trainer.throughput import Throughput

_RSLORA_PLUS_FACTOR = 4.0


class Learner:
    """Every rank calls each method, in the same order. `check_stop` may raise, between batches that only score."""

    def __init__(
        self,
        job: Job,
        start: Start,
        plan: StepPlan | None,
        device: str,
        check_stop: Callable[[], None],
        is_watched: bool = False,
    ) -> None:
        """`is_watched` says that users' code can reach the weights between steps."""
        self._job, self._start, self._plan, self._check_stop = job, start, plan, check_stop
        self._args, self._step = job.settings.training, start.state.step
        self._measure, builder = Measure(job.objective, job.batching(device)), Builder(job, device)
        self._reference = None
        if job.objective.needs_reference:
            self._reference = Reference(job, start, plan, self._measure, builder.arithmetic, is_watched)
        self.model = self._load(builder)
        self._not_finite_at_start = self._count_not_finite()  # a published model may have such rows for unused tokens
        self._evaluator = Evaluator(job, self._measure, self._reference, self.model, check_stop)

        self._loss_scale = None
        if builder.precision.name == "float16":
            self._loss_scale = LossScale(**(start.state.loss_scale or {"scale": self._args.scale_loss}))
        self._skipped_steps = start.state.skipped_steps
        self._unlogged = dict(start.state.unlogged)
        self._ready: dict[int, Batch] = {}  # the next step's, prepared during this one
        self._last_step: dict[str, Any] = {}
        self._peak_flops = builder.peak_flops() if plan else None
        self.throughput, self._recent = Throughput(), Throughput()

    def learn(self, step: int) -> None:
        reference, measure = self._reference, self._measure
        if reference:
            reference.update_if_due(step, self.model)
            measure = measure if reference.is_policy_in(step) else replace(measure, reference=reference.scores)
        began = time.monotonic()
        self._lay_out(step)
        batch, update = self._ready.pop(step), self._update(step)
        with self.model.in_step(step):
            scored = measure.backpropagate(batch, self.model, update.loss_scale, partial(self._lay_out, step + 1))
        sums = measure.sums(scored)
        grad_norm = self.model.step(update)
        self._judge(step, scored, sums["loss"], grad_norm)
        if reference and reference.is_policy_in(step):
            reference.keep(scored)

        add_to(self._unlogged, sums)
        norm = grad_norm if math.isfinite(grad_norm) else None
        self._step, self._last_step = step, {"grad_norm": norm, "learning_rate": update.adamw.learning_rate}
        if self._loss_scale:
            self._last_step |= {"loss_scale": update.loss_scale, "skipped_steps": self._skipped_steps}
        flops = training_flops(self._job.source.config, batch.work, frozen=self.model.lora is not None)
        for throughput in (self.throughput, self._recent):
            throughput.add(batch.work, flops, time.monotonic() - began)

    def take_metrics(self) -> dict[str, Any]:
        """A line of metrics.jsonl, for the steps since the last call. A skipped step's `grad_norm` is None."""
        line = {
            "step": self._step,
            **means(self._unlogged),
            **self._last_step,
            **self._recent.metrics(self._peak_flops),
        }
        self._unlogged, self._recent = {}, Throughput()
        return line

    def evaluate(self, step: int) -> dict[str, float]:
        """A line of metrics.jsonl, for the weights that the model now holds, which are those of `step`."""
        return self._evaluator.evaluate(step, untrained=step == 0 and self._start.checkpoint is None)

    def summary(self) -> str:
        """Of the latest evaluation; empty without one. Any one rank may ask."""
        return self._evaluator.summary()

    def check_weights(self, on_an_example: bool = False) -> None:
        """Before a save, as no loss has yet seen the last update. Finite weights can still overflow in a pass."""
        is_finite = self._count_not_finite() <= self._not_finite_at_start
        if is_finite and on_an_example and self._plan and self._job.train:
            batch = Batch.packed(self._job.train, self._plan.examples(self._step)[:1], self._measure.batching)
            is_finite = np.isfinite(batch.run(self.model)).all()
        if not is_finite:
            raise Diverged(
                f"After step {self._step} the model's numbers are not finite, so it was not saved. Lower learning_rate."
            )

    def run_state(self) -> RunState:
        return RunState(
            step=self._step,
            run=asdict(self._start.identity),
            unlogged=dict(self._unlogged),
            loss_scale=asdict(self._loss_scale) if self._loss_scale else None,
            skipped_steps=self._skipped_steps,
        )

    def write_state(self, folder: Path) -> None:
        """What a checkpoint holds of ours beside `run_state` and the tensors."""
        following = self._update(self._step + 1).adamw
        StepScalars(  # for `convert --to paddlenlp`
            beta1_power=following.beta1**following.number,
            beta2_power=following.beta2**following.number,
            next_learning_rate=following.learning_rate,
        ).write(folder)
        if self._reference:
            np.save(folder / REFERENCE_SCORES, self._reference.scores.entries())

    def _count_not_finite(self) -> int:
        squares = (sum_squares(held.tensor) for held in self.model.weights(trained_only=True))
        own = sum(not math.isfinite(value) for value in squares)
        return int(self._job.ranks.sum(np.array([float(own)]))[0])

    def _load(self, builder: Builder) -> ParallelModel:
        """The reference is scored first, by weights that then give way to the policy's."""
        job, start, reference = self._job, self._start, self._reference
        if reference and not reference.scores.missing:
            logger.info("All reference scores were known already.")
        if reference and reference.needs_original and job.reference:
            with builder.reference_model(job.reference) as model:
                reference.run(model, self._check_stop)
        model = builder.model(job.source)
        scores_reference = reference is not None and reference.needs_original
        if start.checkpoint is None or scores_reference or model.lora:
            job.ranks.each(lambda: load_weights(model, job.source.tensors))
        if reference and scores_reference:
            reference.run(model, self._check_stop)
        if checkpoint := start.checkpoint:
            logger.info("Resuming from %s, after step %d.", checkpoint, start.state.step)
            job.ranks.each(lambda: load_checkpoint(model, checkpoint))
            if start.restores_optimizer:
                job.ranks.each(lambda: load_moments(model, checkpoint))
        return model

    def _lay_out(self, step: int) -> None:
        plan, data = self._plan, self._job.train
        if plan and data and step <= plan.total_steps and step not in self._ready:
            self._ready[step] = Batch.of_step(data, plan, step, self._job.ranks)
            self._ready[step].lay_out(self.model)

    def _update(self, step: int) -> Update:
        assert self._plan
        args, options = self._args, self._job.settings.model
        adamw = AdamWStep(
            number=step - self._skipped_steps,
            learning_rate=learning_rate(args, step, self._plan.total_steps),
            beta1=args.adam_beta1,
            beta2=args.adam_beta2,
            epsilon=args.adam_epsilon,
            weight_decay=args.weight_decay,
        )
        return Update(
            adamw=adamw,
            max_norm=args.max_grad_norm,
            loss_scale=self._loss_scale.scale if self._loss_scale else 1.0,
            lora_b_factor=_RSLORA_PLUS_FACTOR if options.rslora_plus else options.lora_plus_scale,
            embedding_factor=args.layerwise_lr_decay_bound,
        )

    def _judge(self, step: int, scored: Scored, loss: float, grad_norm: float) -> None:
        """All ranks have the same loss and norm, so they skip or stop together."""
        overflowed, scale = not math.isfinite(grad_norm), self._loss_scale
        if scale and math.isfinite(loss) and (scale.scale > 1 or not overflowed):
            scale.after_step(overflowed)
            if overflowed:
                self._skipped_steps += 1
                logger.warning(
                    "Step %d overflowed in fp16 and is skipped. The loss scale falls to %g.", step, scale.scale
                )
        elif overflowed or not math.isfinite(loss):
            rows = scored.batch.rows_not_finite(scored.policy) or describe_rows(scored.batch.examples)
            raise Diverged(
                f"The loss or gradient of step {step} is not finite, on {rows}. Nothing from that step was saved. "
                f"Check those rows, or lower learning_rate{', or use bf16' if scale else ''}."
            )

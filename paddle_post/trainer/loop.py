"""The one loop, for every task and layout."""

import math
import shutil
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from paddle_post.checkpoint.format import METRICS, REFERENCE_SCORES, RunState
from paddle_post.checkpoint.loading import load_moments, load_weights
from paddle_post.checkpoint.model_folder import open_model
from paddle_post.checkpoint.options import SaveOptions
from paddle_post.checkpoint.paddlenlp.training_state import StepScalars
from paddle_post.checkpoint.saving import Saver
from paddle_post.common.errors import RunError
from paddle_post.common.log import Progress, logger
from paddle_post.data.example import Examples
from paddle_post.objectives import objective_for
from paddle_post.ops import AdamWStep
from paddle_post.packing import StepPlan
from paddle_post.scoring.batch import Batch, describe_rows
from paddle_post.scoring.reference import ReferenceScores
from paddle_post.trainer.job import Job
from paddle_post.trainer.measuring import Measure, add_to, means
from paddle_post.trainer.metrics import MetricsFile
from paddle_post.trainer.reference_pass import ReferencePass
from paddle_post.trainer.resuming import Start
from paddle_post.trainer.schedule import learning_rate
from paddle_post.trainer.stopping import Stopped, StopRequest
from paddle_post.trainer.summary import Throughput, before_and_after


class Training:
    def __init__(
        self, job: Job, start: Start, plan: StepPlan | None, device: str, options: SaveOptions, metrics: MetricsFile
    ) -> None:
        self.job, self.start, self.plan, self.metrics = job, start, plan, metrics
        self.args, self.ranks, self.batching = job.settings.training, job.ranks, job.batching(device)
        self.timing_only = job.settings.data.benchmark or job.settings.data.autotuner_benchmark
        self.model = job.build_model(device)
        self.saver = Saver(
            self.model, job.settings.output_dir, options, self.args.save_total_limit, self.args.keep_checkpoint_steps
        )
        self.stop = StopRequest()
        self.unlogged = dict(start.state.unlogged)
        self.throughput = Throughput()
        self.evaluations: dict[str, dict[str, float]] = {}

    def run(self) -> None:
        with self.stop:
            objective = objective_for(self.job.settings)
            self.measure = Measure(objective, self._load(objective.needs_reference))
            step, data = self.start.state.step, self.job.datasets.train
            owed = self.start.state.owes_evaluation and self.job.datasets.dev
            if self.plan is None or owed or (self.args.eval_on_start and step == 0):
                self._evaluate(step)
            if self.plan and data:
                self._train(data, self.plan)
                if not self.timing_only:
                    self.saver.save_model(self._write_configs)
                    logger.info("The trained model is in %s", self.job.settings.output_dir)
        if self.ranks.leads:
            self._print_summary()

    def _train(self, data: Examples, plan: StepPlan) -> None:
        done, self.saved_at = self.start.state.step, time.monotonic()
        with Progress("Training", plan.total_steps, "step", done, self.args.disable_tqdm) as progress:
            for step in range(done + 1, plan.total_steps + 1):
                began = time.monotonic()
                batch = Batch(data, plan.packs(step))
                rate = learning_rate(self.args, step, plan.total_steps)
                grad_norm = self._learn(batch, step, rate)
                self.throughput.add(batch, time.monotonic() - began)

                progress.advance(note=self._log_if_due(step, plan, grad_norm, rate))
                owes_evaluation = not self._evaluate_if_due(step, plan)
                self._save_or_stop_if_due(step, plan, owes_evaluation)

    def _log_if_due(self, step: int, plan: StepPlan, grad_norm: float, rate: float) -> str:
        """Returns the note for the progress bar."""
        if step < plan.total_steps and step % self.args.logging_steps:
            return ""
        line = {"step": step, **means(self.unlogged), "grad_norm": grad_norm, "learning_rate": rate}
        self.metrics.write(line)
        self.unlogged.clear()
        return f"loss {line['loss']:.4f}, grad norm {grad_norm:.3g}"

    def _evaluate_if_due(self, step: int, plan: StepPlan) -> bool:
        """False when a signal cut it short, as there may be no time for both it and the save."""
        every = self.args.eval_steps or self.args.logging_steps
        due = step == plan.total_steps or _due(self.job.settings.evaluation_strategy, every, step, plan)
        if due and self.job.datasets.dev:
            try:
                self._evaluate(step)
            except Stopped:
                return False
        return True

    def _save_or_stop_if_due(self, step: int, plan: StepPlan, owes_evaluation: bool) -> None:
        began = time.monotonic()
        late = began - self.saved_at > 60 * (self.args.save_minutes or math.inf)
        signal, overdue, writing = self._agree(self.stop.signal, late, self.saver.writing)
        stopping = signal and (owes_evaluation or step < plan.total_steps)
        if not self.timing_only and (stopping or self._saves(step, plan, overdue)):
            run = asdict(self.start.identity)
            state = RunState(step=step, run=run, unlogged=self.unlogged, owes_evaluation=owes_evaluation)
            self.saver.save_checkpoint(step, partial(self._write_state, state, plan.total_steps))
            self.saved_at = time.monotonic()
            logger.info("Saving paused training for %.1f s.", self.saved_at - began)
        elif not writing:
            self.saver.finish()
        if stopping:
            self.saver.finish()
            raise Stopped(signal)

    def _learn(self, batch: Batch, step: int, rate: float) -> float:
        args = self.args
        logps = batch.run(self.model, self.measure.loss(batch))
        update = AdamWStep(
            number=step,
            learning_rate=rate,
            beta1=args.adam_beta1,
            beta2=args.adam_beta2,
            epsilon=args.adam_epsilon,
            weight_decay=args.weight_decay,
        )
        grad_norm = self.model.step(update, args.max_grad_norm)
        sums = self.measure.sums(batch, logps)
        if not math.isfinite(grad_norm + sums["loss"]):
            self.saver.finish()
            raise RunError(
                f"The loss or gradient of step {step} is not finite, on "
                f"{batch.rows_not_finite(logps) or describe_rows(batch.examples)}. Nothing from that step was saved. "
                "Check those rows, or lower learning_rate."
            )
        add_to(self.unlogged, sums)
        return grad_norm

    def _load(self, needs_reference: bool) -> ReferenceScores | None:
        """The reference is always the original model, so it is scored before a checkpoint is loaded."""
        job, start = self.job, self.start
        reference = ReferencePass(job, start, self.plan, self.batching) if needs_reference else None
        if start.checkpoint is None or (reference and reference.scores.missing):
            self.ranks.each(lambda: load_weights(self.model, job.source.tensors))
        if reference and reference.scores.missing:
            reference.run(self.model, self._stop_if_asked)
        elif reference:
            logger.info("All reference scores were known already.")
        if checkpoint := start.checkpoint:
            logger.info("Resuming from %s, after step %d.", checkpoint, start.state.step)
            self.ranks.each(lambda: load_weights(self.model, open_model(checkpoint, verify=False).tensors))
            if start.restores_optimizer:
                self.ranks.each(lambda: load_moments(self.model, checkpoint))
        return reference.scores if reference else None

    def _evaluate(self, step: int) -> None:
        line: dict[str, float] = {"step": step}
        for name, data in self.job.datasets.dev.items():
            with Progress("Evaluation", len(data), "example", plain=self.args.disable_tqdm) as progress:

                def score(batch: Batch) -> np.ndarray:
                    if self.measure.reference and step == 0 and not self.start.checkpoint:
                        return self.measure.reference.of(batch.examples)  # the policy is still the reference
                    self._stop_if_asked()
                    logps = batch.run(self.model)
                    progress.advance(len(batch.examples))
                    return logps

                self.evaluations[name] = results = self.measure.evaluate(data, self.batching, score)
            prefix = f"eval_{name}_" if name else "eval_"
            line |= {prefix + metric: value for metric, value in results.items()}
            shown = [metric for metric in ("loss", "rewards/accuracies", "rewards/margins") if metric in results]
            logger.info("Step %d: %s", step, ", ".join(f"{prefix}{metric} {results[metric]:.4f}" for metric in shown))
        self.metrics.write(line)

    def _saves(self, step: int, plan: StepPlan, overdue: int) -> bool:
        kept = self.args.keep_checkpoint_steps and step % self.args.keep_checkpoint_steps == 0
        due = _due(self.args.save_strategy, self.args.save_steps, step, plan)
        return self.args.save_strategy != "no" and bool(due or kept or overdue)

    def _agree(self, *values: int) -> list[int]:
        """The largest of each value over the ranks, whose signals, clocks and disks differ."""
        table = np.zeros((self.ranks.count, len(values)))
        table[self.ranks.rank] = values
        return [int(value) for value in self.ranks.sum(table).max(axis=0)]

    def _stop_if_asked(self) -> None:
        if signal := self._agree(self.stop.signal)[0]:
            raise Stopped(signal)

    def _write_configs(self, folder: Path) -> None:
        self.job.source.write_configs(folder, self.job.datasets.tokenizer)

    def _write_state(self, state: RunState, total_steps: int, folder: Path) -> None:
        step = state.step
        self._write_configs(folder)
        state.write(folder)
        if (lines := self.job.settings.output_dir / METRICS).exists():
            shutil.copyfile(lines, folder / METRICS)
        StepScalars(  # for `convert --to paddlenlp`
            beta1_power=self.args.adam_beta1 ** (step + 1),
            beta2_power=self.args.adam_beta2 ** (step + 1),
            next_learning_rate=learning_rate(self.args, step + 1, total_steps),
        ).write(folder)
        if self.measure.reference:
            np.save(folder / REFERENCE_SCORES, self.measure.reference.entries())

    def _print_summary(self) -> None:
        if self.timing_only and self.throughput.seconds:
            print(self.throughput.describe())
        if reference := self.measure.reference:
            for name, after in self.evaluations.items():
                data = self.job.datasets.dev[name]
                before = self.measure.evaluate(data, self.batching, lambda batch: reference.of(batch.examples))
                print(before_and_after(name, before, after))


def _due(strategy: str, every: int, step: int, plan: StepPlan) -> bool:
    return step % every == 0 if strategy == "steps" else strategy == "epoch" and plan.ends_epoch(step)

"""The one loop, for every task and layout. It says when to step, log, evaluate and save; `Trainer` takes the steps."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import paddle

from paddle_post.arguments.intervals import in_steps
from paddle_post.arguments.settings import SAVE_MINUTES
from paddle_post.common import machine
from paddle_post.common.errors import RunError, SamplingFailed
from paddle_post.common.log import Progress, logger
from paddle_post.packing import StepPlan
from paddle_post.run.checkpoints.resuming import StartingPoint
from paddle_post.run.checkpoints.save_options import SaveOptions
from paddle_post.run.checkpoints.saving import Save, Saver
from paddle_post.run.folder import RunFolder
from paddle_post.run.records.metrics import MetricsFile
from paddle_post.training.control.callbacks import Callback, Callbacks, Run
from paddle_post.training.control.stopping import Stopped, StopRequest, largest_over
from paddle_post.training.dev.best import BestCheckpoint, BestMetric
from paddle_post.training.dev.evaluator import Evaluator
from paddle_post.training.dev.online_evaluator import OnlineEvaluator
from paddle_post.training.dev.sampled_evaluator import SampledEvaluator
from paddle_post.training.dev.watch import Watch
from paddle_post.training.output.checkpoint_files import write_checkpoint_files, write_model_files
from paddle_post.training.start.job import Job
from paddle_post.training.trainer import Trainer
from paddle_post.weights.checkpoint_format import RunState


def evaluator_class(job: Job) -> type[Evaluator] | type[OnlineEvaluator]:
    task = job.settings.task_row
    return OnlineEvaluator if task.trains_on_rewards else SampledEvaluator if task.samples_replies else Evaluator


class TrainingLoop:
    def __init__(
        self,
        trainer: Trainer,
        start: StartingPoint,
        plan: StepPlan | None,
        best_metric: BestMetric | None,
        save_options: SaveOptions,
        callbacks: Sequence[Callback],
        metrics: MetricsFile,
        stop: StopRequest,
        watch: Watch,
    ) -> None:
        """Without a `plan`, the run only evaluates."""
        job, self.trainer = trainer.job, trainer
        self.job, self.start, self.plan, self.metrics, self.stop = job, start, plan, metrics, stop
        self.settings, self.args, self.ranks, self.watch = job.settings, job.settings.training, job.ranks, watch
        self.evaluator = evaluator_class(job)(trainer, plan.total_steps if plan else 0, stop.check)
        form = job.model.export_form(self.args.freeze_router)[1]
        self.saver, self.saved_at = Saver(self.trainer.engine, job.settings, save_options, form), time.monotonic()
        self.best = BestCheckpoint(best_metric, job.settings, start, job.ranks) if best_metric else None
        self.run = Run(
            args=replace(self.args, **best_metric.as_keys()) if best_metric else replace(self.args),
            is_leader=job.ranks.leads,
            step=start.state.step,
            updates=start.state.step - start.state.skipped_steps,
            total_steps=plan.total_steps if plan else 0,
            model=self.trainer.engine.model,
        )
        self.callbacks = Callbacks([*callbacks, *([self.best] if self.best else [])], self.run, job.ranks)
        self.callbacks.restore(start.state.observers, keeps_stop=not start.changes)
        self.examples_seen, self.warned_of_no_dev, self.save_was_cancelled = 0, False, False
        self._tried_step: int | None = None
        self._finished = start.state  # the state to save if the current work is abandoned
        if plan:
            self._count_examples(plan, range(1, start.state.step + 1))

    def complete(self) -> dict[str, float]:
        """Runs to the end, and returns the step of the final model and any best step."""
        result: dict[str, float] = {}
        if self.plan is None:
            self._evaluate()
        else:
            with self._saving_if_cut_short():
                self._train(self.plan)
            result = self._conclude()
        if self.ranks.leads:
            self._print_summary()
        return result

    def _train(self, plan: StepPlan) -> None:
        run, state = self.run, self.start.state
        self.callbacks.notify("on_train_begin")
        if (state.owes_evaluation and self.job.dev) or (self.args.eval_on_start and run.step == 0):
            self._evaluate()
        elif run.step == 0:  # the later results and replies are compared with these
            with self._in_flight("the starting model's evaluation", uses_rewards=True):
                self.evaluator.measure_start()
                self.watch.answer(self.trainer.engine, 0)
        with Progress("Training", plan.total_steps, "step", run.step, self.args.disable_tqdm) as progress:
            while not self._is_over():
                self._step(plan)
                line = self._log() if run.should_log or run.should_stop else None
                self._evaluate_if_due()
                if run.should_stop and line is None:
                    line = self._log()
                progress.advance(note=_note(line) if line else "")
                self._save_or_stop()

    @contextmanager
    def _in_flight(self, name: str, uses_rewards: bool, owes_evaluation: bool = False) -> Iterator[None]:
        """Marks work that changes nothing in a checkpoint, so that a signal need not wait for it to end."""
        if self.settings.saves_model:
            self._finished = self._run_state(owes_evaluation)
        with self.stop.abandonable(name, partial(self._rescue, paddle.get_device())):
            yield
            if uses_rewards:  # the signal may also have killed a reward's child processes, which makes its scores wrong
                self.stop.check()

    def _rescue(self, device: str) -> None:
        paddle.set_device(device)  # Paddle's current device is set per thread
        self._save_finished_step()

    @contextmanager
    def _saving_if_cut_short(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            self._save_finished_step()
            raise
        except SamplingFailed as error:
            self._save_finished_step()
            self.stop.check()  # the signal may be why the reward failed
            advice = f" Once that is fixed, the same command resumes after step {self._saved_step}."
            raise SamplingFailed(f"{error}{advice * bool(self._saved_step)}") from None

    def _step(self, plan: StepPlan) -> None:
        run, args, step = self.run, self.args, self.run.step + 1
        try:
            with ExitStack() as until_update:
                until_update.enter_context(self._in_flight(f"step {step}", self.settings.task_row.trains_on_rewards))
                self.trainer.optimizer.before_update = until_update.close
                if run.step == self.start.state.step or plan.ends_epoch(run.step):
                    self.callbacks.notify("on_epoch_begin")
                run.should_log = run.should_evaluate = run.should_save = False
                self.callbacks.notify("on_step_begin")
                self.trainer.train_step(step)
        except RunError:
            self.saver.finish()
            raise
        run.step, run.updates = step, step - self.trainer.optimizer.skipped_steps
        self._count_examples(plan, [step])

        def due(strategy: str, every: float) -> bool:
            if strategy == "steps":
                return step % in_steps(every, plan.total_steps) == 0
            return strategy == "epoch" and plan.ends_epoch(step)

        last, kept = step == plan.total_steps, args.keep_checkpoint_steps
        run.should_log |= last or due("steps", args.logging_steps) or (args.logging_first_step and step == 1)
        if self.job.dev:
            run.should_evaluate |= last or due(self.settings.evaluation_strategy, args.eval_steps or args.logging_steps)
        if self.settings.saves_checkpoints:
            run.should_save |= last or due(args.save_strategy, args.save_steps) or bool(kept and due("steps", kept))
        was_due = run.should_save
        self.callbacks.notify("on_step_end")
        self.save_was_cancelled = was_due and not run.should_save
        if plan.ends_epoch(step):
            self.callbacks.notify("on_epoch_end")

    def _log(self) -> dict[str, Any]:
        line = self.trainer.take_metrics()
        self.metrics.write(line)
        self.watch.warn(self.run.step, is_evaluated=False)
        self.callbacks.notify("on_log", line)
        return line

    def _evaluate_if_due(self) -> None:
        if self.job.dev and (self.run.should_evaluate or self.run.should_stop):
            self._evaluate()
        elif self.run.should_evaluate and not self.warned_of_no_dev:
            self.warned_of_no_dev = True
            logger.warning("A callback's should_evaluate has no effect: evaluation is off; do_eval turns it on.")

    def _evaluate(self) -> None:
        step = self.run.step
        with self._in_flight(f"the evaluation of step {step}", uses_rewards=True, owes_evaluation=True):
            local = self.evaluator.evaluate(step, untrained=step == 0 and self.start.checkpoint is None)
            local |= self.watch.answer(self.trainer.engine, step)
        line = self.ranks.leader(lambda: local)  # identical on all ranks, since each makes decisions from it
        self.metrics.write(line)
        self.watch.warn(self.run.step, is_evaluated=True)
        self.callbacks.notify("on_log", line)
        self.callbacks.notify("on_evaluate", line)

    def _save_or_stop(self) -> None:
        saver, minutes = self.saver, self.args.save_minutes
        is_late = self.settings.saves_checkpoints and time.monotonic() - self.saved_at > 60 * (minutes or SAVE_MINUTES)
        signal, overdue, writing = largest_over(self.ranks, self.stop.signal, is_late, saver.writing)
        stopping = signal and not self._is_over()
        # A last checkpoint lets the run be trained further. If the disk is too full for it, the model may still fit.
        is_last = self._is_over() and not self.save_was_cancelled
        if is_last and self.settings.saves_checkpoints:
            self._try_weights(self.run.step)
            self._save_checkpoint(may_fail=True)
        elif (stopping or self.run.should_save or (overdue and minutes)) and self.settings.saves_model:
            self._save_checkpoint()
        elif overdue:
            self._save_checkpoint(is_temporary=True, may_fail=True)
        elif not writing:
            saver.finish()
        if stopping:
            saver.finish()
            raise Stopped(signal)

    @property
    def _saved_step(self) -> int:
        return max(self.start.state.step, self.saver.saved_step)

    def _save_finished_step(self) -> None:
        self.saver.finish()
        if self.settings.saves_model and self._finished.step > self._saved_step:
            self._save_checkpoint(self._finished)
            self.saver.finish()

    def _run_state(self, owes_evaluation: bool = False) -> RunState:
        return replace(self.trainer.run_state(), owes_evaluation=owes_evaluation, observers=self.callbacks.state())

    def _save_checkpoint(
        self, state: RunState | None = None, is_temporary: bool = False, may_fail: bool = False
    ) -> None:
        began = time.monotonic()
        self.saver.finish()  # first, so that the callbacks' state has seen the last save
        self.trainer.check_weights()
        state = state or self._run_state()
        save = Save(
            step=state.step,
            keep=self.best.step if self.best else None,
            published=partial(self.callbacks.notify, "on_save"),
            is_temporary=is_temporary,
            may_fail=may_fail,
        )
        small_files = partial(write_checkpoint_files, self.trainer, state)
        self.saver.save_checkpoint(save, small_files, self.trainer.optimizer.moments())
        self.saved_at = time.monotonic()
        logger.info("Saving paused training for %.1f s.", self.saved_at - began)

    def _try_weights(self, step: int) -> None:
        """Runs an example through the weights of `step`, once for both the last checkpoint and the final model."""
        if step != self._tried_step:
            self.trainer.check_weights(on_an_example=True)
            self._tried_step = step

    def _conclude(self) -> dict[str, float]:
        self.saver.finish()
        model_step, best, folder = self.run.step, self.best, self.settings.output_dir
        if best and best.step and (checkpoint := best.checkpoint_to_load(self.run.step)):
            self.trainer.load_checkpoint(checkpoint, self.trainer.engine)
            model_step = best.step
        if self.settings.saves_model:
            self._try_weights(model_step)
            machine.release_freed_memory()  # the passes' memory can now hold the file's cache
            dtype = self.job.model.final_dtype(self.args.save_dtype, self.job.precision.name)
            configs = partial(write_model_files, self.job, dtype)
            self.saver.save_model(model_step, configs, lambda *staged: RunFolder(folder).publish_model(*staged), dtype)
            logger.info("The trained model is in %s", folder)
        if model_step != self.run.step:
            with suppress(Stopped):  # the model is saved, so the run may as well finish
                self.evaluator.evaluate(model_step)  # for the summary and the report, which describe that model
        self.callbacks.notify("on_train_end")
        return {"model_step": model_step} | (best.result() if best else {})

    def _print_summary(self) -> None:
        speed = self.trainer.throughput
        if speed.seconds and self.settings.timing_only:
            print(speed.describe())
        elif speed.seconds:
            logger.info("The steps ran at %.4g model GFLOP/s.", speed.flops / speed.seconds / 1e9)
        if summary := self.evaluator.summary():
            print(summary)

    def _is_over(self) -> bool:
        return self.run.should_stop or self.run.step == self.run.total_steps

    def _count_examples(self, plan: StepPlan, steps: Sequence[int]) -> None:
        self.examples_seen += sum(len(plan.examples(step)) for step in steps)
        self.run.epoch = self.examples_seen / self.job.batching.repeats / len(self.job.train or ())


def _note(line: dict[str, Any]) -> str:
    norm = "overflowed" if line["grad_norm"] is None else f"{line['grad_norm']:.3g}"
    reward = f"reward {line['reward']:.3f}, " if "reward" in line else ""
    return f"{reward}loss {line['loss']:.4f}, grad norm {norm}, {line['tokens_per_second']:.0f} tokens/s"

"""The one loop, for every task and layout. It decides when things happen; `Learner` does them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from paddle_post.checkpoint.loading import load_checkpoint
from paddle_post.checkpoint.options import SaveOptions
from paddle_post.common.errors import RunError
from paddle_post.common.log import Progress, logger
from paddle_post.packing import StepPlan
from paddle_post.trainer.best import Best, Goal
from paddle_post.trainer.callbacks import Callback, Callbacks, Run
from paddle_post.trainer.job import Job
from paddle_post.trainer.learning import Learner
from paddle_post.trainer.metrics import MetricsFile
from paddle_post.trainer.outputs import Outputs
from paddle_post.trainer.resuming import Start
from paddle_post.trainer.stopping import Stopped, StopRequest, largest_over


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All that was decided before the model is built."""

    job: Job
    start: Start
    plan: StepPlan | None  # None when the run only evaluates
    goal: Goal | None
    device: str
    options: SaveOptions
    callbacks: Sequence[Callback]


class Training:
    def __init__(self, launch: Launch, metrics: MetricsFile, stop: StopRequest) -> None:
        job, start, plan = launch.job, launch.start, launch.plan
        self.job, self.start, self.plan = job, start, plan
        self.settings, self.args, self.ranks = job.settings, job.settings.training, job.ranks
        self.metrics, self.stop = metrics, stop
        is_watched = any(job.ranks.gather(bool(launch.callbacks)))
        self.learner = Learner(job, start, plan, launch.device, self._stop_if_asked, is_watched)
        self.outputs = Outputs(job, self.learner, launch.options)
        self.best = Best(launch.goal, job.settings, start, job.ranks) if launch.goal else None
        self.run = Run(
            args=replace(self.args, **launch.goal.as_keys()) if launch.goal else replace(self.args),
            is_leader=job.ranks.leads,
            step=start.state.step,
            updates=start.state.step - start.state.skipped_steps,
            total_steps=plan.total_steps if plan else 0,
            model=self.learner.model.layers,
        )
        self.callbacks = Callbacks([*launch.callbacks, *([self.best] if self.best else [])], self.run, job.ranks)
        self.callbacks.restore(start.state.observers, keeps_stop=not start.changes)
        self.examples_seen, self.warned_of_no_dev = 0, False
        if plan:
            self._count_examples(plan, range(1, start.state.step + 1))

    def complete(self) -> dict[str, float]:
        """Returns what is known of the result beside its metrics."""
        result: dict[str, float] = {}
        if self.plan is None:
            self._evaluate()
        else:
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
        with Progress("Training", plan.total_steps, "step", run.step, self.args.disable_tqdm) as progress:
            while not self._is_over():
                self._step(plan)
                line = self._log() if run.should_log or run.should_stop else None
                owes_evaluation = not self._evaluate_if_due()
                if run.should_stop and line is None:
                    line = self._log()
                progress.advance(note=_note(line) if line else "")
                self._save_or_stop(owes_evaluation)

    def _step(self, plan: StepPlan) -> None:
        run, args, step = self.run, self.args, self.run.step + 1
        if run.step == self.start.state.step or plan.ends_epoch(run.step):
            self.callbacks.notify("on_epoch_begin")
        run.should_log = run.should_evaluate = run.should_save = False
        self.callbacks.notify("on_step_begin")
        try:
            self.learner.learn(step)
        except RunError:
            self.outputs.saver.finish()
            raise
        run.step, run.updates = step, step - self.learner.run_state().skipped_steps
        self._count_examples(plan, [step])

        def due(strategy: str, every: int) -> bool:
            return step % every == 0 if strategy == "steps" else strategy == "epoch" and plan.ends_epoch(step)

        last, kept = step == plan.total_steps, args.keep_checkpoint_steps
        run.should_log |= last or due("steps", args.logging_steps) or (args.logging_first_step and step == 1)
        if self.job.dev:
            run.should_evaluate |= last or due(self.settings.evaluation_strategy, args.eval_steps or args.logging_steps)
        if self.settings.saves_checkpoints:
            run.should_save |= due(args.save_strategy, args.save_steps) or bool(kept and due("steps", kept))
        self.callbacks.notify("on_step_end")
        if plan.ends_epoch(step):
            self.callbacks.notify("on_epoch_end")

    def _log(self) -> dict[str, Any]:
        line = self.learner.take_metrics()
        self.metrics.write(line)
        self.callbacks.notify("on_log", line)
        return line

    def _evaluate_if_due(self) -> bool:
        """False when a signal cut it short, as there may be no time for both it and the save."""
        if self.job.dev and (self.run.should_evaluate or self.run.should_stop):
            try:
                self._evaluate()
            except Stopped:
                return False
        elif self.run.should_evaluate and not self.warned_of_no_dev:
            self.warned_of_no_dev = True
            logger.warning("A callback's should_evaluate has no effect: evaluation is off; do_eval turns it on.")
        return True

    def _evaluate(self) -> None:
        own = self.learner.evaluate(self.run.step)
        line = self.ranks.leader(lambda: own)  # to the last bit, since each rank draws conclusions from it
        self.metrics.write(line)
        self.callbacks.notify("on_log", line)
        self.callbacks.notify("on_evaluate", line)

    def _save_or_stop(self, owes_evaluation: bool) -> None:
        saver = self.outputs.saver
        signal, overdue, writing = largest_over(self.ranks, self.stop.signal, self.outputs.overdue, saver.writing)
        stopping = signal and (owes_evaluation or not self._is_over())
        due = self.run.should_save or (overdue and self.settings.saves_checkpoints)
        if (stopping or due) and not self.settings.timing_only:
            self.outputs.save_checkpoint(self.callbacks, self.best.step if self.best else None, owes_evaluation)
        elif not writing:
            saver.finish()
        if stopping:
            saver.finish()
            raise Stopped(signal)

    def _conclude(self) -> dict[str, float]:
        self.outputs.saver.finish()
        model_step, best = self.run.step, self.best
        if best and best.step and (checkpoint := best.checkpoint_to_load(self.run.step)):
            self.ranks.each(lambda: load_checkpoint(self.learner.model, checkpoint))
            model_step = best.step
        if not self.settings.timing_only:
            self.learner.check_weights(on_an_example=True)
            self.outputs.save_model()
        if model_step != self.run.step:
            with suppress(Stopped):  # the model is saved, so the run may as well finish
                self.learner.evaluate(model_step)  # for the summary and the report, which describe that model
        self.callbacks.notify("on_train_end")
        return {"model_step": model_step} | (best.result() if best else {})

    def _print_summary(self) -> None:
        speed = self.learner.throughput
        if speed.seconds and self.settings.timing_only:
            print(speed.describe())
        elif speed.seconds:
            logger.info("The steps ran at %.4g model GFLOP/s.", speed.flops / speed.seconds / 1e9)
        if summary := self.learner.summary():
            print(summary)

    def _is_over(self) -> bool:
        return self.run.should_stop or self.run.step == self.run.total_steps

    def _count_examples(self, plan: StepPlan, steps: Sequence[int]) -> None:
        self.examples_seen += sum(len(plan.examples(step)) for step in steps)
        self.run.epoch = self.examples_seen / len(self.job.train or ())

    def _stop_if_asked(self) -> None:
        if signal := largest_over(self.ranks, self.stop.signal)[0]:
            raise Stopped(signal)


def _note(line: dict[str, Any]) -> str:
    norm = "overflowed" if line["grad_norm"] is None else f"{line['grad_norm']:.3g}"
    return f"loss {line['loss']:.4f}, grad norm {norm}, {line['tokens_per_second']:.0f} tokens/s"

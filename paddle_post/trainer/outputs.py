"""What a run saves: its checkpoints, and its final model."""

import math
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from paddle_post.checkpoint.format import METRICS, RunState
from paddle_post.checkpoint.options import SaveOptions
from paddle_post.checkpoint.saving import Saver
from paddle_post.common.log import logger
from paddle_post.trainer.callbacks import Callbacks
from paddle_post.trainer.job import Job
from paddle_post.trainer.learning import Learner
from paddle_post.trainer.run_folder import RunFolder


class Outputs:
    """Every rank calls each method, in the same order."""

    def __init__(self, job: Job, learner: Learner, options: SaveOptions) -> None:
        self._job, self._learner, args = job, learner, job.settings.training
        self._folder, self._seconds_between = job.settings.output_dir, 60 * (args.save_minutes or math.inf)
        self.saver = Saver(learner.model, self._folder, options, args.save_total_limit, args.keep_checkpoint_steps)
        self._saved_at = time.monotonic()

    @property
    def overdue(self) -> bool:
        """By this rank's clock."""
        return time.monotonic() - self._saved_at > self._seconds_between

    def save_checkpoint(self, callbacks: Callbacks, best_step: int | None, owes_evaluation: bool) -> None:
        began = time.monotonic()
        self.saver.finish()  # first, so that the callbacks' state has seen the last save
        self._learner.check_weights()
        state = replace(self._learner.run_state(), owes_evaluation=owes_evaluation, observers=callbacks.state())
        announce = partial(callbacks.notify, "on_save")
        self.saver.save_checkpoint(state.step, partial(self._write_state, state), keep=best_step, published=announce)
        self._saved_at = time.monotonic()
        logger.info("Saving paused training for %.1f s.", self._saved_at - began)

    def save_model(self) -> None:
        self.saver.save_model(self._write_configs, lambda *staged: RunFolder(self._folder).publish_model(*staged))
        logger.info("The trained model is in %s", self._folder)

    def _write_configs(self, folder: Path) -> None:
        self._job.source.write_configs(folder, self._job.datasets.tokenizer)

    def _write_state(self, state: RunState, folder: Path) -> None:
        self._write_configs(folder)
        state.write(folder)
        self._learner.write_state(folder)
        if (lines := self._folder / METRICS).exists():
            shutil.copyfile(lines, folder / METRICS)

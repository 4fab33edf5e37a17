"""The bytes that a run's saves take: on disk, and in a host's memory while they are written."""

import math
from typing import NamedTuple

from paddle_post.arguments.intervals import in_steps
from paddle_post.arguments.settings import SAVE_MINUTES
from paddle_post.planning.stages import DTYPES, PlannedJob

_MOMENT_BYTES = 8


class Disk(NamedTuple):
    checkpoint: float
    checkpoints: int  # the most that are there at once
    final_model: float

    @property
    def total(self) -> float:
        return self.checkpoint * self.checkpoints + self.final_model


def disk_for(job: PlannedJob, steps: int, steps_per_epoch: int, seconds: float) -> Disk:
    training, numbers = job.settings.training, sum(job.trained_sizes)
    dtype = job.model.final_dtype(training.save_dtype, DTYPES[job.precision])
    checkpoint = numbers * (_MOMENT_BYTES + (4 if job.save_options.weight_dtype == "F32" else 2))
    final_model = numbers * (4 if dtype == "float32" else 2) * job.settings.saves_model
    if not job.settings.saves_checkpoints:
        return Disk(checkpoint, 2 * (job.settings.tracks_best and training.load_best_model_at_end), final_model)

    every = steps_per_epoch if training.save_strategy == "epoch" else in_steps(training.save_steps, steps)
    spared, rotating = 0, steps // every
    if kept_every := training.keep_checkpoint_steps:
        spared, rotating = steps // kept_every, rotating - steps // math.lcm(every, kept_every)
    rotating += bool(steps % every and not (kept_every and steps % kept_every == 0))  # the last step's
    rotating += int(seconds / 60 / (training.save_minutes or math.inf))
    rotating += 2 * job.settings.tracks_best  # the best, and the one that it replaces
    if training.save_total_limit:  # a new one is written before the oldest goes, and the best stays
        rotating = min(rotating, training.save_total_limit + 1 + job.settings.tracks_best)
    temporary = not training.save_minutes and seconds > 60 * SAVE_MINUTES  # it is deleted once the next one is complete
    return Disk(checkpoint, spared + rotating + temporary, final_model)


def writing_bytes(job: PlannedJob) -> float:
    """A rank holds a copy of the tensor that it writes, the previous one, and the parts of a sharded one."""
    copies = 2 if job.layout.shards() * job.layout.tensor == 1 else 3
    return copies * 4 * max(job.trained_sizes) * job.settings.saves_model


def background_copy(job: PlannedJob) -> float:
    """Under `async_save`, a rank's share of a checkpoint, which it holds while training continues."""
    is_taken = job.save_options.in_background and job.settings.saves_checkpoints
    return (4 + _MOMENT_BYTES) * sum(job.trained_sizes) / job.layout.ranks * is_taken

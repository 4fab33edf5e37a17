"""Gives a run its teacher, before the student is built."""

import gc
from collections.abc import Callable, Iterator

from paddle_post.arguments.distillation_options import DistillationOptions
from paddle_post.common.log import logger
from paddle_post.packing import Batch, StepPlan
from paddle_post.parallel.engine import Teacher
from paddle_post.parallel.teaching import HeldTeacher
from paddle_post.training.reference.frozen_model import FrozenModel
from paddle_post.training.start.job import Job
from paddle_post.training.teacher.stored_teacher import StoredTeacher


def load_teacher(job: Job, plan: StepPlan | None, steps_done: int, check_stop: Callable[[], None]) -> Teacher | None:
    """With teacher_top_k, the teacher scores whatever the cache lacks, and is then freed."""
    model, options = job.teacher_model, job.settings.training
    if model is None:
        return None
    assert isinstance(options, DistillationOptions)

    def held() -> HeldTeacher:
        logger.info("Loading the teacher, %s.", job.settings.teacher_name)
        return HeldTeacher(FrozenModel.load(job, model).engine, options.distill_beta, model.shared_vocabulary)

    def batches() -> Iterator[Batch]:
        if job.train and plan:
            yield from (Batch.of_step(job.train, plan, step) for step in range(steps_done + 1, plan.total_steps + 1))
        yield from (batch for data in job.dev.values() for batch in job.dev_batches(data))

    if not options.teacher_top_k:
        return held()
    stored = StoredTeacher(job, model, options)
    stored.complete(batches, held, check_stop)
    gc.collect()  # the teacher's layers and their hooks refer to one another
    return stored

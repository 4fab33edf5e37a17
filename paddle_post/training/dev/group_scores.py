"""Writes dev_groups.jsonl, and says what each measure depends on. Runs are ranked only where all of that is equal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_post.common.files import value_digest
from paddle_post.inference.sampling import SAMPLING_KEYS
from paddle_post.run.records.dev_groups import GroupScores, by_group
from paddle_post.run.records.step_log import DEV_GROUPS, StepLog
from paddle_post.training.start.job import Job

Values = Sequence[float] | np.ndarray


def record_dev_set(job: Job, step: int, name: str, measure: str, sums: Values, weights: Values) -> None:
    """`sums` and `weights` have an entry for each example of the dev set. Every rank calls it."""
    data = job.datasets.dev[name]
    questions = data.column("groups")
    if len(np.unique(questions)) == 1:  # all open with the same greeting
        questions = data.column("digests")
    record(job, step, name, measure, [data.fingerprint, *_basis(job)], questions, sums, weights)


def record(
    job: Job, step: int, name: str, measure: str, basis: list[Any], questions: np.ndarray, sums: Values, weights: Values
) -> None:
    if job.settings.timing_only:
        return
    scores = GroupScores(
        step, name, measure, value_digest(basis), by_group(questions, sums), by_group(questions, weights)
    )
    job.ranks.leader(lambda: StepLog(job.settings.output_dir / DEV_GROUPS).append([scores.as_line()]))


def _basis(job: Job) -> list[Any]:
    settings, task = job.settings, job.settings.task_row
    keys, basis = [], list[Any]()
    if task.samples_replies:
        keys += [*SAMPLING_KEYS, "max_completion_length", "rollout_func"]
        basis += [job.rewards.digest, job.rewards.code_digest, job.toolbox and job.toolbox.digest]
    elif settings.has_reference:
        basis.append((job.reference_model or job.model).digest)
    if job.teacher_model:
        keys += ["distill_beta", "temperature", "teacher_top_k", "mask_truncated_completions"]
        basis.append(job.teacher_model.digest)
    return [*basis, [getattr(settings.training, key) for key in keys]]

"""A teacher's likeliest tokens, scored ahead of the steps. The first rank keeps them on disk, and sends them out."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from paddle_post import ops
from paddle_post.arguments.distillation_options import DistillationOptions
from paddle_post.common.errors import InputError
from paddle_post.common.files import value_digest
from paddle_post.common.log import Progress, logger
from paddle_post.models.heads import SoftTargets
from paddle_post.packing import Batch, MicroBatch
from paddle_post.parallel.pack_pass import PackTargets
from paddle_post.parallel.teaching import HeldTeacher
from paddle_post.training.reference.reference import arithmetic
from paddle_post.training.reference.reference_scores import reply_keys
from paddle_post.training.start.initial_model import RANDOM
from paddle_post.training.start.job import Job
from paddle_post.training.start.teacher_model import TeacherModel
from paddle_post.training.teacher.score_files import FORMAT_VERSION, ScoreFiles

_SECONDS_BETWEEN_WRITES = 20


class StoredTeacher:
    """Every rank calls each method."""

    def __init__(self, job: Job, model: TeacherModel, options: DistillationOptions) -> None:
        assert options.teacher_top_k
        self._job, self._beta, self._vocabulary = job, options.distill_beta, model.shared_vocabulary
        self._k = min(options.teacher_top_k, model.shared_vocabulary)
        key = [FORMAT_VERSION, model.digest, model.shared_vocabulary, self._k, options.temperature, arithmetic(job)]
        # Weights that are drawn for an autotuner have no digest, and its output folder is temporary.
        root = job.settings.output_dir if model.digest == RANDOM else job.settings.cache_dir
        self._files = ScoreFiles(root / "teacher" / value_digest(key))

    def complete(
        self, batches: Callable[[], Iterable[Batch]], load: Callable[[], HeldTeacher], check_stop: Callable[[], None]
    ) -> None:
        """Scores the replies of `batches` that no earlier run has scored. Only then is the teacher loaded."""
        job, files = self._job, self._files
        missing = job.ranks.leader(lambda: files.find({key for batch in batches() for key in _keys(batch)}))
        if not missing:
            logger.info("All the teacher's scores were known already, so it is not loaded.")
            return
        teacher, unwritten, written_at = load(), dict[bytes, ops.TopK](), time.monotonic()
        logger.info("Scoring %d replies with the teacher, into %s.", len(missing), files.folder)

        def write(is_forced: bool) -> None:
            nonlocal written_at
            if unwritten and (is_forced or time.monotonic() - written_at > _SECONDS_BETWEEN_WRITES):
                scores, written_at = dict(unwritten), time.monotonic()
                unwritten.clear()
                files.add(scores)

        try:
            with Progress("Teacher", len(missing), "reply", plain=job.settings.training.disable_tqdm) as progress:
                for batch in batches():
                    if not missing.isdisjoint(keys := _keys(batch)):
                        scored = dict(zip(keys, self._scored(teacher, batch), strict=True))
                        new = {key: top for key, top in scored.items() if key in missing}
                        missing -= new.keys()
                        unwritten |= new if job.ranks.leads else {}
                        progress.advance(len(new))
                        job.ranks.each(partial(write, is_forced=not missing))
                        check_stop()
                    if not missing:
                        break
        finally:
            write(is_forced=True)

    def targets(self, batch: Batch) -> PackTargets:
        keys = _keys(batch)
        by_reply = self._job.ranks.leader(lambda: self._files.read(keys))

        @contextmanager
        def of_pack(micro_batch: MicroBatch) -> Iterator[SoftTargets]:
            none = ops.TopK(np.zeros((0, self._k), np.int32), np.zeros((0, self._k + 1), np.float32))
            by_token = map(np.concatenate, zip(none, *(by_reply[reply] for reply in micro_batch.replies), strict=True))
            _, first_uses = np.unique(micro_batch.edges.uses, return_index=True)
            yield SoftTargets(ops.TopK(*(x[first_uses] for x in by_token)), self._beta, self._vocabulary)

        return of_pack

    def _scored(self, teacher: HeldTeacher, batch: Batch) -> list[ops.TopK]:
        by_reply = teacher.top_k(batch, self._k)
        if rows := batch.rows_text(np.array([not np.isfinite(top.logps).all() for top in by_reply])):
            remedy = ", or use bf16: fp16 may have overflowed" * (self._job.precision.name == "float16")
            raise InputError(f"The teacher gives no finite score for {rows}. Check its weights for NaN{remedy}.")
        return by_reply


def _keys(batch: Batch) -> list[bytes]:
    """Whole keys. NumPy drops the zero bytes at the end of each."""
    keys = reply_keys(batch)
    return [key.ljust(keys.itemsize, b"\0") for key in keys.tolist()]

"""Builds a source's store with the workers, and reports the errors in its rows."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.log import Progress, logger
from paddle_post.data import limits
from paddle_post.data.containers.locate import SourceFiles
from paddle_post.data.containers.reader import RecordReader
from paddle_post.data.formats.prompts import reader_for
from paddle_post.data.report import INVALID_REASONS, drop_messages, length_advice, prompt_advice, report_of, rows_text
from paddle_post.data.sources import Source
from paddle_post.data.store.batches import RowChunk, batches_of, sample_of, units_of
from paddle_post.data.store.processing import ChunkProcessor, RowCounter
from paddle_post.data.store.workers import run_jobs
from paddle_post.data.store.writer import StoreWriter
from paddle_post.data.tally import Failure, Tally
from paddle_post.data.tokens.sandbox import RunawayTemplate
from paddle_post.data.tokens.tokenizer import ChatTokenizer


class DatasetPreprocessor:
    def __init__(self, source: Source, located: SourceFiles, plain_progress: bool) -> None:
        self._source, self._located, self._plain_progress = source, located, plain_progress
        self._samples = reader_for(source, located.split_by_column)

    def build(self, writer: StoreWriter, tokenizer: ChatTokenizer, date: datetime.date) -> None:
        source, choice, is_cut_short = self._source, self._sample(), False
        if writer.batches:
            logger.info(
                "%s: resuming after the %s that were prepared before", source.path, rows_text(writer.tally.rows_read)
            )

        def batches() -> Iterator[RowChunk]:
            for batch in islice(self._batches("Preparing", choice), writer.batches, None):
                batch.checks_only = "invalid" in writer.tally.failures and not source.options.skip_invalid
                yield batch

        make = partial(ChunkProcessor, source, self._located.split_by_column, tokenizer, date)
        with closing(run_jobs(make, "process", batches())) as results:
            try:
                for processed in results:
                    writer.append(*processed)
                    if is_cut_short := self._has_counted_enough(writer.tally):
                        break
            except RunawayTemplate as error:
                place = f"{self._located.files[error.file]}, line {error.line}: " if error.line else ""
                raise InputError(f"{place}{error}") from None
        _raise_for(writer.tally, source, self._located.files, is_cut_short)

    def _has_counted_enough(self, tally: Tally) -> bool:
        invalid = None if self._source.options.skip_invalid else tally.failures.get("invalid")
        return invalid is not None and tally.rows_read > invalid.row + limits.ROWS_AFTER_INVALID

    def _sample(self) -> np.ndarray | None:
        """Choose the sample for max_rows. This takes a first pass, since a fair sample must know all the rows."""
        if (max_rows := self._source.options.max_rows) is None:
            return None
        make = partial(RowCounter, self._source, self._located.split_by_column)
        batches = self._batches("Counting", None)
        counts = run_jobs(make, "count", batches) if self._samples.has_filter else map(make().count, batches)
        rows = np.concatenate([np.array(batch, np.int32) for batch in counts])
        return sample_of(rows, max_rows) if rows.any() else None

    def _batches(self, verb: str, choice: np.ndarray | None) -> Iterator[RowChunk]:
        files = self._located.files
        reader, done = RecordReader(files, self._samples.expected()), 0
        total = sum(file.stat().st_size for file in files) // 1000
        with Progress(f"{verb} {Path(self._source.path).name}", total, "kB", plain=self._plain_progress) as progress:
            for batch in batches_of(units_of(reader, self._samples), choice):
                yield batch
                if (position := min(reader.position // 1000, total)) > done:
                    progress.advance(position - done)
                    done = position


def _raise_for(tally: Tally, source: Source, files: Sequence[Path], is_cut_short: bool) -> None:
    def described(failure: Failure) -> str:
        row = "" if failure.row == failure.line or len(files) > 1 else f" (row {failure.row})"
        return f"{files[failure.file]}, line {failure.line}{row}: {failure.cause}"

    options, key, report = source.options, source.length_key, report_of(tally, list(map(str, files)))
    invalid, too_long = tally.failures.get("invalid"), tally.failures.get("too_long")
    if invalid and not options.skip_invalid:
        alike = max(tally.dropped[invalid.reason] - 1, 0)
        others = max(sum(tally.dropped[reason] for reason in INVALID_REASONS) - alike - 1, 0)
        raise InputError(
            f"{described(invalid)}. Of {'the first ' * is_cut_short}{rows_text(tally.rows_read)}, {alike:,} more "
            f"{'is' if alike == 1 else 'are'} like it{f', and {others:,} otherwise invalid' if others else ''}. "
            "Set skip_invalid to true to count and skip such rows."
        )
    if too_long and options.long_samples == "error":
        count = tally.dropped["too_long"] + tally.parts_dropped["too_long"]
        raise InputError(
            f"{described(too_long)}, and {key} is {getattr(options, key)} ({rows_text(count)} too long in all). "
            f"{length_advice(report, key)}.{prompt_advice(source)} Raise {key}, or set long_samples to drop or "
            "truncate."
        )
    if not tally.rows_read:
        raise InputError(f"{source.path} has no rows. Give a file with one JSON object a line, an array or a table.")
    if tally.unseen_settings and (tally.totals["rows_used"] or not invalid):
        raise InputError(
            f"{source.key}: no row of {source.path} has the field that {tally.unseen_settings[0]} names. Correct the "
            "setting, or remove it for this source."
        )
    if not tally.totals["rows_used"]:
        parts = [f"{source.path} has no usable row.", *drop_messages(source, report)]
        if report["lengths"] and "too_long" not in report["dropped"]:
            parts.append(f"{length_advice(report, key)}.{prompt_advice(source)}")
        raise InputError(" ".join([*parts, f"{described(invalid)}." if invalid else ""]).strip())

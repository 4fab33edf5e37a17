"""Processes a batch in a worker. Every record ends up in an example or is counted as dropped."""

import datetime
import gc
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paddle_post.data.containers.records import Record, is_hidden
from paddle_post.data.conversation import InvalidRow, RowError, Sample, UselessRow
from paddle_post.data.example import Reply
from paddle_post.data.formats.prompts import reader_for
from paddle_post.data.sources import Source
from paddle_post.data.store.batches import RowChunk, Unit
from paddle_post.data.store.columns import ColumnBuilder
from paddle_post.data.tally import ASKED_FOR, Tally
from paddle_post.data.tokens.encoding import Draft, SampleEncoder
from paddle_post.data.tokens.length import Fitted, LengthFitter
from paddle_post.data.tokens.prompts import PromptEncoder, PromptFitter
from paddle_post.data.tokens.sandbox import RunawayTemplate, sandbox
from paddle_post.data.tokens.shortening import HUGE_CHARACTERS
from paddle_post.data.tokens.tokenizer import ChatTokenizer


class ProcessedChunk(NamedTuple):
    arrays: dict[str, np.ndarray]
    skipped: bytes
    tally: Tally


@dataclass(slots=True)
class _Work:
    unit: Unit
    drafts: list[Draft] = field(default_factory=list)
    losses: list[tuple[Sequence[int], RowError]] = field(default_factory=list)  # each error with its rows
    ignored_messages: int = 0


class RowCounter:
    def __init__(self, source: Source, split_by_column: bool) -> None:
        self._reader = reader_for(source, split_by_column)

    def count(self, batch: RowChunk) -> list[int]:
        """Count the rows of each unit that the filter keeps."""
        return [sum(map(self._is_kept, unit)) for unit in batch.units]

    def _is_kept(self, record: Record) -> bool:
        if is_hidden(record):
            return False
        try:
            return record.row > 0 and (not self._reader.has_filter or self._reader.row_of(record) is not None)
        except RowError as error:
            return error.reason != "filtered"


class ChunkProcessor:
    def __init__(self, source: Source, split_by_column: bool, tokenizer: ChatTokenizer, date: datetime.date) -> None:
        self._reader = reader_for(source, split_by_column)
        self._source = source
        self._encoder = encoder = (
            PromptEncoder(tokenizer, source, date)
            if source.has_prompts
            else SampleEncoder(tokenizer, source.options, date)
        )
        self._fitter = PromptFitter(encoder, source) if source.has_prompts else LengthFitter(encoder, source.options)

    @sandbox.in_this_process()
    def process(self, batch: RowChunk) -> ProcessedChunk:
        if batch.characters > HUGE_CHARACTERS:
            gc.collect()  # dropped rows' errors keep their texts alive in cycles, and a worker seldom collects
        self._tally, self._columns, self._skipped = Tally(), ColumnBuilder(self._source), list[str]()
        works = []
        for unit in batch.units:
            try:
                works.append(self._drafted(unit))
            except RunawayTemplate as error:
                error.file, error.line = unit[0].file, unit[0].line
                raise
        if batch.checks_only:
            for work in works:
                if work.drafts:
                    work.drafts, work.losses = [], [([record.row for record in work.unit], UselessRow("not_checked"))]
        encoded = iter(self._encoder.encode([draft for work in works for draft in work.drafts]))
        for work in works:
            self._account(work, self._fitted(work, encoded))

        tally, reader, arrays = self._tally, self._reader, self._columns.arrays()
        tally.dropped.update(batch.left_out)
        tally.count_examples(arrays)
        tally.lengths.update(self._fitter.lengths)
        tally.formats.update(reader.formats)
        tally.saw_unused(reader.reading.unused_fields)
        tally.unseen_settings = sorted(reader.unseen_settings())
        self._fitter.lengths.clear()
        reader.formats.clear()
        return ProcessedChunk(arrays, "".join(self._skipped).encode(), tally)

    def _drafted(self, unit: Unit) -> _Work:
        work, rows, reader = _Work(unit), {}, self._reader
        for record in unit:
            if not record.row:
                (self._tally.note if record.value.is_note else self._tally.drop_part)(record.value.reason, record)
                continue
            try:
                rows[record.row] = reader.row_of(record)
            except RowError as error:
                work.losses.append(((record.row,), error))
        if not rows:
            return work
        earlier = len(work.losses)
        try:
            reader.reading.ignored_messages = 0
            samples = reader.samples(rows)
            work.ignored_messages = reader.reading.ignored_messages
            if reader.reading.options.dev_group_by:
                groups = {record.row: reader.dev_group_of(record) for record in unit if record.row in rows}
                for sample in samples:
                    sample.dev_group = groups[sample.row]
            for row, reason in reader.reading.skipped:
                work.losses.append(((row,), UselessRow(reason)))
            for sample in samples:
                all_rows = _rows_of(sample)
                try:
                    work.drafts.append(self._encoder.draft(sample))
                except UselessRow as error:
                    work.losses.append((all_rows, error))
        except RowError as error:
            work.drafts, work.losses[earlier:] = [], [(list(rows), error)]
        reader.reading.skipped.clear()
        return work

    def _fitted(self, work: _Work, encoded: Iterator[tuple[Reply, ...]]) -> list[tuple[Sample, Fitted]]:
        kept = []
        for draft in work.drafts:
            sample = draft.sample
            try:
                kept += [(sample, fitted) for fitted in self._fitter.fit(sample, next(encoded))]
            except RowError as error:
                work.losses.append((_rows_of(sample), error))
                continue
            for candidate, reason in sample.left_out:
                cause = "a reply does not fit beside the best one" if reason == "too_long" else ""
                work.losses.append((candidate.rows or (sample.row,), UselessRow(reason, cause)))
        return kept

    def _account(self, work: _Work, kept: list[tuple[Sample, Fitted]]) -> None:
        tally, records = self._tally, {record.row: record for record in work.unit if record.row}
        used: set[int] = set()
        notes: set[tuple[int, str]] = set()
        for sample, fitted in kept:
            before = len(used)
            for candidate in fitted.candidates:
                used.update(candidate.rows or (sample.row,))
            self._columns.add(fitted, sample, len(used) - before)
            if sample.notes:
                notes.update((sample.row, note) for note in sample.notes)
        for row, note in sorted(notes):
            tally.note(note, records[row])
        for _ in range(work.ignored_messages if used else 0):
            tally.drop_part("ignored_role", records[min(used)])
        if not work.losses and len(used) == len(records):
            return

        causes: dict[int, RowError] = {}
        for rows, error in work.losses:
            if error.reason == "too_long" or isinstance(error, InvalidRow):
                tally.saw_failure(error, records[getattr(error, "row", None) or rows[0]])
            if used.issuperset(rows):
                tally.drop_part(error.reason, records[rows[-1]])
            causes |= dict.fromkeys(rows, error)
        for row in sorted(records.keys() - used):
            record, error = records[row], causes.get(row) or UselessRow("no_comparison")
            tally.drop(error.reason, record)
            if error.reason not in ASKED_FOR:
                entry = {"file": record.file, "line": record.line, "row": row, "reason": error.reason}
                self._skipped.append(json.dumps(entry | ({"cause": error.cause} if error.cause else {})) + "\n")


def _rows_of(sample: Sample) -> list[int]:
    return [sample.row, *(row for candidate in sample.candidates for row in candidate.rows)]

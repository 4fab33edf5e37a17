"""Turns a source's records into the samples that its task trains on."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from paddle_post.arguments import TASKS
from paddle_post.common.errors import InputError
from paddle_post.data import limits
from paddle_post.data.containers.json_text import record_value
from paddle_post.data.containers.records import Expected, Record
from paddle_post.data.conversation import InvalidRow, RowError, Sample, UselessRow
from paddle_post.data.formats.chosen_rejected import PROMPT_KEYS
from paddle_post.data.formats.comparisons import is_raw_webgpt, raw_webgpt_row
from paddle_post.data.formats.fields import Row, as_number, as_object, has, is_blank
from paddle_post.data.formats.filters import RowFilter
from paddle_post.data.formats.format import Format, Reading
from paddle_post.data.formats.mapping import MISSING, FieldMapping, add_field, look_up
from paddle_post.data.formats.registry import FORMATS, FormatDetector, named_format
from paddle_post.data.formats.shared_fields import CONTEXT_FIELDS, SHARED_FIELDS, apply_shared_fields
from paddle_post.data.formats.tools import settle_calls
from paddle_post.data.formats.unread import MEDIA, check_unread
from paddle_post.data.sources import Source

_FIELDS_REMEMBERED = 200
_SINGLE_FIELDS = (*PROMPT_KEYS, "chosen", "text")
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")


class SampleReader:
    def __init__(self, source: Source, split_by_column: bool) -> None:
        options = source.options
        self._source = source
        self.reading = Reading(source.example_kind, options)
        self.formats: Counter[str] = Counter()
        self._mapping = FieldMapping(options)
        self._kept_fields = {name.strip().lower() for name in options.kept_fields or ()}
        self._named = named_format(options.dataset_format)
        self._detector = FormatDetector(source.example_kind, self._mapping.targets)
        if self._named and not self._mapping.targets <= set(self._named.fields):
            raise InputError(f"dataset_format {self._named.name} does not read the field_ settings. Set it to auto.")
        conditions = dict(options.row_filter or {})
        if split_by_column and options.dataset_split:
            conditions["split"] = options.dataset_split.split("+")
        self._filter = RowFilter(conditions) if conditions else None
        self._setting_columns = {column.lower().partition(".")[0] for column in conditions}
        self._guards_split = not options.dataset_split and "split" not in self._setting_columns
        if options.dev_group_by:
            self._setting_columns.add(options.dev_group_by.strip().lower().partition(".")[0])
        self.has_filter = bool(conditions)

    def expected(self) -> Expected:
        fields = {name for format in FORMATS for name in format.fields}
        fields |= self._source.custom.columns if self._source.custom else set()
        options = self._source.options
        mapped = (options.field_human, options.field_messages, options.field_text, options.field_chosen)
        return Expected(
            frozenset(fields | SHARED_FIELDS | self._mapping.sources),
            is_raw_webgpt,
            frozenset((*_SINGLE_FIELDS, *(name.strip().lower() for name in mapped if name))),
            options.dataset_encoding,
            options.dataset_quoting,
            options.dataset_sheet,
        )

    def unseen_settings(self) -> list[str]:
        """Return the settings that name a column which no row has had so far."""
        columns = self._filter.unseen if self._filter else ()
        row_filter = self._source.options.row_filter or {}
        filters = [f"row_filter ({column})" if column in row_filter else "dataset_split (split)" for column in columns]
        return [*filters, *(f"{key} ({getattr(self._source.options, key)})" for key in self._mapping.unseen)]

    def row_of(self, record: Record, filtered: bool = True) -> Row:
        """Return the record's fields under the formats' names. Raises `UselessRow` if the filter excludes it."""
        return self._given_and_mapped(record_value(record), filtered)[1]

    def _given_and_mapped(self, value: Any, filtered: bool) -> tuple[Row, Row]:
        """Return the row twice: under its original names plus a custom format's, and under the formats' names."""
        if isinstance(value, RowError):
            raise value
        if isinstance(value, list):
            value = raw_webgpt_row(value) if is_raw_webgpt(value) else {"messages": value}
        row = as_object(value, "the row")
        given = value if isinstance(value, dict) else row
        if filtered and self._filter and not self._filter.keeps(row):
            raise UselessRow("filtered")
        if custom := self._source.custom:
            rewritten = custom.apply(given)
            row = as_object(rewritten, "the rewritten row")
            given = {name: item for name, item in given.items() if str(name).strip().lower() not in row} | rewritten
        if self._kept_fields:
            row = {key: item for key, item in row.items() if key in self._kept_fields}
        if ignored := self.reading.ignored_fields:
            row = {key: item for key, item in row.items() if key not in ignored}
        return given, self._mapping.apply(row)

    def dev_group_of(self, record: Record) -> str:
        """Return the row's dev_group_by value, ignoring letter case and whether a number is typed or text."""
        column = str(self._source.options.dev_group_by)
        given, _ = self._given_and_mapped(record_value(record), filtered=False)
        value = look_up(as_object(given, "the row"), column)
        if value is MISSING or is_blank(value):
            raise InvalidRow(f"the row has no value for {column!r}, which dev_group_by names. Give it one")
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().lower()

    def format_of(self, row: Row) -> Format:
        return self._named or self._detector.format_of(row)

    def samples(self, rows: dict[int, Row]) -> Sequence[Sample]:
        """Read the samples of one row, or of the rows of a group."""
        row = next(iter(rows.values()))
        format = self.format_of(row)
        self.formats[format.name] += len(rows)
        self._check_split(row, format)
        self.reading.inner_fields.clear()
        samples, read = format.samples(rows, self.reading), format.fields_of(row)
        if TASKS[self._source.task].reward_head and has(row, "margin"):
            read = (*read, "margin")
            for sample in samples:
                sample.margin = as_number(row["margin"], "'margin'")
        for sample in samples:
            sample.from_text = any(isinstance(row.get(key), str) for key in read)
            sample.from_messages = any(has(row, key) for key in read if key in _MESSAGE_FIELDS)
        self.complete(samples, row, read)
        return [shaped for sample in samples for shaped in _for_task(sample, self._source.task, format)]

    def _check_split(self, row: Row, format: Format) -> None:
        split = row.get("split") if format.has_split_column and self._guards_split else None
        if split and (str(split).strip().lower() == "train") == self._source.is_dev:
            raise UselessRow("other_split")

    def complete(self, samples: Sequence[Sample], row: Row, read: Collection[str]) -> None:
        """Apply the shared fields to the samples, and check the other fields that the format has not `read`."""
        row = self._with_inner_fields(row) if self.reading.inner_fields else row
        others = [key for key in row if key not in read and not is_blank(row[key])]
        is_mapped = bool(self._mapping.targets)
        for sample in samples:
            if others:
                unread = [key for key in others if key not in SHARED_FIELDS and key not in self._setting_columns]
                unused = {*unread, *apply_shared_fields(sample, row, read, self.reading, is_mapped)}
                if len(self.reading.unused_fields) < _FIELDS_REMEMBERED:
                    self.reading.unused_fields.update(unused)
                self._mapping.refuse_unused(unused if self.reading.trains else unused - {"label", "winner"})
                check_unread(sample, row, sorted(unused), self.reading, is_mapped)
            settle_calls(sample)

    def _with_inner_fields(self, row: Row) -> Row:
        """Copy a nested conversation object's tools, system message and media to the top level of the row."""
        row = dict(row)
        for key, value, parent in self.reading.inner_fields:
            if key in (*CONTEXT_FIELDS, *MEDIA) and key not in self.reading.ignored_fields:
                add_field(row, key, value, parent.strip("'"))
            elif not is_blank(value):
                self.reading.unused_fields.add(f"{key} (beside messages)")
        return row


def _for_task(sample: Sample, task: str, format: Format) -> list[Sample]:
    """Shape a sample for its task. SFT takes the best reply, KTO labelled replies, and the others whole lists."""
    candidates = sample.candidates
    if len(candidates) > limits.REPLIES:
        raise InvalidRow(f"the prompt has over {limits.REPLIES:,} replies. Split them over rows", "too_large")
    is_raw = sample.text is not None or sample.tokens is not None
    if not candidates and not is_raw:
        raise UselessRow("no_comparison")
    if TASKS[task].examples == "single":
        if sample.label is False:
            raise UselessRow("undesirable")
        if len(candidates) > 1:
            sample.notes.add("best_reply_only")
            sample.left_out += [(candidate, "not_best") for candidate in candidates[1:] if candidate.rows]
            del candidates[1:]
        sample.label = None
    elif TASKS[task].examples == "labelled" and len(candidates) > 1:
        best, *middle, worst = candidates
        if best.score == worst.score:
            raise UselessRow("tie")
        sample.left_out += [(candidate, "neither_best_nor_worst") for candidate in middle]
        undesirable = replace(sample, candidates=[worst], label=False, notes=set(sample.notes), left_out=[])
        return [replace(sample, candidates=[best], label=True), undesirable]
    elif TASKS[task].examples == "labelled":
        if sample.label is None and format.has_lists:
            raise UselessRow("no_comparison")
        if sample.label is None:
            raise InvalidRow("the row has no label. Give it 'label', or set field_label", "wrong_task")
    elif len(candidates) < 2:
        if format.has_lists:
            raise UselessRow("no_comparison")
        raise InvalidRow(
            f"the row ({format.name}) has a single reply, and {task} compares replies. Train on it with sft, or name "
            "the replies with field_chosen and field_rejected",
            "wrong_task",
        )
    return [sample]

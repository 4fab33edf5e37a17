"""One pass over a file: every row ends as an example in the store or as a counted drop."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_post.arguments.groups import DPODataArgument
from paddle_post.common.errors import InputError
from paddle_post.data.conversation import InvalidRow, UselessRow
from paddle_post.data.encoding import Draft, Encoded, Encoder, check_teaches
from paddle_post.data.example import Example
from paddle_post.data.fields import as_object
from paddle_post.data.formats import format_of, read_conversations, unused_fields
from paddle_post.data.length import example_length, truncate
from paddle_post.data.readers import Record
from paddle_post.data.report import Tally, drop_messages, length_advice, rows_text
from paddle_post.data.store import StoreWriter

# Enough to keep every core busy. The tokenizer needs some hundred bytes a token.
_BATCH_CHARACTERS = 1 << 20


class Builder:
    def __init__(self, path: Path, encoder: Encoder, data: DPODataArgument, writer: StoreWriter) -> None:
        self._path, self._encoder, self._data, self._writer = path, encoder, data, writer
        self._tally = Tally()
        self._first_invalid: tuple[str, InvalidRow] | None = None
        self._invalid_count = 0
        self._first_too_long = ""

    def build(self, records: Iterable[Record]) -> None:
        batch: list[tuple[Record, Draft]] = []
        characters = 0
        for record in records:
            self._tally.rows_read += 1
            try:
                draft = self._draft(record.value)
            except (InvalidRow, UselessRow) as error:
                self._drop(record, error)
                continue
            if self._first_invalid and not self._data.skip_invalid:
                continue  # reading on only to count the other invalid rows
            batch.append((record, draft))
            characters += sum(len(path.text) for reply in draft.replies for path in reply)
            if characters >= _BATCH_CHARACTERS:
                self._store(batch)
                batch, characters = [], 0
        self._store(batch)
        report = self._tally.report(self._writer.count_duplicates())
        self._raise_for(report)
        self._writer.finish(report)

    def _draft(self, value: Any) -> Draft:
        if isinstance(value, InvalidRow):
            raise value
        row = as_object(value, "the row")
        format = format_of(row, self._data.dataset_format)
        self._tally.formats[format.name] += 1
        self._tally.saw_unused(unused_fields(row, format))
        return self._encoder.draft(read_conversations(row, format))

    def _place(self, record: Record) -> str:
        return f"{self._path}, line {record.line}" + ("" if record.row == record.line else f" (row {record.row})")

    def _drop(self, record: Record, error: InvalidRow | UselessRow) -> None:
        self._tally.drop(error.reason, record.line)
        if isinstance(error, InvalidRow):
            self._invalid_count += 1
            self._first_invalid = self._first_invalid or (self._place(record), error)

    def _store(self, batch: list[tuple[Record, Draft]]) -> None:
        for (record, _), encoded in zip(batch, self._encoder.encode([draft for _, draft in batch]), strict=True):
            try:
                self._add(record, encoded)
            except (InvalidRow, UselessRow) as error:
                self._drop(record, error)

    def _add(self, record: Record, encoded: Encoded) -> None:
        data, replies, notes = self._data, encoded.replies, encoded.draft.notes
        check_teaches(replies)
        length = example_length(replies)
        self._tally.lengths.append(length)
        if length > data.max_seq_len:
            if data.long_samples != "truncate":
                self._first_too_long = self._first_too_long or f"{self._place(record)}: the example has {length} tokens"
                raise UselessRow("too_long")
            replies = truncate(encoded, self._encoder, data.max_seq_len, data.max_prompt_len)
            check_teaches(replies, "_after_cut")
            length, notes = example_length(replies), notes | {"truncated"}
        self._writer.add(Example(record.row, replies))
        self._tally.use(record.line, notes, length, sum(int(path.scored.sum()) for reply in replies for path in reply))

    def _raise_for(self, report: dict[str, Any]) -> None:
        invalid = ""
        if self._first_invalid:
            place, error = self._first_invalid
            invalid = f"{place}: {error}."
            if not self._data.skip_invalid:
                alike = self._tally.dropped[error.reason] - 1
                others = self._invalid_count - alike - 1
                raise InputError(
                    f"{invalid} Of {rows_text(report['rows_read'])}, {alike:,} more {'is' if alike == 1 else 'are'} "
                    f"like it{f', and {others:,} otherwise invalid' if others else ''}. "
                    "Set skip_invalid to true to count and skip such rows."
                )
        if self._first_too_long and self._data.long_samples == "error":
            raise InputError(
                f"{self._first_too_long}, and max_seq_len is {self._data.max_seq_len} "
                f"({rows_text(report['dropped']['too_long'])} too long in all). {length_advice(report)}. "
                "Raise max_seq_len, or set long_samples to drop or truncate."
            )
        if not report["rows_read"]:
            raise InputError(f"{self._path} has no rows. Give a file with one JSON object a line, or a JSON array.")
        if not report["rows_used"]:
            parts = [f"{self._path} has no usable row.", *drop_messages(report)]
            if report["lengths"] and "too_long" not in report["dropped"]:
                parts.append(f"{length_advice(report)}.")
            raise InputError(" ".join([*parts, invalid]).strip())

"""The questions that `generate` reads from a file: a line of text each, or rows, which are read as in training."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle_post.arguments import DataArgument
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.containers.json_text import parse_row
from paddle_post.data.containers.reader import RecordReader, check_encoding
from paddle_post.data.containers.records import Record
from paddle_post.data.conversation import (
    NO_CONTEXT,
    InvalidRow,
    Message,
    RowError,
    Sample,
    TemplateInputs,
    Turns,
    fork_of,
    single,
)
from paddle_post.data.formats.fields import Row, as_texts, first_key, is_blank
from paddle_post.data.formats.format import Format
from paddle_post.data.formats.hh_rlhf import awaits_reply, transcript_turns
from paddle_post.data.formats.instructions import ALPACA
from paddle_post.data.formats.paddlenlp import PADDLENLP
from paddle_post.data.formats.raw import PRETOKENIZED, TEXT
from paddle_post.data.formats.samples import SampleReader
from paddle_post.data.formats.turns import as_turns
from paddle_post.data.report import FILE_NOTES
from paddle_post.data.sources import Source
from paddle_post.data.store.batches import units_of

_PROMPT_KEYS = ("prompt", "question", "instruction", "input", "query", "src")  # of a row that has no reply


class Question(NamedTuple):
    turns: Turns
    where: str  # for messages
    row: int
    context: TemplateInputs = NO_CONTEXT


def read_questions(path: Path, is_raw: bool = False, options: DataArgument | None = None) -> list[Question]:
    """`options` has the keys that map rows."""
    if not path.is_file():
        raise InputError(f"--prompts: there is no file {path}. Paths are relative to {Path.cwd()}.")
    options = options or DataArgument()
    questions = list(_lines(path, options) if path.suffix.lower() == ".txt" else _rows(path, is_raw, options))
    if not questions:
        raise InputError(f"--prompts: {path} holds no prompt. Give one a line.")
    return questions


def _lines(path: Path, options: DataArgument) -> Iterator[Question]:
    for key, value in vars(options).items():
        if key != "dataset_encoding" and value != getattr(DataArgument, key):
            raise InputError(f"--{key} is for rows, and {path} has a prompt a line. Remove it, or rename the file.")
    check_encoding(options.dataset_encoding)
    try:
        lines = path.read_text(encoding=options.dataset_encoding or "utf-8").removeprefix("\ufeff").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--prompts: cannot read {path} ({error}). Give a UTF-8 text file, or name its --dataset_encoding."
        ) from None
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Question((Message("user", line),), f"{path}, line {number}", number)


def _rows(path: Path, is_raw: bool, options: DataArgument) -> Iterator[Question]:
    # Formats are found as for DPO, which prefers a row's text to its tokens. Trees are read as for SFT, ranked or not.
    reader = SampleReader(Source(str(path), "--prompts", "dpo", options), False)
    reader.reading.example_kind, reader.reading.trains = "single", False
    promptless = 0
    for unit, _ in units_of(_records(path, reader), reader):
        lines = {record.row: f"{path}, line {record.line}" for record in unit}
        try:
            samples = _samples({record.row: _row(record, reader) for record in unit}, reader, is_raw)
            promptless += 0 if samples else len(unit)
            for sample in samples:
                row = sample.row or unit[0].row
                yield Question(_prompt(sample), lines[row], row, sample.context)
        except RowError as error:
            hint = " For a prompt a line, name the file .txt." if error.reason == "invalid_json" else ""
            raise InputError(f"{lines[getattr(error, 'row', None) or unit[0].row]}: {error}.{hint}") from None
    if unseen := reader.unseen_settings():
        raise InputError(f"--prompts: no row of {path} has the field that {unseen[0]} names. Correct it, or remove it.")
    if promptless:
        logger.warning("%s: %d rows are left out, as their threads have no usable reply.", path, promptless)
    if unused := sorted(reader.reading.unused_fields):
        logger.info("%s: not part of the prompts: %s.", path, ", ".join(key[:40] for key in unused[:12]))


def _records(path: Path, reader: SampleReader) -> Iterator[tuple[Record, int]]:
    for record, size in RecordReader([path], reader.expected()):
        if record.row:
            yield record, size
        elif record.value.is_note:
            logger.warning("%s, line %d: %s.", path, record.line, FILE_NOTES[record.value.reason])


def _row(record: Record, reader: SampleReader) -> Row:
    value: Any = parse_row(record.value) if record.is_json else record.value
    row = reader.row_of(record._replace(value={"prompt": value} if isinstance(value, str) else value, is_json=False))
    return {key: item for key, item in row.items() if item is not None}


def _samples(rows: dict[int, Row], reader: SampleReader, is_raw: bool) -> Sequence[Sample]:
    """Of one row, or of the rows of a group. Unlike training, it has no use for labels, ties and splits."""
    row, reading = next(iter(rows.values())), reader.reading
    if format := _format_of(row, reader):
        if format.read:
            samples = [format.read(_with_reply(row, format), reading)]
        else:
            assert format.read_rows
            samples = [sample for sample in format.read_rows(rows, reading) if sample.candidates]
        read = format.fields_read(row) if format.fields_read else format.fields
    else:
        key = first_key(row, _PROMPT_KEYS)
        is_transcript = awaits_reply(row[key]) and not is_raw
        samples = [
            single(transcript_turns(row[key]) if is_transcript else as_turns(row[key], repr(key), "user", reading))
        ]
        read = (key,)
    reader.complete(samples, row, read)
    return samples


def _format_of(row: Row, reader: SampleReader) -> Format | None:
    """None for a prompt that stands alone in one field."""
    try:
        if (format := reader.format_of(row)) not in (TEXT, PRETOKENIZED):
            return format
    except InvalidRow as error:
        if error.reason != "unknown_format":
            raise
    key = first_key(row, _PROMPT_KEYS)
    if is_blank(row.get(key)):
        raise InvalidRow(
            f"the row has no prompt. Give it one of messages, {', '.join(_PROMPT_KEYS)}, or name its field with "
            "--field_human or --field_messages"
        )
    return {"instruction": ALPACA, "src": PADDLENLP}.get(key)


def _with_reply(row: Row, format: Format) -> Row:
    """These two build a prompt from several fields, but only read a row that has a reply."""
    if format is ALPACA:
        return {"output": ""} | row
    if format is PADDLENLP and not row.keys() & {"response", "sort"}:
        answers = [] if is_blank(row.get("tgt")) else as_texts(row["tgt"], "'tgt'")
        if len(answers) < len(as_texts(row["src"], "'src'")):
            return row | {"response": ["-"], "sort": [1]}
    return row


def _prompt(sample: Sample) -> Turns:
    """What the replies share, so that a file of training rows can be answered anew."""
    conversations = [candidate.turns for candidate in sample.candidates]
    turns = conversations[0][: fork_of(conversations)] if len(conversations) > 1 else conversations[0]
    while turns and turns[-1].role == "assistant":
        turns = turns[:-1]
    if not any(turn.role == "user" for turn in turns):
        raise InvalidRow("the prompt has no user turn. Add one")
    return turns

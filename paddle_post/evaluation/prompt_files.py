"""The questions that `generate` reads from a file: a line of text each, or rows, which are read as in training."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paddle_post.arguments import DataArgument
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.containers.reader import RecordReader, is_named_text
from paddle_post.data.containers.records import Record
from paddle_post.data.conversation import NO_CONTEXT, RowError, TemplateInputs, Turns
from paddle_post.data.formats.prompts import PromptReader
from paddle_post.data.report import FILE_NOTES
from paddle_post.data.sources import Source
from paddle_post.data.store.batches import units_of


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
    for key, value in vars(options).items() if is_named_text(path) else ():
        if key != "dataset_encoding" and value != getattr(DataArgument, key):
            raise InputError(f"--{key} is for rows, and {path} has a prompt a line. Remove it, or rename the file.")
    if not (questions := list(_questions(path, is_raw, options))):
        raise InputError(f"--prompts: {path} holds no prompt. Give one a line.")
    return questions


def _questions(path: Path, is_raw: bool, options: DataArgument) -> Iterator[Question]:
    # Formats are found as for DPO, which prefers a row's text to its tokens.
    reader = PromptReader(Source(str(path), "--prompts", "dpo", options), False, keeps_transcripts=is_raw)
    promptless = 0
    for unit, _ in units_of(_records(path, reader), reader):
        lines = {record.row: record.line for record in unit}
        try:
            samples = reader.prompts({record.row: reader.row_of(record) for record in unit})
        except RowError as error:
            hint = " For a prompt a line, name the file .txt." if error.reason == "invalid_json" else ""
            line = lines[getattr(error, "row", None) or unit[0].row]
            raise InputError(f"{path}, line {line}: {error}.{hint}") from None
        promptless += 0 if samples else len(unit)
        for sample in samples:
            line = lines[sample.row]
            row = line if is_named_text(path) else sample.row
            yield Question(sample.candidates[0].turns, f"{path}, line {line}", row, sample.context)
    if unseen := reader.unseen_settings():
        raise InputError(f"--prompts: no row of {path} has the field that {unseen[0]} names. Correct it, or remove it.")
    if promptless:
        logger.warning("%s: %d rows are left out, as their threads have no usable reply.", path, promptless)
    if unused := sorted(reader.reading.unused_fields):
        logger.info("%s: not part of the prompts: %s.", path, ", ".join(key[:40] for key in unused[:12]))


def _records(path: Path, reader: PromptReader) -> Iterator[tuple[Record, int]]:
    for record, size in RecordReader([path], reader.expected()):
        if record.row:
            yield record, size
        elif record.value.is_note:
            logger.warning("%s, line %d: %s.", path, record.line, FILE_NOTES[record.value.reason])

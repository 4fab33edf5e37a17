"""Reads the prompts of `generate` and `compare` from a file, either one per line or as rows of training data."""

from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from paddle_post.arguments import DataArgument
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data.containers.locate import locate
from paddle_post.data.containers.reader import RecordReader, is_named_text
from paddle_post.data.containers.records import Record, is_hidden
from paddle_post.data.conversation import NO_CONTEXT, RowError, TemplateInputs, Turns
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.prompts import PromptReader
from paddle_post.data.offered_tools import OfferedTools
from paddle_post.data.report import FILE_NOTES, REASONS, rows_text
from paddle_post.data.sources import Source
from paddle_post.data.store.batches import units_of
from paddle_post.data.tokens.prompts import prompt_row


class Question(NamedTuple):
    turns: Turns
    where: str  # its file and line, for error messages
    row: int
    context: TemplateInputs = NO_CONTEXT
    prompt: PromptRow | None = None  # set only if rewards need it


def read_questions(
    path: Path,
    is_raw: bool = False,
    options: DataArgument | None = None,
    for_rewards: bool = False,
    tools: OfferedTools | None = None,
) -> list[Question]:
    """Reads a file of prompts. `options` has the keys that say how its rows are read."""
    if not path.is_file():
        raise InputError(f"--prompts: there is no file {path}. Paths are relative to {Path.cwd()}.")
    options = options or DataArgument()
    for key, value in vars(options).items() if is_named_text(path) else ():
        if key != "dataset_encoding" and value != getattr(type(options), key):
            raise InputError(f"--{key} is for rows, and {path} has a prompt a line. Remove it, or rename the file.")
    # Formats are found as for DPO, which prefers a row's text to its tokens.
    reader = PromptReader(Source(str(path), "--prompts", "dpo", options, tools=tools), False, keeps_transcripts=is_raw)
    questions = [
        question._replace(row=line) if is_named_text(path) else question
        for question, line in _questions([path], reader, for_rewards)
    ]
    if unseen := reader.unseen_settings():
        raise InputError(f"--prompts: no row of {path} has the field that {unseen[0]} names. Correct it, or remove it.")
    if unused := sorted(reader.reading.unused_fields):
        logger.info("%s: not part of the prompts: %s.", path, ", ".join(key[:40] for key in unused[:12]))
    if not questions:
        raise InputError(f"--prompts: {path} holds no prompt. Give one a line.")
    return questions


def questions_of_rows(source: Source, rows: Set[int]) -> list[Question]:
    """The questions in some rows of a run's data source, with the columns that rewards need."""
    files, split_by_column = locate(source)
    return [question for question, _ in _questions(files, PromptReader(source, split_by_column), True, rows)]


def _questions(
    files: Sequence[Path], reader: PromptReader, for_rewards: bool, wanted: Set[int] | None = None
) -> Iterator[tuple[Question, int]]:
    """Yields each question with its line number."""
    promptless = 0
    for unit, _ in units_of(_records(files, reader), reader):
        records = {record.row: record for record in unit}
        if wanted is not None and wanted.isdisjoint(records):
            continue
        try:
            samples = reader.prompts({row: reader.row_of(record) for row, record in records.items()}, for_rewards)
        except RowError as error:
            hint = " For a prompt a line, name the file .txt." if error.reason == "invalid_json" else ""
            record = records[getattr(error, "row", None) or unit[0].row]
            raise InputError(f"{files[record.file]}, line {record.line}: {error}.{hint}") from None
        promptless += 0 if samples else len(unit)
        for sample in samples:
            record = records[sample.row]
            prompt = prompt_row(sample)._replace(answer_field=reader.field_answer) if for_rewards else None
            where = f"{files[record.file]}, line {record.line}"
            yield Question(sample.candidates[0].turns, where, sample.row, sample.context, prompt), record.line
    if promptless:
        logger.warning("%s: %d rows are left out, as their threads have no usable reply.", files[0], promptless)


def _records(files: Sequence[Path], reader: PromptReader) -> Iterator[tuple[Record, int]]:
    hidden = 0
    for record, size in RecordReader(list(files), reader.expected()):
        if is_hidden(record):
            hidden += 1
        elif record.row:
            yield record, size
        elif record.value.is_note:
            logger.warning("%s, line %d: %s.", files[record.file], record.line, FILE_NOTES[record.value.reason])
    if hidden:
        logger.warning("%s: left out %s: %s.", files[0], rows_text(hidden), REASONS["hidden_row"])

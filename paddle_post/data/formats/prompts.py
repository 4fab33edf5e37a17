"""Reads rows as prompts that await a reply: either a lone prompt, or the prompt of a row in any other format."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from paddle_post.arguments import DataArgument
from paddle_post.data.containers.json_text import record_value
from paddle_post.data.containers.records import Expected, Record, Struct
from paddle_post.data.conversation import (
    Candidate,
    InvalidRow,
    Message,
    RowColumns,
    Sample,
    TemplateInputs,
    Turns,
    as_context,
    fork_of,
    single,
)
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.fields import Row, as_object, as_text, as_texts, first_key, is_blank, truth_of, unpacked
from paddle_post.data.formats.format import Format, Reading
from paddle_post.data.formats.hh_rlhf import awaits_reply, transcript_turns
from paddle_post.data.formats.instructions import ALPACA
from paddle_post.data.formats.mapping import MISSING, found_at, look_up
from paddle_post.data.formats.paddlenlp import PADDLENLP
from paddle_post.data.formats.prompt_turns import DueTurn, earlier_turns, expected_calls
from paddle_post.data.formats.raw import PRETOKENIZED, TEXT
from paddle_post.data.formats.samples import SampleReader
from paddle_post.data.formats.shared_fields import LABEL_KEYS
from paddle_post.data.formats.turns import as_messages, as_turns
from paddle_post.data.sources import Source

_ALONE_KEYS = ("prompt", "question", "problem", "instruction", "input", "query", "src")  # for a row that has no reply
_PROMPT_KEYS = ("prompt", "messages", "conversations", "conversation", *_ALONE_KEYS[1:])
_ANSWER_KEYS = ("answer", "solution", "ground_truth", "target", "reward_model.ground_truth")
_REPLY_KEYS = ("completion", "response", "output")
# Reward functions get these from the sampler.
_RESERVED_COLUMNS = ("prompt", "prompts", "completion", "completions", "completion_ids")


class _MappedRow(dict[str, Any]):
    given: Row  # the row under its original field names


class PromptReader(SampleReader):
    def __init__(self, source: Source, split_by_column: bool, keeps_transcripts: bool = False) -> None:
        super().__init__(source, split_by_column)
        # Trees are read as for SFT, ranked or not. Labels and ties are ignored.
        self.reading.example_kind, self.reading.trains = "single", False
        self._keeps_transcripts = keeps_transcripts
        self.field_answer: str | None = getattr(source.options, "field_answer", None)

    def expected(self) -> Expected:
        expected = super().expected()
        fields = {*_ALONE_KEYS, *_ANSWER_KEYS, (self.field_answer or "answer").strip().lower()}
        # A custom format's function gets a table's columns in lower case, whatever the task.
        return expected._replace(
            fields=expected.fields | fields, has_text_lines=True, keeps_case=not self._source.custom
        )

    def row_of(self, record: Record, filtered: bool = True) -> Row:
        value = record_value(record)
        given, row = self._given_and_mapped({"prompt": value} if isinstance(value, str) else value, filtered)
        mapped = _MappedRow((key, item) for key, item in row.items() if item is not None)
        if (tools := self._source.tools) and tools.has_environments:
            # As in TRL, an environment may write the prompt, from a column that would otherwise be taken for it.
            taken = {*tools.read_by_reset(mapped)} & {*_ALONE_KEYS[1:]}
            if all(is_blank(mapped.get(key)) for key in _PROMPT_KEYS if key not in taken):
                mapped = _MappedRow(pair for pair in mapped.items() if pair[0] not in taken)
                mapped["prompt"] = [{"role": "user", "content": ""}]
        mapped.given = given
        return mapped

    def samples(self, rows: dict[int, Row]) -> Sequence[Sample]:
        row = next(iter(rows.values()))
        format = self._format_or_none(row)
        self.formats[format.name if format else "prompt"] += len(rows)
        if format:
            self._check_split(row, format)
        return self._with_columns(rows, format)

    def _with_columns(self, rows: dict[int, Row], format: Format | None) -> Sequence[Sample]:
        row = next(iter(rows.values()))
        samples, read = self._read(rows, format)
        prompts = self._asked(samples, rows, format, read, self.reading.options.prompt_turns)
        self.reading.unused_fields.difference_update(row)  # the rewards get them
        return prompts

    def prompts(self, rows: dict[int, Row], with_columns: bool = False) -> Sequence[Sample]:
        """Read the prompts of a row or a group, ignoring any split column. Each sample's one candidate is a prompt.

        Without columns nothing can judge a call, so by default a conversation gives one prompt.
        """
        format = self._format_or_none(next(iter(rows.values())))
        if with_columns:
            return self._with_columns(rows, format)
        samples, read = self._read(rows, format)
        return self._asked(samples, rows, format, read, self.reading.options.prompt_turns or "last", False)

    def _asked(
        self,
        samples: Sequence[Sample],
        rows: dict[int, Row],
        format: Format | None,
        read: Collection[str],
        setting: str | None,
        with_columns: bool = True,
    ) -> list[Sample]:
        """Turn each sample into its prompts, in the order of the conversation."""
        prompts, seen = [], set[str]()
        for sample in samples:
            row, best, is_list = rows[sample.row], sample.candidates[0].turns, len(sample.candidates) > 1
            last = len(_keep_prompt(sample, self._begun_reply(row, read)))
            is_undesirable = sample.label is False or truth_of(row.get(first_key(row, LABEL_KEYS))) is False
            # The history that leads up to ranked replies, or to none, is given as a prompt and not as an example.
            is_split = setting == "all" or not (is_list or is_undesirable or last == len(best))
            earlier = earlier_turns(best, last, setting, bool(self._source.tools)) if is_split else []
            for due in (*earlier, DueTurn(last, len(best) - 1)):
                if due.place < last:
                    if (history := repr(best[: due.place])) in seen:  # the threads of a tree share their start
                        continue
                    seen.add(history)
                candidate = sample.candidates[0]._replace(turns=best[: due.place])
                prompt = replace(sample, candidates=[candidate], notes=set(sample.notes), label=None)
                if with_columns:
                    replied = best if format and not is_undesirable else best[:last]
                    prompt.columns = self._columns(row, _prompt_key(row, read), prompt, replied, due, is_undesirable)
                prompts.append(prompt)
        return prompts

    def _columns(
        self, row: Row, key: str, prompt: Sample, whole: Turns, due: DueTurn, is_undesirable: bool
    ) -> RowColumns:
        """`whole` is the conversation, as far as it is an example. The row's answer belongs to its last turn."""
        assert isinstance(row, _MappedRow)
        if due.answer_place is None or due.answer_place < len(whole) - 1:
            answer = None if due.answer_place is None else whole[due.answer_place].content or None
        else:
            reply = whole[-1].content if due.place < len(whole) else row.get(first_key(row, _REPLY_KEYS))
            answer = self._answer(row.given, None if is_undesirable else reply)
        is_text = _is_text(row.get(key), prompt.candidates[0].turns)
        calls = expected_calls(whole, due.place, bool(prompt.context.tools))
        return RowColumns(self._other_columns(row.given, key), answer, is_text, calls)

    def _begun_reply(self, row: Row, read: Collection[str]) -> Message | None:
        """Return the assistant turn that ends the prompt field, if any. One that ends `messages` is a reply instead."""
        key = _prompt_key(row, read)
        if key not in _ALONE_KEYS or isinstance(unpacked(row[key]), str):
            return None
        with suppress(InvalidRow):  # some formats have lists of texts there
            turns = as_turns(row[key], repr(key), "user", Reading("single", self.reading.options, trains=False))
            return turns[-1] if turns and turns[-1].role == "assistant" else None
        return None

    def _read(self, rows: dict[int, Row], format: Format | None) -> tuple[list[Sample], Collection[str]]:
        """Return the samples, and the fields that were read to make them."""
        (number, row), reading = next(iter(rows.items())), self.reading
        reading.inner_fields.clear()
        if format is None:
            key = first_key(row, (*_ALONE_KEYS, *_PROMPT_KEYS))
            is_transcript = awaits_reply(row[key]) and not self._keeps_transcripts
            turns = transcript_turns(row[key])[:-1] if is_transcript else as_turns(row[key], repr(key), "user", reading)
            samples, read = [single(turns)], tuple[str, ...]((key,))
            samples[0].row = number
        else:
            samples, read = format.samples(rows | {number: _with_reply(row, format)}, reading), format.fields_of(row)
        if not all(sample.candidates for sample in samples):  # a list without a reply
            return self._read({number: row}, None)
        self.complete(samples, row, read)
        return samples, read

    def _format_or_none(self, row: Row) -> Format | None:
        """Return the row's format, or None for a prompt that stands alone in one field."""
        try:
            if (format := self.format_of(row)) not in (TEXT, PRETOKENIZED):
                return format
        except InvalidRow as error:
            if error.reason != "unknown_format":
                raise
        key = first_key(row, _ALONE_KEYS)
        if is_blank(row.get(key)):
            raise InvalidRow(
                f"the row has no prompt. Give it one of messages, {', '.join(_ALONE_KEYS)}, or name its field with "
                "field_human or field_messages"
            )
        return {"instruction": ALPACA, "src": PADDLENLP}.get(key)

    def _answer(self, given: Row, reply: Any) -> str | None:
        row = as_object(given, "the row")
        if self.field_answer:
            values = [found_at(row, self.field_answer, "field_answer")]
        else:
            values = [*(look_up(row, key) for key in _ANSWER_KEYS if key not in self.reading.ignored_fields), reply]
        value = next((value for value in values if value is not MISSING and not is_blank(value)), None)
        if value is None:
            return None
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # one blank cell turns a column's integers into floats
        if isinstance(value, bool | list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return as_text(value if isinstance(value, str | float) else str(value), "the answer")

    def _other_columns(self, given: Row, prompt_key: str) -> Row:
        options = self.reading.options
        mapped = {"prompt": options.field_human, "messages": options.field_messages}.get(prompt_key)
        prompt_column = (mapped or prompt_key).strip().lower()
        columns = {
            str(name): value
            for name, value in (given.stored if isinstance(given, Struct) else given).items()
            if name not in _RESERVED_COLUMNS and str(name).strip().lower() != prompt_column
        }
        return Struct.of(columns) if isinstance(given, Struct) else columns


def reader_for(source: Source, split_by_column: bool) -> SampleReader:
    return (PromptReader if source.has_prompts else SampleReader)(source, split_by_column)


def conversation_of(row: PromptRow) -> tuple[Turns, TemplateInputs]:
    """Rebuild the turns, tools and variables that the template was given for this prompt."""
    request = row.request or {"prompt": row.prompt}
    context = TemplateInputs(request.get("tools"), request.get("chat_template_kwargs"))
    if isinstance(request["prompt"], str):
        return (Message("user", request["prompt"]),), context
    return as_context(turns_of(request["prompt"])), context


def turns_of(messages: list[dict[str, Any]]) -> Turns:
    """Read messages that `message_fields` wrote."""
    return as_messages(messages, "the prompt", Reading("single", DataArgument(), trains=False))


def _prompt_key(row: Row, read: Collection[str]) -> str:
    return first_key(row, tuple(key for key in _PROMPT_KEYS if key in read))


def _with_reply(row: Row, format: Format) -> Row:
    """Add an empty reply for the two formats that build a prompt from several fields but require a reply."""
    if format is ALPACA:
        return {"output": ""} | row
    if format is PADDLENLP and not row.keys() & {"response", "sort"}:
        answers = [] if is_blank(row.get("tgt")) else as_texts(row["tgt"], "'tgt'")
        if len(answers) < len(as_texts(row["src"], "'src'")):
            return row | {"response": [""], "sort": [1]}
    return row


def _keep_prompt(sample: Sample, begun: Message | None) -> Turns:
    """Reduce the sample to the turns that its replies share, so that training rows can serve as prompts."""
    conversations = [candidate.turns for candidate in sample.candidates]
    turns = conversations[0][: fork_of(conversations)] if len(conversations) > 1 else conversations[0]
    while turns and turns[-1].role == "assistant" and not (begun and turns[-1].content == begun.content):
        turns = turns[:-1]
    if not any(turn.role == "user" for turn in turns):
        raise InvalidRow("the prompt has no user turn. Add one")
    rows = dict.fromkeys(row for candidate in sample.candidates for row in candidate.rows)
    sample.candidates = [Candidate(turns, rows=tuple(rows))]
    return turns


def _is_text(field: Any, turns: Turns) -> bool:
    """Return whether the prompt's field is the question itself, and not serialized messages or a transcript."""
    return isinstance(field, str) and turns[-1].role == "user" and field.strip() in turns[-1].content

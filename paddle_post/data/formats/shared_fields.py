"""The fields that a row of any format may have."""

from collections.abc import Collection
from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Sample, TemplateInputs, Turns
from paddle_post.data.formats.fields import (
    Row,
    as_json,
    as_texts,
    as_truth,
    first_key,
    is_blank,
    optional_text,
    truth_of,
    unpacked,
)
from paddle_post.data.formats.format import Reading
from paddle_post.data.formats.masks import with_turn_masks
from paddle_post.data.formats.tools import as_tools
from paddle_post.data.formats.turns import alternating, as_messages

_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_HISTORY_KEYS = ("history", "chat_history", "conversation_history")
_TOOL_KEYS = ("tools", "functions")
LABEL_KEYS = ("label", "kto_tag")
CONTEXT_FIELDS = (*_SYSTEM_KEYS, *_HISTORY_KEYS, *_TOOL_KEYS, "chat_template_kwargs")
SHARED_FIELDS = frozenset((*CONTEXT_FIELDS, *LABEL_KEYS, "reasoning_content"))


def apply_shared_fields(sample: Sample, row: Row, read: Collection[str], reading: Reading, is_mapped: bool) -> set[str]:
    """Apply the shared fields that the format has not `read`, and return those that this sample cannot use."""
    present = {key: row[key] for key in SHARED_FIELDS.intersection(row) if key not in read and not is_blank(row[key])}
    if not sample.candidates or not present:
        # A row whose replies were all left out is dropped as a whole, which says nothing about its fields.
        return set() if sample.text is None and sample.tokens is None else set(present)
    if key := first_key(present, _HISTORY_KEYS):
        history = _as_history(row[key], key, reading)
        sample.candidates = [one._replace(turns=_with_history(history, key, one.turns)) for one in sample.candidates]
    for key in _SYSTEM_KEYS:
        if system := optional_text(present, key):
            sample.candidates = [one._replace(turns=_with_system(system, key, one.turns)) for one in sample.candidates]
    if reading.trains and (reasoning := optional_text(present, "reasoning_content")):
        _add_reasoning(sample, reasoning)
    tools, variables = sample.context
    if key := first_key(present, _TOOL_KEYS):
        tools = as_tools(row[key], repr(key)) or tools
    if "chat_template_kwargs" in present:
        variables = {**(variables or {}), **_as_variables(row["chat_template_kwargs"])} or None
    sample.context = TemplateInputs(tools, variables)
    key = first_key(present, LABEL_KEYS)
    return {key} if key and not (reading.trains and _apply_label(sample, row, key, reading, is_mapped)) else set()


def _as_history(value: Any, key: str, reading: Reading) -> Turns:
    """Read a history, which is a list of messages or of question and answer pairs."""
    items = unpacked(value)
    if not isinstance(items, list):
        raise InvalidRow(f"the field {key!r} is not a list of earlier turns. Make it one, or name it in ignored_fields")
    if any(isinstance(item, dict) for item in items):
        return as_messages(items, repr(key), reading)
    texts: list[str] = []
    for item in items:
        if len(exchange := as_texts(item, f"an item of {key!r}")) != 2:
            raise InvalidRow(f"an item of {key!r} is not a pair. Give a question and its answer")
        texts += exchange
    return alternating(texts)


def _with_history(history: Turns, key: str, turns: Turns) -> Turns:
    """Insert the history after the system message, unless the conversation already has these turns."""
    if history and history[0].role == "system":
        history, turns = history[1:], _with_system(history[0].content, key, turns)
    start = int(bool(turns) and turns[0].role == "system")
    end = start + len(history)
    is_there = len(turns) > end and [turn[:2] for turn in turns[start:end]] == [turn[:2] for turn in history]
    return turns if is_there else (*turns[:start], *history, *turns[start:])


def _with_system(text: str, key: str, turns: Turns) -> Turns:
    if not turns or turns[0].role != "system":
        return (Message("system", text), *turns)
    if not turns[0].content.strip():
        return (Message("system", text), *turns[1:])
    if turns[0].content.strip() != text.strip():
        raise InvalidRow(f"{key!r} differs from the conversation's system message. Keep one of them")
    return turns


def _as_variables(value: Any) -> Row:
    given = unpacked(value)
    if not isinstance(given, dict) or given.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise InvalidRow("'chat_template_kwargs' is not an object of the template's variables. Make it one")
    return {name: item for name, item in as_json(given, "'chat_template_kwargs'").items() if item is not None}


def _add_reasoning(sample: Sample, reasoning: str) -> None:
    first, *others = sample.candidates
    if others or not first.turns or first.turns[-1].role != "assistant" or first.turns[-1].reasoning:
        raise InvalidRow("the row's reasoning belongs to no single reply. Put it in the assistant's message")
    sample.candidates = [first._replace(turns=(*first.turns[:-1], first.turns[-1]._replace(reasoning=reasoning)))]


def _apply_label(sample: Sample, row: Row, key: str, reading: Reading, is_mapped: bool) -> bool:
    """Apply a label, and return whether it was used.

    A boolean says whether the reply is desirable. A list, as in ERNIE's files, masks the assistant's turns.
    """
    value, (first, *others) = unpacked(row[key]), sample.candidates
    if isinstance(value, list) and all(isinstance(item, float) or truth_of(item) is not None for item in value):
        if others and reading.example_kind != "single":
            return False
        turns = with_turn_masks(first.turns, value, key)
        if turns is None and truth_of(row.get("is_system")):  # its system turn has a placeholder
            turns = with_turn_masks(first.turns, value[1:], key)
        if turns is not None:
            sample.candidates = [first._replace(turns=turns), *others]
        elif not others:
            raise InvalidRow(f"{key!r} has {len(value)} items. Give a 0 or 1 for each assistant turn")
        return turns is not None
    is_asked_for = reading.example_kind == "labelled" or reading.options.field_label
    if others or (not is_asked_for and (is_mapped or truth_of(value) is None)):
        return False
    sample.label = as_truth(value, repr(reading.options.field_label or key))
    return True

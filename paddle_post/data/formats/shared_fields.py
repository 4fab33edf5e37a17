"""The fields that a row of any format may have, and those that no format reads."""

from paddle_post.data.conversation import Context, InvalidRow, Message, Sample, Turns
from paddle_post.data.formats.fields import (
    Row,
    as_json,
    as_truth,
    first_key,
    from_cell,
    is_blank,
    optional_text,
    truth_of,
    unpacked,
    unsupported,
)
from paddle_post.data.formats.format import Reading
from paddle_post.data.formats.turns import as_tools

_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "functions")
_LABEL_KEYS = ("label", "kto_tag")
SHARED_FIELDS = frozenset((*_SYSTEM_KEYS, *_TOOL_KEYS, *_LABEL_KEYS, "chat_template_kwargs", "reasoning_content"))

# Other trainers put these into the prompt or the loss. Any other field is taken for metadata, and reported.
_MEDIA_FIELDS = frozenset(("image", "images", "video", "videos", "audio", "audios"))
_MEANINGFUL_FIELDS = _MEDIA_FIELDS | {
    *("tool_calls", "documents", "conversations", "messages", "history", "instruction", "input", "context"),
    *("weight", "margin"),
}


def apply_shared_fields(sample: Sample, row: Row, reading: Reading, is_mapped: bool) -> None:
    present = [key for key in SHARED_FIELDS.intersection(row) if not is_blank(row[key])]
    if not sample.candidates:
        reading.unused_fields.update(present)
        return
    for key in _SYSTEM_KEYS:
        if system := optional_text(row, key):
            sample.candidates = [one._replace(turns=_with_system(system, key, one.turns)) for one in sample.candidates]
    if reasoning := optional_text(row, "reasoning_content"):
        _add_reasoning(sample, reasoning)
    tools, variables = sample.context
    if (key := first_key(row, _TOOL_KEYS)) in present:
        tools = as_tools(row[key], repr(key)) or tools
    if "chat_template_kwargs" in present:
        given = unpacked(row["chat_template_kwargs"])
        if not isinstance(given, dict) or given.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise InvalidRow("'chat_template_kwargs' is not an object of the template's own variables. Make it one")
        variables = {**(variables or {}), **as_json(given, "'chat_template_kwargs'")} or None
    sample.context = Context(tools, variables)
    if (key := first_key(row, _LABEL_KEYS)) in present:
        _apply_label(sample, from_cell(row[key]), key, reading, is_mapped)


def _with_system(text: str, key: str, turns: Turns) -> Turns:
    if not turns or turns[0].role != "system":
        return (Message("system", text), *turns)
    if not turns[0].content.strip():
        return (Message("system", text), *turns[1:])
    if turns[0].content.strip() != text.strip():
        raise InvalidRow(f"{key!r} differs from the conversation's own system message. Keep one of them")
    return turns


def _add_reasoning(sample: Sample, reasoning: str) -> None:
    first, *others = sample.candidates
    if others or not first.turns or first.turns[-1].role != "assistant" or first.turns[-1].reasoning:
        raise InvalidRow("the row's reasoning belongs to no single reply. Put it in the assistant's message")
    sample.candidates = [first._replace(turns=(*first.turns[:-1], first.turns[-1]._replace(reasoning=reasoning)))]


def _apply_label(sample: Sample, value: object, key: str, reading: Reading, is_mapped: bool) -> None:
    """A truth value says whether the reply is desirable. A list, as in ERNIE's files, masks the assistant's turns."""
    is_asked_for = reading.task == "kto" or reading.options.field_label
    first, *others = sample.candidates
    is_mask = isinstance(value, list) and all(truth_of(item) is not None for item in value)
    if others or (not is_asked_for and (is_mapped or (not is_mask and truth_of(value) is None))):
        reading.unused_fields.add(key)
    elif isinstance(value, list) and is_mask:
        if len(value) != sum(turn.role == "assistant" for turn in first.turns):
            raise InvalidRow(f"{key!r} has {len(value)} items. Give a 0 or 1 for each assistant turn")
        masks = iter(value)
        turns = [t._replace(trained=bool(truth_of(next(masks)))) if t.role == "assistant" else t for t in first.turns]
        sample.candidates = [first._replace(turns=tuple(turns))]
    else:
        sample.label = as_truth(value, repr(key))


def check_unread(sample: Sample, row: Row, unread: list[str], is_mapped: bool) -> None:
    """Refuse a field that the row needs. Where the user has named the fields, the rest are left out on purpose."""
    for key in unread:
        if key in (_MEDIA_FIELDS if is_mapped or not sample.candidates else _MEANINGFUL_FIELDS):
            # Sets made for several trainers repeat the question under another name.
            value, turns = row[key], sample.candidates[0].turns if sample.candidates else ()
            if not isinstance(value, str) or all(value.strip() != turn.content.strip() for turn in turns):
                raise unsupported(f"the field {key!r}")

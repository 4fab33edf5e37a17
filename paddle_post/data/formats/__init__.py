"""The layouts of rows. A format is one adapter from a row to whole conversations, best first."""

from collections.abc import Callable
from dataclasses import dataclass

from paddle_post.common.errors import InputError
from paddle_post.data.conversation import InvalidRow, Turns
from paddle_post.data.fields import Row, is_blank, unsupported, with_system
from paddle_post.data.formats import chosen_rejected, hh_rlhf, paddlenlp


@dataclass(frozen=True)
class Format:
    name: str
    fields: tuple[str, ...]  # all that it reads, besides `system`
    matches: Callable[[Row], bool]
    conversations: Callable[[Row], list[Turns]]


FORMATS = {
    format.name: format
    for format in (
        Format("chosen_rejected", chosen_rejected.FIELDS, chosen_rejected.matches, chosen_rejected.conversations),
        Format("hh_rlhf", hh_rlhf.FIELDS, hh_rlhf.matches, hh_rlhf.conversations),
        Format("paddlenlp", paddlenlp.FIELDS, paddlenlp.matches, paddlenlp.conversations),
    )
}

# Other trainers put these into the prompt or the loss. Any other field is taken for metadata, and reported.
_MEANINGFUL_FIELDS = frozenset(
    {
        *("tools", "functions", "tool_calls", "documents"),
        *("image", "images", "video", "videos", "audio", "audios"),
        *("conversations", "messages", "history", "system_prompt", "instruction", "input"),
        *("context", "chat_template_kwargs"),
        *("weight", "margin"),
    }
)


def check_format_name(name: str) -> None:
    if name != "auto" and name not in FORMATS:
        raise InputError(f"dataset_format: {name!r} is not known. Use one of: auto, {', '.join(FORMATS)}.")


def format_of(row: Row, name: str) -> Format:
    if name != "auto":
        return FORMATS[name]
    candidates = [format.name for format in FORMATS.values() if format.matches(row)]
    if len(candidates) > 1:
        raise InvalidRow(f"the row fits several formats. Set dataset_format to one of: {', '.join(candidates)}")
    if not candidates:
        raise InvalidRow(
            f"no known format has the fields {[key[:40] for key in row][:12]}. Give prompt, chosen and rejected, "
            "or src, tgt, response and sort",
            "unknown_format",
        )
    return FORMATS[candidates[0]]


def unused_fields(row: Row, format: Format) -> list[str]:
    return [key for key, value in row.items() if key not in (*format.fields, "system") and not is_blank(value)]


def read_conversations(row: Row, format: Format) -> list[Turns]:
    meaningful = [key for key in unused_fields(row, format) if key in _MEANINGFUL_FIELDS]
    # Sets made for several trainers repeat `chosen` as `messages`, or the question as `input`.
    for key in meaningful:
        if not isinstance(row[key], str) and not (key == "messages" and row[key] == row.get("chosen")):
            raise unsupported(f"the field {key!r}")
    conversations = [with_system(row, turns) for turns in format.conversations(row)]
    for key in meaningful:
        if isinstance(row[key], str) and all(row[key].strip() != turn.content.strip() for turn in conversations[0]):
            raise unsupported(f"the field {key!r}")
    return conversations

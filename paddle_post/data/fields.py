"""From a row's JSON values to text and messages. Every format reads its fields through these."""

from typing import Any

from paddle_post.data.conversation import InvalidRow, Message, Role, Turns
from paddle_post.data.readers import WrittenFloat

Row = dict[str, Any]

_ROLES: dict[str, Role] = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
}


def is_blank(value: Any) -> bool:
    """Table exports fill the columns that a row lacks with these. 0 and false are values."""
    return value is None or value in ("", [], {})


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number")


def unsupported(name: str) -> InvalidRow:
    cause = f"{name} would change what is learned, and is not supported. Remove it to train without it"
    return InvalidRow(cause, "unsupported_field")


def as_object(value: Any, name: str) -> Row:
    """The object with its keys in lower case."""
    if not isinstance(value, dict):
        raise InvalidRow(f"{name} is {kind_of(value)}. Make it a JSON object")
    lowered = {key.strip().lower(): item for key, item in value.items()}
    if len(lowered) < len(value):
        raise InvalidRow(f"{name} has keys that differ only in case or spaces. Keep one of them")
    return lowered


def required(row: Row, name: str) -> Any:
    if row.get(name) is None:
        raise InvalidRow(f"{name!r} is {'null' if name in row else 'missing'}. Give it a value")
    return row[name]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InvalidRow(f"{name} is {kind_of(value)}. Make it text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRow(f"{name} holds bytes that are not UTF-8, or half a character. Save it as UTF-8") from None
    return value


def as_texts(value: Any, name: str) -> list[str]:
    """One text or a list of them."""
    if isinstance(value, list):
        return [as_text(item, f"an item of {name}") for item in value]
    return [as_text(value, name)]


def as_turns(value: Any, name: str, role: Role) -> Turns:
    """A list of messages, one message, or a text spoken by `role`."""
    if isinstance(value, list):
        return tuple(_as_message(item, f"message {number} of {name}") for number, item in enumerate(value, 1))
    if isinstance(value, dict):
        return (_as_message(value, name),)
    return (Message(role, as_text(value, name)),)


def _as_message(value: Any, name: str) -> Message:
    message = as_object(value, name)
    if "role" not in message:
        raise InvalidRow(f"{name} has no 'role'. Write messages as objects with 'role' and 'content'")
    for key, item in message.items():
        if key not in ("role", "content") and not is_blank(item):
            raise unsupported(f"{key!r} in {name}")
    role = as_text(message["role"], f"the role of {name}").strip().lower()
    if role not in _ROLES:
        raise InvalidRow(f"{name} has the role {role[:40]!r}. Use system, user or assistant")
    content = message.get("content")
    if isinstance(content, list):
        return Message(_ROLES[role], "".join(_part_text(part, f"a part of {name}") for part in content))
    return Message(_ROLES[role], as_text(content, f"the content of {name}"))


def _part_text(value: Any, name: str) -> str:
    part = as_object(value, name)
    kind = as_text(part.get("type"), f"the type of {name}")
    if kind != "text":
        raise unsupported(f"{kind[:40]!r}, {name},")
    return as_text(part.get("text"), f"the text of {name}")


def with_system(row: Row, turns: Turns) -> Turns:
    """Put the row's `system` field first, unless the conversation already starts with it."""
    if is_blank(row.get("system")):
        return turns
    system = Message("system", as_text(row["system"], "'system'"))
    if not turns or turns[0].role != "system":
        return (system, *turns)
    if turns[0].content.strip() != system.content.strip():
        raise InvalidRow("'system' differs from the conversation's own system message. Keep one of them")
    return turns

"""Messages under the key and role names that data sets use, with their tool calls, reasoning and masks."""

import re
from typing import Any, cast

from paddle_post.data.containers.records import Cell
from paddle_post.data.conversation import InvalidRow, Message, Role, ToolCall, Turns, json_text
from paddle_post.data.formats.fields import (
    Row,
    as_json,
    as_list,
    as_object,
    as_text,
    first_key,
    is_blank,
    truth_of,
    unpacked,
    unsupported,
)
from paddle_post.data.formats.format import Reading

_CALL_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MASK_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_OTHER_KEYS = ("tool_calls", "function_call", "name", "tool_call_id")
_UNSUPPORTED_KEYS = ("image", "images", "audio", "video", "refusal", "train_detail", "function_calls", "functions")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")


def as_turns(value: Any, name: str, role: Role, reading: Reading) -> Turns:
    """A list of messages, one message, or a text spoken by `role`."""
    if isinstance(value, Cell) and _WRITTEN_MESSAGES.match(value):
        parsed = unpacked(value)
        if isinstance(parsed, str):
            raise InvalidRow(f"{name} looks like messages, but is not valid JSON. Write the cell as JSON")
        first = parsed[0] if isinstance(parsed, list) else parsed
        value = parsed if first.keys() & ROLE_KEYS and first.keys() & _CONTENT_KEYS else value
    if isinstance(value, list):
        return as_messages(value, name, reading)
    if isinstance(value, dict):
        return as_messages([value], name, reading)
    return (Message(role, as_text(value, name)),)


def as_messages(value: Any, name: str, reading: Reading) -> Turns:
    is_mapped = reading.options.role_names or reading.options.field_role or reading.options.field_content
    messages = []
    for number, item in enumerate(as_list(value, name), 1):
        # Nearly every message is just this, and millions of rows make the shortcut worth having.
        if type(item) is dict and len(item) == 2 and not is_mapped:
            role, content = item.get("role"), item.get("content")
            if role in ("user", "assistant", "system") and type(content) is str and content.isascii():
                messages.append(Message(role, content))
                continue
        messages.append(_as_message(item, f"message {number} of {name}", reading))
    return tuple(messages)


def alternating(texts: list[str]) -> Turns:
    return tuple(Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts))


def as_role(value: Any, name: str, reading: Reading) -> Role:
    spelt = as_text(value, f"the role of {name}").strip().lower()
    for theirs, ours in (reading.options.role_names or {}).items():
        if theirs.lower() == spelt:
            return cast(Role, ours)
    if spelt not in _ROLES:
        raise InvalidRow(f"{name} has the role {spelt[:40]!r}. Say in role_names whether it is user or assistant")
    return _ROLES[spelt]


def _as_message(value: Any, name: str, reading: Reading) -> Message:
    message, options = as_object(value, name), reading.options
    role_key = options.field_role.lower() if options.field_role else first_key(message, ROLE_KEYS)
    content_key = options.field_content.lower() if options.field_content else first_key(message, _CONTENT_KEYS)
    if role_key not in message:
        raise InvalidRow(f"{name} has no {role_key or 'role'!r}. Give it one, or set field_role to its key")
    role, content = as_role(message[role_key], name, reading), message.get(content_key)
    others = {key: item for key, item in message.items() if key not in (role_key, content_key) and not is_blank(item)}
    if str(message[role_key]).strip().lower() in _CALL_ROLES and "tool_calls" not in others:
        others["tool_calls"], content = content, ""
    if content is None and not others.keys() & {"tool_calls", "function_call", *_REASONING_KEYS}:
        raise InvalidRow(f"the content of {name} is null or missing. Give it text, or set field_content to its key")
    text, reasoning = _content(content, name, role)
    return (
        _with_details(Message(role, text, reasoning), others, name, reading)
        if others or reasoning
        else Message(role, text)
    )


def _content(content: Any, name: str, role: Role) -> tuple[str, str]:
    """The text and the reasoning."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list) and not is_parts:
        return json_text(as_json(content, f"the content of {name}")), ""
    if not isinstance(content, list):
        return "" if content is None else as_text(content, f"the content of {name}"), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for item in content:
        part = {"type": "text", "text": item} if isinstance(item, str) else as_object(item, f"a part of {name}")
        kind = as_text(part.get("type"), f"the type of a part of {name}")
        if kind not in ("text", "input_text", "output_text", "thinking", "reasoning"):
            raise unsupported(f"{kind[:40]!r}, a part of {name},")
        text = as_text(part.get(first_key(part, (kind, "text", "value", "content"))), f"a part of {name}")
        (thoughts if kind in _REASONING_KEYS else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _with_details(message: Message, others: Row, name: str, reading: Reading) -> Message:
    for key in others:
        if key in _UNSUPPORTED_KEYS:
            raise unsupported(f"{key!r} in {name}")
        if key not in (*_REASONING_KEYS, *_MASK_KEYS, *_OTHER_KEYS):
            reading.unused_fields.add(f"{key} (in messages)")
    if key := first_key(others, _REASONING_KEYS):
        message = message._replace(reasoning=as_text(others[key], f"{key!r} in {name}"))
    if key := first_key(others, ("tool_calls", "function_call")):
        message = message._replace(tool_calls=_as_calls(others[key], f"a tool call in {name}"))
    if message.role != "assistant" and (message.reasoning or message.tool_calls):
        raise InvalidRow(f"{name} has reasoning or tool calls, but is not the assistant's. Move them to its turn")
    if key := first_key(others, _MASK_KEYS):
        if (trained := truth_of(others[key])) is None:
            raise unsupported(f"{key!r} in {name}, being neither 0 nor 1,")
        if message.role == "assistant":
            message = message._replace(trained=trained)
        elif trained:
            reading.unused_fields.add(f"{key} (in {message.role} messages)")
    return message._replace(
        name=as_text(others.get("name", ""), f"'name' in {name}"),
        call_id=as_text(others.get("tool_call_id", ""), f"'tool_call_id' in {name}"),
    )


def _as_calls(value: Any, name: str) -> tuple[ToolCall, ...]:
    calls = []
    given = unpacked(value)
    for item in given if isinstance(given, list) else [given]:
        call = as_object(unpacked(item), name)
        function = as_object(call["function"], name) if call.get("function") else call
        arguments = unpacked(function.get(first_key(function, ("arguments", "parameters")))) or {}
        if not isinstance(arguments, dict):
            raise InvalidRow(f"the arguments of {name} are not a JSON object. Give an object, or its JSON text")
        if not (function_name := as_text(function.get("name"), f"the name of {name}")).strip():
            raise InvalidRow(f"{name} has no name. Give the function's name")
        calls.append(ToolCall(function_name, as_json(arguments, name), as_text(call.get("id") or "", name)))
    return tuple(calls)


def as_tools(value: Any, name: str) -> list[dict[str, Any]] | None:
    """Schemas in the form that templates expect, with bare functions wrapped."""
    tools, given = [], unpacked(value)
    for item in [given] if isinstance(given, dict) else as_list(given, name):
        tool = unpacked(item)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InvalidRow(f"an item of {name} is not a function with a name. Give JSON schemas of functions")
        if "parameters" in function:
            function = {**function, "parameters": unpacked(function["parameters"])}
        tools.append(
            {**tool, "function": function} if "function" in tool else {"type": "function", "function": function}
        )
    return as_json(tools, name) or None

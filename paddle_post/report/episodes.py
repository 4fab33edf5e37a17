"""Tools and episodes, as the pieces of text that both pages show."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Piece(NamedTuple):
    kind: str
    title: str
    text: str


def pieces(messages: Iterable[Mapping[str, Any]]) -> Iterator[Piece]:
    """Takes messages in OpenAI's layout."""
    for message in messages:
        content = _text(message.get("content") or "")
        if message["role"] == "tool":
            yield Piece("result", f"Result of {message.get('name') or 'the call'}", content)
            continue
        if reasoning := message.get("reasoning_content"):
            yield Piece("thought", "Thinking", _text(reasoning))
        if content or not message.get("tool_calls"):
            yield Piece("said", str(message["role"]).capitalize(), content)
        yield from call_pieces(call["function"] for call in message.get("tool_calls", ()))


def call_pieces(calls: Iterable[Mapping[str, Any]]) -> Iterator[Piece]:
    return (Piece("call", f"Call to {call['name']}", _text(call["arguments"])) for call in calls)


def tool_pieces(tools: Iterable[Mapping[str, Any]]) -> list[Piece]:
    functions = (tool["function"] for tool in tools)
    return [
        Piece("said", one["name"], f"{one.get('description') or ''}\n{_text(one.get('parameters', {}))}".strip())
        for one in functions
    ]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

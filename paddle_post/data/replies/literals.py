"""Reads the values in a tool call, which templates write as JSON, as Python prints them, or as bare text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

_DEEPEST = 64
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^\s:,{}\[\]][^:,{}\[\]]*")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number", "integer"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value at `start` and its end. Like `read_literal`, it raises ValueError if there is none."""
    try:
        value, end = _JSON.raw_decode(text, start)
    except RecursionError:
        raise ValueError(start) from None
    _check(value)
    return value, end


def _check(value: Any, depth: int = 0) -> None:
    """Refuse what could not be written into the next prompt: deep nesting, and half of a surrogate pair."""
    if depth > _DEEPEST:
        raise ValueError(depth)
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, depth + 1)


def read_literal(text: str, start: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """Read a value in JSON's or Python's spelling. `quote` is a token that encloses unescaped strings, as Gemma's."""
    if quote and text.startswith(quote, start):
        end = text.index(quote, start + len(quote))
        return text[start + len(quote) : end], end + len(quote)
    if found := _STRING.match(text, start):
        return _unescaped(found.group()), found.end()
    if text.startswith(("[", "{"), start) and depth < _DEEPEST:
        return _read_container(text, start, quote, depth + 1)
    if (found := _WORD.match(text, start)) and found.group() in _CONSTANTS:
        return _CONSTANTS[found.group()], found.end()
    if found:
        return read_json(text, start)
    raise ValueError(start)


def _read_container(text: str, start: int, quote: str, depth: int) -> tuple[Any, int]:
    closing = "]" if text[start] == "[" else "}"
    keys, values, position = list[str](), list[Any](), _skip(text, start + 1)
    while not text.startswith(closing, position):
        if values:
            position = _skip(text, position, ",")
        if closing == "}":
            is_quoted = text.startswith(('"', "'", quote or '"'), position)
            bare = None if is_quoted else _BARE_KEY.match(text, position)
            key, position = (bare.group().strip(), bare.end()) if bare else read_literal(text, position, quote, depth)
            keys.append(str(key))
            position = _skip(text, _skip(text, position), ":")
        value, position = read_literal(text, position, quote, depth)
        values.append(value)
        position = _skip(text, position)
    return values if closing == "]" else dict(zip(keys, values, strict=True)), position + 1


def _skip(text: str, position: int, separator: str = "") -> int:
    found = _SPACE.match(text, position + len(separator))
    if not found or not text.startswith(separator, position):
        raise ValueError(position)
    return found.end()


def _unescaped(string: str) -> str:
    with suppress(ValueError):
        return str(read_json(string, 0)[0])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about an unknown escape, which stays as it is
            value: str = ast.literal_eval(string.replace("\n", r"\n").replace("\r", r"\r"))  # one quoted string
    except SyntaxError:
        raise ValueError(string) from None
    _check(value)
    return value


def typed(text: str, schema: Any) -> Any:
    """Return the value that bare text stands for. Only the parameter's schema can tell "75001" from 75001."""
    allowed = _allowed_types(schema)
    with suppress(ValueError):
        value, end = read_literal(text.strip(), 0)
        if end == len(text.strip()) and not isinstance(value, str):
            is_allowed = not allowed.isdisjoint(_TYPES[type(value)])
            return value if is_allowed or "string" not in allowed else text
    return text


def _allowed_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = [*_listed(schema.get("type")), *["null"] * bool(schema.get("nullable"))]
    named += [_TYPES.get(type(choice), ("string",))[0] for choice in _listed(schema.get("enum"))]
    options = [*_listed(schema.get("anyOf")), *_listed(schema.get("oneOf"))]
    # Public data sets also give Python's names, as in "str, optional".
    names = {"string" if name.startswith("str") else name for name in named if isinstance(name, str)}
    return names.union(*map(_allowed_types, options))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

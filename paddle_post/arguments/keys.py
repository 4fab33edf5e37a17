"""Each key's type, read from the dataclasses, and how a given value becomes that type."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from paddle_post.arguments.groups import DPODataArgument, DPOModelArgument, DPOTrainingArguments

# By their names in `Settings`.
GROUPS: dict[str, type] = {"model": DPOModelArgument, "data": DPODataArgument, "training": DPOTrainingArguments}

_BOOL_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NULL_WORDS = ("", "null", "none")
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def shown(value: Any) -> str:
    """A value as a config file would have it, short enough for a message."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return f"a value of type {type(value).__name__}"
    return text if len(text) <= 80 else f"{text[:77]}..."


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in _NULL_WORDS)


def _to_bool(value: Any) -> bool:
    word = str(value).lower() if isinstance(value, str | Integral) else None
    if word not in _BOOL_WORDS:
        raise ValueError
    return _BOOL_WORDS[word]


def _to_float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | Real) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _to_int(value: Any) -> int:
    number = _to_float(value)
    if not number.is_integer() or abs(number) >= 2**63:
        raise ValueError
    try:
        return int(value)  # exact, where a float would round
    except ValueError:
        return int(number)  # "1e3"


def _to_text(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError
    return value


CONVERTERS = {bool: _to_bool, int: _to_int, float: _to_float, str: _to_text}


@dataclass(frozen=True)
class Key:
    name: str
    group: str
    default: Any
    help: str
    kinds: tuple[type, ...]
    choices: tuple[str, ...]

    @property
    def expected(self) -> str:
        return " or ".join([*self.choices, *(_KIND_NAMES[kind] for kind in self.kinds)])

    def convert(self, value: Any) -> Any:
        """`value` in this key's type. The `ValueError` otherwise raised reads on from the key's name."""
        if isinstance(value, os.PathLike) and str in self.kinds:
            value = os.fsdecode(value)
            if self.kinds != (str,) and value.lower() in (*_BOOL_WORDS, *_NULL_WORDS):
                value = f"./{value}"  # still a path when it is read again as text
        if is_null(value):
            if NoneType in self.kinds:
                return None
            if self.default == "":
                return ""
        if isinstance(value, str) and value.lower() in self.choices:
            return value.lower()
        for kind, converter in CONVERTERS.items():
            if kind in self.kinds:
                try:
                    return converter(value)
                except (ValueError, OverflowError):
                    continue
        raise ValueError(f"must be {self.expected}, not {shown(value)}.")


def _read_keys() -> Iterator[Key]:
    for group, group_class in GROUPS.items():
        annotations = get_type_hints(group_class)
        for field in fields(group_class):
            annotation = annotations[field.name]
            members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
            kinds = tuple(member for member in members if get_origin(member) is not Literal)
            choices = tuple(choice for member in members if member not in kinds for choice in get_args(member))
            yield Key(field.name, group, field.default, field.metadata["help"], kinds, choices)


KEYS = {key.name: key for key in _read_keys()}

"""Each task's keys with their types, read from the dataclasses."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from paddle_post.arguments.groups import SECRET
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.values import BOOL_WORDS, CONVERTERS, NULL_WORDS, SOURCES, is_null, shown
from paddle_post.common.config_limits import PastLimit

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    list[str]: 'a list of texts, such as ["a", "b"],',
    list[float]: "a list of numbers, such as [0.8, 0.2],",
    dict[str, str]: 'a table of texts, such as {"old": "new"},',
    dict[str, Any]: 'a table, such as {"enable_thinking": true},',
    dict[str, list[str]]: 'a table of columns and values, such as {"category": ["math", "code"]},',
    list[list[str]]: 'a list of pairs of texts, such as [["old", "new"]],',
    SOURCES: 'a list of sources, such as [{"path": "a.jsonl", "weight": 2}],',
}


@dataclass(frozen=True)
class Key:
    name: str
    group: str
    default: Any
    help: str
    kinds: tuple[Any, ...]
    choices: tuple[str, ...]
    per_source: bool = False

    @property
    def expected(self) -> str:
        return " or ".join([*self.choices, *(_KIND_NAMES[kind] for kind in self.kinds)])

    def convert(self, value: Any) -> Any:
        """Converts `value` to this key's type, or raises a `ValueError` whose message should follow the key's name."""
        if isinstance(value, os.PathLike) and str in self.kinds:
            value = os.fsdecode(value)
            if self.kinds != (str,) and value.lower() in (*BOOL_WORDS, *NULL_WORDS):
                value = f"./{value}"  # still a path when it is read again as text
        if is_null(value):
            if NoneType in self.kinds:
                return None
            if self.default == "":
                return ""
        if isinstance(value, str) and value.lower() in self.choices:
            return value.lower()
        is_table = dict[str, str] in self.kinds and str(value).lstrip().startswith("{")
        for kind, converter in CONVERTERS.items():
            if kind in self.kinds and not (kind is str and is_table):
                try:
                    converted = converter(value)
                except PastLimit as error:
                    raise ValueError(f"{error}. Give a smaller value.") from None
                except (ValueError, OverflowError, RecursionError):
                    continue
                return None if converted in ([], {}) else converted
        raise ValueError(f"must be {self.expected}" + ("." if self.name == SECRET else f", not {shown(value)}."))


def _read_keys(task: str) -> Iterator[Key]:
    for group, group_class in TASKS[task].groups.items():
        annotations = get_type_hints(group_class)
        for field in fields(group_class):
            annotation = annotations[field.name]
            members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
            kinds = tuple(member for member in members if get_origin(member) is not Literal)
            choices = tuple(choice for member in members if member not in kinds for choice in get_args(member))
            per_source = field.metadata.get("per_source", False)
            yield Key(field.name, group, field.default, field.metadata["help"], kinds, choices, per_source)


KEYS = {task: {key.name: key for key in _read_keys(task)} for task in TASKS}

"""A function's JSON schema, from its type hints and its Google-style docstring.

Templates write a schema out as it is, so it must equal the one that transformers makes, down to the order of its keys.
"""

import enum
import inspect
import json
import re
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from paddle_post.data.formats.tools import Schema
from paddle_post.rewards.user_code import unwrapped

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile("(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"([ \t]*)(\w+)(?:[ \t]*\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:\s*(.*?)\)\s*$", re.IGNORECASE)


class NoSchema(Exception):
    """Its text says what the function lacks, and how to supply that."""


def function_schema(function: Callable[..., Any], name: str) -> Schema:
    """The model is not told of the arguments that a partial has set."""
    inner, bound = unwrapped(function), function.keywords if isinstance(function, partial) else {}
    if not (docstring := inspect.getdoc(inner)):
        raise NoSchema("has no docstring. Write one that tells the model what it does")
    description, *rest = _HEADING.split(docstring)
    sections = dict(reversed(list(zip(rest[::2], rest[1::2], strict=True))))
    try:
        parameters = {key: one for key, one in inspect.signature(function).parameters.items() if key not in bound}
        hints = get_type_hints(inner if inspect.isroutine(inner) else inner.__call__)
    except (NameError, TypeError, ValueError) as error:
        raise NoSchema(f"has a signature that cannot be read ({error}). Wrap it in a plain function") from None

    described, properties = _argument_descriptions(sections.get("Args", "")), {}
    for parameter in parameters:
        if parameter not in hints:
            raise NoSchema(f"has no type hint for {parameter}. Add one")
        if parameter not in described:
            raise NoSchema(f"does not describe {parameter}. Add a line for it under `Args:` in the docstring")
        properties[parameter] = _type_schema(hints[parameter]) | _description(described[parameter], parameter)
    required = [one.name for one in parameters.values() if one.default is one.empty]
    arguments = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    schema = {"name": name, "description": description.strip(), "parameters": arguments}
    with suppress(KeyError, NoSchema):  # the model never writes a result, so any type will do
        result = _type_schema(hints["return"])
        schema["return"] = result | ({"description": sections["Returns"].strip()} if "Returns" in sections else {})
    return {"type": "function", "function": schema}


def _argument_descriptions(section: str) -> dict[str, str]:
    """A line that is indented further than an argument's name continues its description."""
    lines: dict[str, list[str]] = {}
    current, depth = list[str](), len(section)
    for line in filter(str.strip, section.splitlines()):
        if (found := _ARGUMENT.match(line)) and len(found[1]) <= depth:
            current = lines[found[2]] = []
            depth, line = len(found[1]), found[3]
        current.append(line.strip())
    return {name: " ".join(filter(None, parts)) for name, parts in lines.items()}


def _description(text: str, parameter: str) -> Schema:
    if not (found := _CHOICES.search(text)):
        return {"description": text}
    try:
        choices = [one.strip() if isinstance(one, str) else one for one in json.loads(found[1])]
    except (ValueError, TypeError):
        raise NoSchema(f'has choices for {parameter} that are not JSON. Write (choices: ["a", "b"])') from None
    return {"enum": choices, "description": text[: found.start()].strip()}


def _type_schema(hint: Any) -> Schema:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return {}
    if kind is Literal:
        return _one_of(arguments)
    if isinstance(kind, enum.EnumMeta):
        return _one_of(member.value for member in kind)  # type: ignore[var-annotated]
    if kind in (Union, types.UnionType):
        return _union(arguments)
    if kind not in _TYPES:
        raise NoSchema(
            f"has the type hint {getattr(hint, '__name__', hint)}, which JSON cannot hold. Use str, int, float, bool, "
            "Literal, an Enum, or lists, tuples, dicts and unions of those"
        )
    schema: Schema = {"type": _TYPES[kind]}
    if arguments and (kind is list or ... in arguments):
        schema["items"] = _type_schema(arguments[0])
    elif arguments and kind is tuple:
        schema["prefixItems"] = list(map(_type_schema, arguments))
    elif arguments:
        schema["additionalProperties"] = _type_schema(arguments[-1])
    return schema


def _one_of(choices: Iterable[Any]) -> Schema:
    values = list(choices)
    if not values or not all(type(value) in _SCALARS for value in values):
        raise NoSchema(f"has the choices {values}. Give it texts or numbers to choose from")
    return {"type": _alone_or_listed([_SCALARS[type(value)] for value in values]), "enum": values}


def _union(members: tuple[Any, ...]) -> Schema:
    schemas = [_type_schema(member) for member in members if member is not type(None)]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(one) == ["type"] for one in schemas):
        schema = {"type": _alone_or_listed(sorted(one["type"] for one in schemas))}
    else:
        schema = {"anyOf": schemas}
    return schema | ({"nullable": True} if len(schemas) < len(members) else {})


def _alone_or_listed(names: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct[0] if len(distinct) == 1 else distinct

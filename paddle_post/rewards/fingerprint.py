"""A digest of everything that decides a Python function's results. It is the same in every process."""

import argparse
import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import numbers
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from paddle_post.common.files import value_digest
from paddle_post.rewards.sources import Import, file_of, imported_files, is_users, with_imports

_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, range, PurePath, datetime.date, datetime.timedelta)
_DEEPEST = 60
_SAMPLED_NUMBERS = 4096  # how many of a tensor's numbers are read, since it may be large and on a GPU


def fingerprint(function: Any) -> str:
    return _Walk().digest(function)


def reached_values(function: Any) -> list[Any]:
    """The code and the objects that the function can reach through the user's own code."""
    walk = _Walk()
    walk.digest(function)
    return [value for value, _ in walk.known.values()]


class _Walk:
    """Follows the user's code into the values that it reads.

    A script's other lines do not count, so that it can change its max_steps. A library's client, lock or file counts
    only by its type, as it holds addresses and times that differ in every process.
    """

    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, str]] = {}  # keeps each value alive, so that its id is not reused
        self._depth = 0

    def digest(self, value: Any) -> str:
        depth = self._depth
        try:
            return self._digest(value)
        except Exception:  # looking into an object runs its code, as with a proxy or a tensor that has no data
            return type(value).__qualname__
        finally:
            self._depth = depth

    def _digest(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self.known:
            self.known[id(value)] = (value, type(value).__qualname__)  # a reference cycle stops at this placeholder
            if self._depth < _DEEPEST:
                self._depth += 1
                parts = [self.digest(part) for part in self._parts(value)]
                self.known[id(value)] = (value, value_digest([type(value).__qualname__, parts]))
        return self.known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case dict():
                pairs = sorted(self.digest(key) + self.digest(item) for key, item in list(value.items()))
                return [*pairs, *_of_users_class(value)]
            case set() | frozenset():
                return sorted(map(self.digest, list(value)))
            case list() | tuple() | deque():
                return [*value, *_of_users_class(value)]
            case enum.Enum():
                return [value.name, value.value]
            case re.Pattern():
                return [value.pattern, value.flags]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case functools.cached_property():
                return [value.func]
            case FunctionType():
                return _of_function(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case ModuleType():
                path = file_of(value.__name__)
                return sorted(with_imports([path]).values()) if path and is_users(path) else [value.__name__]
            case type() if _is_users_class(value):
                members = {name: one for name, one in vars(value).items() if callable(one) or name[:2] != "__"}
                return [members, value.__bases__]
            case type():
                return [value.__qualname__]
            case np.ndarray():
                return [
                    value.shape,
                    value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest(),
                ]
        return _of_users_class(value) or _of_library_object(value)


def _is_users_class(kind: type) -> bool:
    path = file_of(kind.__module__)
    return kind.__module__ == "__main__" or bool(path and is_users(path))


def _of_users_class(value: Any) -> list[Any]:
    return [type(value), _attributes(value)] if _is_users_class(type(value)) else []


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def _of_library_object(value: Any) -> list[Any]:
    kind = type(value)
    if kind.__module__.partition(".")[0] in ("torch", "paddle") and hasattr(kind, "flatten") and hasattr(kind, "shape"):
        flat = value.detach().flatten()
        return [list(value.shape), flat[:: max(flat.shape[0] // _SAMPLED_NUMBERS, 1)].tolist()]
    is_record = isinstance(value, SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(value)
    if is_record or callable(value) or hasattr(kind, "model_fields"):
        return [getattr(value, "__qualname__", None), _attributes(value)]
    return []


def _of_function(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)()]
    settings = [cells, function.__defaults__, function.__kwdefaults__, vars(function)]
    filename = function.__code__.co_filename
    if filename.startswith("<frozen") or not (filename.startswith("<") or is_users(Path(filename))):
        return [function.__module__, function.__qualname__, *settings]
    steps = list(_instructions(function.__code__))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    read = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    # A script may set a module's variable, which that module's source does not show.
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    modules = [one for one in (*read.values(), *cells) if isinstance(one, ModuleType)]
    modules = [one for one in modules if (path := file_of(one.__name__)) and is_users(path)]
    variables = [{name: vars(one)[name] for name in sorted(attributes) if name in vars(one)} for one in modules]
    files = [file for wanted in _imports(steps) for file in imported_files(wanted, Path(filename).absolute())]
    return [function.__code__, *settings, read, variables, sorted(with_imports(files).values())]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imports(steps: list[dis.Instruction]) -> Iterator[Import]:
    """An import within a function loads its level and its list of names just before it."""
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield from (Import(level.argval, f"{step.argval}.{name}".strip(".")) for name in names.argval or [""])

"""Finds, identifies and safely calls a user's function, which a setting names or a program passes in."""

import asyncio
import functools
import importlib
import os
import re
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.common.runtime import expect_users_code
from paddle_post.rewards.fingerprint import fingerprint
from paddle_post.rewards.importing import import_file, stub_folder

_IN_PYTHON = "<python>"
_registered: dict[str, Callable[..., Any]] = {}
_directories: dict[str, str] = {}  # by module, where importing it changed the working directory
# A function may change its state, for example by counting calls. This maps to the fingerprint that it had before a run.
_before_use: dict[tuple[int, str], str] = {}


def register(function: Callable[..., Any], key: str = "reward_funcs") -> str:
    """The entry of the setting `key` that stands for `function` in this process."""
    if not callable(function):
        raise InputError(f"{key}: {reprlib.repr(function)} is neither a function nor a name. Give one of those.")
    entry, number = f"{_IN_PYTHON}:{name_of(function)}", 1
    while _registered.setdefault(entry, function) != function:
        number += 1
        entry = f"{_IN_PYTHON}:{name_of(function)}_{number}"
    return entry


def as_setting(code: Any, key: str) -> Any:
    """The value of the setting `key` for functions or their names: one, several, or a table of environments."""

    def entry(one: Any) -> str:
        return os.fsdecode(one) if isinstance(one, str | os.PathLike) else register(one, key)

    if key == "environment_factory" and isinstance(code, Mapping):
        return {name: entry(one) for name, one in code.items()}
    if key not in ("reward_funcs", "tools"):
        return entry(code)
    return list(map(entry, [code] if isinstance(code, str) or not isinstance(code, Iterable) else code))


def unwrapped(function: Callable[..., Any]) -> Any:
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def name_of(function: Callable[..., Any]) -> str:
    inner = unwrapped(function)
    return getattr(inner, "__name__", type(inner).__name__)


def function_name(entry: str) -> str:
    """The name of the function that an entry stands for, without its file or module."""
    return name_of(_registered[entry]) if entry in _registered else re.split("[:.]", entry)[-1]


def names_function(entry: str) -> bool:
    source = entry.rpartition(":")[0] or entry
    return source == _IN_PYTHON or source.endswith(".py")


@contextmanager
def keeping_directory() -> Iterator[None]:
    """The run's relative paths must still work after the user's code has called os.chdir."""
    directory = os.getcwd()
    try:
        yield
    finally:
        os.chdir(directory)


@dataclass
class UserFunction:
    function: Callable[..., Any]
    name: str
    source: str | None = None  # the digest of its file and of the user's files that it imports
    directory: str | None = None  # set if its file changed directory on import; it is then called there

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call it within `keeping_directory`."""
        if self.directory:
            with suppress(OSError):
                os.chdir(self.directory)
        return self.function(*arguments, **keywords)

    @functools.cached_property
    def digest(self) -> str:
        if self.source:
            return f"{self.source}:{self.name}"
        found = fingerprint(self.function)
        return _before_use.get((id(self.function), found), found)

    def close(self) -> None:
        """Call this after a run, so that a later run recognizes the function even if its state has changed."""
        if not self.source and "digest" in vars(self):
            _before_use[id(self.function), fingerprint(self.function)] = self.digest


def find_function(entry: str, key: str) -> UserFunction:
    """`entry` is a value of the setting `key`."""
    if entry in _registered:
        return UserFunction(_registered[entry], name_of(_registered[entry]))
    source, _, name = (f"{entry}:" if entry.endswith(".py") else entry).rpartition(":")
    if source == _IN_PYTHON:
        raise InputError(
            f"{key}: {entry} was given as a Python object, which only that program has. Write file.py:function."
        )
    if not source:
        raise InputError(f"{key}: {entry} names no file. Write file.py:function.")
    path, directory = Path(source).expanduser(), os.getcwd()
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. A relative path starts from {directory}.")
    expect_users_code()
    try:
        with keeping_directory():
            module, digest = import_file(path)
            if os.getcwd() != directory:
                _directories[module.__name__] = os.getcwd()
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {path.resolve()} {what_was_raised(error)}. Fix the file.") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        names = (found for found, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        raise InputError(
            f"{key}: {entry} names no function of that file. "
            f"Write {source}:FUNCTION, with one that the file defines: {', '.join(names) or 'it has none'}."
        )
    return UserFunction(function, name, digest, _directories.get(module.__name__))


def import_function(entry: str, key: str) -> UserFunction:
    """`entry` is `module.function`. As in TRL, the module is in the working directory or else installed."""
    module, _, name = entry.rpartition(".")
    place = Path(*module.split("."))
    for path in (place.with_suffix(".py"), place / "__init__.py"):
        if path.is_file():
            return find_function(f"{path}:{name}", key)
    expect_users_code()
    try:
        with keeping_directory():
            function = getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{key}: there is no {place}.py in {os.getcwd()}, and importing {entry} {what_was_raised(error)}. "
            "Write file.py:function, or install the module."
        ) from None
    if not callable(function):
        raise InputError(f"{key}: {entry} is not a function. Name one.")
    return UserFunction(function, name)


def what_was_raised(error: BaseException) -> str:
    """Describes an exception and the user's line that raised it, which is the last frame in their first file."""
    frames = traceback.extract_tb(error.__traceback__)
    folders = (
        Path(__file__).parents[1],
        stub_folder(),
        Path(importlib.__file__).parent,
        Path(asyncio.__file__).parent,
        Path(asyncio.__file__).parents[1] / "concurrent",
    )
    plumbing = [f"{folder}/" for folder in folders]
    theirs = [frame for frame in frames if not frame.filename.startswith((*plumbing, "<frozen"))]
    lines = [f" ({frame.filename}, line {frame.lineno})" for frame in theirs if frame.filename == theirs[0].filename]
    return f"raised {type(error).__name__}: {str(error)[:500]}{lines[-1] if lines else ''}"

"""Reads a function's keywords as the flags of its command, so that each is declared and checked in one place."""

import argparse
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.spelling import misspelt
from paddle_post.common.errors import InputError
from paddle_post.rewards.user_code import as_setting

_TAKE_CODE = ("reward_funcs", "tools", "environment_factory")


def as_flags(
    add_arguments: Callable[[argparse.ArgumentParser], None], function: str, keywords: Mapping[str, Any]
) -> argparse.Namespace:
    """Returns what the command's parser would. A value of None is a flag that is not given."""
    add_arguments(parser := argparse.ArgumentParser(add_help=False))
    actions = {action.dest: action for action in parser._actions}
    if unknown := [name for name in keywords if name not in actions]:
        flags = [name for name, action in actions.items() if action.option_strings]
        near = misspelt(unknown[0], flags)
        advice = f"Did you mean {near}?" if near else f"Its keywords are {', '.join(flags)}."
        raise InputError(f"{function} has no keyword {unknown[0]}. {advice}")
    given = {name: _parsed(actions[name], value) for name, value in keywords.items() if value is not None}
    for group in parser._mutually_exclusive_groups:
        if len(rivals := [action.dest for action in group._group_actions if given.get(action.dest)]) > 1:
            raise InputError(f"{function} takes {' or '.join(rivals)}, but not both. Keep one.")
    for name, action in actions.items():
        if not action.option_strings and not given.get(name):
            raise InputError(f"{function} needs its {name}. Give a folder or a name.")
    return argparse.Namespace(**({name: action.default for name, action in actions.items()} | given))


def _parsed(action: argparse.Action, value: Any) -> Any:
    name = action.dest
    if action.nargs in (0, "?") and isinstance(value, bool):
        return action.const if value else action.default
    if action.nargs == 0:
        raise InputError(f"{name} is {reprlib.repr(value)}. Make it True or False.")
    if name in _TAKE_CODE:
        value = as_setting(value, name)
    if action.nargs == "+" or isinstance(action, argparse._AppendAction):
        is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        return [_word(action, one) for one in ([value] if is_one else value)]
    return _word(action, value)


def _word(action: argparse.Action, value: Any) -> Any:
    name = action.dest
    try:
        if isinstance(value, list | tuple | dict) and name in KEYS["grpo"]:  # a setting's flag takes these as JSON
            text = json.dumps(value)
        elif isinstance(value, str | os.PathLike | Number):
            text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
        else:
            raise TypeError(f"it takes text, a path or a number, and not a {type(value).__name__}")
        parsed = action.type(text) if callable(action.type) else text
    except (argparse.ArgumentTypeError, TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}. Correct the value.") from None
    if action.choices and parsed not in action.choices:
        raise InputError(f"{name} is {value!r}. Make it one of {', '.join(action.choices)}.")
    return parsed.expanduser() if isinstance(parsed, Path) else parsed

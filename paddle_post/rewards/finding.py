"""Finds the reward that an entry of `reward_funcs` names, and gives it its `reward_kwargs`."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from paddle_post.arguments.keys import Key
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.common.errors import InputError
from paddle_post.common.hub import is_hub_name
from paddle_post.rewards.borrowed import BORROWED
from paddle_post.rewards.built_in import BUILT_IN
from paddle_post.rewards.reward_model import RewardModel
from paddle_post.rewards.scorer import Scorer
from paddle_post.rewards.signatures import scorer_for
from paddle_post.rewards.user_code import find_function, function_name, import_function, names_function

CHOICES = f"Give {', '.join(BUILT_IN)}, a reward of TRL or open-r1, a reward model, or file.py:function."
_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


def names_reward_model(entry: str) -> bool:
    if entry in BUILT_IN or entry in BORROWED or names_function(entry):
        return False
    is_on_hub = "/" in entry and is_hub_name(entry) and not os.path.isdir(os.path.dirname(entry))
    return is_on_hub or os.path.isdir(os.path.expanduser(entry))


def find_rewards(options: RewardOptions, device: str) -> list[Scorer]:
    entries, given = options.reward_funcs or [], options.reward_kwargs or {}
    # A function also goes by its name alone.
    names = [{entry, function_name(entry)} for entry in entries]
    for name, keywords in given.items():
        if not any(name in each for each in names):
            raise InputError(f"reward_kwargs has {name}, which is not in reward_funcs. Add it there, or remove it.")
        if not isinstance(keywords, Mapping):
            raise InputError(f'reward_kwargs: {name} needs a table of arguments, such as {{"max_len": 2000}}.')
    return [
        _find(entry, given.get(entry) or given.get(min(each, key=len)) or {}, options, device)
        for entry, each in zip(entries, names, strict=True)
    ]


def _find(entry: str, keywords: Mapping[str, Any], options: RewardOptions, device: str) -> Scorer:
    if (name := entry.removeprefix("trl.rewards.")) in BORROWED:
        return BORROWED[name](**_converted(name, keywords))
    if entry in BUILT_IN or names_reward_model(entry):
        if keywords:
            raise InputError(f"reward_kwargs: {entry} takes no arguments. Remove them.")
        return BUILT_IN[entry](options) if entry in BUILT_IN else RewardModel(entry, "reward_funcs", device)
    if names_function(entry):
        return scorer_for(find_function(entry, "reward_funcs"), keywords)
    if _IMPORT_PATH.fullmatch(entry):
        return scorer_for(import_function(entry, "reward_funcs"), keywords)
    near = difflib.get_close_matches(entry.lower(), [*BUILT_IN, *BORROWED], 1)
    raise InputError(f"reward_funcs: {entry!r} is not a reward.{f' Did you mean {near[0]}?' if near else ''} {CHOICES}")


def _converted(name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    taken = {field.name: field for field in fields(BORROWED[name])}  # type: ignore[arg-type]
    values = {}
    for key, value in keywords.items():
        if key not in taken:
            raise InputError(f"reward_kwargs: {name} takes {', '.join(taken) or 'no arguments'}, and not {key!r}.")
        try:
            values[key] = Key(key, "", None, "", (taken[key].type,), ()).convert(value)
        except ValueError as error:
            raise InputError(f"reward_kwargs: {key} of {name} {error}") from None
    for key, field in taken.items():
        if key not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f'{name} needs {key}. Set reward_kwargs to {{"{name}": {{"{key}": ...}}}}.')
    return {key: value for key, value in values.items() if value is not None}

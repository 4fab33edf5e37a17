"""From a command line to checked settings."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paddle_post.arguments.command_line import COMMAND_LINE, read_layers
from paddle_post.arguments.config_files import Entry, Layer
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.hints import report_no_effect
from paddle_post.arguments.keys import KEYS, Key
from paddle_post.arguments.other_trainers import NO_KEY, OUR_KEY
from paddle_post.arguments.paddleformers.config import MARKS, THEIR_TASKS, program_of, stage_of
from paddle_post.arguments.paddleformers.keys import THEIR_KEYS
from paddle_post.arguments.paddleformers.translation import translate
from paddle_post.arguments.paddlenlp_keys import ALIASES, NO_EFFECT, OFF_VALUES, is_off, known_keys, refusal
from paddle_post.arguments.settings import Settings
from paddle_post.arguments.spelling import misspelt
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.trl import recognition as trl
from paddle_post.arguments.trl.keys import TRL, TRL_KEYS
from paddle_post.arguments.trl.translation import translate_trl
from paddle_post.arguments.validation import check, raise_faults
from paddle_post.arguments.values import shown
from paddle_post.common.errors import InputError

_MOST_ADVISED = 200  # with more faults than this the file is not a config, and advice would just be slow


def load_settings(argv: Sequence[str], task: str = "dpo") -> Settings:
    """Validated settings from `CONFIG... [key=value]... [--configs NAME...] [--key value | --key=value | --flag]...`.

    Other programs' keys that have no effect are logged here, because the settings keep no trace of them.
    """
    layers = read_layers(argv)
    if (stage := stage_of(layers)) and stage.value != task:
        raise InputError(
            f"{stage.source}: stage is {stage.value.upper()}, but the command is for {task}. "
            f"Give the command {stage.value}, or change the stage."
        )
    program = program_of(layers) if task in THEIR_TASKS else None
    aliases = ALIASES[task]
    foreign: Collection[str] = THEIR_KEYS if program else ()
    if not program and trl.is_trl_config(layers, task):
        program, aliases, foreign, layers = TRL, trl.aliases(task), TRL_KEYS, trl.without_nulls(layers)
    known = dict.fromkeys([*known_keys(task), "stage", *foreign])
    faults: list[str] = []
    entries: dict[str, Entry] = {}
    for number, layer in enumerate(layers):
        entries |= _by_field_name([replace(entry, layer=number) for entry in layer], task, aliases, known, faults)

    theirs = None
    if program is TRL:
        translate_trl(theirs := ForeignConfig(entries, TRL, task, -1, faults))
    elif program:
        first = next(number for number, layer in enumerate(layers) if any(entry.key in MARKS for entry in layer))
        translate(theirs := ForeignConfig(entries, program, task, first, faults))
    settings = _checked(entries, task, faults)
    idle = {name: NO_EFFECT[name] for name in entries if name in NO_EFFECT}
    if theirs:
        theirs.report()
        os.environ.update(theirs.environment)
        idle = theirs.idle | idle
    report_no_effect(idle)
    return settings


def _checked(entries: dict[str, Entry], task: str, faults: list[str]) -> Settings:
    """Validates only each key's final value, so that a flag can turn off what a file asks for."""
    keys, groups = KEYS[task], TASKS[task].groups
    values: dict[str, dict[str, Any]] = {group: {} for group in groups}
    sources = {}
    for name, entry in entries.items():
        if name not in keys and name in OFF_VALUES and not is_off(name, entry.value):
            faults.append(f"{entry.source}: {refusal(name, entry.value)}")
        elif name in keys and entry.source == COMMAND_LINE and entry.value is True and bool not in keys[name].kinds:
            faults.append(f"{entry.source}: --{entry.key} needs a value: {keys[name].expected}.")
        elif name in keys:
            values[keys[name].group][name] = entry.value
            sources[name] = entry.source if entry.key == name else f"{entry.source} (as {entry.key})"

    given = Settings(**{group: group_class(**values[group]) for group, group_class in groups.items()})
    settings, value_faults = check(given, sources)
    raise_faults(faults + value_faults)
    return settings.with_fastest_attention(sources)


def _by_field_name(
    layer: Layer, task: str, aliases: Mapping[str, str], known: Collection[str], faults: list[str]
) -> dict[str, Entry]:
    """A layer's known entries under our spellings. What is wrong with its keys is added to `faults`."""
    entries: dict[str, Entry] = {}
    keys, spellings = {**TRL.keys, **KEYS[task]}, set()
    for entry in layer:
        name = aliases.get(entry.key, entry.key)
        if entry.key in spellings:
            faults.append(f"{entry.source}: {entry.key} is repeated. Keep one.")
        elif name not in known:
            remedy = _advice(entry, task, known) if len(faults) < _MOST_ADVISED else ""
            faults.append(f"{entry.source}: unknown key {entry.key!r}. {remedy}")
        elif (first := entries.setdefault(name, entry)) is not entry and not _agree(keys[name], first, entry):
            faults.append(
                f"{entry.source}: {first.key} ({shown(first.value)}) and {entry.key} ({shown(entry.value)}) "
                "are two spellings of one setting. Keep one."
            )
        spellings.add(entry.key)
    return entries


def _agree(key: Key, first: Entry, second: Entry) -> bool:
    try:
        return bool(key.convert(first.value) == key.convert(second.value))
    except ValueError:
        return False


def _advice(unknown: Entry, task: str, known: Collection[str]) -> str:
    """Advice on an unknown key. People follow wrong hints too, so it suggests a key only for a typo or a known name."""
    if owners := _owners(unknown.key):
        return f"It is a key of {owners}, not of {task}. Remove it."
    if unknown.key in TRL_KEYS:
        return trl.advice(unknown.key, task)
    if unknown.key.lower() in NO_KEY:
        return NO_KEY[unknown.key.lower()]
    if unknown.key in THEIR_KEYS and unknown.key not in OUR_KEY:
        return "It is a key of PaddleFormers or ERNIEKit, read only where the config's stage is SFT or DPO. Remove it."
    name, note = OUR_KEY.get(unknown.key.lower()) or (misspelt(unknown.key, known), "")
    if name is None and isinstance(unknown.value, dict):
        return f"Keys are not nested; if this is a section of a file in configs/, use `--configs {unknown.key}`."
    if name and name in known:
        return f"The nearest known key is {ALIASES[task].get(name, name)}. {note}".rstrip()
    if name and (owners := _owners(name)):
        return f"Here that is {name}, a key of {owners}, not of {task}. Remove it."
    return f"Remove it; `paddle-post {task} --help` lists the keys."


def _owners(key: str) -> str:
    return " and ".join(task for task in TASKS if key in known_keys(task))

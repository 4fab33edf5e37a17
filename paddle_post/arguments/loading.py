"""From a command line to checked settings."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from paddle_post.arguments.command_line import COMMAND_LINE, read_layers
from paddle_post.arguments.config_files import Entry, Layer
from paddle_post.arguments.hints import report_no_effect
from paddle_post.arguments.keys import GROUPS, KEYS, shown
from paddle_post.arguments.paddlenlp_keys import ALIASES, NO_EFFECT, OFF_VALUES, REPLACEMENTS, is_off
from paddle_post.arguments.settings import Settings
from paddle_post.arguments.unbuilt import refusal
from paddle_post.arguments.validation import check, raise_faults

_KNOWN_KEYS = [*KEYS, *ALIASES, *NO_EFFECT, *OFF_VALUES]
# Other trainers' names, which spelling alone would match to the wrong key.
_NEAREST_BY_MEANING = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "global_batch_size",
    "model": "model_name_or_path",
    "gradient_checkpointing": "recompute",
}


def load_settings(argv: Sequence[str]) -> Settings:
    """Validated settings from `CONFIG... [--configs NAME...] [--key value | --key=value | --flag]...`.

    PaddleNLP keys that have no effect are logged here, because the settings keep no trace of them.
    """
    faults: list[str] = []
    entries: dict[str, Entry] = {}
    for layer in read_layers(argv):
        entries |= _by_field_name(layer, faults)

    # Only the value that wins is judged, so that a flag can turn off what a file asks for.
    values: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    sources = {}
    for name, entry in entries.items():
        if name in OFF_VALUES and not is_off(name, entry.value):
            instead = f" Use {REPLACEMENTS[name]} instead." if name in REPLACEMENTS else ""
            faults.append(f"{entry.source}: {refusal(name, entry.value, OFF_VALUES[name][0])}{instead}")
        elif name in KEYS and entry.source == COMMAND_LINE and entry.value is True and bool not in KEYS[name].kinds:
            faults.append(f"{entry.source}: --{entry.key} needs a value: {KEYS[name].expected}.")
        elif name in KEYS:
            values[KEYS[name].group][name] = entry.value
            sources[name] = entry.source if entry.key == name else f"{entry.source} (as {entry.key})"

    given = Settings(**{group: group_class(**values[group]) for group, group_class in GROUPS.items()})
    settings, value_faults = check(given, sources)
    raise_faults(faults + value_faults)
    report_no_effect({name: NO_EFFECT[name] for name in entries if name in NO_EFFECT})
    return settings


def _by_field_name(layer: Layer, faults: list[str]) -> dict[str, Entry]:
    """A layer's known entries under our spellings. What is wrong with its keys is added to `faults`."""
    entries: dict[str, Entry] = {}
    spellings = set()
    for entry in layer:
        name = ALIASES.get(entry.key, entry.key)
        if entry.key in spellings:
            faults.append(f"{entry.source}: {entry.key} is repeated. Keep one.")
        elif name not in _KNOWN_KEYS:
            faults.append(f"{entry.source}: unknown key {entry.key!r}. {_advice(entry)}")
        elif (first := entries.setdefault(name, entry)) is not entry and not _agree(name, first.value, entry.value):
            faults.append(
                f"{entry.source}: {first.key} ({shown(first.value)}) and {entry.key} ({shown(entry.value)}) "
                "are two spellings of one setting. Keep one."
            )
        spellings.add(entry.key)
    return entries


def _agree(name: str, first: Any, second: Any) -> bool:
    try:
        return bool(KEYS[name].convert(first) == KEYS[name].convert(second))
    except ValueError:
        return False


def _advice(unknown: Entry) -> str:
    if isinstance(unknown.value, dict):
        return f"Keys are not nested; if this is a section of a file in configs/, use `--configs {unknown.key}`."
    spelling = _NEAREST_BY_MEANING.get(unknown.key, unknown.key.lower())
    # A distant match is only worth naming if the key does something.
    matches = get_close_matches(spelling, _KNOWN_KEYS, n=1, cutoff=0.8)
    nearest = (matches or get_close_matches(spelling, [*KEYS, *ALIASES], n=1, cutoff=0))[0]
    return f"The nearest known key is {ALIASES.get(nearest, nearest)}."

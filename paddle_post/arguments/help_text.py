"""The part of `--help` that lists the keys."""

import textwrap
from types import NoneType

from paddle_post.arguments.keys import KEYS, Key
from paddle_post.arguments.paddlenlp_keys import ALIASES
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.values import shown

_WIDTH = 100
_KIND_NAMES = {
    bool: "BOOL",
    int: "INT",
    float: "FLOAT",
    str: "TEXT",
    NoneType: "null",
    list[str]: "TEXT,...",
    list[float]: "FLOAT,...",
}
_INTRODUCTION = (
    "Each key goes in a JSON or YAML file, or on the command line as `--key value` or `--key=value`; a bare `--key` "
    "means true. Later files override earlier ones, `--configs NAME...` adds named sections of the YAML files in "
    "configs/, and flags override all."
)


def settings_help(task: str = "dpo") -> str:
    blocks = [textwrap.fill(_INTRODUCTION, _WIDTH)]
    for group, group_class in TASKS[task].groups.items():
        entries = [_entry(key, task) for key in KEYS[task].values() if key.group == group]
        blocks.append("\n".join([f"{group} keys ({group_class.__name__}):", *entries]))
    return "\n\n".join(blocks)


def accepted_values(key: Key) -> str:
    return "|".join([*key.choices, *(_KIND_NAMES.get(kind, "JSON") for kind in key.kinds)])


def _entry(key: Key, task: str) -> str:
    default = "" if key.default in (None, "") else f"  (default: {shown(key.default)})"
    sentences = [key.help]
    if aliases := [alias for alias, name in ALIASES[task].items() if name == key.name]:
        sentences.append(f"Also spelt {', '.join(aliases)}.")
    if key.per_source:
        sentences.append("A source can override it.")
    description = textwrap.fill(" ".join(sentences), _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"  --{key.name} {accepted_values(key)}{default}\n{description}"

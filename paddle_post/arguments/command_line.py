"""Turns `CONFIG... [key=value]... [--configs NAME...] [--key value]...` into layers. Later layers win."""

import os
import re
from collections.abc import Sequence
from typing import Any

from paddle_post.arguments.config_files import YAML_SUFFIXES, Entry, Layer, read_file, read_override, read_section
from paddle_post.arguments.groups import SECRET
from paddle_post.common.errors import InputError

COMMAND_LINE = "command line"

_FILE_SUFFIXES = (".json", *YAML_SUFFIXES)
# Lists that TRL's commands take as several words.
_LISTS = (
    *("reward_funcs", "reward_weights", "loss_type", "loss_weights", "report_to"),
    *("lora_target_modules", "lora_target_parameters", "lora_modules_to_save"),
)


def read_layers(argv: Sequence[str]) -> list[Layer]:
    files, options = _split(argv)
    layers = [layer for name in files for layer in read_file(name)]
    flags: list[Layer] = []
    for key, words in options:
        if key == "config" and words:  # as TRL's commands take a file
            layers += [layer for name in words for layer in read_file(name)]
        elif key == "configs":
            if not words:
                raise InputError("--configs needs the names of sections, such as `--configs defaults_dpo debug_dpo`.")
            for name in words:
                layers += read_file(name) if name.lower().endswith(_FILE_SUFFIXES) else read_section(name)
        elif len(words) > 1 and key in _LISTS and not any(word.lower().endswith(_FILE_SUFFIXES) for word in words):
            flags.append([Entry(key, words, COMMAND_LINE)])
        elif len(words) > 1:
            raise InputError(
                f"--{key} takes one value, but {'another' if key == SECRET else repr(words[1])} follows it. "
                "Put config files before the flags, and quote a value that has spaces."
            )
        else:
            # Each flag is a separate layer, so that a script can append one to override an earlier one.
            flags.append([Entry(key, words[0] if words else True, COMMAND_LINE)])
    return layers + flags


def without_secret(argv: Sequence[str]) -> list[str]:
    """The command line without the hub token, so that it can be shown or stored."""

    def key(word: str) -> str:
        return word.partition("=")[0].removeprefix("--").replace("-", "_")

    return [
        word
        for before, word in zip(["", *argv], argv, strict=False)
        if key(word) != SECRET and (key(before) != SECRET or "=" in before)
    ]


def _split(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    """The words before the first option, and each option with the words after it."""
    files: list[str] = []
    options: list[tuple[str, list[Any]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.append((name.replace("-", "_"), [value] if equals else []))
        elif _is_override(word) and (not options or options[-1][1]):
            name, _, value = word.partition("=")
            options.append((name, [value if name == "configs" else read_override(name, value)]))
        elif options:
            options[-1][1].append(word)
        elif word.startswith("-"):
            raise InputError(f"{word} is not an option: flags start with two dashes. --help lists them.")
        else:
            files.append(word)
    return files, options


def _is_override(word: str) -> bool:
    return bool(re.match(r"\w+=", word)) and not os.path.exists(word)

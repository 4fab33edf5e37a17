"""The training keys that say how rows are read, as flags of a command that has no config."""

import argparse
from typing import Any

from paddle_post.arguments import DataArgument, load_settings
from paddle_post.arguments.keys import KEYS

_FILE_KEYS = (
    *("dataset_format", "dataset_encoding", "dataset_quoting"),
    *("role_names", "winner_names", "ignored_fields", "prompt_turns"),
)
_ROW_KEYS = [name for name in KEYS["dpo"] if name.startswith("field_") or name in _FILE_KEYS]


def add_row_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the rows of --prompts, read as in training")
    for name in _ROW_KEYS:
        group.add_argument(f"--{name}", metavar="VALUE", help=KEYS["dpo"][name].help)


def given_row_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _ROW_KEYS if (value := getattr(args, name)) is not None}


def row_options(args: argparse.Namespace) -> DataArgument:
    flags = given_row_flags(args) | {"model_name_or_path": args.models[0]}
    data = load_settings([f"--{name}={value}" for name, value in flags.items()], "dpo").data
    return DataArgument(**{name: getattr(data, name) for name in _ROW_KEYS})

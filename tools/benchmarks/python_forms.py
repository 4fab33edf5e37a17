"""Does a command's work through the package's Python interface."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import paddle_post as post

_TRAINERS = {"online_dpo": "OnlineDPO", "distill": "Distillation"}


def _rows(path: str) -> list[dict[str, Any]]:
    return list(map(json.loads, Path(path).read_bytes().splitlines()))


def call(words: list[str], keys: dict[str, Any]) -> None:
    """The rows are passed as a list, not as a file."""
    command, *arguments = words
    if command == "merge-lora":
        post.merge_lora(*arguments, **keys)
    elif command in ("generate", "compare"):
        getattr(post, command)(arguments, **keys | {"prompts": _rows(keys["prompts"])})
    else:
        name, keys = _TRAINERS.get(command, command.upper()), dict(keys)
        rows = _rows(keys.pop("train_dataset_path"))
        kinds = (getattr(post, name + kind) for kind in ("ModelArgument", "DataArgument", "TrainingArguments"))
        groups = [kind(**{key.name: keys.pop(key.name) for key in fields(kind) if key.name in keys}) for kind in kinds]
        getattr(post, f"{name}Trainer")(*groups, train_rows=rows, **keys).train()

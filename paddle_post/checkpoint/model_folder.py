"""A model's config and weights under Hugging Face's names, checked against each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.checkpoint.format import MANIFEST, find_damage
from paddle_post.checkpoint.paddlenlp.config import config_from_paddlenlp
from paddle_post.checkpoint.paddlenlp.families import Architecture
from paddle_post.checkpoint.paddlenlp.layout import from_paddlenlp, has_paddlenlp_names
from paddle_post.checkpoint.paddlenlp.stored_weights import find_weights
from paddle_post.checkpoint.tensor_files import Tensors
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.models.config import EMBEDDING, HEAD, ModelConfig


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    raw_config: dict[str, Any]  # in Hugging Face's spelling
    config: ModelConfig
    tensors: Tensors  # exactly `config.tensor_shapes()`
    weight_files: list[Path]


def read_config(folder: Path) -> tuple[dict[str, Any], ModelConfig]:
    raw = read_raw_config(folder)
    return raw, ModelConfig.parse(raw, str(folder / "config.json"))


def read_raw_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model. Give a model's folder or hub name.")
    return config_from_paddlenlp(read_json_object(path), str(path))


def open_model(folder: Path, verify: bool = True) -> ModelFolder:
    """A Hugging Face or PaddleNLP folder, or a checkpoint. Holds no weights; `verify` hashes a checkpoint's files."""
    if verify:
        refuse_damage(folder)
    raw, config = read_config(folder)
    stored = find_weights(folder, config.tied)
    tensors = stored.tensors
    if has_paddlenlp_names(tensors):
        tensors = from_paddlenlp(tensors, Architecture.parse(raw, str(folder / "config.json")), folder)
    return ModelFolder(folder, raw, config, checked_tensors(tensors, config.tensor_shapes(), folder), stored.files)


def refuse_damage(folder: Path) -> None:
    if (folder / MANIFEST).exists() and (damage := find_damage(folder)):
        raise InputError(f"The checkpoint {folder} is damaged: {damage}. Restore it, or use an earlier one.")


def checked_tensors(stored: Tensors, shapes: Mapping[str, tuple[int, ...]], folder: Path) -> Tensors:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if HEAD not in shapes and HEAD in tensors:
        head, first_rows = tensors.pop(HEAD), (slice(0, 16),)
        if not np.array_equal(tensors.setdefault(EMBEDDING, head).read(first_rows), head.read(first_rows)):
            raise InputError(
                f"{folder}: config.json ties the head to the embedding, but their weights differ. "
                "Set tie_word_embeddings to false there."
            )
    if faults := shape_faults(tensors, shapes):
        raise InputError(
            f"The weights in {folder} do not match its config.json: {faults}. Restore the folder or download it again."
        )
    return {name: tensors[name] for name in shapes}


def shape_faults(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The first few differences; empty when there is none."""
    faults = [f"{name} is missing" for name in shapes if name not in tensors]
    faults += [f"{name} is no part of such a model" for name in tensors if name not in shapes]
    faults += [
        f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]
    return "; ".join(faults[:3]) + (f" (and {len(faults) - 3} more)" if len(faults) > 3 else "")

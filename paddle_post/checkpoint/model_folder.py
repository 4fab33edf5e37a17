"""A model's config and weights under Hugging Face's names, checked against each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.checkpoint.tensor_files import Tensors, read_shards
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
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model. Give a model's folder or hub name.")
    raw = read_json_object(path)
    return raw, ModelConfig.parse(raw, str(path))


def open_model(folder: Path) -> ModelFolder:
    """Reads the files' headers, but no weights."""
    raw, config = read_config(folder)
    stored = read_shards(folder, "model")
    if stored is None:
        raise InputError(
            f"{folder} has no model.safetensors or model.safetensors.index.json. "
            "For a model in another format, save it again with transformers' save_pretrained."
        )
    files = sorted({tensor.path for tensor in stored.values()})
    return ModelFolder(folder, raw, config, checked_tensors(stored, config, folder), files)


def checked_tensors(stored: Tensors, config: ModelConfig, folder: Path) -> Tensors:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied and HEAD in tensors:
        head, first_rows = tensors.pop(HEAD), (slice(0, 16),)
        if not np.array_equal(tensors.setdefault(EMBEDDING, head).read(first_rows), head.read(first_rows)):
            raise InputError(
                f"{folder}: config.json ties the head to the embedding, but their weights differ. "
                "Set tie_word_embeddings to false there."
            )
    shapes = config.tensor_shapes()
    faults = [f"{name} is missing" for name in shapes if name not in tensors]
    faults += [f"{name} is no part of such a model" for name in tensors if name not in shapes]
    faults += [
        f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]
    if faults:
        more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
        raise InputError(
            f"The weights in {folder} do not match its config.json: {'; '.join(faults[:3])}{more}. "
            "Restore the folder or download it again."
        )
    return {name: tensors[name] for name in shapes}

"""A model's config and weights under Hugging Face's names, checked against each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.checkpoint.adapter import ADAPTER_WEIGHTS, BASE_CONFIG, Adapter, read_adapter
from paddle_post.checkpoint.format import MANIFEST, find_damage
from paddle_post.checkpoint.paddlenlp.config import config_from_paddlenlp
from paddle_post.checkpoint.paddlenlp.layout import from_paddlenlp, has_paddlenlp_names
from paddle_post.checkpoint.paddlenlp.stored_weights import WEIGHTS, find_weights
from paddle_post.checkpoint.tensor_files import Tensors, shape_faults
from paddle_post.common import hub
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.common.named_model import NamedModel
from paddle_post.models.config import EMBEDDING, HEAD, SCORE, ModelConfig


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    raw_config: dict[str, Any]  # in Hugging Face's spelling
    config: ModelConfig
    tensors: Tensors  # exactly `config.tensor_shapes()`
    weight_files: list[Path]  # all that the tensors depend on
    # Where the folder holds an adapter, the fields above describe the two merged.
    adapter: Adapter | None = None
    base: "ModelFolder | None" = None


def fetch_model(name: str, key: str) -> Path:
    """The folder of the model or adapter that the setting `key` names, weights included."""
    if hub.adapter_config_path(hub.model_folder(name, key, hub.CONFIGS)):
        return hub.model_folder(name, key, ADAPTER_WEIGHTS, also=[BASE_CONFIG])
    return hub.model_folder(name, key, WEIGHTS)


def read_config(folder: Path) -> tuple[dict[str, Any], ModelConfig]:
    raw = read_raw_config(folder)
    return raw, ModelConfig.parse(raw, str(folder / "config.json"))


def read_raw_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model. Give a model's folder or hub name.")
    return config_from_paddlenlp(read_json_object(path), str(path))


def open_model(folder: Path, verify: bool = True, base: Path | None = None) -> ModelFolder:
    """A Hugging Face or PaddleNLP model, a checkpoint, or an adapter merged into `base` or the base that it records.

    Holds no weights; `verify` hashes a checkpoint's files.
    """
    if verify:
        refuse_damage(folder)
    if base or hub.adapter_config_path(folder):
        return _open_adapter(folder, base or fetch_model(*NamedModel(str(folder), str(folder)).base), verify)
    raw, config = read_config(folder)
    stored = find_weights(folder, config.tied)
    tensors = from_paddlenlp(stored.tensors, config, folder) if has_paddlenlp_names(stored.tensors) else stored.tensors
    return ModelFolder(folder, raw, config, checked_tensors(tensors, config.tensor_shapes(), folder), stored.files)


def _open_adapter(folder: Path, base_folder: Path, verify: bool) -> ModelFolder:
    refuse_adapter_as_base(base_folder)
    base = open_model(base_folder, verify)
    adapter = read_adapter(folder, base.config)
    raw = adapter.config.described_in(base.raw_config)
    files = [*base.weight_files, *adapter.stored.files, adapter.config_path]
    return ModelFolder(folder, raw, adapter.config, adapter.merged(base.tensors), files, adapter, base)


def refuse_adapter_as_base(folder: Path) -> None:
    if hub.adapter_config_path(folder):
        raise InputError(
            f"{folder} is an adapter, and cannot be the base of another. Merge it first with `paddle-post merge-lora`."
        )


def refuse_damage(folder: Path) -> None:
    if (folder / MANIFEST).exists() and (damage := find_damage(folder)):
        raise InputError(f"The checkpoint {folder} is damaged: {damage}. Restore it, or use an earlier one.")


def checked_tensors(stored: Tensors, shapes: Mapping[str, tuple[int, ...]], folder: Path) -> Tensors:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if SCORE in shapes:
        tensors.pop(HEAD, None)
    elif HEAD not in shapes and HEAD in tensors:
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

"""A LoRA adapter, read from peft's files or PaddleNLP's and checked against its base model."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.checkpoint.paddlenlp.layout import from_paddlenlp
from paddle_post.checkpoint.paddlenlp.pickle_reader import read_pickle
from paddle_post.checkpoint.paddlenlp.stored_weights import StoredWeights, pickled_tensors
from paddle_post.checkpoint.tensor_files import Readable, Tensors, read_shards, shape_faults
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.common.hub import PADDLENLP_LORA_CONFIG, PEFT_CONFIG, adapter_config_path
from paddle_post.common.named_model import Base
from paddle_post.models.config import EMBEDDING, HEAD, SCORE, ModelConfig
from paddle_post.models.lora_config import LORA_A, LORA_B, Lora, can_train_whole
from paddle_post.models.pieces import Region

PEFT_WEIGHTS = "adapter_model.safetensors"
BASE_CONFIG = "base_config.json"  # under the name config.json, transformers would take the adapter for a model
_PDPARAMS = "lora_model_state.pdparams"
ADAPTER_WEIGHTS = (PEFT_WEIGHTS, "peft_model.safetensors", "peft_model.safetensors.index.json", _PDPARAMS)
_PEFT_PREFIX = "base_model.model."

# With any of these set, the adapted weight is something other than W + scaling * B @ A.
_VARIANTS = (
    *("pissa", "loraga", "lora_use_mixer", "use_mora", "do_qat", "enable_lora_list", "trainable_bias"),
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"),
    *("lora_bias", "trainable_token_indices", "target_parameters", "use_bdlora", "arrow_config", "kasa_config"),
)
# peft's other starts also alter the base model.
_ONLY_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_MERGE_ELSEWHERE = "Merge the adapter in the library that made it, and give the merged model."


@dataclass(frozen=True, kw_only=True)
class Adapter:
    lora: Lora
    config: ModelConfig  # the base's, after what the adapter does to its head and vocabulary
    tensors: Tensors  # exactly `lora.tensor_shapes(config)`
    stored: StoredWeights
    config_path: Path

    def beside(self, base: Tensors) -> Tensors:
        """All of the model's tensors, and the adapter's matrices."""
        tensors = {HEAD: base[EMBEDDING], **base, **self.tensors}  # the adapter may untie the head
        return {name: tensors[name] for name in (*self.config.tensor_shapes(), *self.tensors)}

    def merged(self, base: Tensors) -> Tensors:
        tensors = dict(self.beside(base))
        for module in self.lora.modules:
            name, a, b = f"{module}.weight", tensors.pop(f"{module}.{LORA_A}"), tensors.pop(f"{module}.{LORA_B}")
            tensors[name] = _Merged(tensors[name], a, b, self.lora.scaling)
        return tensors


@dataclass(frozen=True)
class _Merged:
    weight: Readable
    a: Readable
    b: Readable
    scaling: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def read(self, region: Region = ()) -> np.ndarray:
        rows, columns = (*region, slice(None), slice(None))[:2]
        values = (self.b.read((rows,)) * np.float32(self.scaling)) @ self.a.read((slice(None), columns))
        values += self.weight.read(region)
        return values


def read_adapter(folder: Path, base: ModelConfig) -> Adapter:
    """Holds no weights."""
    path = adapter_config_path(folder)
    if path is None:
        raise InputError(f"{folder} has no {PEFT_CONFIG} or {PADDLENLP_LORA_CONFIG}. Give a LoRA adapter's folder.")
    raw = read_json_object(path)
    _check_config(raw, path)
    if path.name == PEFT_CONFIG:
        stored = _required(read_shards(folder, "adapter_model"), folder / PEFT_WEIGHTS)
        tensors = {_own_name(name): tensor for name, tensor in stored.items()}
    else:
        pickled = pickled_tensors(read_pickle(folder / _PDPARAMS)) if (folder / _PDPARAMS).exists() else None
        stored = _required(read_shards(folder, "peft_model") or pickled, folder / "peft_model.safetensors.index.json")
        tensors = from_paddlenlp(stored, base, folder)

    config = _adapted_config(base, raw, tensors)
    if config.tied and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    modules = {name.rpartition(".")[0] for name in tensors if name.endswith((LORA_A, LORA_B))}
    trained = {name for name in tensors if not name.endswith((LORA_A, LORA_B))}
    if foreign := (modules - config.projections().keys()) | {name for name in trained if not can_train_whole(name)}:
        raise InputError(
            f"{folder}: the adapter has {min(foreign)}. It may have LoRA matrices for the base model's projections, "
            f"and the whole of its embedding, head and norms. Check the base model. {_MERGE_ELSEWHERE}"
        )
    if config.vocab_size != base.vocab_size:
        trained |= {EMBEDDING, HEAD} & config.tensor_shapes().keys()
    if config.reward_head and not base.reward_head:
        trained.add(SCORE)
    lora = Lora(
        rank=raw["r"],
        alpha=raw["lora_alpha"],
        dropout=raw.get("lora_dropout") or 0.0,
        rank_stabilized=bool(raw.get("rslora") or raw.get("use_rslora")),
        modules=frozenset(modules),
        trained=frozenset(trained),
    )
    if faults := shape_faults(tensors, shapes := lora.tensor_shapes(config)):
        raise InputError(
            f"The adapter in {folder} does not match its rank and base model: {faults}. "
            "Restore the folder, or give the right base model."
        )
    ordered = {name: tensors[name] for name in shapes}
    return Adapter(lora=lora, config=config, tensors=ordered, stored=StoredWeights(stored), config_path=path)


def _adapted_config(base: ModelConfig, raw: dict[str, Any], tensors: Tensors) -> ModelConfig:
    config = base.with_reward_head() if SCORE in tensors or raw.get("task_type") == "SEQ_CLS" else base
    if rows := [tensors[name].shape[0] for name in (EMBEDDING, HEAD) if name in tensors and tensors[name].shape]:
        config = replace(config, vocab_size=rows[0])
        # peft trains a copy of each module that it is told to save, and ties the copies only on request.
        saved = {str(name).rpartition(".")[2] for name in raw.get("modules_to_save") or ()}
        if saved & {"embed_tokens", "lm_head"} and not raw.get("ensure_weight_tying"):
            config = replace(config, tied=False)
    return config


def _required(tensors: Tensors | None, path: Path) -> Tensors:
    if not tensors:
        raise InputError(
            f"The adapter's weights are missing: expected {path}. Restore the folder, or save it again as safetensors."
        )
    return tensors


def _check_config(raw: dict[str, Any], path: Path) -> None:
    refused = [key for key in _VARIANTS if raw.get(key)]
    refused += [key for key, allowed in _ONLY_VALUES.items() if raw.get(key, allowed[0]) not in allowed]
    if refused:
        raise InputError(
            f"{path}: {refused[0]} is {raw[refused[0]]!r}, and only plain LoRA and rsLoRA are read. {_MERGE_ELSEWHERE}"
        )
    for key, types in (("r", (int,)), ("lora_alpha", (int, float))):
        if type(raw.get(key)) not in types or not 0 < raw[key] < math.inf:
            raise InputError(f"{path}: {key} must be a positive number, not {raw.get(key)!r}. Restore the file.")


def _own_name(peft_name: str) -> str:
    name = peft_name.removeprefix(_PEFT_PREFIX)
    return name.removesuffix(".weight") if name.endswith((f"{LORA_A}.weight", f"{LORA_B}.weight")) else name


def peft_names(name: str, tied: bool) -> list[str]:
    """What peft's file calls one of an adapter's tensors. It holds a tied one twice."""
    if name.endswith((LORA_A, LORA_B)):
        return [f"{_PEFT_PREFIX}{name}.weight"]
    return [_PEFT_PREFIX + each for each in ((EMBEDDING, HEAD) if tied and name == EMBEDDING else (name,))]


def peft_config(lora: Lora, config: ModelConfig, base: Base) -> dict[str, Any]:
    ties = config.tied and EMBEDDING in lora.trained
    saved = sorted(name.removesuffix(".weight") for name in lora.trained | ({HEAD} if ties else set()))
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.reward_head else "CAUSAL_LM",
        **_shared_config(lora, base),
        "use_rslora": lora.rank_stabilized,
        "target_modules": _short_names(lora.modules, config),
        "modules_to_save": saved or None,
        **({"ensure_weight_tying": True} if ties else {}),
    }


def paddlenlp_config(lora: Lora, config: ModelConfig, base: Base) -> dict[str, Any]:
    trained = lora.trained | ({HEAD} if config.tied and EMBEDDING in lora.trained else set())
    return _shared_config(lora, base) | {
        "rslora": lora.rank_stabilized,
        "target_modules": [rf".*\.{name}" for name in _short_names(lora.modules, config)],
        "trainable_modules": [name.replace("model.", f"{config.model_type}.", 1) for name in sorted(trained)] or None,
    }


def _shared_config(lora: Lora, base: Base) -> dict[str, Any]:
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    return {"base_model_name_or_path": base.name, **({"revision": base.revision} if base.revision else {}), **settings}


def _short_names(modules: Collection[str], config: ModelConfig) -> list[str]:
    """The projections' own names when every layer has them; otherwise each with its layer."""
    projections = sorted({module.rpartition(".")[2] for module in modules})
    if len(modules) == len(projections) * config.layers:
        return projections
    return [module.removeprefix("model.") for module in config.projections() if module in modules]

"""LoRA adapters, between PaddleNLP's files and peft's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_post.checkpoint.paddlenlp.families import Architecture
from paddle_post.checkpoint.paddlenlp.layout import from_paddlenlp
from paddle_post.checkpoint.paddlenlp.pickle_reader import read_pickle
from paddle_post.checkpoint.paddlenlp.stored_weights import StoredWeights, pickled_tensors
from paddle_post.checkpoint.tensor_files import Tensors, read_shards
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object

PADDLENLP_CONFIG, PEFT_CONFIG = "lora_config.json", "adapter_config.json"
_PDPARAMS = "lora_model_state.pdparams"
ADAPTER_FILES = (PADDLENLP_CONFIG, PEFT_CONFIG, _PDPARAMS, "adapter_model.safetensors", "peft_model*.safetensors*")
_PEFT_PREFIX = "base_model.model."
_SIDES = ("lora_A", "lora_B")

# With any of these set, the adapted weight is something other than W + scaling * B @ A.
_VARIANTS = (
    *("pissa", "loraga", "lora_use_mixer", "use_mora", "do_qat", "enable_lora_list"),
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # peft's others also alter the base model


@dataclass(frozen=True, kw_only=True)
class Adapter:
    tensors: Tensors  # `<Hugging Face's module>.lora_A`, [rank, in], and `.lora_B`, [out, rank]
    dtype: str
    rank: int
    alpha: float
    rank_stabilized: bool
    dropout: float
    modules: list[str]

    def peft_tensors(self) -> Tensors:
        return {f"{_PEFT_PREFIX}{name}.weight": tensor for name, tensor in self.tensors.items()}

    def peft_config(self, architecture: Architecture) -> dict[str, Any]:
        own = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "use_rslora": self.rank_stabilized}
        return self._shared_config() | own | {"target_modules": self._targets(architecture)}

    def paddlenlp_config(self, architecture: Architecture, dtype: str) -> dict[str, Any]:
        patterns = [".*" + re.escape(target) for target in self._targets(architecture)]
        return self._shared_config() | {"rslora": self.rank_stabilized, "dtype": dtype, "target_modules": patterns}

    def _shared_config(self) -> dict[str, Any]:
        return {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}

    def _targets(self, architecture: Architecture) -> list[str]:
        """The projections' own names when every layer has them; otherwise each with its layer."""
        projections = sorted({module.rpartition(".")[2] for module in self.modules})
        if len(self.modules) == len(projections) * architecture.config.layers:
            return projections
        return [module.removeprefix("model.") for module in self.modules]


def adapter_config_path(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / PADDLENLP_CONFIG, folder / PEFT_CONFIG)), None)


def read_adapter(config_path: Path, architecture: Architecture) -> Adapter:
    folder, config = config_path.parent, read_json_object(config_path)
    _check_config(config, config_path)
    tensors: Tensors
    if config_path.name == PEFT_CONFIG:
        stored = _required(read_shards(folder, "adapter_model"), folder / "adapter_model.safetensors")
        tensors = {name.removeprefix(_PEFT_PREFIX).removesuffix(".weight"): tensor for name, tensor in stored.items()}
    else:
        pickled = pickled_tensors(read_pickle(folder / _PDPARAMS)) if (folder / _PDPARAMS).exists() else None
        stored = _required(read_shards(folder, "peft_model") or pickled, folder / "peft_model.safetensors.index.json")
        tensors = from_paddlenlp(stored, architecture, folder)
    return Adapter(
        tensors=tensors,
        dtype=StoredWeights(stored).dtype,
        rank=config["r"],
        alpha=config["lora_alpha"],
        rank_stabilized=bool(config.get("rslora") or config.get("use_rslora")),
        dropout=config.get("lora_dropout", 0.0),
        modules=_checked_modules(tensors, config["r"], architecture.tensor_shapes(), folder),
    )


def _required(tensors: Tensors | None, path: Path) -> Tensors:
    if not tensors:
        raise InputError(f"The adapter's weights are missing: expected {path}. Restore the folder.")
    return tensors


def _check_config(config: dict[str, Any], path: Path) -> None:
    refused = [key for key in _VARIANTS if config.get(key)]
    refused += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if refused:
        raise InputError(
            f"{path}: {refused[0]} is {config[refused[0]]!r}, and only plain LoRA and rsLoRA convert. "
            "Merge the adapter in the library that made it, and convert the merged model."
        )
    for key in ("r", "lora_alpha"):
        if type(config.get(key)) not in (int, float) or not 0 < config[key] < math.inf:
            raise InputError(f"{path}: {key} must be a positive number, not {config.get(key)!r}. Restore the file.")


def _checked_modules(tensors: Tensors, rank: int, shapes: Mapping[str, tuple[int, ...]], folder: Path) -> list[str]:
    for name in tensors:
        module, _, side = name.rpartition(".")
        if side not in _SIDES or not module.endswith("_proj") or f"{module}.weight" not in shapes:
            raise InputError(
                f"{folder}: {name} is no LoRA matrix of one of the base model's projections, and only those convert. "
                "Check the base model, or merge the adapter in the library that made it."
            )
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in tensors))
    for module in modules:
        outputs, inputs = shapes[f"{module}.weight"]
        for side, shape in zip(_SIDES, ((rank, inputs), (outputs, rank)), strict=True):
            name = f"{module}.{side}"
            if name not in tensors or tensors[name].shape != shape:
                raise InputError(
                    f"{folder}: {name} is missing, or not {list(shape)} as the rank and the base model require. "
                    "Restore the folder, or give the right model as --base_model."
                )
    return modules

"""An adapter's tensors and config as peft names and shapes them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_post.common.named_model import BaseModel
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.lora import LORA_A, LORA_B, Lora
from paddle_post.models.placement import Readable, Region, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.tensor_names import module_name, spec_name

MAGNITUDES = "lora_magnitude_vector"
PARTS = (LORA_A, LORA_B, MAGNITUDES)  # of an adapted module
_PREFIX = "base_model.model."
_INNER = ".base_layer"  # peft wraps the experts' module once for each of its two tensors


@dataclass(frozen=True)
class _ExpertsB:
    """Converts the experts' B between our [experts x outputs, rank] and peft's [outputs, rank x experts]."""

    tensor: Readable
    experts: int
    to_peft: bool

    @property
    def shape(self) -> tuple[int, ...]:
        (rows, columns), count = self.tensor.shape, self.experts
        return (rows // count, columns * count) if self.to_peft else (rows * count, columns // count)

    def read(self, region: Region = ()) -> np.ndarray:
        values = self.tensor.read()
        if self.to_peft:
            return values.reshape(self.experts, -1).T.reshape(self.shape)[region]
        return values.reshape(-1, self.experts).T.reshape(self.shape)[region]


def _expert_modules(modules: Collection[str], spec: ModelSpec) -> dict[str, str]:
    """Returns peft's name for each of `modules` that covers all of a layer's experts."""
    names: dict[str, str] = {}
    for block in spec.routed.values():
        adapted = [linear.fused_name for linear in block.experts.linears() if linear.fused_name in modules]
        names |= {name: name.rpartition(".")[0] + _INNER * (len(adapted) - 1 - at) for at, name in enumerate(adapted)}
    return names


def to_peft(tensors: Tensors, lora: Lora, spec: ModelSpec) -> dict[str, Readable]:
    """Renames the tensors for peft, whose file holds a tied embedding under both of its names."""
    stored, expert_modules = dict[str, Readable](), _expert_modules(lora.modules, spec)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if module in expert_modules and part == LORA_B:
            tensor = _ExpertsB(tensor, spec.experts, to_peft=True)
        names = [f"{expert_modules.get(module, module)}.{part}.weight"] if part in PARTS else [name]
        for stored_name in names + [HEAD] * (spec.tied and name == EMBEDDING):
            stored[_PREFIX + module_name(stored_name, spec)] = tensor
    return stored


def from_peft(stored: Tensors, spec: ModelSpec, config: Mapping[str, Any]) -> dict[str, Readable]:
    """Renames peft's tensors. After a resize, peft stores both the original and the trained copy of a saved module."""
    targets = tuple(f".{name}" for name in config.get("target_parameters") or ())
    stacks = (linear.fused_name for linear in spec.linears() if linear.experts)
    adapted = [name for name in stacks if any(f".{one}".endswith(targets) for one in (name, module_name(name, spec)))]
    expert_modules = {theirs: ours for ours, theirs in _expert_modules(adapted, spec).items()}
    tensors: dict[str, Readable] = {}
    for peft_name, tensor in stored.items():
        name = spec_name(peft_name.removeprefix(_PREFIX), spec)
        module, _, part = name.removesuffix(".weight").rpartition(".")
        if ".modules_to_save." in name:
            tensors.setdefault(name.replace(".modules_to_save.", "."), tensor)
        elif module in expert_modules and part == LORA_B and len(tensor.shape) == 2:
            tensors[f"{expert_modules[module]}.{part}"] = _ExpertsB(tensor, spec.experts, to_peft=False)
        elif ".original_module." not in name:
            tensors[f"{expert_modules.get(module, module)}.{part}" if part in PARTS else name] = tensor
    return tensors


def peft_config(lora: Lora, spec: ModelSpec, base: BaseModel) -> dict[str, Any]:
    ties, experts = spec.tied and EMBEDDING in lora.trained, _expert_modules(lora.modules, spec)
    saved = sorted(module_name(name, spec) for name in lora.trained | ({HEAD} if ties else set()))
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.reward_head else "CAUSAL_LM",
        **shared_config(lora, base),
        "use_rslora": lora.rank_stabilized,
        "target_modules": target_names(lora.modules - experts.keys(), spec),
        "modules_to_save": [name.removesuffix(".weight") for name in saved] or None,
        **({"target_parameters": [module_name(name, spec) for name in experts]} if experts else {}),
        **({"ensure_weight_tying": True} if ties else {}),
    }


def shared_config(lora: Lora, base: BaseModel) -> dict[str, Any]:
    """The keys that peft's and PaddleNLP's adapter configs have in common."""
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    return {"base_model_name_or_path": base.name, **({"revision": base.revision} if base.revision else {}), **settings}


def target_names(modules: Collection[str], spec: ModelSpec) -> list[str]:
    """Returns short names such as q_proj if they select exactly `modules`, and otherwise names with the layer."""
    projections = sorted({module.rpartition(".")[2] for module in modules})
    if len(modules) == len(projections) * len(spec.layers) and not (spec.routed or spec.prefix):
        return projections
    return [module_name(module, spec).removeprefix("model.") for module in spec.modules() if module in modules]

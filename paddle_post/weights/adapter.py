"""A LoRA adapter, read from peft's files or PaddleNLP's and checked against its base model."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.common.hub import PADDLENLP_LORA_CONFIG, PEFT_CONFIG, adapter_config_path
from paddle_post.common.named_model import BaseModel
from paddle_post.common.quantization import INT8, NF4, UNQUANTIZED
from paddle_post.models.block_specs import EMBEDDING, HEAD, SCORE, VOCABULARY_TABLES, LinearSpec
from paddle_post.models.lora import LORA_A, LORA_B, Lora, can_train_whole
from paddle_post.models.placement import Readable, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.adapter_config import MERGE_ELSEWHERE, ONLY_MERGED, check_config, for_module
from paddle_post.weights.comparing import has_separate_head
from paddle_post.weights.merged_weights import MergedWeight, WithMagnitudes
from paddle_post.weights.paddlenlp.layout import from_paddlenlp
from paddle_post.weights.paddlenlp.pickles import pickled_tensors, read_pickle
from paddle_post.weights.paddlenlp.stored_weights import StoredWeights
from paddle_post.weights.paddlenlp.views import Stacked
from paddle_post.weights.peft import MAGNITUDES, PARTS, from_peft, shared_config, target_names
from paddle_post.weights.tensor_files import read_shards, shape_faults
from paddle_post.weights.tensor_names import file_name, module_name

PEFT_WEIGHTS = "adapter_model.safetensors"
BASE_CONFIG = "base_config.json"  # under the name config.json, transformers would take the adapter for a model
ALGORITHM_KEY = "weight_quantize_algo"  # in that file, where the adapter was trained on a quantized base
_PDPARAMS = "lora_model_state.pdparams"
ADAPTER_WEIGHTS = (PEFT_WEIGHTS, "peft_model.safetensors", "peft_model.safetensors.index.json", _PDPARAMS)
_PICKLED_BY_TORCH = "adapter_model.bin"


@dataclass(frozen=True, kw_only=True)
class Adapter:
    lora: Lora
    spec: ModelSpec  # the base's spec, with the adapter's changes to the head and the vocabulary
    tensors: Tensors  # those of `lora.tensor_shapes`, unless it has `variants`
    scalings: dict[str, float]  # by module
    variants: list[str]  # features that can be merged but not trained, such as use_dora
    stored: StoredWeights
    config_path: Path

    def refuse_variants(self, action: str, remedy: str) -> None:
        if self.variants:
            raise InputError(
                f"{self.config_path}: an adapter with {' and '.join(self.variants)} can be merged, but not {action}. "
                f"Merge it with `paddle-post merge-lora`, and {remedy}."
            )

    def beside(self, base: Tensors) -> Tensors:
        """Returns the model's tensors together with the adapter's matrices."""
        tensors = {HEAD: base[EMBEDDING], **base, **self.tensors}  # the adapter may untie the head
        return {name: tensors[name] for name in (*self.spec.tensor_shapes(), *self.tensors)}

    def merged(self, base: Tensors) -> Tensors:
        tensors = dict(self.beside(base))
        for module, linear in (self.spec.adaptable() | _only_merged(self.spec)).items():
            if module in self.lora.modules:
                tensors |= _merged_weights(linear, tensors, self.scalings[module])
        return {name: tensors[name] for name in self.spec.tensor_shapes()}


def _only_merged(spec: ModelSpec) -> dict[str, LinearSpec]:
    """The modules that peft can adapt and we can only merge: single experts, routers and shared experts' gates."""
    linears: dict[str, LinearSpec] = {}
    for block in spec.routed.values():
        for linear in block.experts.linears():
            linears |= {expert[0]: LinearSpec(linear.split, linear.inputs, (expert,)) for expert in linear.modules}
        for gate in filter(None, (block.router, block.shared_gate)):
            (outputs, inputs), module = gate.shape, gate.name.removesuffix(".weight")
            for name in filter(None, (module, gate.alias.removesuffix(".weight"))):
                linears[name] = LinearSpec("whole", inputs, ((module, outputs),), fused_name=name)
    return linears


def rows_of_a(linear: LinearSpec, rows_of_b: range, rank: int) -> range:
    """The rows of A that go with a projection's rows of B: all of them, or those of its expert."""
    first = rows_of_b.start * linear.experts // linear.outputs * rank
    return range(first, first + rank)


def _merged_weights(linear: LinearSpec, tensors: Tensors, scaling: float) -> dict[str, Readable]:
    """Returns the merged weight of each module that `linear` covers."""
    runs: dict[str, list[tuple[Readable, range]]] = defaultdict(list)
    for module, rows, adapter_rows, adapter in linear.projections():
        a, b, name = tensors[f"{adapter}.{LORA_A}"], tensors[f"{adapter}.{LORA_B}"], f"{module}.weight"
        parts = ((tensors[name], rows), (a, rows_of_a(linear, adapter_rows, b.shape[1])), (b, adapter_rows))
        weight, part_of_a, part_of_b = (Stacked([part]) for part in parts)
        merged: Readable = MergedWeight(weight, part_of_a, part_of_b, scaling)
        if magnitudes := tensors.get(f"{adapter}.{MAGNITUDES}"):
            merged = WithMagnitudes(merged, magnitudes)
        runs[name].append((merged, range(len(rows))))
    return {name: Stacked(row_runs) for name, row_runs in runs.items()}


def read_adapter(folder: Path, base: ModelSpec) -> Adapter:
    """Reads and checks the adapter's config and tensor shapes. Its weights stay on disk."""
    path = adapter_config_path(folder)
    if path is None:
        raise InputError(f"{folder} has no {PEFT_CONFIG} or {PADDLENLP_LORA_CONFIG}. Give a LoRA adapter's folder.")
    raw = read_json_object(path)
    check_config(raw, path)
    if path.name == PEFT_CONFIG:
        stored = _required(read_shards(folder, "adapter_model"), folder / PEFT_WEIGHTS)
        tensors = from_peft(stored, base, raw)
    else:
        pickled = pickled_tensors(read_pickle(folder / _PDPARAMS)) if (folder / _PDPARAMS).exists() else None
        stored = _required(read_shards(folder, "peft_model") or pickled, folder / "peft_model.safetensors.index.json")
        tensors = from_paddlenlp(stored, base, folder)

    config = _adapted_config(base, raw, tensors)
    if config.tied and has_separate_head(tensors):
        raise InputError(
            f"{folder}: the adapter ties the head to the embedding, but holds different weights for the two. To keep "
            f"both, list embed_tokens and lm_head in modules_to_save in {path.name}, without ensure_weight_tying."
            if path.name == PEFT_CONFIG
            else f"{folder}: the base model ties the head to the embedding, but the adapter holds different weights "
            "for the two. Give the base that it was trained on."
        )
    if config.tied and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    modules = {name.rpartition(".")[0] for name in tensors if name.endswith(PARTS)}
    trained = {name for name in tensors if not name.endswith(PARTS)}
    adaptable = config.adaptable() | (only_merged := _only_merged(config))
    if foreign := (modules - adaptable.keys()) | {name for name in trained if not can_train_whole(name)}:
        raise InputError(
            f"{folder}: the adapter has {min(foreign)}. It may have LoRA matrices for the base model's projections, "
            f"and the whole of its embedding, head and norms. Check the base model. {MERGE_ELSEWHERE}"
        )
    if config.vocab_size != base.vocab_size:
        trained |= set(VOCABULARY_TABLES) & config.tensor_shapes().keys()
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
    shapes, scalings = lora.tensor_shapes(config), {}
    for module in sorted(modules):
        names = _names_in_peft(module, base)
        module_lora = replace(
            lora,
            rank=for_module(raw, "rank_pattern", names, lora.rank),
            alpha=for_module(raw, "alpha_pattern", names, lora.alpha),
        )
        shapes |= module_lora.shapes_for(module, adaptable[module])
        shapes |= {f"{module}.{MAGNITUDES}": (adaptable[module].outputs,)} if raw.get("use_dora") else {}
        scalings[module] = module_lora.scaling
    if faults := shape_faults(tensors, shapes):
        raise InputError(
            f"The adapter in {folder} does not match its rank and base model: {faults}. "
            "Restore the folder, or give the right base model."
        )
    return Adapter(
        lora=lora,
        spec=config,
        tensors={name: tensors[name] for name in shapes},
        scalings=scalings,
        variants=[key for key in ONLY_MERGED if raw.get(key)]
        + [f"matrices for {module}" for module in sorted(modules & only_merged.keys())[:1]],
        stored=StoredWeights(stored),
        config_path=path,
    )


def recorded_algorithm(folder: Path) -> str | None:
    """Returns how the base was quantized when the adapter was trained."""
    path = folder / BASE_CONFIG
    if (algorithm := read_json_object(path).get(ALGORITHM_KEY) if path.exists() else None) not in (None, NF4, INT8):
        raise InputError(f"{path}: {ALGORITHM_KEY} is {algorithm!r}, which is not known. Upgrade paddle-post.")
    return algorithm


def records_its_training(folder: Path) -> bool:
    """Whether the base's quantization in training is known. peft does not record it, so `convert` writes null."""
    path = folder / BASE_CONFIG
    return path.exists() and read_json_object(path).get(ALGORITHM_KEY, UNQUANTIZED) is not None


def _names_in_peft(name: str, spec: ModelSpec) -> tuple[str, str]:
    """Before transformers renamed a family's modules, they had the names of its files."""
    return module_name(name, spec), file_name(name, spec)


def _adapted_config(base: ModelSpec, raw: dict[str, Any], tensors: Tensors) -> ModelSpec:
    config = base.with_reward_head() if SCORE in tensors or raw.get("task_type") == "SEQ_CLS" else base
    if rows := [tensors[name].shape[0] for name in (EMBEDDING, HEAD) if name in tensors and tensors[name].shape]:
        config = replace(config, vocab_size=rows[0])
        # peft trains a copy of each module that it is told to save, and ties the copies only on request.
        saved = tuple(f"{name}.weight" for name in raw.get("modules_to_save") or ())
        ends = (HEAD, *_names_in_peft(EMBEDDING, base))
        if any(name.endswith(saved) for name in ends) and not raw.get("ensure_weight_tying"):
            config = replace(config, tied=False)
    return config


def _required(tensors: Tensors | None, path: Path) -> Tensors:
    if tensors:
        return tensors
    cause = "is a torch pickle, which is not read. Load it in peft, and save it again with safe_serialization=True."
    if path.with_name(_PICKLED_BY_TORCH).exists():
        raise InputError(f"{path.with_name(_PICKLED_BY_TORCH)} {cause}")
    raise InputError(
        f"The adapter's weights are missing: expected {path}. Restore the folder. An {_PICKLED_BY_TORCH} {cause}"
    )


def paddlenlp_config(lora: Lora, spec: ModelSpec, base: BaseModel) -> dict[str, Any]:
    trained = lora.trained | ({HEAD} if spec.tied and EMBEDDING in lora.trained else set())
    return shared_config(lora, base) | {
        "rslora": lora.rank_stabilized,
        "target_modules": [rf".*\.{name}" for name in target_names(lora.modules, spec)],
        "trainable_modules": [name.replace("model.", f"{spec.model_type}.", 1) for name in sorted(trained)] or None,
    }

"""Stage 2: from a model's folders to its spec and its tensors, which are checked but not read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddle_post.common import machine
from paddle_post.common.commits import COMMIT
from paddle_post.common.digests import DigestMemory
from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest
from paddle_post.common.log import logger
from paddle_post.common.named_model import recorded_base
from paddle_post.common.quantization import Quantization
from paddle_post.common.threads import in_threads
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.families.multimodal import text_config
from paddle_post.models.hf_config import scaled_float_type, unread_quantization
from paddle_post.models.lora import Lora
from paddle_post.models.placement import Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.adapter import Adapter, read_adapter
from paddle_post.weights.bitsandbytes import from_bitsandbytes
from paddle_post.weights.checkpoint_format import MANIFEST, find_damage
from paddle_post.weights.comparing import has_separate_head
from paddle_post.weights.file_form import file_form, from_file_form
from paddle_post.weights.loading.find import IN_PADDLES_LAYOUT, ModelFiles, fetch_model, read_config
from paddle_post.weights.paddlenlp.layout import from_paddlenlp, has_paddlenlp_names
from paddle_post.weights.paddlenlp.stored_weights import StoredWeights, find_weights
from paddle_post.weights.quantizing import quantized
from paddle_post.weights.scaled_floats import from_scaled_floats
from paddle_post.weights.tensor_files import FileForm, StoredTensor, shape_faults, stored_in_bfloat16


@dataclass(frozen=True)
class Model:
    """A model's description. It holds no weights: each region of a tensor is read from its file on demand."""

    raw_config: dict[str, Any]  # in Hugging Face's spelling; with an adapter, this is the base's
    spec: ModelSpec
    tensors: Tensors  # those of the spec, and those of `lora`
    weight_files: list[Path] = field(default_factory=list)  # every file that the tensors depend on
    others: Tensors = field(default_factory=dict)  # stored with the model but not used, such as a vision tower
    quantization: Quantization | None = None  # of the base's projections
    adapter: Adapter | None = None  # the stored adapter, whether or not it has been merged
    lora: Lora | None = None  # the adapter that is held apart from the base's weights

    @property
    def published_dtype(self) -> str:
        """Qwen3.5 names it only in its text_config, and gpt-oss not at all."""
        text = text_config(self.raw_config)
        stated = (config.get(key) for config in (self.raw_config, text) for key in ("dtype", "torch_dtype"))
        if named := next(filter(None, stated), None):
            return named if named in ("bfloat16", "float16") else "float32"
        return "bfloat16" if scaled_float_type(text) == "mxfp4" or stored_in_bfloat16(self.tensors) else "float32"

    @property
    def published_in_bfloat16(self) -> frozenset[str]:
        """The tensors that the config says are stored in bfloat16, for a model whose files have not been read."""
        names = frozenset(self.spec.tensor_shapes() if self.published_dtype == "bfloat16" else ())
        scaled = self.spec.linears() if scaled_float_type(text_config(self.raw_config)) == "fp8" else ()
        return names.difference(*(linear.tensor_shapes() for linear in scaled))

    def merged(self) -> "Model":
        """The same model, with its adapter added to the base's weights."""
        if not (self.adapter and self.lora):
            return self
        return replace(self, tensors=self.adapter.merged(self.tensors), lora=None)

    def frozen(self) -> "Model":
        """The form in which a model runs when it does not train: merged, unless its base stays quantized."""
        if not (self.quantization and self.adapter and self.lora):
            return self.merged()
        self.adapter.refuse_variants("held beside quantized weights", "give the merged model")
        return replace(self, lora=replace(self.lora, dropout=0.0))

    def quantized(self, algorithm: str | None) -> "Model":
        if algorithm is None:
            return self
        tensors, quantization = quantized(self.tensors, self.spec, algorithm)
        return replace(self, tensors=tensors, quantization=quantization)

    def file_digests(self, cache_dir: Path, with_configs: bool = True) -> list[int | str]:
        files = (path for path in self.weight_files if with_configs or path.suffix != ".json")
        return in_threads(lambda path: DigestMemory(cache_dir).digest(path, file_digest), files, machine.thread_count())

    def configured_end_ids(self, generation_config: dict[str, Any]) -> list[Any]:
        ends = generation_config.get("eos_token_id", text_config(self.raw_config).get("eos_token_id"))
        return [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]

    def export_form(self, freeze_router: bool = False) -> tuple[Tensors, FileForm]:
        """The tensors that are saved in the chosen dtype, and the form of the files, which copy all the others."""
        untrained = {name: self.tensors[name] for name in sorted(self.spec.untrained(freeze_router))}
        rest = {name: tensor for name, tensor in self.tensors.items() if name not in untrained}
        return rest, file_form(self.spec, self.others, untrained)


def describe_model(files: ModelFiles, algorithm: str | None = None, verify: bool = True) -> Model:
    """Downloads the base's weights. `algorithm` is the quantization that was asked for; `verify` checks checksums."""
    base_folder = fetch_model(files.base_name, files.base_key)
    for folder in files.folders if verify else ():
        refuse_damage(folder)
    model = describe_folder(base_folder).quantized(files.algorithm(algorithm))
    if files.adapter_folder is None:
        return model
    adapter = read_adapter(files.adapter_folder, model.spec)
    (name, recorded), used = recorded_base(adapter.config_path), files.base_to_record
    if name == used.name and used.revision not in (None, recorded) and COMMIT.fullmatch(recorded or ""):
        logger.warning(
            "The adapter was trained on commit %s of %s, and is applied to %s.", recorded, name, used.revision
        )
    return replace(
        model,
        spec=adapter.spec,
        tensors=adapter.beside(model.tensors),
        weight_files=[*model.weight_files, *adapter.stored.files, adapter.config_path],
        adapter=adapter,
        lora=adapter.lora,
    )


def describe_folder(folder: Path) -> Model:
    """A Hugging Face model, a PaddleNLP model or a checkpoint, as it is stored."""
    raw, spec = read_config(folder)
    return checked_model(folder, raw, spec, find_weights(folder, spec.tied))


def checked_model(folder: Path, raw: dict[str, Any], spec: ModelSpec, stored: StoredWeights) -> Model:
    """Give the stored tensors Hugging Face's names and layout, and check them against the spec."""
    if any(name.startswith("ernie.") for name in stored.tensors):
        raise InputError(f"{folder} {IN_PADDLES_LAYOUT}")
    is_paddlenlps = has_paddlenlp_names(stored.tensors)
    found = from_paddlenlp(stored.tensors, spec, folder) if is_paddlenlps else from_bitsandbytes(stored.tensors, folder)
    if scaled_float_type(text := text_config(raw)):
        found = from_scaled_floats(found, text["quantization_config"], folder)
    raw = _unquantized(raw)  # the tensors read as floats
    found, others = from_file_form(found, spec)
    tensors = {name: tensor for name, tensor in found.items() if not name.endswith("rotary_emb.inv_freq")}
    for name, tensor in tensors.items():
        if isinstance(tensor, StoredTensor) and not tensor.is_readable:
            raise unread_quantization(folder, f"{name} is stored as {tensor.dtype}")
    if spec.tied and has_separate_head(tensors):
        fault = f"{folder}: config.json ties the head to the embedding, but their weights differ."
        if is_paddlenlps:  # which stores a head one way round or the other, as the config says
            raise InputError(f"{fault} Set tie_word_embeddings to false there.")
        logger.warning("%s Both are used, untied, as in transformers 5.", fault)
        raw, spec = raw | {"tie_word_embeddings": False}, replace(spec, tied=False)
    if spec.tied and HEAD in tensors:
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    if spec.reward_head:
        tensors.pop(HEAD, None)
    if faults := shape_faults(tensors, shapes := spec.tensor_shapes()):
        raise InputError(
            f"The weights in {folder} do not match its config.json: {faults}. Restore the folder or download it again."
        )
    return Model(raw, spec, {name: tensors[name] for name in shapes}, stored.files, others)


def _unquantized(raw: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in raw.items() if key != "quantization_config"}
    return kept | ({"text_config": _unquantized(text)} if isinstance(text := raw.get("text_config"), dict) else {})


def refuse_damage(folder: Path) -> None:
    if (folder / MANIFEST).exists() and (damage := find_damage(folder)):
        raise InputError(f"The checkpoint {folder} is damaged: {damage}. Restore it, or use an earlier one.")

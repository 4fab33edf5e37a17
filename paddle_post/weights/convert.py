"""Converts a model, a training checkpoint or an adapter to Hugging Face's files or PaddleNLP's, or for vLLM."""

import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paddle_post.common import hub
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object, write_json
from paddle_post.common.log import logger
from paddle_post.common.named_model import BaseModel, NamedModel, recorded_base
from paddle_post.models.families import parse_spec, trained_config
from paddle_post.models.placement import Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights import adapter, checkpoint_format
from paddle_post.weights.checkpoint_format import MOMENTS, RunState
from paddle_post.weights.destination import SLOW_TOKENIZER, checked_destination, copy_companions, staged
from paddle_post.weights.loading.describe import checked_model, refuse_damage
from paddle_post.weights.loading.find import fetch_model, read_config
from paddle_post.weights.paddlenlp import layout, training_state
from paddle_post.weights.paddlenlp.config import (
    ABILITIES,
    config_from_paddlenlp,
    config_to_paddlenlp,
    refuse_other_family,
)
from paddle_post.weights.paddlenlp.export_files import Export
from paddle_post.weights.paddlenlp.stored_weights import find_weights
from paddle_post.weights.paddlenlp.training_state import WITHOUT_STATE, StepScalars, TrainingState
from paddle_post.weights.peft import peft_config, to_peft
from paddle_post.weights.saved_config import saved_config
from paddle_post.weights.tensor_files import SHARD_BYTES, shape_faults
from paddle_post.weights.vllm import to_vllm

_SCALAR_OPTIONS = ("adam_beta1", "adam_beta2", "next_learning_rate")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The command's options. None and False mean that one was not given."""

    to: str
    dtype: str | None = None
    max_shard_size: int | None = None
    fuse_attention_qkv: bool = False
    fuse_attention_ffn: bool = False
    pdparams: bool = False
    weights_only: bool = False
    base_model: str | None = None
    model_revision: str | None = None
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    next_learning_rate: float | None = None

    def refuse(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise InputError(f"--{name} has no meaning {reason}. Leave it out.")

    @property
    def fused(self) -> list[str]:
        return [layout.QKV] * self.fuse_attention_qkv + [layout.GATE_UP] * self.fuse_attention_ffn


def convert(source: str, destination: Path, options: ConvertOptions) -> None:
    """`source` is a folder or a hub name. `destination` appears whole or not at all."""
    if options.to != "paddlenlp":
        options.refuse(
            ("fuse_attention_qkv", "fuse_attention_ffn", "pdparams", *_SCALAR_OPTIONS), f"with --to {options.to}"
        )
    if options.to == "vllm":
        options = replace(options, weights_only=True)  # no run resumes from this form
    destination = checked_destination(source, destination)
    if options.base_model:
        named = NamedModel(options.base_model, "--base_model", options.model_revision, given_adapter=(source, "SRC"))
    else:
        named = NamedModel(source, "SRC", options.model_revision)
    if options.to == "vllm" and not named.adapter:
        raise InputError(f"--to vllm is for an adapter, and {source} is a whole model. vLLM loads what --to hf writes.")
    name, key = named.adapter or named.base
    weightless = hub.model_folder(name, key, also=SLOW_TOKENIZER)
    if options.to == "paddlenlp" and not named.adapter:
        refuse_other_family(read_config(weightless)[1], str(weightless / "config.json"))
    folder = fetch_model(name, key)
    refuse_damage(folder)
    with staged(destination) as staging:
        export = Export(staging, options.to == "paddlenlp", options.max_shard_size or SHARD_BYTES)
        copy_companions(folder, staging, "paddlenlp" if export.paddlenlp else "hf")
        if config_path := hub.adapter_config_path(folder):
            written = _convert_adapter(config_path, named, export, options)
        else:
            written = _convert_model(folder, export, options)
    logger.info("Wrote %s to %s", written, destination)


def _convert_model(folder: Path, export: Export, options: ConvertOptions) -> str:
    options.refuse(["base_model"], f"for {folder}, which is not an adapter")
    raw, spec = read_config(folder)
    fusing = [key for key in ("fuse_attention_qkv", "fuse_attention_ffn") if getattr(options, key)]
    stored = find_weights(folder, spec.tied)
    if not options.weights_only and training_state.has_optimizer_files(folder):
        stored = stored.with_masters(training_state.pickled_master_weights(folder), spec.tied)
    model = checked_model(folder, raw, spec, stored)
    raw, spec, weights = model.raw_config, model.spec, model.tensors
    if export.paddlenlp:
        raw = config_to_paddlenlp(raw, spec, str(folder / "config.json"))
    if fusing and not ABILITIES[spec.model_type].fuses:
        options.refuse(fusing, f"for PaddleNLP's {spec.model_type}, which has no fused projections")
    from_paddlenlp = layout.has_paddlenlp_names(stored.tensors)
    state = _state(folder, spec, spec.tensor_shapes(), stored.dtype, from_paddlenlp, options)
    if state and options.pdparams:
        raise InputError(f"--pdparams files carry no optimizer state here, and {folder} has one. {WITHOUT_STATE}")
    dtype = options.dtype or stored.dtype

    if export.paddlenlp:
        write_json(export.folder / "config.json", raw | {"dtype": dtype} | dict.fromkeys(fusing, True))
        _write_paddlenlp("model", weights, dtype, state, spec, export, options)
    else:
        write_json(export.folder / "config.json", saved_config(raw, dtype))
        tensors, form = model.export_form()
        export = replace(export, has_digests=bool(state))
        digests = export.safetensors("model", tensors, dtype, form)
        if state:
            _finish_checkpoint(folder, state, export, digests)
    return f"a {dtype} checkpoint at step {state.step}" if state else f"a {dtype} model"


def _state(
    folder: Path,
    spec: ModelSpec,
    shapes: Mapping[str, tuple[int, ...]],
    stored_dtype: str,
    from_paddlenlp: bool,
    options: ConvertOptions,
) -> TrainingState | None:
    """The training state to convert, if any. `shapes` are those of the tensors that train."""
    if options.weights_only or not training_state.has_optimizer_files(folder):
        options.refuse(_SCALAR_OPTIONS, "when no optimizer state is converted")
        if (folder / "optimizer.pt").exists() and not options.weights_only:
            logger.warning("%s is torch's and is left out; only the weights are converted.", folder / "optimizer.pt")
        return None
    state = training_state.read_training_state(folder, spec) if from_paddlenlp else _read_our_state(folder)
    for moment, tensors in state.moments.items():
        trained = {name: shape for name, shape in shapes.items() if name in tensors or name not in spec.untrained(True)}
        if faults := shape_faults(tensors, trained):  # as when some layers were frozen
            raise InputError(f"The {moment} tensors in {folder} do not match the model: {faults}. {WITHOUT_STATE}")
    if options.dtype not in (None, "float32", stored_dtype):
        raise InputError(f"--dtype {options.dtype} would round the weights that training resumes from. {WITHOUT_STATE}")
    return state


def _read_our_state(folder: Path) -> TrainingState:
    if not (folder / checkpoint_format.MANIFEST).exists():
        raise InputError(f"{folder} has no {checkpoint_format.MANIFEST}, so it is incomplete. {WITHOUT_STATE}")
    entries = checkpoint_format.read_tensors(folder, "optimizer") or {}
    moments: dict[str, Tensors] = {
        moment: {name.rpartition("/")[0]: tensor for name, tensor in entries.items() if name.endswith(f"/{moment}")}
        for moment in MOMENTS
    }
    return TrainingState(RunState.read(folder).step, moments, StepScalars.read(folder))


def _finish_checkpoint(folder: Path, state: TrainingState, export: Export, digests: dict[str, str]) -> None:
    entries = {f"{name}/{m}": state.moments[m][name] for name in state.moments[MOMENTS[0]] for m in MOMENTS}
    digests = digests | export.safetensors("optimizer", entries, "float32")
    if (manifest := folder / checkpoint_format.MANIFEST).exists():
        for name in read_json_object(manifest)["files"]:
            if ".safetensors" not in name and "/" not in name and not (export.folder / name).exists():
                shutil.copyfile(folder / name, export.folder / name)
    else:
        assert state.scalars is not None
        RunState(step=state.step).write(export.folder)
        state.scalars.write(export.folder)
    checkpoint_format.seal(export.folder, digests)


def _write_paddlenlp(
    stem: str,
    weights: Tensors,
    dtype: str,
    state: TrainingState | None,
    spec: ModelSpec,
    export: Export,
    options: ConvertOptions,
) -> None:
    scalars = _step_scalars(state, options) if state else None  # this may raise, so it comes before the slow writing
    tensors = layout.to_paddlenlp(layout.with_stored_head(weights, spec), spec, options.fused)
    if options.pdparams:
        export.pdparams(tensors, dtype)
        return
    export.safetensors(stem, tensors, dtype)
    if state and scalars:
        entries = training_state.optimizer_tensors(state, scalars, spec, options.fused)
        whole = replace(export, shard_bytes=options.max_shard_size or math.inf)
        if len(whole.safetensors("optimizer", entries, "float32", master_weights=False)) > 1:
            logger.warning(
                "In a single process, PaddleNLP's Trainer resumes from the first shard alone. "
                "To resume that way, convert without --max_shard_size."
            )
        training_state.write_schedule(export.folder, state.step, scalars)


def _step_scalars(state: TrainingState, options: ConvertOptions) -> StepScalars:
    values = asdict(state.scalars) if state.scalars else {}
    for key, beta in (("beta1_power", options.adam_beta1), ("beta2_power", options.adam_beta2)):
        if beta is not None:
            values[key] = beta ** (state.step + 1)
    if options.next_learning_rate is not None:
        values["next_learning_rate"] = options.next_learning_rate
    if len(values) < len(_SCALAR_OPTIONS):
        raise InputError(
            "PaddleNLP resumes from stored betas and a stored learning rate, and this checkpoint records none. "
            f"Give --adam_beta1, --adam_beta2 and --next_learning_rate. {WITHOUT_STATE}"
        )
    return StepScalars(**values)


def _convert_adapter(config_path: Path, named: NamedModel, export: Export, options: ConvertOptions) -> str:
    folder = config_path.parent
    options.refuse(("max_shard_size", "fuse_attention_qkv", "fuse_attention_ffn", "pdparams"), "for an adapter")
    raw, where, recorded = _base_of(config_path, named)
    if algorithm := adapter.recorded_algorithm(folder):
        raw |= {adapter.ALGORITHM_KEY: algorithm}
        if export.paddlenlp:
            logger.warning("The adapter was trained on a base in %s, which PaddleNLP's files do not record.", algorithm)
    base = parse_spec(raw, where)
    found = adapter.read_adapter(folder, base)
    found.refuse_variants("converted", "convert the merged model")
    lora, spec, dtype = found.lora, found.spec, options.dtype or found.stored.dtype
    from_paddlenlp = config_path.name != hub.PEFT_CONFIG
    state = _state(folder, spec, lora.tensor_shapes(spec), found.stored.dtype, from_paddlenlp, options)
    export = Export(export.folder, export.paddlenlp, math.inf, bool(state))  # peft reads no shards
    if export.paddlenlp:
        write_json(export.folder / "config.json", config_to_paddlenlp(trained_config(spec, raw), spec, where))
        if spec != base:
            raise InputError(
                f"The adapter in {folder} resizes the vocabulary or unties the head, which PaddleNLP's adapters "
                "cannot. Merge it with `paddle-post merge-lora`, and convert the merged model."
            )
        settings = adapter.paddlenlp_config(lora, spec, recorded) | {"dtype": dtype}
        write_json(export.folder / hub.PADDLENLP_LORA_CONFIG, settings)
        _write_paddlenlp("peft_model", found.tensors, dtype, state, spec, export, options)
    else:
        unknown = {} if adapter.records_its_training(folder) else {adapter.ALGORITHM_KEY: None}
        write_json(export.folder / adapter.BASE_CONFIG, raw | unknown)
        if options.to == "vllm":
            config, tensors = to_vllm(found, recorded)
        else:
            config, tensors = peft_config(lora, spec, recorded), to_peft(found.tensors, lora, spec)
        write_json(export.folder / hub.PEFT_CONFIG, config)
        digests = export.safetensors("adapter_model", tensors, dtype)
        if state:
            _finish_checkpoint(folder, state, export, digests)
    return f"a {dtype} adapter" + (f" with its training state at step {state.step}" if state else "")


def _base_of(adapter_config: Path, named: NamedModel) -> tuple[dict[str, Any], str, BaseModel]:
    """Returns the base's config, that config's path, and the base for the new adapter to record.

    The recorded base changes only if the command names another.
    """
    folder, base = adapter_config.parent, recorded_base(adapter_config)
    path = next(filter(Path.is_file, (folder / "config.json", folder / adapter.BASE_CONFIG)), None)
    is_named = bool(named.given_adapter or (named.revision and named.is_adapter_folder))
    if is_named or path is None:
        if not (named.given_adapter or base.name):
            raise InputError(f"The adapter in {folder} does not name its base model. Give it as --base_model.")
        name, key = named.base
        path = hub.model_folder(name, key, ["config.json"]) / "config.json"
        if is_named:
            commit = hub.commit_of(name, key)
            base = BaseModel(hub.repository_of(name) if commit else name, commit)
    return config_from_paddlenlp(read_json_object(path), str(path)), str(path), base

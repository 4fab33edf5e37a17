"""Converts a model, a training checkpoint or an adapter to Hugging Face's files or PaddleNLP's."""

import math
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from paddle_post.checkpoint import format as checkpoint_format
from paddle_post.checkpoint.format import MOMENTS, RunState
from paddle_post.checkpoint.model_folder import checked_tensors, read_raw_config, refuse_damage, shape_faults
from paddle_post.checkpoint.paddlenlp import adapter, layout, training_state
from paddle_post.checkpoint.paddlenlp.config import config_from_paddlenlp, config_to_paddlenlp
from paddle_post.checkpoint.paddlenlp.export_files import Export
from paddle_post.checkpoint.paddlenlp.families import Architecture
from paddle_post.checkpoint.paddlenlp.stored_weights import PDPARAMS_FILES, find_weights
from paddle_post.checkpoint.paddlenlp.training_state import WITHOUT_STATE, StepScalars, TrainingState
from paddle_post.checkpoint.tensor_files import SHARD_BYTES, Tensors
from paddle_post.common import hub
from paddle_post.common.errors import InputError, RunError
from paddle_post.common.files import make_folder, read_json_object, write_json
from paddle_post.common.log import logger

_SENTENCEPIECE = {"hf": "tokenizer.model", "paddlenlp": "sentencepiece.bpe.model"}
_COMPANIONS = (
    *(name for name in hub.SMALL_FILES if name != "config.json"),
    *(_SENTENCEPIECE["paddlenlp"], "vocab.json", "merges.txt"),
)
_BASE_CONFIG = "base_config.json"  # under the name config.json, transformers would take the adapter for a model
_SCALAR_OPTIONS = ("adam_beta1", "adam_beta2", "next_learning_rate")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's options. None and False mean that one was not given."""

    to: str
    dtype: str | None = None
    max_shard_size: int | None = None
    fuse_attention_qkv: bool = False
    fuse_attention_ffn: bool = False
    pdparams: bool = False
    weights_only: bool = False
    base_model: str | None = None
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


def convert(source: str, destination: Path, options: Options) -> None:
    """`source` is a folder or a hub name. `destination` appears whole or not at all."""
    if options.to == "hf":
        options.refuse(("fuse_attention_qkv", "fuse_attention_ffn", "pdparams", *_SCALAR_OPTIONS), "with --to hf")
    destination = destination.expanduser().resolve()
    _check_destination(source, destination)
    files = ("config.json", *_COMPANIONS, *hub.WEIGHT_FILES, *PDPARAMS_FILES, *adapter.ADAPTER_FILES, _BASE_CONFIG)
    folder = hub.model_folder(source, "SRC", files)
    refuse_damage(folder)
    with _staged(destination) as staging:
        export = Export(staging, options.to == "paddlenlp", options.max_shard_size or SHARD_BYTES)
        _copy_companions(folder, staging, options.to)
        if config_path := adapter.adapter_config_path(folder):
            written = _convert_adapter(config_path, export, options)
        else:
            written = _convert_model(folder, export, options)
    logger.info("Wrote %s to %s", written, destination)


def _convert_model(folder: Path, export: Export, options: Options) -> str:
    options.refuse(["base_model"], f"for {folder}, which is not an adapter")
    raw, where = read_raw_config(folder), str(folder / "config.json")
    architecture = Architecture.parse(raw, where)
    stored = find_weights(folder, architecture.config.tied)
    from_paddlenlp = layout.has_paddlenlp_names(stored.tensors)
    state = None
    if training_state.has_optimizer_files(folder) and not options.weights_only:
        state = _read_state(folder, architecture, from_paddlenlp)
        stored = stored.with_masters(training_state.pickled_master_weights(folder), architecture.config.tied)
        if options.dtype not in (None, "float32", stored.dtype):
            raise InputError(
                f"--dtype {options.dtype} would round the weights that training resumes from. {WITHOUT_STATE}"
            )
        if options.pdparams:
            raise InputError(f"--pdparams files carry no optimizer state here, and {folder} has one. {WITHOUT_STATE}")
    else:
        options.refuse(_SCALAR_OPTIONS, "when no optimizer state is converted")
        if (folder / "optimizer.pt").exists() and not options.weights_only:
            logger.warning("%s is torch's and is left out; only the weights are converted.", folder / "optimizer.pt")
    weights = layout.from_paddlenlp(stored.tensors, architecture, folder) if from_paddlenlp else stored.tensors
    weights = checked_tensors(weights, architecture.tensor_shapes(), folder)
    dtype = options.dtype or stored.dtype

    if export.paddlenlp:
        config = config_to_paddlenlp(raw, architecture, where) | {"dtype": dtype}
        config |= {key: True for key in ("fuse_attention_qkv", "fuse_attention_ffn") if getattr(options, key)}
        write_json(export.folder / "config.json", config)
        _write_paddlenlp(weights, dtype, state, architecture, export, options)
    else:
        write_json(export.folder / "config.json", raw | {"dtype": dtype, "torch_dtype": dtype})
        digests = export.safetensors("model", weights, dtype)
        if state:
            _finish_checkpoint(folder, state, export, digests)
    return f"a {dtype} checkpoint at step {state.step}" if state else f"a {dtype} model"


def _read_state(folder: Path, architecture: Architecture, from_paddlenlp: bool) -> TrainingState:
    state = training_state.read_training_state(folder, architecture) if from_paddlenlp else _read_our_state(folder)
    shapes = architecture.tensor_shapes()
    for moment, tensors in state.moments.items():
        if faults := shape_faults(tensors, shapes):  # as when some layers were frozen
            raise InputError(f"The {moment} tensors in {folder} do not match the model: {faults}. {WITHOUT_STATE}")
    return state


def _read_our_state(folder: Path) -> TrainingState:
    if not (folder / checkpoint_format.MANIFEST).exists():
        raise InputError(f"{folder} has no {checkpoint_format.MANIFEST}, so it is no whole checkpoint. {WITHOUT_STATE}")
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
    weights: Tensors,
    dtype: str,
    state: TrainingState | None,
    architecture: Architecture,
    export: Export,
    options: Options,
) -> None:
    scalars = _step_scalars(state, options) if state else None  # may refuse, so before the long part
    tensors = layout.to_paddlenlp(layout.with_stored_head(weights), architecture, options.fused)
    if options.pdparams:
        export.pdparams(tensors, dtype)
        return
    export.safetensors("model", tensors, dtype)
    if state and scalars:
        entries = training_state.optimizer_tensors(state, scalars, architecture, options.fused)
        if len(export.safetensors("optimizer", entries, "float32", master_weights=False)) > 1:
            logger.warning(
                "In a single process, PaddleNLP's Trainer resumes from the first shard alone. "
                "To resume that way, convert with a --max_shard_size that holds the whole optimizer."
            )
        training_state.write_schedule(export.folder, state.step, scalars)


def _step_scalars(state: TrainingState, options: Options) -> StepScalars:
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


def _convert_adapter(config_path: Path, export: Export, options: Options) -> str:
    folder = config_path.parent
    whole_model_options = ("max_shard_size", "fuse_attention_qkv", "fuse_attention_ffn", "pdparams", *_SCALAR_OPTIONS)
    options.refuse(whole_model_options, "for an adapter")
    if training_state.has_optimizer_files(folder) and not options.weights_only:
        raise InputError(f"{folder} has an adapter's optimizer state, which does not convert. {WITHOUT_STATE}")
    base_name = options.base_model or read_json_object(config_path).get("base_model_name_or_path")
    raw, where = _base_config(folder, base_name, given=bool(options.base_model))
    architecture = Architecture.parse(raw, where)
    lora = adapter.read_adapter(config_path, architecture)
    dtype, base = options.dtype or lora.dtype, {"base_model_name_or_path": base_name}
    export = Export(export.folder, export.paddlenlp, math.inf)  # peft reads no shards
    if export.paddlenlp:
        write_json(export.folder / "config.json", config_to_paddlenlp(raw, architecture, where))
        write_json(export.folder / adapter.PADDLENLP_CONFIG, lora.paddlenlp_config(architecture, dtype) | base)
        export.safetensors("peft_model", layout.to_paddlenlp(lora.tensors, architecture), dtype)
    else:
        write_json(export.folder / _BASE_CONFIG, raw)
        write_json(export.folder / adapter.PEFT_CONFIG, lora.peft_config(architecture) | base)
        export.safetensors("adapter_model", lora.peft_tensors(), dtype)
    return f"a {dtype} adapter"


def _base_config(folder: Path, base_name: str | None, given: bool) -> tuple[dict[str, Any], str]:
    path = next(filter(Path.is_file, (folder / "config.json", folder / _BASE_CONFIG)), None)
    if given or path is None:
        if not base_name:
            raise InputError(f"The adapter in {folder} does not name its base model. Give it as --base_model.")
        path = hub.model_folder(base_name, "--base_model", ["config.json"]) / "config.json"
    return config_from_paddlenlp(read_json_object(path), str(path)), str(path)


def _copy_companions(folder: Path, staging: Path, to: str) -> None:
    for pattern in _COMPANIONS:
        for path in folder.glob(pattern):
            copy = staging / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    for name in _SENTENCEPIECE.values():  # each library looks for it under its own name
        if (staging / name).exists() and not (staging / _SENTENCEPIECE[to]).exists():
            shutil.copyfile(staging / name, staging / _SENTENCEPIECE[to])


def _check_destination(source: str, destination: Path) -> None:
    if Path(source).expanduser().resolve() == destination:
        raise InputError(f"DST is the same folder as SRC, {destination}. Give a new folder.")
    try:
        if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
            raise InputError(f"DST {destination} already exists and is not an empty folder. Give a new one.")
    except OSError as error:
        raise InputError(f"Cannot read DST {destination}: {error.strerror}. Give a new folder.") from None
    if destination.is_mount() or destination == Path.cwd():
        raise InputError(f"DST {destination} is in use and cannot be replaced whole. Give a new folder inside it.")


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A hidden folder beside `destination`, which takes its name once everything is on disk."""
    staging = make_folder(destination.parent, "DST") / f".{destination.name}.{uuid.uuid4().hex}.partial"
    try:
        staging.mkdir()
        yield staging
        for path in (*staging.rglob("*"), staging):
            checkpoint_format.sync(path)
        staging.rename(destination)
        checkpoint_format.sync(destination.parent)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise RunError(f"Cannot write {destination}: {error.strerror}{place}. Nothing was kept.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)

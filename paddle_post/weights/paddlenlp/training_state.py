"""The optimizer and schedule of a PaddleNLP training checkpoint."""

import pickle
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object, write_json
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.placement import Readable, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.checkpoint_format import MOMENTS
from paddle_post.weights.paddlenlp.layout import from_paddlenlp, to_paddlenlp
from paddle_post.weights.paddlenlp.pickles import pickled_tensors, read_pickle
from paddle_post.weights.paddlenlp.stored_weights import PARAMETER_NAMES, PDPARAMS
from paddle_post.weights.paddlenlp.views import Constant
from paddle_post.weights.tensor_files import read_shards

_PDOPT, _SCHEDULER, _TRAINER_STATE = "optimizer.pdopt", "scheduler.pdparams", "trainer_state.json"
STEP_SCALARS = "step_scalars.json"  # in our checkpoints
_POWERS = ("beta1_pow_acc_0", "beta2_pow_acc_0")
_ENTRIES = (*(f"{moment}_0" for moment in MOMENTS), *_POWERS)
WITHOUT_STATE = "Pass --weights_only to convert the weights alone."


@dataclass(frozen=True, kw_only=True)
class StepScalars:
    """Values that PaddleNLP stores and we derive from the settings. After `t` steps a power is `beta ** (t + 1)`."""

    beta1_power: float
    beta2_power: float
    next_learning_rate: float

    def write(self, folder: Path) -> None:
        write_json(folder / STEP_SCALARS, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "StepScalars | None":
        return cls(**read_json_object(folder / STEP_SCALARS)) if (folder / STEP_SCALARS).exists() else None


@dataclass(frozen=True)
class TrainingState:
    step: int
    moments: dict[str, Tensors]  # by the names in MOMENTS, each laid out as Hugging Face's weights
    scalars: StepScalars | None


def has_optimizer_files(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("optimizer*.safetensors*", "optimizer*.pdopt"))


def read_training_state(folder: Path, spec: ModelSpec) -> TrainingState:
    entries = _read_unified_optimizer(folder) or _read_pdopt(folder)[0]
    by_kind: dict[str, dict[str, Readable]] = {kind: {} for kind in _ENTRIES}
    for entry, tensor in entries.items():
        name, _, kind = entry.rpartition("/")
        if kind not in by_kind:
            raise InputError(f"{folder}: the optimizer's {entry} is no part of AdamW's state. {WITHOUT_STATE}")
        by_kind[kind][name] = tensor
    if absent := [kind for kind, tensors in by_kind.items() if not tensors]:
        raise InputError(f"{folder}: the optimizer's files hold no {absent[0]}. {WITHOUT_STATE}")
    for name in (_TRAINER_STATE, _SCHEDULER):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has optimizer files but no {name}. {WITHOUT_STATE}")
    step = read_json_object(folder / _TRAINER_STATE).get("global_step")
    if type(step) is not int or step < 0:
        raise InputError(f"{folder / _TRAINER_STATE}: global_step is {step!r}, not a count. {WITHOUT_STATE}")
    rate = read_pickle(folder / _SCHEDULER).get("last_lr")
    if not isinstance(rate, int | float):
        raise InputError(f"{folder / _SCHEDULER}: last_lr is not a number. {WITHOUT_STATE}")
    first, second = (next(iter(by_kind[kind].values())).read().item(0) for kind in _POWERS)
    moments: dict[str, Tensors] = {}
    for moment in MOMENTS:
        moments[moment] = tensors = from_paddlenlp(by_kind[f"{moment}_0"], spec, folder)
        if spec.tied and HEAD in tensors:
            tensors[EMBEDDING] = tensors.pop(HEAD)
    return TrainingState(step, moments, StepScalars(beta1_power=first, beta2_power=second, next_learning_rate=rate))


def pickled_master_weights(folder: Path) -> Tensors:
    """Reads the master weights from the optimizer's file, where PaddleNLP keeps them without unified_checkpoint."""
    return _read_pdopt(folder)[1] if (folder / _PDOPT).exists() else {}


def optimizer_tensors(state: TrainingState, scalars: StepScalars, spec: ModelSpec, fuse: Collection[str]) -> Tensors:
    entries: dict[str, Readable] = {}
    for moment, kind, power in zip(MOMENTS, _POWERS, (scalars.beta1_power, scalars.beta2_power), strict=True):
        tensors = dict(state.moments[moment])
        if spec.tied and EMBEDDING in tensors:  # PaddleNLP files a shared parameter under its last name
            tensors[HEAD] = tensors.pop(EMBEDDING)
        for name, tensor in to_paddlenlp(tensors, spec, fuse).items():
            entries |= {f"{name}/{moment}_0": tensor, f"{name}/{kind}": Constant(power)}
    return entries


def write_schedule(folder: Path, step: int, scalars: StepScalars) -> None:
    write_json(folder / _TRAINER_STATE, {"global_step": step})
    schedule = {"last_epoch": step, "last_lr": scalars.next_learning_rate}
    (folder / _SCHEDULER).write_bytes(pickle.dumps(schedule, protocol=4))


def _read_unified_optimizer(folder: Path) -> Tensors | None:
    path = folder / "optimizer.safetensors.index.json"
    index = read_json_object(path) if path.exists() else {}
    if index.get("ckpt_quant_stage", "O0") != "O0":
        raise InputError(f"{path}: ckpt_quant_stage is set, and quantized moments are not read. {WITHOUT_STATE}")
    return read_shards(folder, "optimizer")


def _read_pdopt(folder: Path) -> tuple[Tensors, Tensors]:
    """The optimizer's entries and the master weights, named as in a unified checkpoint."""
    if not ((folder / _PDOPT).exists() and (folder / PDPARAMS).exists()):
        raise InputError(
            f"The optimizer's files in {folder} are per rank or incomplete. "
            f"Have PaddleNLP save them with unified_checkpoint set to true. {WITHOUT_STATE}"
        )
    names = {inner: name for name, inner in read_pickle(folder / PDPARAMS).get(PARAMETER_NAMES, {}).items()}
    saved = read_pickle(folder / _PDOPT)
    renamed = {
        f"{inner}{master}_{kind}": f"{name}/{kind}"
        for inner, name in names.items()
        for master in ("", "_fp32_master_0")
        for kind in _ENTRIES
    }
    entries = {renamed.get(key, key): tensor for key, tensor in pickled_tensors(saved).items()}
    masters = {names.get(key, key): tensor for key, tensor in pickled_tensors(saved.get("master_weights", {})).items()}
    return entries, masters

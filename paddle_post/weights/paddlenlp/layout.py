"""Converts tensors between PaddleNLP's layout and Hugging Face's, going by their names and never their shapes."""

from collections.abc import Collection, Iterable
from pathlib import Path

from paddle_post.common.errors import InputError
from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.placement import Readable, Tensors
from paddle_post.models.spec import ModelSpec
from paddle_post.weights.paddlenlp.config import ABILITIES
from paddle_post.weights.paddlenlp.views import Stacked, Transposed

QKV, GATE_UP = "qkv_proj", "gate_up_fused_proj"
_PARTS = {QKV: ("q_proj", "k_proj", "v_proj"), GATE_UP: ("gate_proj", "up_proj")}


def has_paddlenlp_names(names: Iterable[str]) -> bool:
    return any(name.partition(".")[0] in ABILITIES for name in names)


def from_paddlenlp(stored: Tensors, spec: ModelSpec, folder: Path) -> dict[str, Readable]:
    """Takes weights, or anything named and shaped like them: moments, and the two matrices of an adapter."""
    tensors = {}
    for stored_name, tensor in stored.items():
        name = _with_prefix(stored_name, spec.model_type, "model")
        if _is_transposed(name, spec):
            tensor = Transposed(tensor)
        fused = _module(name)
        if fused not in _PARTS:
            tensors[name] = tensor
        elif name.endswith(".lora_A"):  # the input side, which the fused projections share
            tensors |= {name.replace(fused, part): tensor for part in _PARTS[fused]}
        else:
            runs = _fused_runs(fused, spec)
            if tensor.shape[:1] != (outputs := sum(len(rows) for _, rows in runs),):
                raise InputError(
                    f"The weights in {folder} do not match its config.json: {stored_name} is "
                    f"{list(tensor.shape[::-1])}, but needs {outputs} outputs. Restore the folder or download it again."
                )
            tensors |= {name.replace(fused, part): view for part, view in _split(tensor, runs).items()}
    return tensors


def to_paddlenlp(tensors: Tensors, spec: ModelSpec, fuse: Collection[str] = ()) -> dict[str, Readable]:
    """`fuse` holds QKV, GATE_UP, both or neither."""
    stored = {}
    homes = {part: fused for fused in fuse for part in _PARTS[fused]}
    for name, tensor in tensors.items():
        module = _module(name)
        if fused := homes.get(module):
            tensor = Stacked([(tensors[name.replace(module, part)], rows) for part, rows in _fused_runs(fused, spec)])
            name = name.replace(module, fused)
        stored_name = _with_prefix(name, "model", spec.model_type)
        stored[stored_name] = Transposed(tensor) if _is_transposed(name, spec) else tensor
    return stored


def paddlenlp_modules(module: str, spec: ModelSpec) -> list[str]:
    """Returns PaddleNLP's names for a module: the plain one, and that of any fused projection that contains it."""
    name = _with_prefix(module, "model", spec.model_type)
    parent, _, projection = name.rpartition(".")
    return [name, *(f"{parent}.{fused}" for fused, parts in _PARTS.items() if projection in parts)]


def with_stored_head(weights: Tensors, spec: ModelSpec) -> Tensors:
    """PaddleNLP stores a tied head as a second copy of the embedding."""
    return {**weights, HEAD: weights[EMBEDDING]} if spec.tied and EMBEDDING in weights else weights


def _fused_runs(fused: str, spec: ModelSpec) -> list[tuple[str, range]]:
    """The outputs of a fused projection in order, each run as a plain projection and its rows."""
    if fused == GATE_UP:
        return [(part, range(spec.layers[0].feed_forward.linears()[-1].inputs)) for part in _PARTS[fused]]
    sizes = (
        spec.attention.heads // spec.attention.kv_heads * spec.attention.head_dim,
        spec.attention.head_dim,
        spec.attention.head_dim,
    )
    return [
        (part, range(group * size, (group + 1) * size))
        for group in range(spec.attention.kv_heads)
        for part, size in zip(_PARTS[fused], sizes, strict=True)
    ]


def _split(tensor: Readable, runs: list[tuple[str, range]]) -> dict[str, Stacked]:
    found: dict[str, list[tuple[Readable, range]]] = {}
    position = 0
    for part, rows in runs:
        found.setdefault(part, []).append((tensor, range(position, position + len(rows))))
        position += len(rows)
    return {part: Stacked(part_runs) for part, part_runs in found.items()}


def _is_transposed(name: str, spec: ModelSpec) -> bool:
    return name != EMBEDDING and not (name == HEAD and spec.tied)


def _module(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _with_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(f"{old}.") else name

"""What a checkpoint folder holds, and how it is sealed and checked."""

import os
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from paddle_post.common import machine
from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest, read_json_object, write_json
from paddle_post.common.hub import PROCESSOR_FILES
from paddle_post.common.threads import in_threads
from paddle_post.models.placement import Tensors
from paddle_post.weights.rank_files import read_rank_files
from paddle_post.weights.tensor_files import read_shards

FORMAT_VERSION = 2  # version 1 is the same without adapters, reward heads and RunState's later fields
MANIFEST = "checkpoint.json"
METRICS = "metrics.jsonl"
STATE = "run_state.json"
REFERENCE_SCORES = "reference_scores.npy"
MOMENTS = ("moment1", "moment2")  # stored as `<tensor>/moment1`
MODEL_FILES = (
    *("config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "base_config.json", "lora_config.json"),
    *PROCESSOR_FILES,
)


@dataclass(frozen=True, kw_only=True)
class RunState:
    """The state of a run at a checkpoint. With the seed, `step` fixes the learning rate, the data and the dropout."""

    step: int
    run: dict[str, Any] | None = None  # None in a checkpoint converted from another trainer
    unlogged: dict[str, float] = field(default_factory=dict)  # sums since the last line of metrics
    owes_evaluation: bool = False  # a signal interrupted this step's evaluation
    loss_scale: dict[str, Any] | None = None  # the state of fp16's loss scaler
    skipped_steps: int = 0
    observers: dict[str, Any] = field(default_factory=dict)  # the callbacks' state, and whether one has stopped the run

    def write(self, folder: Path) -> None:
        write_json(folder / STATE, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "RunState":
        return cls(**read_json_object(folder / STATE))


def read_tensors(folder: Path, stem: str) -> Tensors | None:
    """The "model" or "optimizer" tensors, from unified or per-rank files."""
    return read_shards(folder, stem) or read_rank_files(folder, stem)


def seal(folder: Path, known_digests: Mapping[str, str]) -> None:
    """Write the manifest, last of all. Raises OSError when a file of `known_digests` is not there."""
    files = {}
    for path in sorted({*filter(Path.is_file, folder.rglob("*")), *(folder / name for name in known_digests)}):
        name = path.relative_to(folder).as_posix()
        if name not in known_digests:
            sync(path)
        files[name] = {"bytes": path.stat().st_size, "sha256": known_digests.get(name) or file_digest(path)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "files": files})
    sync(folder)


def find_damage(folder: Path, part: int = 0, parts: int = 1) -> str | None:
    """Describes the checkpoint's damage, if it has any. Ranks can each check a part of its files."""
    try:
        manifest = read_json_object(folder / MANIFEST)
        version = int(manifest["format_version"])
        files = [(folder / name, entry["bytes"], entry["sha256"]) for name, entry in manifest["files"].items()]
    except (InputError, KeyError, TypeError, ValueError, AttributeError):
        return f"{folder / MANIFEST} is missing or unreadable"
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    ours = sorted(files, key=lambda file: -file[1])[part::parts]
    return next(filter(None, in_threads(lambda file: _damage_to(*file), ours, machine.thread_count())), None)


def _damage_to(path: Path, size: int, digest: str) -> str | None:
    try:
        if path.stat().st_size != size:
            return f"{path} has {path.stat().st_size} bytes, not {size}"
        return None if file_digest(path) == digest else f"{path} does not match its checksum"
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"


def checkpoints(output_dir: Path) -> dict[int, Path]:
    """Returns the checkpoint folders by step, oldest first."""
    found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in output_dir.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match and path.is_dir()))


def is_checkpoint(path: Path) -> bool:
    """Whether we wrote this checkpoint, complete or not. Other trainers use the same folder names."""
    return (path / MANIFEST).is_file() or (path / STATE).is_file()


def model_files(folder: Path) -> list[Path]:
    """The config and weights of a model or an adapter that lies in the folder itself."""
    return [path for pattern in MODEL_FILES for path in folder.glob(pattern)]


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half a checkpoint under a valid name."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.partial")), ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

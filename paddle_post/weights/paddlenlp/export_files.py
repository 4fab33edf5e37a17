"""Writes tensors into shards, one tensor in memory at a time, as either library names and indexes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.files import write_json
from paddle_post.common.log import Progress
from paddle_post.models.placement import Readable, Tensors
from paddle_post.weights.paddlenlp.pickles import PickleWriter
from paddle_post.weights.paddlenlp.stored_weights import PDPARAMS
from paddle_post.weights.paddlenlp.views import Transposed
from paddle_post.weights.tensor_files import (
    PLAIN_FORM,
    FileForm,
    StoredTensor,
    TensorWriter,
    byte_count,
    shard_names,
    split_by_size,
    write_index,
)

DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_FLOAT16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity


@dataclass(frozen=True)
class Export:
    folder: Path
    paddlenlp: bool
    shard_bytes: float
    has_digests: bool = False  # only a checkpoint's manifest needs them

    def safetensors(
        self, stem: str, tensors: Tensors, dtype: str, form: FileForm = PLAIN_FORM, **index_fields: Any
    ) -> dict[str, str]:
        """Returns each shard's digest, which is empty without `has_digests`."""
        label = self._label(dtype)
        sizes = {name: byte_count(tensor.shape, label) for name, tensor in tensors.items()}
        groups = self._groups(sizes)
        # PaddleNLP's Trainer recognizes a unified checkpoint by its index, so even a single shard has one.
        lone = self.paddlenlp and len(groups) == 1
        files = [f"{stem}-00001-of-00001.safetensors"] if lone else shard_names(stem, len(groups))
        digests, kind = {}, "np" if self.paddlenlp else "pt"
        with Progress(f"Writing {stem}", len(tensors), "tensor") as progress:
            for number, (file, names) in enumerate(zip(files, groups, strict=True)):
                shapes = {name: tensors[name].shape for name in names}
                writer = TensorWriter(self.folder / file, shapes, label, kind, form.of_file(number), self.has_digests)
                _copy(tensors, names, writer, dtype, progress)
                digests[file] = writer.digest
        if self.paddlenlp or len(files) > 1:
            write_index(self.folder, stem, form.index(_homes(files, groups)), sum(sizes.values()), **index_fields)
        return digests

    def pdparams(self, tensors: Tensors, dtype: str) -> None:
        label = self._label(dtype)
        sizes = {name: byte_count(tensor.shape, label) for name, tensor in tensors.items()}
        groups = self._groups(sizes)
        files = [name.replace(".safetensors", ".pdparams") for name in shard_names("model_state", len(groups))]
        with Progress("Writing model", len(tensors), "tensor") as progress:
            for file, names in zip(files, groups, strict=True):
                _copy(tensors, names, PickleWriter(self.folder / file, len(names), label), dtype, progress)
        if len(files) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": _homes(files, groups)}
            write_json(self.folder / f"{PDPARAMS}.index.json", index)

    def _label(self, dtype: str) -> str:
        return "U16" if self.paddlenlp and dtype == "bfloat16" else DTYPES[dtype]

    def _groups(self, sizes: dict[str, int]) -> list[list[str]]:
        return split_by_size(sizes, int(min(self.shard_bytes, sum(sizes.values()))))


def _homes(files: list[str], groups: list[list[str]]) -> dict[str, str]:
    return {name: file for file, names in zip(files, groups, strict=True) for name in names}


def _copy(
    tensors: Tensors, names: list[str], writer: TensorWriter | PickleWriter, dtype: str, progress: Progress
) -> None:
    for name in names:
        values = _values(tensors[name], dtype)
        if dtype == "float16" != values.dtype.name:
            _refuse_overflow(name, values)
        writer.write(name, values)
        del values  # before the next is read
        progress.advance()


def _values(tensor: Readable, dtype: str) -> np.ndarray:
    """A tensor that is already stored in `dtype` is not widened to float32 and rounded back."""
    if isinstance(tensor, Transposed):
        return _values(tensor.tensor, dtype).T
    if isinstance(tensor, StoredTensor) and tensor.is_readable and (stored := tensor.mapped()).dtype.name == dtype:
        return stored
    return tensor.read()


def _refuse_overflow(name: str, values: np.ndarray) -> None:
    largest = np.abs(values).max(where=np.isfinite(values), initial=0)
    if largest >= _FLOAT16_OVERFLOW:
        raise InputError(f"{name} reaches {largest:g}, which overflows float16. Set --dtype to bfloat16 or float32.")

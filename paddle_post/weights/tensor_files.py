"""Safetensors files, read by region and written a tensor at a time.

The `safetensors` package writes a file only from tensors that are all in memory.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from ml_dtypes import bfloat16

from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object, write_json
from paddle_post.common.threads import in_daemon_thread
from paddle_post.models.placement import Readable, Region, Tensors, fits_bfloat16

# PaddleNLP labels bfloat16 as U16.
_NUMPY_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": bfloat16, "U16": bfloat16}
SHARD_BYTES = 5 * 10**9
_HASHED_IN_A_THREAD, _SENT_AT_ONCE = 1 << 19, 1 << 23  # bytes
_Tensor = TypeVar("_Tensor")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    byte_count: int = 0

    @property
    def is_readable(self) -> bool:
        return self.dtype in _NUMPY_TYPES

    @property
    def fits_bfloat16(self) -> bool:
        return _NUMPY_TYPES.get(self.dtype) is bfloat16

    def read_bytes(self, run: range) -> np.ndarray:
        """Reads a range of the tensor's bytes, stopping at the tensor's end."""
        return np.fromfile(
            self.path, np.uint8, min(run.stop, self.byte_count) - run.start, offset=self.offset + run.start
        )

    def read(self, region: Region = ()) -> np.ndarray:
        return np.array(self.mapped()[region], np.float32)

    def read_into(self, region: Region, target: np.ndarray) -> None:
        """Whole rows in the stored type go straight from the file to `target`."""
        is_alike = target.dtype == _NUMPY_TYPES.get(self.dtype) and target.shape[1:] == self.shape[1:]
        if not (is_alike and region and target.size and target.flags.c_contiguous):
            target[...] = self.mapped()[region]
            return
        with self.path.open("rb") as file:
            file.seek(self.offset + region[0].indices(self.shape[0])[0] * (target.nbytes // len(target)))
            if file.readinto(target.view(np.uint8).data) != target.nbytes:
                raise InputError(f"{self.path} is damaged: it is cut off. Restore it or download it again.")

    def mapped(self) -> np.ndarray:
        """The numbers in their stored type. Map them for each read, so that the pages don't add up in our memory."""
        if not self.is_readable:
            raise InputError(f"{self.path} holds {self.dtype} tensors. Give a model in float32, bfloat16 or float16.")
        return np.asarray(np.memmap(self.path, _NUMPY_TYPES[self.dtype], "r", self.offset, self.shape))


def read_file(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(size, 10**8):
                raise ValueError("it has no safetensors header")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            (begin, end), dtype, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
            if start + end > size:
                raise ValueError("it is cut off")
            if dtype in _NUMPY_TYPES and end - begin != byte_count(shape, dtype):
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = StoredTensor(path, dtype, shape, start + begin, end - begin)
        return tensors
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it or download it again.") from None


def read_shards(folder: Path, stem: str) -> dict[str, StoredTensor] | None:
    return read_indexed(folder / f"{stem}.safetensors", read_file)


def read_indexed(single: Path, read: Callable[[Path], dict[str, _Tensor]]) -> dict[str, _Tensor] | None:
    """The tensors of a file, or of the shards that its index names. None when there is neither."""
    index = single.with_name(f"{single.name}.index.json")
    if single.exists():
        return read(single)
    if not index.exists():
        return None
    homes = read_json_object(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise InputError(f"{index} has no weight_map from tensors to files. Restore it or download it again.")
    files = {home: read(single.parent / home) for home in sorted(set(homes.values()))}
    return {name: files[home][name] for name, home in homes.items() if name in files[home]}


def shape_faults(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Describes the first few differences, or returns an empty string if there are none."""
    faults = [f"{name} is missing" for name in shapes if name not in tensors]
    faults += [f"{name} is no part of such a model" for name in tensors if name not in shapes]
    faults += [
        f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]
    return "; ".join(faults[:3]) + (f" (and {len(faults) - 3} more)" if len(faults) > 3 else "")


def byte_count(shape: tuple[int, ...], dtype: str = "F32") -> int:
    return math.prod(shape) * np.dtype(_NUMPY_TYPES[dtype]).itemsize


def split_by_size(sizes: Mapping[str, int], limit: int = SHARD_BYTES) -> list[list[str]]:
    """Names in order, in groups of at most `limit` bytes; a larger tensor has a group to itself."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not groups or size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def shard_names(stem: str, count: int) -> list[str]:
    if count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_index(folder: Path, stem: str, homes: Mapping[str, str], total_bytes: int, **extra: Any) -> None:
    index = {"metadata": {"total_size": total_bytes}, "weight_map": dict(homes), **extra}
    write_json(folder / f"{stem}.safetensors.index.json", index)


@dataclass(frozen=True)
class FileForm:
    entries: Mapping[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # stored names and shapes
    copied: Tensors = field(default_factory=dict)  # further tensors, each in the type that it is stored in
    transposed: frozenset[str] = frozenset()  # stacked matrices, each of which is stored transposed
    in_float32: frozenset[str] = frozenset()  # whatever the type of the others

    def dtype_of(self, name: str, dtype: str) -> str:
        return "F32" if name in self.in_float32 else dtype

    def stored_name(self, name: str) -> str:
        return self.entries[name][0] if name in self.entries else name

    def of_file(self, number: int) -> "FileForm":
        """Returns the form of one shard. Only the first shard holds the copied tensors."""
        return replace(self, copied={}) if number else self

    def index(self, homes: Mapping[str, str]) -> dict[str, str]:
        first = min(homes.values())
        return {self.stored_name(name): file for name, file in homes.items()} | dict.fromkeys(self.copied, first)


PLAIN_FORM = FileForm()


class TensorWriter:
    """Takes the tensors in the order of `shapes`. After the last, the file is on disk and `digest` is its SHA-256."""

    def __init__(
        self,
        path: Path,
        shapes: Mapping[str, tuple[int, ...]],
        dtype: str = "F32",
        kind: str = "pt",
        form: FileForm = PLAIN_FORM,
        has_digest: bool = True,
        stays_cached: bool = True,
    ) -> None:
        entries = {}
        for name, shape in shapes.items():
            stored_name, stored_shape = form.entries.get(name, (name, shape))
            label = form.dtype_of(name, dtype)
            entries[stored_name] = (label, stored_shape, byte_count(shape, label))
        for name, tensor in form.copied.items():
            entries[name] = (
                (tensor.dtype, tensor.shape, tensor.byte_count)
                if isinstance(tensor, StoredTensor)
                else (_copy_type(tensor), tensor.shape, byte_count(tensor.shape, _copy_type(tensor)))
            )
        header: dict[str, Any] = {"__metadata__": {"format": kind}}
        end = 0
        for name, (label, shape, size) in entries.items():
            begin, end = end, end + size
            header[name] = {"dtype": label, "shape": list(shape), "data_offsets": [begin, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.path, self.digest, self._form, self._bytes_left = path, "", form, 8 + len(text) + end
        self._dtype, self._pending = dtype, list(shapes.items())[::-1]
        self._hash = hashlib.sha256() if has_digest else None
        self._sent, self._stays_cached = 0, stays_cached
        path.write_bytes(b"")
        self._append(len(text).to_bytes(8, "little") + text)
        self._finish_if_whole()

    def write(self, name: str, values: np.ndarray) -> None:
        if self._pending.pop() != (name, values.shape):
            raise ValueError(f"{name} {values.shape} is not the tensor that {self.path} expects next")
        dtype = self._form.dtype_of(name, self._dtype)
        if name in self._form.transposed:
            for matrix in np.split(values, self._form.entries[name][1][0]):
                self._append(row_major_bytes(matrix.T, dtype))
        else:
            self._append(row_major_bytes(values, dtype))
        self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        for tensor in () if self._pending else self._form.copied.values():
            self._append(
                tensor.read_bytes(range(tensor.byte_count)).data
                if isinstance(tensor, StoredTensor)
                else row_major_bytes(tensor.read(), _copy_type(tensor))
            )

    def _append(self, data: bytes | memoryview) -> None:
        hashing = None
        if self._hash and memoryview(data).nbytes >= _HASHED_IN_A_THREAD:
            hashing = in_daemon_thread(partial(self._hash.update, data))
        elif self._hash:
            self._hash.update(data)
        self._write(data)
        if hashing:
            hashing.result()
        if self._hash and not self._bytes_left:
            self.digest = self._hash.hexdigest()

    def _write(self, data: bytes | memoryview) -> None:
        try:
            with self.path.open("ab") as file:
                self._bytes_left -= file.write(data)
                file.flush()
                if not self._bytes_left:
                    os.fsync(file.fileno())
                elif file.tell() - self._sent >= _SENT_AT_ONCE:
                    self._send(file)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def _send(self, file: BinaryIO) -> None:
        """On this advice Linux starts writing the range, which shortens `fsync`, and frees its written pages."""
        start, self._sent = self._sent if self._stays_cached else 0, file.tell()
        with suppress(OSError, AttributeError):
            os.posix_fadvise(file.fileno(), start, self._sent - start, os.POSIX_FADV_DONTNEED)


def _copy_type(tensor: Readable) -> str:
    return getattr(tensor, "copied_as", "F32")


def row_major_bytes(values: np.ndarray, dtype: str) -> memoryview:
    if values.ndim != 2 or values.strides[0] >= values.strides[1]:
        stored = np.ascontiguousarray(values, _NUMPY_TYPES[dtype])
    else:
        # Transposing a few columns at a time stays in the cache, and is three times as fast as NumPy's copy.
        stored = np.empty(values.shape, _NUMPY_TYPES[dtype])
        for column in range(0, values.shape[1], 8):
            stored[:, column : column + 8] = values[:, column : column + 8]
    return stored.view(np.uint8).data


def stored_in_bfloat16(tensors: Tensors) -> frozenset[str]:
    return frozenset(name for name, tensor in tensors.items() if fits_bfloat16(tensor))

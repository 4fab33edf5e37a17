"""Reads checkpoints published in FP8 or MXFP4, whose small floats share a scale with the others of their block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.models.placement import Readable, Region, Tensors
from paddle_post.weights.paddlenlp.views import SwappedAxes, every_axis
from paddle_post.weights.tensor_files import StoredTensor

_BYTES = np.arange(256, dtype=np.uint8)
_FP8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
_POWERS = _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)  # scales that are stored as exponents
_FP4 = _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([_FP4[_BYTES & 15], _FP4[_BYTES >> 4]], axis=1)  # by byte
_MX_BLOCK = 32
_ROWS_AT_ONCE = 32  # NumPy widens the codes to 8 bytes to look them up
_FP8_SCALES = ("_scale_inv", "_scale")  # despite its name, the first is a factor too
_FOR_ACTIVATIONS = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")  # ours are not rounded


class _ScaledFloats(ABC):
    """A matrix, or a matrix for each expert."""

    shape: tuple[int, ...]
    copied_as = "BF16"  # where it is saved beside the model, as a layer that predicts further tokens is

    @abstractmethod
    def _fill(self, values: np.ndarray, matrix: int, rows: slice, columns: slice) -> None: ...

    def read(self, region: Region = ()) -> np.ndarray:
        *leading, rows, columns = region = every_axis(region, self.shape)
        values = np.empty([len(range(axis.start, axis.stop)) for axis in region], np.float32)
        for place, matrix in enumerate(values if leading else [values]):
            if matrix.size:
                self._fill(matrix, leading[0].start + place if leading else 0, rows, columns)
        return values


def _rows_of(tensor: StoredTensor, row_bytes: int, first: int, count: int) -> np.ndarray:
    return tensor.read_bytes(range(first * row_bytes, (first + count) * row_bytes)).reshape(count, row_bytes)


class Fp8Tensor(_ScaledFloats):
    def __init__(self, codes: StoredTensor, scales: StoredTensor, block: tuple[int, int] | None) -> None:
        self.shape, self._codes, self._scales = codes.shape, codes, scales
        self._levels = _BYTES.view(_FP8[codes.dtype]).astype(np.float32)
        leading, sizes = codes.shape[:-2], codes.shape[-2:]
        if len(codes.shape) not in (2, 3) or codes.byte_count != math.prod(codes.shape):
            raise ValueError("it is not a matrix")
        if not scales.is_readable and scales.dtype not in ("U8", "F8_E8M0"):
            raise ValueError(f"its scales are stored as {scales.dtype}")
        is_whole = math.prod(scales.shape) in (1, math.prod(leading))
        self._block = sizes if is_whole or block is None else block
        self._grid = tuple(-(-size // side) for size, side in zip(sizes, self._block, strict=True))
        if not is_whole and scales.shape != (*leading, *self._grid):
            raise ValueError(
                f"it is {list(codes.shape)} with {list(scales.shape)} scales, and weight_block_size is {block}"
            )

    def _fill(self, values: np.ndarray, matrix: int, rows: slice, columns: slice) -> None:
        stored, (height, width) = self._scales, self.shape[-2:]
        scales = stored.read() if stored.is_readable else _POWERS[stored.read_bytes(range(stored.byte_count))]
        scales = scales.reshape(-1, *self._grid)
        scales = scales[matrix % len(scales)][:, np.arange(columns.start, columns.stop) // self._block[1]]
        for first in range(rows.start, rows.stop, _ROWS_AT_ONCE):
            run = values[first - rows.start :][:_ROWS_AT_ONCE]
            codes = _rows_of(self._codes, width, matrix * height + first, len(run))[:, columns]
            np.multiply(self._levels.take(codes), scales[np.arange(first, first + len(run)) // self._block[0]], out=run)


class Mxfp4Tensor(_ScaledFloats):
    """[experts, outputs, inputs], stored as two numbers in a byte and a power of two for every 32 inputs."""

    fits_bfloat16 = True

    def __init__(self, blocks: StoredTensor, scales: StoredTensor) -> None:
        is_bytes = blocks.byte_count == math.prod(blocks.shape) and scales.byte_count == math.prod(scales.shape)
        if not is_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
            raise ValueError(f"its blocks are {list(blocks.shape)} and its scales {list(scales.shape)}")
        self.shape, self._blocks, self._scales = (*scales.shape[:2], scales.shape[2] * _MX_BLOCK), blocks, scales

    def _fill(self, values: np.ndarray, matrix: int, rows: slice, columns: slice) -> None:
        _, height, width = self.shape
        for first in range(rows.start, rows.stop, _ROWS_AT_ONCE):
            run, row = values[first - rows.start :][:_ROWS_AT_ONCE], matrix * height + first
            levels = _FP4_PAIRS.take(_rows_of(self._blocks, width // 2, row, len(run)), axis=0)
            scales = _POWERS[_rows_of(self._scales, width // _MX_BLOCK, row, len(run))]
            run[:] = (levels.reshape(len(run), -1, _MX_BLOCK) * scales[..., None]).reshape(len(run), width)[:, columns]


def from_scaled_floats(stored: Tensors, form: Mapping[str, Any], folder: Path) -> dict[str, Readable]:
    """Joins each weight with its scales. `form` is the quantization_config. Other tensors are returned unchanged."""
    tensors: dict[str, Any] = {name: tensor for name, tensor in stored.items() if not name.endswith(_FOR_ACTIVATIONS)}
    try:
        for name, tensor in list(tensors.items()):
            if name.endswith("_blocks"):  # transformers' tensor is [experts, inputs, outputs]
                whole = name.removesuffix("_blocks")
                tensors[whole] = SwappedAxes(Mxfp4Tensor(tensors.pop(name), _scales(tensors, whole, "_scales")))
            elif isinstance(tensor, StoredTensor) and tensor.dtype in _FP8:
                tensors[name] = Fp8Tensor(tensor, _scales(tensors, name, *_FP8_SCALES), _block_size(form))
    except ValueError as error:
        raise InputError(
            f"{folder}: the quantized weight {name} cannot be read, as {error}. Download the model again."
        ) from None
    return tensors


def _scales(tensors: dict[str, Any], name: str, *endings: str) -> Any:
    for ending in endings:
        if name + ending in tensors:
            return tensors.pop(name + ending)
    raise ValueError(f"{name}{endings[0]} is missing")


def _block_size(form: Mapping[str, Any]) -> tuple[int, int] | None:
    match form.get("weight_block_size", [128, 128]):
        case None:
            return None
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise ValueError("weight_block_size in config.json is not two positive integers")

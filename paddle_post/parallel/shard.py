"""A flat slice of one parameter or of its optimizer state, and where it lies in the checkpoint's tensors."""

import math
from dataclasses import dataclass

import numpy as np
import paddle
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike
from paddle import Tensor

from paddle_post import ops
from paddle_post.models.placement import FlatRegion, Tensors, fits_bfloat16, read_into
from paddle_post.ops.tensors import host_view

_NUMPY_TYPES = {paddle.bfloat16: bfloat16, paddle.float16: np.float16, paddle.uint8: np.uint8, paddle.int8: np.int8}
_NUMBERS_AT_ONCE = 1 << 26  # a read gives float32, and Gemma 4 has a table of more than 2^31 numbers


@dataclass(frozen=True)
class Shard:
    parameter: Tensor
    tensor: Tensor
    regions: list[FlatRegion]
    primary: bool  # of all ranks that hold these numbers, this one counts them in the norm and saves them
    master: Tensor | None = None  # present for a 16-bit weight that this rank updates
    splits_master: bool = False  # its bits are (tensor << 16) + master, so a tie rounds away from zero
    offloaded: bool = False

    @property
    def name(self) -> str:
        return self.parameter.hf_placements[0].name

    def values(self) -> np.ndarray:
        """Returns the float32 values of a shard that this rank updates."""
        if self.master is None or not self.splits_master:
            return (self.tensor if self.master is None else self.master).numpy()
        bits = np.left_shift(host_view(self.tensor, np.uint16), 16, dtype=np.int32)
        return np.add(bits, host_view(self.master, np.int16), out=bits).view(np.float32)

    def values_for_bfloat16(self) -> np.ndarray:
        """Like `values`, for a file in bfloat16. They are already in that type where this is quicker."""
        if self.master is None or not self.splits_master:
            return self.values()
        upper = host_view(self.tensor, np.uint16).copy()
        upper[np.flatnonzero(host_view(self.master, np.uint16) == 0x8000)] &= 0xFFFE  # a file's ties go to even
        return upper.view(bfloat16)

    def load(self, tensors: Tensors, suffix: str = "") -> None:
        """Reads only this shard's regions of the tensors."""
        numpy_type = _NUMPY_TYPES.get(self.tensor.dtype, np.float32)
        has_no_remainder = self.splits_master and all(fits_bfloat16(tensors[r.name + suffix]) for r in self.regions)
        if has_no_remainder or (self.master is None and not self.splits_master):
            if self.tensor.place.is_cpu_place():
                self._read_into(host_view(self.tensor, numpy_type), tensors, suffix)
            else:
                self.fill(self.tensor, self.read(tensors, suffix, numpy_type))
            if self.master is not None:
                ops.clear([self.master])
            return
        flat = self.read(tensors, suffix, np.float32)
        if self.splits_master:
            bits = flat.view(np.uint32)
            held, master = ((bits + 0x8000) >> 16).astype(np.uint16), bits.astype(np.int16)
        else:
            held, master = flat.astype(numpy_type, copy=False), flat
        self.fill(self.tensor, held)
        if self.master is not None:
            self.fill(self.master, master)

    def read(self, tensors: Tensors, suffix: str, numpy_type: DTypeLike) -> np.ndarray:
        flat = np.empty(int(self.tensor.size), numpy_type)
        self._read_into(flat, tensors, suffix)
        return flat

    def _read_into(self, flat: np.ndarray, tensors: Tensors, suffix: str) -> None:
        views = [region.view(flat) for region in self.regions]
        if sum(view.size for view in views) < flat.size:  # the rest is padding
            flat[:] = 0
        for region, view in zip(self.regions, views, strict=True):
            rows, *rest = region.region
            count = max(_NUMBERS_AT_ONCE // math.prod(view.shape[1:]), 1)
            for first in range(0, len(view), count):
                run = slice(rows.start + first, min(rows.start + first + count, rows.stop))
                read_into(tensors[region.name + suffix], (run, *rest), view[first : first + count])

    def fill(self, tensor: Tensor, values: np.ndarray) -> None:
        values = values.view(np.uint16) if values.dtype == bfloat16 else values  # as Paddle takes bfloat16
        if tensor.place.is_cpu_place():
            np.copyto(host_view(tensor, values.dtype), values)
        else:
            tensor.copy_(paddle.to_tensor(values, place=paddle.CPUPlace() if self.offloaded else None), True)

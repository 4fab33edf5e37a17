"""A flat slice of one parameter or of its optimizer state, and where it lies in the checkpoint's tensors."""

import math
from dataclasses import dataclass

import numpy as np
import paddle
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike
from paddle import Tensor

from paddle_post.models.placement import FlatRegion, Tensors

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
        bits = np.left_shift(self.tensor.numpy(), 16, dtype=np.int32)
        return np.add(bits, self.master.numpy(), out=bits).view(np.float32)

    def load(self, tensors: Tensors, suffix: str = "") -> None:
        """Reads only this shard's regions of the tensors."""
        is_exact = self.master is not None or self.splits_master
        numpy_type = _NUMPY_TYPES.get(self.tensor.dtype, np.float32)
        flat = self.read(tensors, suffix, np.float32 if is_exact else numpy_type)
        if self.splits_master:
            bits = flat.view(np.uint32)
            held, master = ((bits + 0x8000) >> 16).astype(np.uint16), bits.astype(np.int16)
        else:
            held, master = flat.astype(numpy_type, copy=False), flat
        self.fill(self.tensor, held.view(np.uint16) if numpy_type is bfloat16 else held)  # as Paddle takes bfloat16
        if self.master is not None:
            self.fill(self.master, master)

    def read(self, tensors: Tensors, suffix: str, numpy_type: DTypeLike) -> np.ndarray:
        flat = np.zeros(int(self.tensor.size), numpy_type)
        for region in self.regions:
            view, (rows, *rest) = region.view(flat), region.region
            count = max(_NUMBERS_AT_ONCE // math.prod(view.shape[1:]), 1)
            for first in range(0, len(view), count):
                run = slice(rows.start + first, min(rows.start + first + count, rows.stop))
                view[first : first + count] = tensors[region.name + suffix].read((run, *rest))
        return flat

    def fill(self, tensor: Tensor, values: np.ndarray) -> None:
        tensor.copy_(paddle.to_tensor(values, place=paddle.CPUPlace() if self.offloaded else None), True)

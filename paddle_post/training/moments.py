"""AdamW's moments for a rank's shards, in float32 or in 8 bits each. A checkpoint always has them in float32."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.kernels import moment_codes
from paddle_post.models.placement import Tensors
from paddle_post.ops import gpu
from paddle_post.parallel.shard import Shard
from paddle_post.weights.checkpoint_format import MOMENTS

_SUFFIXES = [f"/{moment}" for moment in MOMENTS]


@dataclass(frozen=True)
class _CodedMoment(Shard):
    """One of the two moments whose codes are in `tensor`."""

    moment: int = 0

    def values(self) -> np.ndarray:
        return moment_codes.decode(self.tensor.numpy(), self.moment)


class Moments:
    def __init__(self, shards: list[Shard], is_8bit: bool, offloads: bool) -> None:
        self._is_8bit, self._offloads = is_8bit, offloads
        sizes, dtype = [int(shard.tensor.size) for shard in shards], "int16" if is_8bit else "float32"

        def zeros() -> list[Tensor]:
            return (gpu.hardware.pinned_zeros if offloads else ops.zeros)(sizes, dtype)

        # For each shard, what `ops.adamw_update` takes.
        self.tensors = list(zip(*(zeros() for _ in range(1 if is_8bit else 2)), strict=True))
        self._shards = [
            [self._shard(shard, tensors, moment) for moment in (0, 1)]
            for shard, tensors in zip(shards, self.tensors, strict=True)
        ]

    def _shard(self, weight: Shard, tensors: tuple[Tensor, ...], moment: int) -> Shard:
        place = weight.regions, weight.primary
        if self._is_8bit:
            return _CodedMoment(weight.parameter, tensors[0], *place, offloaded=self._offloads, moment=moment)
        return Shard(weight.parameter, tensors[moment], *place, offloaded=self._offloads)

    def by_suffix(self) -> dict[str, list[Shard]]:
        """Returns the moments, keyed by the suffix of their names in a checkpoint."""
        if self._offloads:
            paddle.device.synchronize()  # the last update may still be copying them back
        return {suffix: [pair[moment] for pair in self._shards] for moment, suffix in enumerate(_SUFFIXES)}

    def load(self, stored: Tensors) -> None:
        for pair in self._shards:
            if self._is_8bit:
                first, second = (pair[0].read(stored, suffix, np.float32) for suffix in _SUFFIXES)
                pair[0].fill(pair[0].tensor, moment_codes.encode(first, second))
            else:
                for shard, suffix in zip(pair, _SUFFIXES, strict=True):
                    shard.load(stored, suffix)

"""Constants that travel as one argument, for kernels whose helpers all need many of them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import triton.language as tl

from paddle_post.kernels.device import Device


@dataclass(frozen=True, kw_only=True)
class KernelSizes:
    warps: int = 4

    def launch(self, device: Device, kernel: Any, grid: Sequence[int], *arguments: Any) -> None:
        """The kernel's last parameter, `S`, is given these sizes."""
        device.launch(kernel, grid, *arguments, S=_constant(self), num_warps=self.warps)


@cache
def _constant(sizes: KernelSizes) -> KernelSizes:
    """Triton takes no plain integer as a tile's size."""
    return replace(sizes, **{name: tl.constexpr(value) for name, value in asdict(sizes).items()})

"""What this rank's GPU can do, and copies to it."""

import re
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.ops import tensors
from paddle_post.ops.devices import Precision

# The maker's dense 16-bit tensor-core TFLOP/s. The first pattern that is found in the GPU's name counts.
_PEAK_TFLOPS = {
    r"H200 NVL|H[18]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"H[18]00|G?H200": 989,
    r"A[18]00": 312,
    r"L40S": 362,
    r"V100-PCIE": 112,
    r"V100": 125,
}


def name() -> str:
    return str(paddle.device.cuda.get_device_name())


def capability() -> tuple[int, int]:
    major, minor = paddle.device.cuda.get_device_capability()
    return major, minor


def supports(precision: Precision) -> bool:
    return precision.name != "bfloat16" or capability() >= (8, 0)


def peak_flops(precision: Precision) -> float | None:
    """The peak FLOP/s of one GPU. It is None in float32, and for a GPU that is not listed."""
    rates = (rate * 1e12 for pattern, rate in _PEAK_TFLOPS.items() if re.search(rf"\b({pattern})\b", name()))
    return next(rates, None) if precision.is_mixed else None


def to_device(values: Any, dtype: str | None = None) -> Tensor:
    """The copy joins the GPU's queue. That needs pinned memory: any other copy waits for the queue."""
    if np.size(values) == 0:
        return tensors.from_host(values, dtype, paddle.framework._current_expected_place())
    # Paddle keeps the pinned tensor until the copy is done.
    return tensors.from_host(values, dtype, paddle.CUDAPinnedPlace()).cuda(blocking=False)


def pinned_zeros(sizes: list[int], dtype: str = "float32") -> list[Tensor]:
    """Returns parts of one pinned buffer. Separate allocations could leave up to half of each chunk unused."""
    place = paddle.CUDAPinnedPlace()
    whole = paddle.to_tensor(np.zeros(max(sum(sizes), 1), dtype), place=place)
    # `whole._slice` would copy its part to the GPU.
    parts = (whole.get_tensor()._slice(*ends) for ends in pairwise(accumulate(sizes, initial=0)))
    return [paddle.to_tensor(part, place=place) for part in parts]

"""Time each kind of work that `plan` counts, forward and backward, and each Triton kernel's case."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.doctor_file import Speeds
from paddle_post.kernels.activation_spec import SILU
from paddle_post.kernels.checking import KernelCase
from paddle_post.kernels.device import itemsize
from paddle_post.ops import devices
from paddle_post.ops.gpu import first_contact, triton_device

_RUNS = 3
_LARGEST_TIMED_BYTES = 1 << 30  # of a case's operands


class Sizes(NamedTuple):
    tokens: int
    width: int
    head_dim: int
    experts: int  # of which each token takes an eighth
    units: int  # of an expert


# The GPU's sizes are a pack of an 8B model with Qwen3's experts. The CPU's are a model that it can train.
SIZES = {"gpu": Sizes(4096, 4096, 128, 64, 768), "cpu": Sizes(768, 768, 64, 16, 256)}


def measure_speeds(device: str, precision: ops.Precision) -> Speeds:
    sizes = SIZES[device]
    return Speeds(*(rate(sizes, precision) for rate in (_matmul, _attention, _experts, _memory)))


def timed_case(case: KernelCase) -> dict[str, float]:
    """Checks the case. Where its real shape fits any card's memory, it also gives the seconds at that shape."""
    result, device = {"error": first_contact.checked_error(case.checkable())}, triton_device.current()
    operands = case.operands(np.random.default_rng(0)).values()
    if sum(math.prod(each.shape) * itemsize(each.dtype) for each in operands) <= _LARGEST_TIMED_BYTES:
        arrays = case.on(device)
        result["seconds"] = _seconds(lambda: case.run(device, arrays))
    return result


def _seconds(work: Callable[[], object]) -> float:
    """The median of a few runs, after one that compiles and allocates."""
    ends = []
    for _ in range(_RUNS + 1):
        work()
        if devices.uses_gpu_forms():
            paddle.device.synchronize()
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))


def _both_passes(op: Callable[..., Tensor], *inputs: Tensor) -> float:
    upstream = op(*inputs).detach()

    def work() -> None:
        op(*inputs).backward(upstream)
        for tensor in inputs:
            tensor.clear_gradient(False)

    return _seconds(work)


def _activations(dtype: str, *shape: int) -> Tensor:
    tensor = paddle.randn(shape).astype(dtype)
    tensor.stop_gradient = False
    return tensor


def _weight(precision: ops.Precision, outputs: int, inputs: int) -> Tensor:
    weight = (paddle.randn([outputs, inputs]) * inputs**-0.5).astype(precision.name)
    weight.stop_gradient, weight.main_grad = False, paddle.zeros([outputs, inputs])
    return weight


def _matmul(sizes: Sizes, precision: ops.Precision) -> float:
    weight = _weight(precision, 3 * sizes.width, sizes.width)
    x = _activations(precision.dtype, sizes.tokens, sizes.width)
    return 6 * sizes.tokens * math.prod(weight.shape) / _both_passes(lambda x: ops.linear(x, weight, precision), x)


def _attention(sizes: Sizes, precision: ops.Precision) -> float:
    """Measures FLOP/s on two sequences, with four query heads for each key head."""
    half, heads = sizes.tokens // 2, sizes.width // sizes.head_dim
    mask = ops.ForestMask(np.repeat(np.array([half, 2 * half], np.int32), half), None, ops.to_device)
    inputs = (_activations(precision.dtype, 2 * half, count, sizes.head_dim) for count in (heads, *[heads // 4] * 2))
    seconds = _both_passes(lambda q, k, v: ops.attention(q, k, v, mask, True, precision), *inputs)
    return 12 * sizes.width * half * (half + 1) / seconds


def _experts(sizes: Sizes, precision: ops.Precision) -> float:
    count, chosen, width = sizes.experts, sizes.experts // 8, sizes.width // 2
    choices = np.random.default_rng(0).random((sizes.tokens, count)).argsort(axis=1)[:, :chosen]
    experts = ops.to_device(choices.astype(np.int32))
    weights = _weight(precision, count * 2 * sizes.units, width), _weight(precision, count * width, sizes.units)
    mlps = ops.ExpertMLPs(count, ops.ExpertMatrices(weights[0]), ops.ExpertMatrices(weights[1]), SILU, precision)
    inputs = _activations(precision.dtype, sizes.tokens, width), _activations("float32", sizes.tokens, chosen)
    seconds = _both_passes(lambda x, gates: ops.dispatch(experts, count).through(mlps, x, gates), *inputs)
    return 6 * sizes.tokens * chosen * 3 * sizes.units * width / seconds


def _memory(sizes: Sizes, _precision: ops.Precision) -> float:
    """Measures bytes per second by the optimizer's update, which reads four numbers per weight and writes three."""
    weight, grad, first, second = (paddle.ones([16 * sizes.tokens * sizes.width // 4]) for _ in range(4))
    step = ops.AdamWStep(number=1, learning_rate=1e-3, beta1=0.9, beta2=0.99, epsilon=1e-8, weight_decay=0.0)
    return 7 * 4 * weight.shape[0] / _seconds(lambda: ops.adamw_update(weight, None, grad, (first, second), step))

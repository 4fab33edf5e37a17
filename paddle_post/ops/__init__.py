"""The model's ops. Each has one signature, a CPU form, a GPU form, and a plain form in `reference` that tests them."""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from paddle import Tensor

from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
from paddle_post.ops import cpu, devices, gpu, reference
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.divergence import DivergenceForm, Divergences, Logits, TopK
from paddle_post.ops.experts import Balance, ExpertMatrices, ExpertMLPs
from paddle_post.ops.head import HeadForm, HeadInputs
from paddle_post.ops.mask import ForestMask
from paddle_post.ops.recurrence import Convolution, StateSlots
from paddle_post.ops.reference import AdamWStep, QuantizedMatrix, Rotation, Weight

__all__ = [
    "FLOAT32",
    "AdamWStep",
    "Balance",
    "Convolution",
    "DivergenceForm",
    "Divergences",
    "ExpertMLPs",
    "ExpertMatrices",
    "ForestMask",
    "ForestSegments",
    "Logits",
    "Precision",
    "QuantizedMatrix",
    "Rotation",
    "ScanHeads",
    "StateSlots",
    "TopK",
    "Weight",
]

P = ParamSpec("P")
R = TypeVar("R")


def _by_device(cpu_form: Callable[P, R], gpu_form: Callable[P, R]) -> Callable[P, R]:
    @wraps(cpu_form)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        return (gpu_form if devices.uses_gpu_forms() else cpu_form)(*args, **kwargs)

    return op


activate = _by_device(cpu.pointwise.activate, gpu.activation.activate)
adamw_update = _by_device(cpu.adamw.adamw_update, gpu.adamw.adamw_update)
adapted_linear = _by_device(cpu.linear.adapted_linear, gpu.linear.adapted_linear)
add_bias = _by_device(cpu.plain.add, operator.add)
add_branch = _by_device(cpu.pointwise.add_branch, gpu.norm.add_branch)
add_normed = _by_device(cpu.pointwise.add_normed, gpu.norm.add_normed)
add_rms_norm = _by_device(cpu.pointwise.add_rms_norm, gpu.norm.add_rms_norm)
attention = _by_device(cpu.attention.attention, gpu.attention.attention)
cache_attention = _by_device(cpu.cache.cache_attention, gpu.decoding.cache_attention)
cache_budget = _by_device(cpu.cache.cache_budget, gpu.decoding.cache_budget)
cache_dtype = _by_device(cpu.cache.cache_dtype, lambda precision: precision.name)
cache_write = _by_device(cpu.cache.cache_write, gpu.decoding.cache_write)
causal_conv = _by_device(cpu.recurrence.causal_conv, gpu.recurrence.causal_conv)
causal_conv_step = _by_device(cpu.recurrence.causal_conv_step, gpu.recurrence.causal_conv_step)
clear = _by_device(cpu.adamw.clear, reference.clear)
dispatch = _by_device(cpu.experts.dispatch, gpu.experts.dispatch)
divergence_form = _by_device(cpu.divergence.form, gpu.divergence.form)
embedding = _by_device(cpu.linear.embedding, gpu.linear.embedding)
gated_rms_norm = _by_device(cpu.recurrence.gated_rms_norm, gpu.recurrence.gated_rms_norm)
linear = _by_device(cpu.linear.linear, gpu.linear.linear)
linear_attention = _by_device(cpu.recurrence.linear_attention, gpu.recurrence.linear_attention)
linear_attention_step = _by_device(cpu.recurrence.linear_attention_step, gpu.recurrence.linear_attention_step)
logits = _by_device(cpu.head.logits, gpu.head.logits)
master_dtype = _by_device(cpu.adamw.master_dtype, gpu.adamw.master_dtype)
narrow_dtype = _by_device(cpu.matmul.narrow_dtype, lambda precision: precision.name)
peak_flops = _by_device(cpu.matmul.peak_flops, gpu.hardware.peak_flops)
rms_norm = _by_device(cpu.pointwise.rms_norm, gpu.norm.rms_norm)
rope = _by_device(cpu.rope.rope, gpu.pointwise.rope)
route = _by_device(cpu.experts.route, gpu.experts.route)
sample_tokens = _by_device(cpu.head.sample_tokens, gpu.sampling.sample_tokens)
scale = _by_device(cpu.plain.scale, operator.mul)
split_columns = _by_device(cpu.columns.split_columns, reference.split_columns)
split_qkv = _by_device(cpu.rope.split_qkv, gpu.pointwise.split_qkv)
sum_squares = _by_device(cpu.adamw.sum_squares, gpu.adamw.sum_squares)
take_rows = _by_device(reference.take_rows, gpu.linear.take_rows)
to_device = _by_device(cpu.native.to_device, gpu.hardware.to_device)
zeros = _by_device(cpu.adamw.zeros, gpu.adamw.zeros)


def token_logps(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ids: range | None = None,
    group: Any = None,
    precision: Precision = FLOAT32,
    dlogps: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Row `i` of `hidden` scores the int32 `targets[i]`. `weight` is [vocabulary, width].

    With the vocabulary split across `group`, the first rows of this rank's `weight` are `ids` and the rest is padding.
    The softmax and the result are in float32.

    `dlogps` is a promise that exactly one backward pass will follow, and that the result's gradient will be this. The
    weight's gradient is then added at once.
    """
    return _head_form(weight, ids, group, precision, soft_cap).logps(HeadInputs(hidden, weight, targets), dlogps)


def token_logps_and_hits(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ids: range | None = None,
    group: Any = None,
    precision: Precision = FLOAT32,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """As `token_logps` without a gradient, and 1 for each target that no other token's logit exceeds, else 0."""
    return _head_form(weight, ids, group, precision, soft_cap).logps_and_hits(HeadInputs(hidden, weight, targets))


def _head_form(weight: Tensor, ids: range | None, group: Any, precision: Precision, soft_cap: float | None) -> HeadForm:
    form = gpu.head.form if devices.uses_gpu_forms() else cpu.head.form
    return form(range(weight.shape[0]) if ids is None else ids, group, precision, soft_cap)

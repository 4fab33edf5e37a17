"""The ops of mixers with state, as `ops/recurrence.py` defines them, on our Triton kernels.

For the backward pass, linear attention keeps only the input of its convolution. All else is computed again.
"""

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import kernels
from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
from paddle_post.ops import recurrence
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gpu import triton_device
from paddle_post.ops.gradients import Recipe, apply, contiguous, recipe_of, returned_gradients, wanted_gradients
from paddle_post.ops.recurrence import Convolution, StateSlots


def _serves(kernel: str, initial: Tensor | None) -> bool:
    """Only a prefill has initial states, so the kernels give those no gradient."""
    return triton_device.usable(kernel) and (initial is None or initial.stop_gradient)


def causal_conv(
    x: Tensor,
    conv: Convolution,
    segments: ForestSegments,
    initial: Tensor | None = None,
    precision: Precision = FLOAT32,
) -> tuple[Tensor, Tensor | None]:
    if not _serves("convolution", initial):
        return recurrence.causal_conv(x, conv, segments, initial, precision)
    inputs, finals = contiguous(x, conv.weight, conv.bias, initial), list[Tensor | None]()
    y = apply(_Convolution, *inputs, conv.silu, segments, finals.append)
    y.recipe = Recipe(lambda *saved: _convolved(conv.silu, segments, *saved)[0], tuple(inputs))
    return y, finals[0]


def _convolved(
    silu: bool, segments: ForestSegments, x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    conv = kernels.convolution.Filter(weight, bias, silu)
    return kernels.convolution.forward(triton_device.current(), x, conv, segments, initial)


class _Convolution(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        initial: Tensor | None,
        silu: bool,
        segments: ForestSegments,
        keep_final: Callable[[Tensor | None], None],
    ) -> Tensor:
        ctx.silu, ctx.segments, ctx.wanted = silu, segments, wanted_gradients(x, weight, bias, initial)
        ctx.save_for_backward(x, weight, bias, initial)
        y, final = _convolved(silu, segments, x, weight, bias, initial)
        keep_final(final)  # as a second result, autograd would give it a gradient
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, initial = ctx.saved_tensor()
        inputs = (x, kernels.convolution.Filter(weight, bias, ctx.silu), ctx.segments, initial, dy.contiguous())
        gradients = kernels.convolution.backward(triton_device.current(), *inputs, trains=any(ctx.wanted[1:]))
        return returned_gradients(ctx.wanted, *gradients, None)


def causal_conv_step(x: Tensor, conv: Convolution, slots: StateSlots) -> Tensor:
    if not triton_device.usable("convolution step"):
        return recurrence.causal_conv_step(x, conv, slots)
    weight, bias = contiguous(conv.weight, conv.bias)
    taps = kernels.convolution.Filter(weight, bias, conv.silu)
    return kernels.convolution.step(triton_device.current(), x.contiguous(), taps, *slots)


def linear_attention(
    qkv: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    skip: Tensor | None,
    heads: ScanHeads,
    segments: ForestSegments,
    initial: Tensor | None = None,
    precision: Precision = FLOAT32,
) -> tuple[Tensor, Tensor | None]:
    if not _serves("linear attention", initial):
        return recurrence.linear_attention(qkv, log_decay, rate, skip, heads, segments, initial)
    inputs, finals = contiguous(qkv, log_decay, rate, skip, initial), list[Tensor | None]()
    return apply(_LinearAttention, *inputs, heads, segments, finals.append), finals[0]


class _LinearAttention(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
        skip: Tensor | None,
        initial: Tensor | None,
        heads: ScanHeads,
        segments: ForestSegments,
        keep_final: Callable[[Tensor | None], None],
    ) -> Tensor:
        ctx.heads, ctx.segments, ctx.wanted = heads, segments, wanted_gradients(qkv, log_decay, rate, skip, initial)
        ctx.make_qkv, sources = recipe_of(qkv)
        ctx.save_for_backward(log_decay, rate, skip, initial, *sources)
        inputs = kernels.scan.ScanInputs(qkv, log_decay, rate, skip)
        y, final = kernels.scan.forward(triton_device.current(), inputs, heads, segments, initial)
        keep_final(final)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        log_decay, rate, skip, initial, *sources = ctx.saved_tensor()
        inputs = kernels.scan.ScanInputs(ctx.make_qkv(*sources), log_decay, rate, skip)
        gradients = kernels.scan_backward.backward(
            triton_device.current(), inputs, ctx.heads, ctx.segments, initial, dy.contiguous()
        )
        return returned_gradients(ctx.wanted, *gradients, None)


def linear_attention_step(
    qkv: Tensor, log_decay: Tensor, rate: Tensor, skip: Tensor | None, heads: ScanHeads, slots: StateSlots
) -> Tensor:
    if not triton_device.usable("linear attention step"):
        return recurrence.linear_attention_step(qkv, log_decay, rate, skip, heads, slots)
    inputs = kernels.scan.ScanInputs(*contiguous(qkv, log_decay, rate, skip))
    return kernels.scan_step.step(triton_device.current(), inputs, heads, *slots)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    group: int,
    epsilon: float,
    gate_first: bool,
    precision: Precision = FLOAT32,
) -> Tensor:
    if not triton_device.usable("gated norm"):
        return recurrence.gated_rms_norm(x, gate, weight, group, epsilon, gate_first, precision)
    return apply(_GatedNorm, *contiguous(x, gate, weight), (group, epsilon, gate_first))


class _GatedNorm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, options: tuple[int, float, bool]) -> Tensor:
        ctx.options, ctx.wanted = options, wanted_gradients(x, gate, weight)
        ctx.save_for_backward(x, gate, weight)
        return kernels.gated_norm.forward(triton_device.current(), x, gate, weight, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensor(), *ctx.options, dy.contiguous(), ctx.wanted[2])
        gradients = kernels.gated_norm.backward(triton_device.current(), *inputs)
        return returned_gradients(ctx.wanted, *gradients)

"""The ops of mixers with state, as `ops/recurrence.py` defines them.

For the backward pass they keep only the inputs of the convolution and of the gated norm, in bfloat16 where the matmuls
use it. All else is computed again.
"""

import struct
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.kernels.scan_layout import L2_EPSILON, ForestSegments, ScanHeads
from paddle_post.ops import recurrence
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import has_fast, uses_pairs
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Recipe, apply, contiguous, recipe_of, returned_gradients, wanted_gradients
from paddle_post.ops.recurrence import Convolution, StateSlots

CHUNK = 32  # `kChunk` in csrc/linear_attention.cc


def _record(layout: str, *fields: Any) -> bytes:
    """A kernel's struct. Its tensors must outlive the call."""
    return struct.pack(layout, *(native.pointer(x) if isinstance(x, Tensor) else x or 0 for x in fields))


def _low_copy(x: Tensor, precision: Precision) -> Tensor | None:
    keeps_low = precision.name == "bfloat16" and paddle.is_grad_enabled()
    return native.empty(*x.shape, dtype=paddle.bfloat16) if keeps_low else None


def causal_conv(
    x: Tensor,
    conv: Convolution,
    segments: ForestSegments,
    initial: Tensor | None = None,
    precision: Precision = FLOAT32,
) -> tuple[Tensor, Tensor | None]:
    if not native.serves(x):
        return recurrence.causal_conv(x, conv, segments, initial, precision)
    x, weight, bias, initial = contiguous(x, conv.weight, conv.bias, initial)
    taps, low_copy = weight.shape[2], _low_copy(x, precision) if initial is None else None
    windows = segments.table(("windows", taps), partial(segments.windows, taps))
    y = apply(_Convolution, x, weight, bias, initial, low_copy, windows, conv.silu)
    y.recipe = Recipe(
        partial(_convolved, conv.silu, windows), (x if low_copy is None else low_copy, weight, bias, initial)
    )
    return y, recurrence.last_inputs(x, taps, segments, initial)


def _filter(weight: Tensor, bias: Tensor | None, silu: bool) -> bytes:
    return _record("2P3q", weight, bias, weight.shape[0], weight.shape[2], silu)


def _convolved(
    silu: bool,
    windows: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    low_copy: Tensor | None = None,
) -> Tensor:
    y, is_low = native.empty(*x.shape), x.dtype == paddle.bfloat16
    native.call("conv_forward", _filter(weight, bias, silu), x, initial, is_low, windows, x.shape[0], y, low_copy)
    return y


class _Convolution(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        initial: Tensor | None,
        low_copy: Tensor | None,
        windows: Tensor,
        silu: bool,
    ) -> Tensor:
        ctx.form, ctx.wanted = (silu, windows), wanted_gradients(x, weight, bias, initial, low_copy, windows)
        ctx.save_for_backward(x if low_copy is None else low_copy, weight, bias, initial)
        return _convolved(silu, windows, x, weight, bias, initial, low_copy)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, initial), (silu, windows) = ctx.saved_tensor(), ctx.form
        (channels, _, taps), is_low = weight.shape, x.dtype == paddle.bfloat16
        dx, dinitial = native.empty(*x.shape), paddle.zeros_like(initial) if ctx.wanted[3] else None
        dtaps = paddle.zeros([taps + 1, channels], "float32") if any(ctx.wanted[1:3]) else None
        inputs = (_filter(weight, bias, silu), x, initial, is_low, windows, x.shape[0])
        native.call("conv_backward", *inputs, dy.contiguous(), dx, dinitial, dtaps)
        dweight, dbias = (None, None) if dtaps is None else contiguous(dtaps[:taps].T.unsqueeze(1), dtaps[taps])
        return returned_gradients(ctx.wanted, dx, dweight, dbias, dinitial, None, None)


def causal_conv_step(x: Tensor, conv: Convolution, slots: StateSlots) -> Tensor:
    if not native.serves(x):
        return recurrence.causal_conv_step(x, conv, slots)
    y, (weight, bias) = native.empty(*x.shape), contiguous(conv.weight, conv.bias)
    native.call("conv_step", _filter(weight, bias, conv.silu), x.contiguous(), y, x.shape[0], *slots)
    return y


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
    if not native.serves(qkv):
        return recurrence.linear_attention(qkv, log_decay, rate, skip, heads, segments, initial)
    final = native.empty(len(segments.ends), *heads.state_shape) if len(segments.ends) else None
    inputs = contiguous(qkv, log_decay, rate, skip, initial)
    return apply(_LinearAttention, *inputs, final, heads, segments, has_fast(precision) and uses_pairs()), final


def _scan(
    heads: ScanHeads, in_bfloat16: bool, qkv: Tensor, log_decay: Tensor, rate: Tensor, skip: Tensor | None
) -> bytes:
    by_head = [qkv.shape[0], heads.heads]
    if qkv.shape[1] != sum(heads.sections) or any(
        x.shape != by_head or not native.serves(x) for x in (log_decay, rate)
    ):
        raise ValueError(f"The inputs of a linear attention do not fit {heads}, or are not float32")
    return _record("4P10qd", qkv, log_decay, rate, skip, qkv.shape[0], *heads, *heads.offsets, in_bfloat16, L2_EPSILON)


def _chunks(segments: ForestSegments, initial: Tensor | None) -> bytes:
    chunks = segments.chunks(CHUNK)
    arrays = (x.ctypes.data for x in (chunks.bounds, chunks.parents, chunks.ends))
    return _record("3P2qP", *arrays, len(chunks.parents), len(chunks.ends), initial)


class _LinearAttention(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        log_decay: Tensor,
        rate: Tensor,
        skip: Tensor | None,
        initial: Tensor | None,
        final: Tensor | None,
        heads: ScanHeads,
        segments: ForestSegments,
        in_bfloat16: bool,
    ) -> Tensor:
        ctx.heads, ctx.in_bfloat16, ctx.segments = heads, in_bfloat16, segments
        ctx.wanted = wanted_gradients(qkv, log_decay, rate, skip, initial, final)
        ctx.make_qkv, sources = recipe_of(qkv)
        ctx.save_for_backward(log_decay, rate, skip, initial, *sources)
        y = native.empty(qkv.shape[0], heads.heads * heads.value_dim)
        scan = _scan(heads, in_bfloat16, qkv, log_decay, rate, skip)
        native.call("linear_attention_forward", scan, _chunks(segments, initial), y, final)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        log_decay, rate, skip, initial, *sources = ctx.saved_tensor()
        qkv, dy = ctx.make_qkv(*sources), dy.contiguous()
        *grads, dskip = (native.empty(*x.shape) for x in (qkv, log_decay, rate, rate))
        dinitial = paddle.zeros_like(initial) if ctx.wanted[4] else None
        inputs = _scan(ctx.heads, ctx.in_bfloat16, qkv, log_decay, rate, skip), _chunks(ctx.segments, initial)
        native.call("linear_attention_backward", *inputs, _record("6P", dy, *grads, dskip, dinitial))
        return returned_gradients(ctx.wanted, *grads, dskip.sum(axis=0) if ctx.wanted[3] else None, dinitial, None)


def linear_attention_step(
    qkv: Tensor, log_decay: Tensor, rate: Tensor, skip: Tensor | None, heads: ScanHeads, slots: StateSlots
) -> Tensor:
    if not native.serves(qkv):
        return recurrence.linear_attention_step(qkv, log_decay, rate, skip, heads, slots)
    y, inputs = native.empty(qkv.shape[0], heads.heads * heads.value_dim), contiguous(qkv, log_decay, rate, skip)
    native.call("linear_attention_step", _scan(heads, False, *inputs), y, *slots)
    return y


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    group: int,
    epsilon: float,
    gate_first: bool,
    precision: Precision = FLOAT32,
) -> Tensor:
    if not (native.serves(x) and native.serves(gate)):
        return recurrence.gated_rms_norm(x, gate, weight, group, epsilon, gate_first, precision)
    x, gate, weight = contiguous(x, gate, weight)
    shape = _record("5qd", *x.shape, group, weight.shape[0], gate_first, epsilon)
    low_copies = _low_copy(x, precision), _low_copy(gate, precision)
    y = apply(_GatedNorm, x, gate, weight, *low_copies, shape)
    y.recipe = Recipe(partial(_normed, shape), (*((x, gate) if low_copies[0] is None else low_copies), weight))
    return y


def _normed(
    shape: bytes, x: Tensor, gate: Tensor, weight: Tensor, low_x: Tensor | None = None, low_gate: Tensor | None = None
) -> Tensor:
    y = native.empty(*x.shape)
    native.call("gated_norm_forward", shape, x, gate, x.dtype == paddle.bfloat16, weight, y, low_x, low_gate)
    return y


class _GatedNorm(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, low_x: Tensor | None, low_gate: Tensor | None, shape: bytes
    ) -> Tensor:
        ctx.shape, ctx.wanted = shape, wanted_gradients(x, gate, weight, low_x, low_gate)
        ctx.save_for_backward(*((x, gate) if low_x is None else (low_x, low_gate)), weight)
        return _normed(shape, x, gate, weight, low_x, low_gate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensor()
        grads = native.empty(*x.shape), native.empty(*x.shape), native.empty(*weight.shape) if ctx.wanted[2] else None
        is_low = x.dtype == paddle.bfloat16
        native.call("gated_norm_backward", ctx.shape, x, gate, is_low, weight, dy.contiguous(), *grads)
        return returned_gradients(ctx.wanted, *grads, None, None)

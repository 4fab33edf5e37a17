"""The cases of `op_cases` for mixers with state. Their ops run in a row, as in a layer."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.ops import recurrence
from paddle_post.ops.parity import random_tensor, relative_error, worst_error
from paddle_post.ops.tensors import without_gradients

_DELTA, _MAMBA = ops.ScanHeads(1, 2, 64, 32, is_delta=True), ops.ScanHeads(1, 3, 32, 16, is_delta=False)
_TOKENS, _TAPS = 150, 4


def _segments(*ends: int) -> ops.ForestSegments:
    """Two trees. The first forks inside a chunk, at a chunk's edge, and within a convolution's reach of a fork."""
    parents = np.arange(-1, _TOKENS - 1, dtype=np.int32)
    parents[[80, 110, 115, 125, 140]] = 63, 81, 20, 18, -2
    return ops.ForestSegments(parents, np.array(ends, np.int32), ops.to_device)


def _inputs(rng: np.random.Generator, precision: ops.Precision, heads: ops.ScanHeads) -> list[Tensor]:
    """The convolution's input, weight and bias; the decays and the rates; and Mamba 2's skip."""
    width, by_head = sum(heads.sections), (_TOKENS, heads.heads)
    log_decay = -rng.random(by_head) * np.geomspace(0.02, 5, heads.heads)
    return [
        random_tensor(rng, _TOKENS, width, dtype=precision.dtype),
        random_tensor(rng, width, 1, _TAPS, scale=0.5),
        random_tensor(rng, width, scale=0.1),
        *(paddle.to_tensor(x, "float32", stop_gradient=False) for x in (log_decay, rng.random(by_head))),
        *([] if heads.is_delta else [random_tensor(rng, heads.heads)]),
    ]


def _training(rng: np.random.Generator, precision: ops.Precision, heads: ops.ScanHeads) -> float:
    segments, values = _segments(), heads.heads * heads.value_dim
    group = heads.value_dim if heads.is_delta else values

    def layer(
        form: ModuleType, gate: Tensor, scale: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor
    ) -> Tensor:
        qkv, _ = form.causal_conv(x, ops.Convolution(weight, bias, silu=True), segments, None, precision)
        mixed, _ = form.linear_attention(qkv, *(*rest, None)[:3], heads, segments, None, precision)
        return form.gated_rms_norm(mixed, gate, scale, group, 0.01, not heads.is_delta, precision)

    norm = [random_tensor(rng, _TOKENS, values, dtype=precision.dtype), random_tensor(rng, group)]
    return worst_error(partial(layer, ops), partial(layer, recurrence), [*norm, *_inputs(rng, precision, heads)])


@without_gradients
def _generation(rng: np.random.Generator, precision: ops.Precision, heads: ops.ScanHeads) -> float:
    """Prefill continues from stored states. Then two rows step on from one of its states, and a third from its own."""
    segments, inputs = _segments(79, 81, 140, 149), _inputs(rng, precision, heads)
    inputs = [random_tensor(rng, 2, *shape) for shape in ((_TAPS - 1, inputs[0].shape[1]), heads.state_shape)] + inputs
    rows = [ops.to_device(slots, "int32") for slots in ([0, 0, 2], [1, 3, 2])]

    def layer(
        form: ModuleType, last: Tensor, state: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        conv, (log_decay, rate), skip = ops.Convolution(weight, bias, silu=True), rest[:2], (*rest, None)[2]
        qkv, last = form.causal_conv(x, conv, segments, last, precision)
        mixed, state = form.linear_attention(qkv, log_decay, rate, skip, heads, segments, state, precision)
        kept = [last.clone(), state.clone()]
        qkv = form.causal_conv_step(x[:3], conv, ops.StateSlots(last, *rows))
        stepped = form.linear_attention_step(qkv, log_decay[:3], rate[:3], skip, heads, ops.StateSlots(state, *rows))
        return [mixed, *kept, stepped, last, state]

    expected = layer(recurrence, *(x.astype("float64") for x in inputs))
    return max(map(relative_error, layer(ops, *inputs), expected))


def _short_convolution(rng: np.random.Generator, precision: ops.Precision) -> float:
    segments = _segments()
    return worst_error(
        lambda x, weight: ops.causal_conv(x, ops.Convolution(weight), segments, None, precision)[0],
        lambda x, weight: recurrence.causal_conv(x, ops.Convolution(weight), segments)[0],
        [random_tensor(rng, _TOKENS, 100, dtype=precision.dtype), random_tensor(rng, 100, 1, 3)],
    )


CASES: dict[str, Callable[[np.random.Generator, ops.Precision], float]] = {
    "short convolution": _short_convolution,
    "gated delta net": partial(_training, heads=_DELTA),
    "gated delta net, generating": partial(_generation, heads=_DELTA),
    "Mamba 2": partial(_training, heads=_MAMBA),
    "Mamba 2, generating": partial(_generation, heads=_MAMBA),
}

"""The ops of mixers with state, on Paddle's plain ops. They stand in where a device has no kernel.

Over a forest, an op takes initial states or None, and returns its outputs and the states after `segments.ends`, or
None where there are no ends. Final states have no gradient. In decoding, an op advances states where they lie in the
cache. Outputs have the type of the first input. States and arithmetic are in float32, unless that type is float64.
"""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.kernels.scan_layout import CHUNK, L2_EPSILON, ForestSegments, ScanHeads
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import apply
from paddle_post.ops.tensors import without_gradients


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself. Its state is its last inputs: [taps - 1, channels]."""

    weight: Tensor  # [channels, 1, taps]; the last tap is for the token itself
    bias: Tensor | None = None
    silu: bool = False


class StateSlots(NamedTuple):
    """Row `i` continues from `pool[reads[i]]`, and leaves its state in `pool[writes[i]]`. Both are int32.

    Rows may read the same slot. No row reads a slot that another writes, except for rows whose results are unused.
    """

    pool: Tensor
    reads: Tensor
    writes: Tensor


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == paddle.float64 else x.astype("float32")


def _silu(x: Tensor) -> Tensor:
    return x * paddle.nn.functional.sigmoid(x)  # silu's CPU gradient overflows below -88


def causal_conv(
    x: Tensor,
    conv: Convolution,
    segments: ForestSegments,
    initial: Tensor | None = None,
    precision: Precision = FLOAT32,
) -> tuple[Tensor, Tensor | None]:
    """`x` is [tokens, channels]. A kernel may keep it for the backward pass in `precision`."""
    taps, rows = conv.weight.shape[2], _wide(x)
    rows = paddle.concat([rows, paddle.zeros_like(rows[:1]) if initial is None else initial.flatten(0, 1)])
    last = rows.shape[0] - 1
    by_tap = segments.table(("windows by tap", taps, last), lambda: segments.windows(taps).clip(0, last).T.copy())
    y = _convolved([paddle.gather(rows, tap) for tap in by_tap.unbind()], conv).astype(x.dtype)
    return y, last_inputs(x, taps, segments, initial)


@without_gradients
def last_inputs(x: Tensor, taps: int, segments: ForestSegments, initial: Tensor | None) -> Tensor | None:
    """A convolution's final states."""
    if not len(segments.ends):
        return None
    rows = segments.windows(taps)[segments.ends, 1:].ravel()
    own = _wide(paddle.gather(x, segments.table(("last tokens", taps), lambda: rows.clip(0, segments.tokens - 1))))
    if (rows >= segments.tokens).any():  # some path is shorter than a state
        both = paddle.concat([own, paddle.zeros_like(own[:1]) if initial is None else initial.flatten(0, 1)])
        places = np.where(rows < segments.tokens, np.arange(len(rows)), len(rows) + rows - segments.tokens)
        own = paddle.gather(both, segments.table(("last inputs", taps), lambda: places.clip(0, both.shape[0] - 1)))
    return own.reshape([len(segments.ends), taps - 1, -1])


def causal_conv_step(x: Tensor, conv: Convolution, slots: StateSlots) -> Tensor:
    window = [*paddle.gather(slots.pool, slots.reads).unbind(1), _wide(x)]
    paddle.scatter_(slots.pool, slots.writes, paddle.stack(window[1:], axis=1))
    return _convolved(window, conv).astype(x.dtype)


def _convolved(window: list[Tensor], conv: Convolution) -> Tensor:
    taps = conv.weight.astype(window[0].dtype).squeeze(1).unbind(1)
    y = paddle.add_n([inputs * tap for inputs, tap in zip(window, taps, strict=True)])
    y = y if conv.bias is None else y + conv.bias.astype(y.dtype)
    return _silu(y) if conv.silu else y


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
    """The gated delta rule or Mamba 2, as `linear_attention_step` defines them, a chunk of tokens at a time.

    `log_decay` and `rate` are [tokens, heads] and `skip` is [heads], in float32. The result is [tokens, values].
    A device's kernel may round the operands of its products to `precision`.
    """
    chunks = segments.chunks(CHUNK)
    order = np.argsort(chunks.levels, kind="stable")  # all chunks of a level are computed together
    places, counts = np.argsort(order), np.bincount(chunks.levels).tolist()
    firsts = np.cumsum([0, *counts])
    tokens = chunks.bounds[order, None] + np.arange(np.diff(chunks.bounds).max())
    tokens = np.where(tokens < chunks.bounds[order + 1, None], tokens, segments.tokens)
    rows = segments.table("tokens by chunk", tokens.ravel)

    def by_chunk(x: Tensor) -> Tensor:
        """[chunks, heads, tokens, dim]. The zeros that fill a short chunk leave its state as it is."""
        padded = paddle.gather(paddle.concat([x, paddle.zeros_like(x[:1])]), rows)
        return padded.reshape([*tokens.shape, heads.heads, -1]).transpose([0, 2, 1, 3]).contiguous()

    q, k, v = _by_head(qkv, heads)
    terms = _chunk_terms(heads.is_delta, *map(by_chunk, (q, k, v, log_decay, rate)))
    state = paddle.zeros([1, *heads.state_shape], v.dtype) if initial is None else initial
    sources = np.where(
        chunks.parents < 0, -1 - chunks.parents, places[chunks.parents.clip(0)] - firsts[chunks.levels - 1]
    )
    sources = np.where((chunks.parents < 0) & (initial is None), 0, sources)[order]
    outputs, states = [], []
    by_level = (x.split(counts) for x in (segments.table(("sources", initial is None), sources.copy), *terms))
    for source, queries, scores, keys, decay, writes, *erased in zip(*by_level, strict=True):
        state = paddle.gather(state, source)
        writes = writes - erased[0] @ state if erased else writes
        outputs.append(queries @ state + scores @ writes)
        state = decay * state + paddle.matmul(keys, writes, transpose_x=True)
        states.append(state.detach())
    back = segments.table("places of tokens", lambda: np.argsort(tokens.ravel(), kind="stable")[: segments.tokens])
    y = _skipped(paddle.gather(paddle.concat(outputs).transpose([0, 2, 1, 3]).flatten(0, 1), back), v, skip, qkv.dtype)
    if not len(segments.ends):
        return y, None
    return y, paddle.gather(paddle.concat(states), segments.table("places of ends", lambda: places[chunks.ends]))


def _chunk_terms(is_delta: bool, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> list[Tensor]:
    """All that a chunk can compute without the state that it starts from."""
    lower = paddle.ones([q.shape[2]] * 2, q.dtype).tril()
    # Each span's decay is summed afresh. A difference of running sums would lose a weak decay after a strong one.
    between = (log_decay * lower.tril(-1)).cumsum(2).exp() * lower
    from_start = log_decay.cumsum(2).exp()
    to_end = between[:, :, -1].unsqueeze(3)
    terms = [q * from_start, paddle.matmul(q, k, transpose_y=True) * between, k * to_end, from_start[:, :, -1:] * 1]
    if not is_delta:
        return [*terms, rate * v]
    # What a token writes depends on what the chunk's earlier tokens wrote, which makes a triangular system.
    inverse = apply(_Inverse, rate * paddle.matmul(k, k, transpose_y=True) * between * lower.tril(-1))
    return [*terms, inverse @ (rate * v), inverse @ (rate * from_start * k)]


class _Inverse(PyLayer):
    """Of the identity plus `lower`. Paddle's own gradient of a solve is wrong where the right side is a constant."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        identity = paddle.eye(lower.shape[-1], dtype=lower.dtype).expand(lower.shape).contiguous()
        inverse = paddle.linalg.triangular_solve(lower + identity, identity, upper=False)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, dinverse: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensor()
        return -paddle.matmul(paddle.matmul(inverse, dinverse, transpose_x=True), inverse, transpose_y=True)


def linear_attention_step(
    qkv: Tensor, log_decay: Tensor, rate: Tensor, skip: Tensor | None, heads: ScanHeads, slots: StateSlots
) -> Tensor:
    """One token for each row. In the delta rule `rate` is beta, and in Mamba 2 it is the time step and `skip` is D."""
    q, k, v = _by_head(qkv, heads)
    state = paddle.gather(slots.pool, slots.reads) * log_decay.exp()[:, :, None, None]
    written = v - (k.unsqueeze(2) @ state).squeeze(2) if heads.is_delta else v
    state = state + k.unsqueeze(3) * (rate.unsqueeze(2) * written).unsqueeze(2)
    paddle.scatter_(slots.pool, slots.writes, state)
    return _skipped((q.unsqueeze(2) @ state).squeeze(2), v, skip, qkv.dtype)


def _by_head(qkv: Tensor, heads: ScanHeads) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's queries, keys and values. The delta rule's keys have length 1, and its queries 1 / sqrt(key_dim)."""
    q, k, v = (x.contiguous() for x in _wide(qkv).split(heads.sections, axis=1)[:: 1 if heads.is_delta else -1])
    q, k = (x.reshape([0, heads.key_heads, 1, heads.key_dim]) for x in (q, k))
    if heads.is_delta:
        q, k = (x * paddle.rsqrt((x * x).sum(axis=3, keepdim=True) + L2_EPSILON) for x in (q, k))
        q = q * heads.key_dim**-0.5
    q, k = (x.tile([1, 1, heads.heads // heads.key_heads, 1]).flatten(1, 2) for x in (q, k))
    return q, k, v.reshape([0, heads.heads, heads.value_dim])


def _skipped(y: Tensor, v: Tensor, skip: Tensor | None, dtype: paddle.dtype) -> Tensor:
    return (y if skip is None else y + v * skip.astype(v.dtype).unsqueeze(1)).flatten(1).astype(dtype)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    group: int,
    epsilon: float,
    gate_first: bool,
    precision: Precision = FLOAT32,
) -> Tensor:
    """Normalizes each `group` columns of `x`, and multiplies by SiLU of `gate` either first or last.

    `weight` is as wide as a group, or as a row. A kernel may keep `x` and `gate` in `precision`.
    """
    y, opened = _wide(x), _silu(_wide(gate))
    y = (y * opened if gate_first else y).reshape([0, -1, group])
    y = y * paddle.rsqrt((y * y).mean(axis=2, keepdim=True) + epsilon) * weight.astype(y.dtype).reshape([-1, group])
    return (y.flatten(1) if gate_first else y.flatten(1) * opened).astype(x.dtype)

"""Each op on Paddle's plain ops, in any float type. They stand in where a device has no kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from paddle_post.common.quantization import NF4_LEVELS, WIDENED_AT_ONCE
from paddle_post.kernels import moment_codes
from paddle_post.kernels.activation_spec import SILU, Activation
from paddle_post.kernels.adamw_step import AdamWStep as AdamWStep
from paddle_post.ops.mask import ForestMask
from paddle_post.ops.tensors import from_host, row_view, without_gradients
from paddle_post.packing.forest import SQUARE_TOKENS


@dataclass(frozen=True, eq=False)
class Rotation:
    cos: Tensor  # [positions, pairs]. A head's numbers beyond those pairs stay as they are
    sin: Tensor
    positions: Tensor  # each token's row of those, in int32
    interleaved: bool = False  # neighbours are paired, and not two halves


@dataclass(frozen=True)
class QuantizedMatrix:
    codes: Tensor  # int8; or uint8, each with two of NF4's
    scales: Tensor  # [rows, blocks]

    stop_gradient = True

    @property
    def is_nf4(self) -> bool:
        return self.codes.dtype == paddle.uint8

    @property
    def shape(self) -> list[int]:
        rows, codes = self.codes.shape
        return [rows, codes * (1 + self.is_nf4)]

    def row_view(self, start: int, stop: int) -> "QuantizedMatrix":
        return QuantizedMatrix(row_view(self.codes, start, stop), row_view(self.scales, start, stop))


Weight: TypeAlias = Tensor | QuantizedMatrix  # [outputs, inputs]


Sections: TypeAlias = Sequence[tuple[int, int]]  # of a row, in order: the part that each goes to, and its width
# For a weight that is several experts' stacked: how many rows of the input go to each in turn.
Counts: TypeAlias = Sequence[int] | None


def by_expert(weight: Weight, counts: Sequence[int], *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """For each expert that has rows: its part of `weight`, and its rows of each of `tensors`."""
    each = weight.shape[0] // len(counts)
    for expert, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
        if start < stop:
            yield row_view(weight, expert * each, (expert + 1) * each), *(row_view(x, start, stop) for x in tensors)


def widened(weight: Weight, dtype: str | paddle.dtype) -> Tensor:
    if not isinstance(weight, QuantizedMatrix):
        return weight.astype(dtype)
    whole, (rows, columns) = paddle.empty(weight.shape, dtype), weight.shape
    for ends in pairwise([*range(0, rows, max(WIDENED_AT_ONCE // columns, 1)), rows]):
        row_view(whole, *ends).copy_(_in_float32(row_view(weight, *ends)).astype(dtype), False)
    return whole


def _in_float32(weight: QuantizedMatrix) -> Tensor:
    if weight.is_nf4:
        levels = paddle.gather(_level_pairs(str(weight.codes.place)), weight.codes.flatten().astype("int32"))
    else:
        levels = weight.codes.astype("float32")
    blocks = levels.reshape([*weight.scales.shape, -1]).multiply_(weight.scales.unsqueeze(2))
    return blocks.reshape(weight.shape)


@cache
def _level_pairs(_place: str) -> Tensor:
    """The two NF4 levels that each byte stands for. The upper half of the byte comes first."""
    return paddle.to_tensor([[first, second] for first in NF4_LEVELS for second in NF4_LEVELS], "float32")


def zero_product(x: Tensor, weight: Weight, counts: Counts) -> Tensor:
    return paddle.zeros([x.shape[0], weight.shape[0] // (1 if counts is None else len(counts))], x.dtype)


def placed(b: Tensor, diagonal: Tensor) -> Tensor:
    """Each group of columns gets a copy of `b`, [outputs, rank], scaled by `diagonal`, [outputs, groups, 1]."""
    return (b.unsqueeze(1) * diagonal).flatten(1)


def linear(x: Tensor, weight: Weight) -> Tensor:
    return paddle.matmul(x, widened(weight, x.dtype), transpose_y=True)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ForestMask | Tensor,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """`q` is [tokens, heads, dim]. `k` and `v` may have fewer heads, and `v` another width.

    A tensor `mask` is [query, key], and is added to the scores. Each head's sink is one more score in its softmax, for
    a value of zero. A soft cap squeezes the scores into (-soft_cap, soft_cap) with tanh.
    """
    (rows, heads, dim), (columns, kv_heads, _) = q.shape, k.shape
    queries = (q * dim**-0.5).transpose([1, 0, 2]).reshape([kv_heads, -1, dim])
    scores = paddle.matmul(queries, k.transpose([1, 2, 0])).reshape([heads, rows, columns])
    scores = soft_capped(scores, soft_cap)
    scores = scores + (mask.dense(range(rows)) if isinstance(mask, ForestMask) else mask).astype(scores.dtype)
    if sinks is None:
        weights = paddle.nn.functional.softmax(scores)
    else:
        sink_scores = sinks.astype(scores.dtype).reshape([heads, 1, 1]).tile([1, rows, 1])
        weights = paddle.nn.functional.softmax(paddle.concat([scores, sink_scores], 2))[..., :columns].contiguous()
    out = paddle.matmul(weights.reshape([kv_heads, -1, columns]), v.transpose([1, 0, 2]))
    return out.reshape([heads, rows, -1]).transpose([1, 0, 2])


def blocked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ForestMask | Tensor,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Like `attention`, but takes a long pack a block of queries at a time and keeps no block's weights."""
    tokens = k.shape[0]
    if tokens <= SQUARE_TOKENS or not isinstance(mask, ForestMask):
        return attention(q, k, v, mask, sinks, soft_cap)

    def block(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, first: int) -> Tensor:
        visible = mask.dense(range(first, first + queries.shape[0]))
        return attention(queries, keys[: visible.shape[1]], values[: visible.shape[1]], visible, sinks, soft_cap)

    run = partial(recompute, block, preserve_rng_state=False) if paddle.is_grad_enabled() else block
    rows = max(SQUARE_TOKENS**2 // tokens, 1)
    return paddle.concat([run(q[first : first + rows], k, v, sinks, first) for first in range(0, q.shape[0], rows)])


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + epsilon) * weight


def rope(x: Tensor, rotation: Rotation) -> Tensor:
    """`x` is [tokens, heads, dim]."""
    tables = (paddle.gather(table, rotation.positions) for table in (rotation.cos, rotation.sin))
    cos, sin = (table.unsqueeze(1).astype(x.dtype) for table in tables)
    pairs = cos.shape[-1]
    axis, shape = (3, [0, 0, pairs, 2]) if rotation.interleaved else (2, [0, 0, 2, pairs])
    first, second = x[..., : 2 * pairs].contiguous().reshape(shape).unstack(axis)
    turned = paddle.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(2)
    return turned if 2 * pairs == x.shape[2] else paddle.concat([turned, x[..., 2 * pairs :]], axis=2)


def split_heads(qkv: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    dim = qkv.shape[1] // (heads + 2 * kv_heads)
    parts = paddle.split(qkv, [heads * dim, kv_heads * dim, kv_heads * dim], axis=1)
    q, k, v = (part.contiguous().reshape([0, -1, dim]) for part in parts)
    return q, k, v


def activate(x: Tensor, activation: Activation = SILU) -> Tensor:
    if not activation.is_gated:
        return paddle.nn.functional.relu(x).square()
    gate, up = x.reshape([*x.shape[:-1], -1, 2]).unstack(-1) if activation.is_interleaved else x.chunk(2, axis=-1)
    if limit := activation.limit:  # `clip` has no gradient at the limit itself
        gate = paddle.where(gate > limit, paddle.full_like(gate, limit), gate)
        up = paddle.where(up.abs() > limit, up.detach().sign() * limit, up)
    opening = paddle.nn.functional.sigmoid(gate * (gate.square() * activation.cubic + activation.linear))
    return gate * opening * (up + activation.up_offset)  # silu's CPU gradient overflows below -88


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Gathers rows of `x`. `index` may name a row more than once, and its gradients then add up."""
    return paddle.gather(x, index)


def split_columns(x: Tensor, sections: Sections) -> Sequence[Tensor]:
    """Each part's sections, side by side."""
    parts: list[list[Tensor]] = [[] for _ in range(1 + max(part for part, _ in sections))]
    for (part, _), piece in zip(sections, x.split([width for _, width in sections], axis=1), strict=True):
        parts[part].append(piece)
    return [pieces[0] if len(pieces) == 1 else paddle.concat(pieces, axis=1) for pieces in parts]


def sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """For each row of the int32 `rows`, the weighted sum of those rows of `x`."""
    if rows.shape[1] == 1 and weights is None:
        return paddle.gather(x, rows.flatten())
    picked = _picked(x, rows)
    return (picked if weights is None else picked * weights.unsqueeze(2)).sum(axis=1).astype(x.dtype)


def row_products(x: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """The dot product of each of those rows with the row of `others` that they are summed into."""
    return (_picked(x, rows) * others.astype("float32").unsqueeze(1)).sum(axis=2)


def _picked(x: Tensor, rows: Tensor) -> Tensor:
    return paddle.gather(x, rows.flatten()).astype("float32").reshape([*rows.shape, -1])


def add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    total.index_add_(tokens, 0, rows)


def token_logps(hidden: Tensor, weight: Tensor, targets: Tensor, soft_cap: float | None = None) -> Tensor:
    logits = soft_capped(paddle.matmul(hidden, weight, transpose_y=True), soft_cap)
    logps = logits - paddle.logsumexp(logits, axis=1, keepdim=True)  # log_softmax stops at -64 on a CPU
    return paddle.take_along_axis(logps, targets.astype("int64").unsqueeze(1), axis=1).squeeze(1)


def sample_tokens(logits: Tensor, settings: np.ndarray, to_device: Callable[..., Tensor] = from_host) -> Tensor:
    """[rows, 2] in float64: a token, or -1 where the logits are not finite, and the entropy before any cut-off.

    A row of `settings` is its temperature (0 is greedy), top_k, top_p and min_p, and a uniform draw below 1. The draw
    picks a place along the kept tokens' summed probabilities, in the order of their ids.
    """
    rows, size = logits.shape
    top, tokens = logits.max(axis=1, keepdim=True), logits.argmax(axis=1, keepdim=True)
    entropies = paddle.zeros([rows, 1], "float64")
    if settings[:, 0].any():
        temperature, top_k, top_p, floor, draw = to_device(settings, "float64").split(5, axis=1)
        weights = ((logits - top).astype("float64") / temperature.clip(1e-30)).exp()
        total = weights.sum(axis=1, keepdim=True)
        entropies = total.log() - (weights * weights.clip(1e-300).log()).sum(axis=1, keepdim=True) / total
        if settings[:, 1].any() or (settings[:, 2] < 1).any():
            best = weights.sort(axis=1, descending=True)
            is_within = paddle.logical_or(paddle.arange(size, dtype="float64") < top_k, top_k == 0)
            totals = (best * is_within.astype("float64")).cumsum(axis=1)
            last = (totals < top_p * totals[:, -1:]).sum(axis=1, keepdim=True)
            # A GPU sums each total in a different order, so those past top_k may round to less than the whole.
            last = paddle.minimum(last, is_within.sum(axis=1, keepdim=True) - 1)
            floor = paddle.maximum(floor, paddle.take_along_axis(best, last, axis=1))
        totals = (weights * (weights >= floor).astype("float64")).cumsum(axis=1)
        tokens = paddle.where(temperature > 0, (totals <= draw * totals[:, -1:]).sum(axis=1, keepdim=True), tokens)
    is_sound = paddle.logical_and(top.isfinite(), ~logits.isnan().any(axis=1, keepdim=True))
    return paddle.concat([paddle.where(is_sound, tokens, paddle.full_like(tokens, -1)).astype("float64"), entropies], 1)


def sum_squares(x: Tensor) -> Tensor:
    return x.astype("float64").square().sum()


@without_gradients
def clear(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        x.zero_()


@without_gradients
def adamw_update(weight: Tensor, grad: Tensor, moments: Sequence[Tensor], step: AdamWStep) -> None:
    """Update the weight and the flat `moments` in place. They are either both moments, or one tensor of their codes."""
    first, second = moments if len(moments) == 2 else _decoded_moments(moments[0])
    grad = grad.flatten() * step.grad_scale
    first.scale_(step.beta1).add_(grad * (1 - step.beta1))
    second.scale_(step.beta2).add_(grad * grad * (1 - step.beta2))
    mean, mean_square = first / (1 - step.beta1**step.number), second / (1 - step.beta2**step.number)
    weight.scale_(1 - step.learning_rate * step.weight_decay)
    weight.subtract_((step.learning_rate * mean / (mean_square.sqrt() + step.epsilon)).reshape(weight.shape))
    if len(moments) == 1:
        moments[0].copy_(_moment_codes(first, second, *moment_codes.dithers(step.number)), False)


def _decoded_moments(codes: Tensor) -> list[Tensor]:
    return [paddle.to_tensor(table).gather(codes.astype("int32") % 65536) for table in moment_codes.moments_by_code()]


def _moment_codes(first: Tensor, second: Tensor, dither1: float, dither2: float) -> Tensor:
    def rounded(x: Tensor, field: moment_codes.CodeField, dither: float) -> tuple[Tensor, Tensor]:
        """The field and its value. It rounds up where the dither carries `x` across the gap between two values."""
        values = paddle.to_tensor(field.values())
        below = (paddle.searchsorted(values, x, out_int32=True, right=True) - 1).clip(0, field.highest - 1)
        low, high = values.gather(below), values.gather(below + 1)
        chosen = below + ((x - low) / (high - low) + dither >= 1).astype("int32")
        return chosen, values.gather(chosen)

    field, stored = rounded(second, moment_codes.SECOND, dither2)
    ratio, _ = rounded(first.abs() / stored.sqrt() + moment_codes.RATIO_OFFSET, moment_codes.RATIO, dither1)
    return (ratio * 512 + field - (first < 0).astype("int32") * 32768).astype("int16")

"""AdamW in one pass: it clips the gradient, updates the moments and the master, and rounds the 16-bit weight."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl

from paddle_post.kernels import moment_codes
from paddle_post.kernels.adamw_step import AdamWStep
from paddle_post.kernels.device import Array, Device

_TILE, _WARPS = 2048, 8
_SECOND, _RATIO = tl.constexpr(tuple(moment_codes.SECOND)), tl.constexpr(tuple(moment_codes.RATIO))
_RATIO_OFFSET = tl.constexpr(moment_codes.RATIO_OFFSET)


@triton.jit
def _field(values: tl.tensor, dither: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    rounded = (values.to(tl.int32, bitcast=True) + (dither * (1 << FIELD[0])).to(tl.int32)) >> FIELD[0]
    return tl.minimum(tl.maximum(rounded - FIELD[1], 0), FIELD[2])


@triton.jit
def _value(field: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return ((field + FIELD[1]) << FIELD[0]).to(tl.float32, bitcast=True)


@triton.jit
def adamw(
    master: tl.tensor,
    rounded: tl.tensor,
    grad: tl.tensor,
    moment1: tl.tensor,  # without `moment2`, the codes of both moments
    moment2: tl.tensor,
    size: tl.tensor,
    grad_scale: tl.tensor,
    new1: tl.tensor,
    new2: tl.tensor,
    epsilon: tl.tensor,
    kept: tl.tensor,
    step_size: tl.tensor,
    root_scale: tl.tensor,
    dither1: tl.tensor,
    dither2: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    exists = at < size
    gradient, weight = tl.load(grad + at, exists, 0.0) * grad_scale, tl.load(master + at, exists, 0.0)
    if moment2 is None:
        code = tl.load(moment1 + at, exists, 0).to(tl.int32)
        second = _value(code & _SECOND[2], _SECOND)
        first = (_value(code >> 9 & _RATIO[2], _RATIO) - _RATIO_OFFSET) * tl.sqrt(second)
        first = tl.where(code < 0, -first, first)
    else:
        first, second = tl.load(moment1 + at, exists, 0.0), tl.load(moment2 + at, exists, 0.0)

    first += new1 * (gradient - first)
    second += new2 * (gradient * gradient - second)
    weight = weight * kept - step_size * first / (tl.sqrt(second) * root_scale + epsilon)
    tl.store(master + at, weight, exists)
    if rounded is not None:
        tl.store(rounded + at, weight.to(rounded.dtype.element_ty), exists)

    if moment2 is None:
        field = _field(second, tl.cast(dither2, tl.float32), _SECOND)
        ratio = tl.abs(first) * tl.rsqrt(_value(field, _SECOND)) + _RATIO_OFFSET
        code = tl.where(first < 0, -32768, 0) | _field(ratio, tl.cast(dither1, tl.float32), _RATIO) << 9 | field
        tl.store(moment1 + at, code.to(tl.int16), exists)
    else:
        tl.store(moment1 + at, first, exists)
        tl.store(moment2 + at, second, exists)


def update(
    device: Device, weight: Array, master: Array | None, grad: Array, moments: Sequence[Array], step: AdamWStep
) -> None:
    """In place. A 16-bit weight has a float32 `master`. `moments` is two float32 arrays, or one of their codes."""
    size, weights = math.prod(grad.shape), (weight, None) if master is None else (master, weight)
    arrays = (*weights, grad, *[*moments, None][:2])
    device.launch(adamw, [triton.cdiv(size, _TILE)], *arrays, size, *step.factors(), _TILE, num_warps=_WARPS)

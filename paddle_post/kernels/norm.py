"""The root-mean-square norm, optionally fused with the residual add before or after it.

A program takes as many rows as fill its tile, so the many short rows of a head norm load the card as well as the few
long rows of the residual stream do. The arithmetic is float32, and the arrays may differ in type.
"""

import math
from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of

_TILE = 4096  # numbers, unless one row is longer
_PROGRAMS_PER_PROCESSOR = 4  # where each program sums a part of the weight's gradient


@triton.jit
def _tile(block: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """The offsets of a block of rows, and which of them exist."""
    row, column = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def _scale(weight: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, exists = _tile(tl.program_id(0), rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + at, exists, 0.0).to(tl.float32)
    if branch is not None:
        values += tl.load(branch + at, exists, 0.0).to(tl.float32)
        tl.store(total + at, values, exists)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
        normed = values * inverse_rms * _scale(weight, offset, WIDTH, COLUMNS)
        if residual is not None:
            normed += tl.load(residual + at, exists, 0.0)
        tl.store(y + at, normed, exists)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    dx: tl.tensor,
    dbranch: tl.tensor,
    dweight_parts: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    scale, dweight = _scale(weight, offset, WIDTH, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        at, exists = _tile(tl.cast(block, tl.int64), rows, WIDTH, ROWS, COLUMNS)
        values, upstream = tl.load(x + at, exists, 0.0).to(tl.float32), tl.load(dy + at, exists, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
        normed = tl.where(exists, values * inverse_rms, 0.0)
        if dweight_parts is not None:
            dweight += upstream * normed
        if dx is not None:
            dnormed = upstream * scale
            gradient = (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH)) * inverse_rms
            if dtotal is not None:
                gradient += tl.load(dtotal + at, exists, 0.0).to(tl.float32)
            tl.store(dx + at, gradient, exists)
            if dbranch is not None:
                tl.store(dbranch + at, gradient, exists)
    if dweight_parts is not None:
        column = tl.arange(0, COLUMNS)
        tl.store(dweight_parts + tl.program_id(0) * WIDTH + column, tl.sum(dweight, 0), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def norm_weight_gradient(
    parts: tl.tensor, dweight: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """The programs' parts are added in a fixed order, so the gradient repeats."""
    column, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((64, COLUMNS), tl.float32)
    for first in range(0, rows, 64):
        row = first + tl.arange(0, 64)[:, None]
        total += tl.load(parts + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    tl.store(dweight + column, tl.sum(total, 0), column < WIDTH)


def column_sums(device: Device, parts: Array, weight: Array) -> Array:
    """The gradient of `weight`, in its shape and type, from the float32 `parts` that several programs summed."""
    dweight, width = device.empty(weight.shape, dtype_of(weight)), math.prod(weight.shape)
    device.launch(norm_weight_gradient, [triton.cdiv(width, 32)], parts, dweight, parts.shape[0], width, 32)
    return dweight


def _tiling(x: Array) -> tuple[int, int, dict[str, int]]:
    """Returns the number of rows, the number of blocks, and the kernels' constants."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    columns = triton.next_power_of_2(width)
    at_once = max(_TILE // columns, 1)
    warps = 8 if columns <= _TILE else 16
    return rows, triton.cdiv(rows, at_once), {"WIDTH": width, "ROWS": at_once, "COLUMNS": columns, "num_warps": warps}


def forward(
    device: Device,
    x: Array,
    branch: Array | None,
    weight: Array | None,
    epsilon: float,
    offset: float,
    dtype: str,
    residual: Array | None = None,
) -> tuple[Array, Array | None]:
    """The sum of `x` and any `branch`, in the type of `x`, and its norm in `dtype`, scaled by `weight + offset`.

    Without a weight there is only the sum. A float32 `residual` is added to the norm's result.
    """
    rows, blocks, constants = _tiling(x)
    total = None if branch is None else device.empty(x.shape, dtype_of(x))
    y = None if weight is None else device.empty(x.shape, dtype)
    arrays = (x, branch, weight, residual, total, y)
    device.launch(norm_forward, [blocks], *arrays, rows, float(epsilon), float(offset), **constants)
    return x if total is None else total, y


def backward(
    device: Device,
    total: Array,
    weight: Array,
    dy: Array,
    dtotal: Array | None,
    epsilon: float,
    offset: float,
    *,
    wants_x: bool,
    wants_weight: bool,
    branch_dtype: str | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The gradients of `x`, of the branch and of the weight, from the two results of `forward` and their gradients.

    The first two are equal but for their types, so the branch's comes only with that of `x`.
    """
    rows, programs, constants = _tiling(total)
    dx = device.empty(total.shape, dtype_of(total)) if wants_x else None
    dbranch = device.empty(total.shape, branch_dtype) if wants_x and branch_dtype else None
    parts = None
    if wants_weight:
        programs = min(programs, _PROGRAMS_PER_PROCESSOR * device.card.processors)
        parts = device.empty([programs, total.shape[-1]], "float32")
    arrays = (total, weight, dy, dtotal, dx, dbranch, parts)
    device.launch(norm_backward, [programs], *arrays, rows, float(epsilon), float(offset), **constants)
    return dx, dbranch, column_sums(device, parts, weight) if wants_weight else None

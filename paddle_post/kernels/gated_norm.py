"""The norm that follows linear attention: each group of a row's columns is normalized, and gated by a SiLU."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.norm import column_sums
from paddle_post.kernels.sizes import KernelSizes
from paddle_post.kernels.tiles import is_below

_TILE = 2048  # numbers, unless one group is wider
_PROGRAMS_PER_PROCESSOR = 8  # where each program sums a part of the weight's gradient


@dataclass(frozen=True)
class _GatedNormSizes(KernelSizes):
    group: int
    groups: int  # that have weights of their own. A row that shares one group's weight counts as several rows
    gate_first: bool
    rows: int  # of a tile
    columns: int


@triton.jit
def _tile(block: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> Any:
    row, column = tl.cast(block, tl.int64) * S.rows + tl.arange(0, S.rows)[:, None], tl.arange(0, S.columns)[None, :]
    return (row * S.groups + tl.program_id(1)) * S.group + column, (row < rows) & is_below(column, S.group, S.columns)


@triton.jit
def _scale(weight: tl.tensor, S: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, S.columns)[None, :]
    return tl.load(weight + tl.program_id(1) * S.group + column, column < S.group, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(x: tl.tensor, epsilon: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / S.group + epsilon)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_forward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor, rows: tl.tensor, epsilon: tl.tensor, S: tl.constexpr
) -> None:
    at, exists = _tile(tl.program_id(0), rows, S)
    values, gates = tl.load(x + at, exists, 0.0).to(tl.float32), tl.load(gate + at, exists, 0.0).to(tl.float32)
    gated = values * gates * tl.sigmoid(gates)
    tl.store(y + at, gated * _inverse_rms(gated if S.gate_first else values, epsilon, S) * _scale(weight, S), exists)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_backward(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    S: tl.constexpr,
) -> None:
    scale, dweight = _scale(weight, S), tl.zeros((S.rows, S.columns), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, S.rows), tl.num_programs(0)):
        at, exists = _tile(block, rows, S)
        values, gates = tl.load(x + at, exists, 0.0).to(tl.float32), tl.load(gate + at, exists, 0.0).to(tl.float32)
        upstream, sigmoid = tl.load(dy + at, exists, 0.0).to(tl.float32), tl.sigmoid(gates)
        opened = gates * sigmoid
        gated = values * opened
        inverse_rms = _inverse_rms(gated if S.gate_first else values, epsilon, S)
        dweight += tl.where(exists, upstream * gated * inverse_rms, 0.0)
        dgated = upstream * scale * inverse_rms
        through_rms = tl.sum(dgated * gated, 1, keep_dims=True) * inverse_rms * inverse_rms / S.group
        if S.gate_first:
            dgated -= gated * through_rms
            tl.store(dx + at, dgated * opened, exists)
        else:
            tl.store(dx + at, dgated * opened - values * through_rms, exists)
        tl.store(dgate + at, dgated * values * (sigmoid + opened * (1 - sigmoid)), exists)
    if dweights is not None:
        column, part = tl.arange(0, S.columns), tl.program_id(0) * S.groups + tl.program_id(1)
        tl.store(dweights + part * S.group + column, tl.sum(dweight, 0), column < S.group)


def _tiling(x: Array, weight: Array, group: int, gate_first: bool) -> tuple[int, list[int], _GatedNormSizes]:
    """Returns the number of rows, the grid, and the kernels' sizes."""
    rows, columns = x.shape[0] * x.shape[1] // weight.shape[0], triton.next_power_of_2(group)
    warps = min(max(columns // 512, 4), 16)
    sizes = _GatedNormSizes(group, weight.shape[0] // group, gate_first, max(_TILE // columns, 1), columns, warps=warps)
    return rows, [triton.cdiv(rows, sizes.rows), sizes.groups], sizes


def forward(
    device: Device, x: Array, gate: Array, weight: Array, group: int, epsilon: float, gate_first: bool
) -> Array:
    """`weight` is as wide as a group, or as a row. The gate is applied before the norm or after it."""
    (rows, grid, sizes), y = _tiling(x, weight, group, gate_first), device.empty(x.shape, dtype_of(x))
    sizes.launch(device, gated_norm_forward, grid, x, gate, weight, y, rows, float(epsilon))
    return y


def backward(
    device: Device,
    x: Array,
    gate: Array,
    weight: Array,
    group: int,
    epsilon: float,
    gate_first: bool,
    dy: Array,
    trains: bool,
) -> tuple[Array, Array, Array | None]:
    """The gradients of `x` and of the gate and, if it `trains`, that of the weight."""
    rows, grid, sizes = _tiling(x, weight, group, gate_first)
    dx, dgate, dweights = device.empty(x.shape, dtype_of(x)), device.empty(x.shape, dtype_of(gate)), None
    if trains:
        grid[0] = min(grid[0], triton.cdiv(_PROGRAMS_PER_PROCESSOR * device.card.processors, grid[1]))
        dweights = device.empty([grid[0], weight.shape[0]], "float32")
    sizes.launch(device, gated_norm_backward, grid, x, gate, weight, dy, dx, dgate, dweights, rows, float(epsilon))
    return dx, dgate, column_sums(device, dweights, weight) if trains else None

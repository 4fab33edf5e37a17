"""The activation of a dense feed-forward block, and the steps that it shares with the experts' kernels."""

from typing import Any

import triton
import triton.language as tl

from paddle_post.kernels.activation_spec import Activation
from paddle_post.kernels.device import Array, Device, dtype_of

_TILE = tl.constexpr(2048)  # numbers


@triton.jit
def unit_terms(gate: tl.tensor, up: tl.tensor, A: tl.constexpr) -> Any:
    """The units' results, and their derivatives by `gate` and by `up`, in float32. A NaN stays a NaN."""
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if A.is_gated:
        gate_passes, up_passes = 1.0, 1.0
        if A.limit > 0:
            gate_passes, up_passes = tl.where(gate > A.limit, 0.0, 1.0), tl.where(tl.abs(up) > A.limit, 0.0, 1.0)
            gate = tl.where(gate > A.limit, A.limit, gate)
            up = tl.where(up > A.limit, A.limit, tl.where(up < -A.limit, -A.limit, up))
        if A.up_offset != 0:
            up += A.up_offset
        inner, inner_derivative = A.linear, A.linear
        if A.cubic != 0:
            inner, inner_derivative = A.linear + A.cubic * gate * gate, A.linear + 3 * A.cubic * gate * gate
        opening = tl.sigmoid(gate * inner)
        derivative = opening * (1 + gate * (1 - opening) * inner_derivative)
        return gate * opening * up, derivative * up * gate_passes, gate * opening * up_passes
    else:
        positive = tl.where(gate < 0, 0.0, gate)
        return positive * positive, 2 * positive, positive


@triton.jit
def _pair_places(x: tl.tensor, rows: tl.tensor, first: tl.tensor, UNITS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    columns = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
    return x + rows * (2 * UNITS) + columns, columns < 2 * UNITS


@triton.jit
def load_units(
    x: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    A: tl.constexpr,
) -> Any:
    """The gates and up projections of the units from `first` on, for a column of rows. Without a gate, they are one."""
    if A.is_interleaved:
        places, has_unit = _pair_places(x, rows, first, UNITS, COLUMNS)
        gate, up = tl.split(tl.reshape(tl.load(places, has_row & has_unit, 0), [rows.shape[0], COLUMNS, 2]))
    else:
        units = first + tl.arange(0, COLUMNS)[None, :]
        places, is_inside = x + rows * (A.projections * UNITS) + units, has_row & (units < UNITS)
        gate = tl.load(places, is_inside, 0)
        up = tl.load(places + UNITS, is_inside, 0) if A.is_gated else gate
    return gate, up


@triton.jit
def store_units(
    x: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    UNITS: tl.constexpr,
    A: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = gate.shape[1].value
    gate, up = gate.to(x.dtype.element_ty), up.to(x.dtype.element_ty)
    if A.is_interleaved:
        places, has_unit = _pair_places(x, rows, first, UNITS, COLUMNS)
        tl.store(places, tl.reshape(tl.join(gate, up), [rows.shape[0], 2 * COLUMNS]), has_row & has_unit)
    else:
        units = first + tl.arange(0, COLUMNS)[None, :]
        places, is_inside = x + rows * (A.projections * UNITS) + units, has_row & (units < UNITS)
        tl.store(places, gate, is_inside)
        if A.is_gated:
            tl.store(places + UNITS, up, is_inside)


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    A: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the result, or with `dy` the gradient of `x`."""
    rows = tl.program_id(0).to(tl.int64) * (_TILE // COLUMNS) + tl.arange(0, _TILE // COLUMNS)[:, None]
    first = tl.program_id(1) * COLUMNS
    gate, up = load_units(x, rows, rows < count, first, UNITS, COLUMNS, A)
    result, by_gate, by_up = unit_terms(gate, up, A)
    units = first + tl.arange(0, COLUMNS)[None, :]
    at, exists = rows * UNITS + units, (rows < count) & (units < UNITS)
    if dy is None:
        tl.store(out + at, result, exists)
    else:
        upstream = tl.load(dy + at, exists, 0.0).to(tl.float32)
        store_units(out, rows, rows < count, first, upstream * by_gate, upstream * by_up, UNITS, A)


def forward(device: Device, x: Array, activation: Activation) -> Array:
    y = device.empty([x.shape[0], x.shape[1] // activation.projections], dtype_of(x))
    return _launched(device, x, None, y, activation)


def backward(device: Device, x: Array, dy: Array, activation: Activation) -> Array:
    return _launched(device, x, dy, device.empty(x.shape, dtype_of(x)), activation)


def _launched(device: Device, x: Array, dy: Array | None, out: Array, activation: Activation) -> Array:
    rows, units = x.shape[0], x.shape[1] // activation.projections
    columns = min(triton.next_power_of_2(units), _TILE.value)
    grid = [triton.cdiv(rows, _TILE.value // columns), triton.cdiv(units, columns)]
    device.launch(_activate, grid, x, dy, out, rows, A=activation, UNITS=units, COLUMNS=columns)
    return out

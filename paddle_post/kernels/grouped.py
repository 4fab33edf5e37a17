"""Matmuls in which each row is multiplied by its expert's matrix. The matrices are stacked along their outputs.

A program takes a tile of one expert's rows, and reads them from wherever they lie. It adds an adapter's term, `low`
times `adapter`, to the same tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels import quantized, row_sums
from paddle_post.kernels.activation import load_units, store_units, unit_terms
from paddle_post.kernels.activation_spec import Activation
from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.routing import FEW_TILE_ROWS, SortedChoices
from paddle_post.kernels.tiles import (
    MatmulTile,
    WeightArrays,
    add_tile_product,
    dense_tile,
    is_below,
    padded,
    streaming_tile,
)


class GroupedProduct(NamedTuple):
    """`x` times `weight`, plus `low` times `adapter`. Forward, both matrices are transposed."""

    x: Array
    sources: Array | None  # the row of `x` that each sorted row reads, where `x` is not sorted
    weight: WeightArrays
    low: Array | None = None  # [sorted rows, rank]
    adapter: Array | None = None
    bias: Array | None = None  # [experts x outputs], in float32


@triton.jit
def _tile_of(tiles: tl.tensor, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's expert, its first row, the end of the expert's rows, and its tile of columns."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    entry = tiles + 3 * (tl.program_id(0) // ACROSS)  # neighbours share their rows and their expert, through the cache
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tl.program_id(0) % ACROSS


@triton.jit
def _looked_up(table: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (rows if table is None else tl.load(table + rows)).to(tl.int64)


@triton.jit
def _add_backward_product(
    total: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`total` plus those `rows` of `x` times those `columns` of the expert's matrix."""
    has_column = is_below(columns, OUTPUTS, columns.shape[0].value)
    for first in range(0, INNER, STEP):
        steps = first + tl.arange(0, STEP)
        is_inside = is_below(steps, INNER, STEP)
        left = tl.load(x + rows[:, None] * INNER + steps, is_inside[None, :], 0)
        right = tl.load(
            weight + (expert * INNER + steps[:, None]) * OUTPUTS + columns, is_inside[:, None] & has_column, 0
        )
        total = tl.dot(left, right.to(left.dtype), total, input_precision="tf32x3")
    return total


@triton.jit
def grouped_product(
    tiles: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    low: tl.tensor,
    adapter: tl.tensor,
    bias: tl.tensor,
    choice_weights: tl.tensor,
    y: tl.tensor,
    targets: tl.tensor,
    FORWARD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, first, stop, across = _tile_of(tiles, OUTPUTS, COLUMNS)
    if first < stop:
        # A tile's spare rows repeat its last one, so the loop needs no mask for them.
        rows, columns = tl.minimum(first + tl.arange(0, ROWS), stop - 1), across * COLUMNS + tl.arange(0, COLUMNS)
        total, read = tl.zeros([ROWS, COLUMNS], tl.float32), _looked_up(sources, rows)
        if FORWARD:
            outputs = expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
            if low is not None:
                total = add_tile_product(
                    total, low, rows.to(tl.int64), adapter, None, None, outputs, RANK, 1, RANK_STEP
                )
            total = add_tile_product(total, x, read, weight, scales, levels, outputs, INNER, BLOCK, STEP)
            if bias is not None:
                factor = 1.0 if choice_weights is None else tl.load(choice_weights + tl.load(targets + rows))[:, None]
                total += tl.load(bias + outputs)[None, :] * factor
        else:
            if low is not None:
                total = _add_backward_product(
                    total, low, rows.to(tl.int64), adapter, expert, columns, OUTPUTS, RANK, RANK_STEP
                )
            total = _add_backward_product(total, x, read, weight, expert, columns, OUTPUTS, INNER, STEP)
        is_inside = (first + tl.arange(0, ROWS) < stop)[:, None] & is_below(columns, OUTPUTS, COLUMNS)
        tl.store(y + _looked_up(targets, rows)[:, None] * OUTPUTS + columns, total.to(y.dtype.element_ty), is_inside)


@triton.jit
def grouped_glu(
    tiles: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    low: tl.tensor,
    adapter: tl.tensor,
    bias: tl.tensor,
    choice_of_row: tl.tensor,
    choice_weights: tl.tensor,
    projected: tl.tensor,
    activated: tl.tensor,
    A: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Columns alternate between a unit's gate and its up projection, which puts both in one thread's registers."""
    UNITS: tl.constexpr = OUTPUTS // A.projections
    TILE_UNITS: tl.constexpr = COLUMNS // A.projections
    expert, first, stop, across = _tile_of(tiles, OUTPUTS, COLUMNS)
    if first < stop:
        rows = tl.minimum(first + tl.arange(0, ROWS), stop - 1).to(tl.int64)
        columns, total = across * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([ROWS, COLUMNS], tl.float32)
        if A.is_gated and not A.is_interleaved:
            outputs = expert * OUTPUTS + columns % 2 * UNITS + tl.minimum(columns // 2, UNITS - 1)
        else:
            outputs = expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
        if low is not None:
            total = add_tile_product(total, low, rows, adapter, None, None, outputs, RANK, 1, RANK_STEP)
        total = add_tile_product(
            total, x, _looked_up(sources, rows), weight, scales, levels, outputs, INNER, BLOCK, STEP
        )
        if bias is not None:
            total += tl.load(bias + outputs)[None, :]

        # They are rounded first, so that the backward pass finds the same activation.
        rounded = total.to(activated.dtype.element_ty)
        if A.is_gated:
            gate, up = tl.split(tl.reshape(rounded, [ROWS, TILE_UNITS, 2]))
        else:
            gate, up = rounded, rounded
        has_row = (first + tl.arange(0, ROWS) < stop)[:, None]
        if projected is not None:
            store_units(projected, rows[:, None], has_row, across * TILE_UNITS, gate, up, UNITS, A)
        result, units = unit_terms(gate, up, A)[0], across * TILE_UNITS + tl.arange(0, TILE_UNITS)
        if choice_weights is not None:
            result *= tl.load(choice_weights + tl.load(choice_of_row + rows))[:, None]
        is_inside = has_row & is_below(units, UNITS, TILE_UNITS)
        tl.store(activated + rows[:, None] * UNITS + units, result.to(gate.dtype), is_inside)


@triton.jit
def _through_glu(
    dactivated: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    factor: tl.tensor,
    projected: tl.tensor,
    activated: tl.tensor,
    dprojected: tl.tensor,
    UNITS: tl.constexpr,
    A: tl.constexpr,
) -> tl.tensor:
    """Store the results for the units from `first` on, and give each row's part of its weight's gradient."""
    ROWS: tl.constexpr = dactivated.shape[0].value
    COLUMNS: tl.constexpr = dactivated.shape[1].value
    if (16 if A.is_interleaved else 32) < COLUMNS:  # a whole tile at once would not fit the registers
        left, right = tl.split(tl.permute(tl.reshape(dactivated, [ROWS, 2, COLUMNS // 2]), [0, 2, 1]))
        dots = _through_glu(left, rows, has_row, first, factor, projected, activated, dprojected, UNITS, A)
        dots += _through_glu(
            right, rows, has_row, first + COLUMNS // 2, factor, projected, activated, dprojected, UNITS, A
        )
    else:
        gate, up = load_units(projected, rows, has_row, first, UNITS, COLUMNS, A)
        result, by_gate, by_up = unit_terms(gate, up, A)
        upstream = dactivated.to(tl.float32)
        store_units(dprojected, rows, has_row, first, upstream * factor * by_gate, upstream * factor * by_up, UNITS, A)
        if activated is not None:
            units = first + tl.arange(0, COLUMNS)
            tl.store(
                activated + rows * UNITS + units, (result * factor).to(dactivated.dtype), has_row & (units < UNITS)
            )
        dots = tl.sum(upstream * result, 1)
    return dots


@triton.jit(do_not_specialize=["choices"])
def grouped_glu_gradient(
    tiles: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    low: tl.tensor,
    adapter: tl.tensor,
    choice_of_row: tl.tensor,
    choice_weights: tl.tensor,
    projected: tl.tensor,
    activated: tl.tensor,
    dprojected: tl.tensor,
    dweights: tl.tensor,
    choices: tl.tensor,
    A: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, first, stop, across = _tile_of(tiles, OUTPUTS, COLUMNS)
    if first < stop:
        rows = tl.minimum(first + tl.arange(0, ROWS), stop - 1).to(tl.int64)
        units, total = across * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([ROWS, COLUMNS], tl.float32)
        if low is not None:
            total = _add_backward_product(total, low, rows, adapter, expert, units, OUTPUTS, RANK, RANK_STEP)
        total = _add_backward_product(total, x, _looked_up(sources, rows), weight, expert, units, OUTPUTS, INNER, STEP)

        has_row, factor = first + tl.arange(0, ROWS) < stop, 1.0
        if choice_weights is not None:
            choice = tl.load(choice_of_row + rows)
            factor = tl.load(choice_weights + choice)[:, None]
        dots = _through_glu(
            total.to(projected.dtype.element_ty),
            rows[:, None],
            has_row[:, None],
            across * COLUMNS,
            factor,
            projected,
            activated,
            dprojected,
            OUTPUTS,
            A,
        )
        if choice_weights is not None:
            tl.store(dweights + across.to(tl.int64) * choices + choice, dots, has_row)


@triton.jit
def grouped_weight_gradient(
    starts: tl.tensor,
    counts: tl.tensor,
    gradient: tl.tensor,
    dy: tl.tensor,
    dy_sources: tl.tensor,
    x: tl.tensor,
    x_sources: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS * ACROSS
    expert, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    start, count = tl.load(starts + expert), tl.load(counts + expert)
    if count > 0:
        outputs = tile // ACROSS * ROWS + tl.arange(0, ROWS)
        inputs = tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        has_output, has_input = is_below(outputs, OUTPUTS, ROWS), is_below(inputs, INPUTS, COLUMNS)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, count, STEP):
            steps = first + tl.arange(0, STEP)
            rows, has_row = start + tl.minimum(steps, count - 1), (steps < count)[:, None]
            left = tl.load(dy + _looked_up(dy_sources, rows)[:, None] * OUTPUTS + outputs, has_row & has_output, 0)
            right = tl.load(x + _looked_up(x_sources, rows)[:, None] * INPUTS + inputs, has_row & has_input, 0)
            total = tl.dot(tl.trans(left), right, total, input_precision="tf32x3")
        into = gradient + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs
        is_inside = has_output[:, None] & has_input
        tl.store(into, tl.load(into, is_inside) + total, is_inside)


def _prepared(
    device: Device, order: SortedChoices, product: GroupedProduct, forward: bool, is_wide: bool = True
) -> tuple[list[int], WeightArrays, dict[str, Any]]:
    """The grid, the weight as the kernel reads it, and the kernel's sizes."""
    weight, dtype, inner = product.weight, dtype_of(product.x), product.x.shape[1]
    outputs = weight.shape[0] // order.counts.shape[0] if forward else weight.shape[1]
    is_few = order.tile_rows == FEW_TILE_ROWS
    if not (forward and is_few):  # or else every tile of rows would widen it again
        weight = WeightArrays(quantized.widened(device, weight, dtype))
    widest = "float32" if dtype_of(weight.values) == "float32" else dtype  # adapters are float32 in every precision
    if is_few:
        tile = streaming_tile(order.tile_rows, widest, weight).fitted(outputs, inner)
    else:
        tile = dense_tile(device.card, widest, is_wide and inner >= 768 and outputs >= 256).fitted(outputs, inner)
    if not (is_wide or is_few) and device.card.capability[0] == 9:
        tile = tile._replace(warps=8)  # which share the long work after the loop
    rank = 0 if product.low is None else product.low.shape[1]
    sizes = {"OUTPUTS": outputs, "INNER": inner, "RANK": rank, "RANK_STEP": min(padded(rank), 32)}
    return [order.tiles.shape[0] * triton.cdiv(outputs, tile.columns)], weight, sizes | tile.constants()


def multiply(
    device: Device,
    order: SortedChoices,
    product: GroupedProduct,
    forward: bool,
    targets: Array | None = None,
    weights: Array | None = None,
) -> Array:
    """A row for each sorted row, at its place in `targets` if that is given.

    `weights` multiply the bias alone, as they have multiplied `product.x` already. They are in the order of the result.
    """
    grid, weight, sizes = _prepared(device, order, product, forward)
    y = device.empty([order.choice_of_row.shape[0], sizes["OUTPUTS"]], dtype_of(product.x))
    operands = (product.x, product.sources, *weight, product.low, product.adapter, product.bias, weights)
    device.launch(grouped_product, grid, order.tiles, *operands, y, targets, forward, BLOCK=weight.block, **sizes)
    return y


def glu(
    device: Device,
    order: SortedChoices,
    product: GroupedProduct,
    weights: Array | None,
    activation: Activation,
    keeps: bool,
) -> tuple[Array, Array | None]:
    """The activation of the forward product, times each choice's weight. `keeps` also stores the product."""
    grid, weight, sizes = _prepared(device, order, product, True)
    rows, dtype = order.choice_of_row.shape[0], dtype_of(product.x)
    activated = device.empty([rows, sizes["OUTPUTS"] // activation.projections], dtype)
    projected = device.empty([rows, sizes["OUTPUTS"]], dtype) if keeps else None
    operands = (product.x, product.sources, *weight, product.low, product.adapter, product.bias)
    results = (order.choice_of_row, weights, projected, activated)
    device.launch(grouped_glu, grid, order.tiles, *operands, *results, activation, BLOCK=weight.block, **sizes)
    return activated, projected


def glu_backward(
    device: Device,
    order: SortedChoices,
    product: GroupedProduct,
    weights: Array | None,
    activation: Activation,
    projected: Array,
    activates: bool,
) -> tuple[Array, Array | None, Array | None]:
    """The gradients of `glu`'s product and of its `weights`, and with `activates` its result again.

    The gradient of that result is the backward `product`, which is never stored.
    """
    grid, weight, sizes = _prepared(device, order, product, False, is_wide=False)
    rows, dtype, across = projected.shape[0], dtype_of(projected), triton.cdiv(sizes["OUTPUTS"], sizes["COLUMNS"])
    dprojected, activated = device.empty(projected.shape, dtype), None
    if activates:
        activated = device.empty([rows, sizes["OUTPUTS"]], dtype)
    parts = None if weights is None else device.empty([across, *weights.shape], "float32")
    operands = (product.x, product.sources, weight.values, product.low, product.adapter, order.choice_of_row, weights)
    results = (activated, dprojected, parts)
    device.launch(grouped_glu_gradient, grid, order.tiles, *operands, projected, *results, rows, activation, **sizes)
    return dprojected, None if parts is None else row_sums.sum_parts(device, parts), activated


def add_weight_gradient(
    device: Device,
    order: SortedChoices,
    gradient: Array | None,
    dy: Array | None,
    x: Array | None,
    dy_sources: Array | None = None,
    x_sources: Array | None = None,
) -> None:
    """Add each expert's rows of `dy`, transposed, times its rows of `x` to its part of `gradient`, if there is one."""
    if gradient is None:
        return
    assert dy is not None and x is not None
    outputs, inputs, tile = dy.shape[1], x.shape[1], dense_tile(device.card, dtype_of(x), is_wide=False)
    # A gathered row is two loads deep, and Triton divides the stages between the two.
    stages = tile.stages if dy_sources is None and x_sources is None else 2 * tile.stages - 1
    # Before Hopper both operands pass through registers, and four warps have too few left for the gathered addresses.
    warps = tile.warps if device.card.capability[0] in (9, 10) else 8
    tile = MatmulTile(min(tile.rows, padded(outputs)), min(tile.columns, padded(inputs)), tile.step, warps, stages)
    grid = [triton.cdiv(outputs, tile.rows) * triton.cdiv(inputs, tile.columns) * order.counts.shape[0]]
    operands = (order.starts, order.counts, gradient, dy, dy_sources, x, x_sources)
    device.launch(grouped_weight_gradient, grid, *operands, outputs, inputs, **tile.constants())

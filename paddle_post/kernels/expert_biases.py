"""The backward pass of the experts' biases. Forward, `grouped.py` adds them to its tiles."""

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.routing import SortedChoices

_ROWS, _COLUMNS = 64, 64


@triton.jit
def expert_bias_gradient(
    starts: tl.tensor,
    counts: tl.tensor,
    gradient: tl.tensor,
    dy: tl.tensor,
    sources: tl.tensor,
    choice_of_row: tl.tensor,
    choice_weights: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, columns = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    start, count = tl.load(starts + expert), tl.load(counts + expert)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        steps = first + tl.arange(0, ROWS)
        rows = start + tl.minimum(steps, count - 1)
        read = (rows if sources is None else tl.load(sources + rows)).to(tl.int64)
        terms = tl.load(dy + read[:, None] * OUTPUTS + columns, (steps < count)[:, None] & (columns < OUTPUTS), 0)
        terms = terms.to(tl.float32)
        if choice_weights is not None:
            terms *= tl.load(choice_weights + tl.load(choice_of_row + rows))[:, None]
        total += terms
    into = gradient + expert * OUTPUTS + columns
    tl.store(into, tl.load(into, columns < OUTPUTS) + tl.sum(total, 0), columns < OUTPUTS)


@triton.jit
def expert_bias_products(
    tiles: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    token_of_row: tl.tensor,
    choice_of_row: tl.tensor,
    dweights: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entry = tiles + 3 * tl.program_id(0)
    expert, first_row, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if first_row < stop:
        rows = first_row + tl.arange(0, ROWS)
        tokens, total = tl.load(token_of_row + rows, rows < stop, 0).to(tl.int64), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, OUTPUTS, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            terms = tl.load(dy + tokens[:, None] * OUTPUTS + columns, columns < OUTPUTS, 0).to(tl.float32)
            total += terms * tl.load(bias + expert * OUTPUTS + columns, columns < OUTPUTS, 0)
        into = dweights + tl.load(choice_of_row + rows, rows < stop, 0)
        tl.store(into, tl.load(into, rows < stop) + tl.sum(total, 1), rows < stop)


def add_gradient(
    device: Device,
    order: SortedChoices,
    gradient: Array | None,
    dy: Array,
    sources: Array | None = None,
    weights: Array | None = None,
) -> None:
    """Adds each expert's rows of `dy`, times their choices' `weights`, to its part of `gradient`, if there is one."""
    if gradient is None:
        return
    grid = [triton.cdiv(dy.shape[1], _COLUMNS), order.counts.shape[0]]
    operands = (order.starts, order.counts, gradient, dy, sources, order.choice_of_row, weights)
    device.launch(expert_bias_gradient, grid, *operands, dy.shape[1], _ROWS, _COLUMNS)


def add_weights_gradient(device: Device, order: SortedChoices, dweights: Array, bias: Array, dy: Array) -> None:
    """Adds to each choice's gradient the dot product of its expert's output `bias` with its token's row of `dy`."""
    operands = (order.tiles, bias, dy, order.token_of_row, order.choice_of_row, dweights)
    sizes = (dy.shape[1], order.tile_rows, _COLUMNS)
    device.launch(expert_bias_products, [order.tiles.shape[0]], *operands, *sizes, num_warps=8)

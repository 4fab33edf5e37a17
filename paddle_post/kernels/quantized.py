"""NF4 and int8 weights: widened in one pass for many rows, and inside the matmul for a few."""

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.tiles import WeightArrays, add_tile_product, padded, streaming_tile, widened_tile

# Past this many rows, it is faster to widen it once and call cuBLAS.
FEW_ROWS = 64


@triton.jit
def widen_weight(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    wide: tl.tensor,
    count: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (INNER + STEP - 1) // STEP
    rows = (tl.program_id(0) // STEPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(0) % STEPS * STEP
    if levels is not None:
        levels = tl.load(levels + tl.arange(0, 16))
    values = widened_tile(codes, scales, levels, tl.minimum(rows, count - 1), first, INNER, BLOCK, STEP)
    columns = first + tl.arange(0, STEP)
    is_inside = (rows < count)[:, None] & (columns < INNER)
    tl.store(wide + rows[:, None] * INNER + columns, values.to(wide.dtype.element_ty), is_inside)


@triton.jit(do_not_specialize=["count"])
def quantized_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total, sources, outputs = (
        tl.zeros([ROWS, COLUMNS], tl.float32),
        tl.minimum(rows, count - 1),
        tl.minimum(columns, OUTPUTS - 1),
    )
    total = add_tile_product(total, x, sources, codes, scales, levels, outputs, INNER, BLOCK, STEP)
    is_inside = (rows < count)[:, None] & (columns < OUTPUTS)
    tl.store(y + rows[:, None] * OUTPUTS + columns, total.to(y.dtype.element_ty), is_inside)


def widened(device: Device, weight: WeightArrays, dtype: str) -> Array:
    """Dequantizes a weight. One that is not quantized is returned as it is."""
    if weight.scales is None:
        return weight.values
    (count, inner), wide = weight.shape, device.empty(weight.shape, dtype)
    step = min(padded(inner), 256)
    rows = 4096 // step
    grid = [triton.cdiv(count, rows) * triton.cdiv(inner, step)]
    device.launch(widen_weight, grid, *weight, wide, count, inner, weight.block, rows, step)
    return wide


def product(device: Device, x: Array, weight: WeightArrays, transposed: bool) -> Array:
    """`x` times the quantized `weight`, or times its transpose. Either way it is first rounded to the type of `x`."""
    count, (outputs, inner), dtype = x.shape[0], weight.shape, dtype_of(x)
    if count > FEW_ROWS or not transposed:
        return device.matmul(x, widened(device, weight, dtype), transposed)
    y = device.empty([count, outputs], dtype)
    tile = streaming_tile(min(padded(count), 64), dtype, weight).fitted(outputs, inner)
    grid = [triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.columns)]
    device.launch(quantized_product, grid, x, *weight, y, count, outputs, inner, weight.block, **tile.constants())
    return y

"""The inner loop of a matmul by a weight that may be quantized, and its tile sizes."""

from typing import NamedTuple

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Card


class WeightArrays(NamedTuple):
    """A matrix of [outputs, inputs]. A quantized one has codes for its values, and a scale for each block of a row."""

    values: Array
    scales: Array | None = None
    levels: Array | None = None  # the 16 numbers that 4-bit codes stand for. A byte's upper half is its first code

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return rows, columns if self.levels is None else 2 * columns

    @property
    def block(self) -> int:
        """How many numbers share a scale: a whole row, or a power of two."""
        return self.shape[1] // (1 if self.scales is None else int(self.scales.shape[1]))


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    def fitted(self, columns: int, inner: int) -> "MatmulTile":
        """No larger than a narrow matrix needs, such as an adapter's."""
        return self._replace(columns=min(self.columns, padded(columns)), step=min(self.step, padded(inner)))

    def constants(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "STEP": self.step}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


def padded(size: int) -> int:
    """The side of a tile that covers `size`. The tensor cores need at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


def streaming_tile(rows: int, dtype: str, weight: WeightArrays) -> MatmulTile:
    """The tile for so few rows that reading the weight takes all the time: many narrow programs with long reads."""
    if dtype == "float32":
        return MatmulTile(rows, 32, 64, 4, 3)
    return MatmulTile(rows, 64, 128, 4, 3) if weight.scales is None else MatmulTile(rows, 32, 128, 4, 4)


def dense_tile(card: Card, dtype: str, is_wide: bool) -> MatmulTile:
    """A wide tile has the fastest loop. Two narrow ones fit a processor, and hide each other's start and end."""
    if dtype == "float32":
        return MatmulTile(128, 64, 32, 8, 3)
    if card.shared_memory < 200 * 1024:
        return MatmulTile(128, 128, 32, 4, 4)
    return MatmulTile(128, 256, 64, 8, 4) if is_wide else MatmulTile(128, 128, 64, 4, 3)


@triton.jit
def is_below(places: tl.tensor, END: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A mask that the compiler drops where whole tiles cover the range."""
    return (places < END) | (END % TILE == 0)


@triton.jit
def widened_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, STEP] in float32: a quantized matrix's numbers from column `first` on, and zeros past its edge."""
    COUNT: tl.constexpr = rows.shape[0]
    if levels is None:
        steps = first + tl.arange(0, STEP)
        values = tl.load(codes + rows[:, None] * INNER + steps, is_below(steps, INNER, STEP)[None, :], 0).to(tl.float32)
    else:
        steps = first // 2 + tl.arange(0, STEP // 2)
        is_inside = is_below(steps, INNER // 2, STEP // 2)[None, :]
        pairs = tl.load(codes + rows[:, None] * (INNER // 2) + steps, is_inside, 0).to(tl.int32)
        values = tl.gather(levels, tl.reshape(tl.join(pairs >> 4, pairs & 15), [COUNT * STEP]), 0)
    RUN: tl.constexpr = STEP if BLOCK == INNER or BLOCK > STEP else BLOCK
    runs = first + tl.arange(0, STEP // RUN) * RUN
    factors = tl.load(
        scales + rows[:, None] * (INNER // BLOCK) + runs // BLOCK, is_below(runs, INNER, STEP)[None, :], 0
    )
    return tl.reshape(tl.reshape(values, [COUNT, STEP // RUN, RUN]) * factors[:, :, None], [COUNT, STEP])


@triton.jit
def add_tile_product(
    total: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`total` plus those `rows` of `x` times those rows of `weight`, transposed. Both lists are int64, and in range."""
    if levels is not None:
        levels = tl.load(levels + tl.arange(0, 16))
    for first in range(0, INNER, STEP):
        steps = first + tl.arange(0, STEP)
        is_inside = is_below(steps, INNER, STEP)[None, :]
        left = tl.load(x + rows[:, None] * INNER + steps, is_inside, 0)
        if scales is None:
            right = tl.load(weight + outputs[:, None] * INNER + steps, is_inside, 0)
        else:
            right = widened_tile(weight, scales, levels, outputs, first, INNER, BLOCK, STEP)
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="tf32x3")
    return total

"""Rearranged tensors that read only the region asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_post.models.placement import Readable, Region, fits_bfloat16


@dataclass(frozen=True)
class Transposed:
    """A transposed tensor. A vector is left as it is."""

    tensor: Readable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[::-1]

    def read(self, region: Region = ()) -> np.ndarray:
        return self.tensor.read(every_axis(region, self.shape)[::-1]).T


@dataclass(frozen=True)
class SwappedAxes:
    """A matrix for each expert, each of them transposed."""

    tensor: Readable

    @property
    def shape(self) -> tuple[int, ...]:
        experts, rows, columns = self.tensor.shape
        return experts, columns, rows

    @property
    def fits_bfloat16(self) -> bool:
        return fits_bfloat16(self.tensor)

    def read(self, region: Region = ()) -> np.ndarray:
        experts, columns, rows = every_axis(region, self.shape)
        return self.tensor.read((experts, rows, columns)).swapaxes(1, 2)


@dataclass(frozen=True)
class Flattened:
    """A matrix for each expert, as one matrix with the experts' rows in turn."""

    tensor: Readable

    @property
    def shape(self) -> tuple[int, ...]:
        experts, rows, columns = self.tensor.shape
        return experts * rows, columns

    @property
    def fits_bfloat16(self) -> bool:
        return fits_bfloat16(self.tensor)

    def read(self, region: Region = ()) -> np.ndarray:
        (rows, columns), height = every_axis(region, self.shape), self.tensor.shape[1]
        values = np.empty([len(range(axis.start, axis.stop)) for axis in (rows, columns)], np.float32)
        for expert in range(rows.start // height, -(-rows.stop // height)):
            start, stop = max(rows.start, expert * height), min(rows.stop, (expert + 1) * height)
            own = (slice(expert, expert + 1), slice(start - expert * height, stop - expert * height), columns)
            values[start - rows.start : stop - rows.start] = self.tensor.read(own)[0]
        return values


@dataclass(frozen=True)
class Stacked:
    """Row ranges of other tensors, joined end to end. This both fuses projections and splits fused ones."""

    runs: Sequence[tuple[Readable, range]]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(rows) for _, rows in self.runs), *self.runs[0][0].shape[1:])

    @property
    def fits_bfloat16(self) -> bool:
        return all(fits_bfloat16(tensor) for tensor, _ in self.runs)

    def read(self, region: Region = ()) -> np.ndarray:
        region = every_axis(region, self.shape)
        if len(self.runs) == 1 and region[0].start < region[0].stop:  # which saves a copy
            ((tensor, rows),) = self.runs
            return tensor.read((slice(rows.start + region[0].start, rows.start + region[0].stop), *region[1:]))
        values = np.empty([len(range(axis.start, axis.stop)) for axis in region], np.float32)
        position = filled = 0
        for tensor, rows in self.runs:
            wanted = rows[max(region[0].start - position, 0) : max(region[0].stop - position, 0)]
            if wanted:
                values[filled : filled + len(wanted)] = tensor.read((slice(wanted.start, wanted.stop), *region[1:]))
            position, filled = position + len(rows), filled + len(wanted)
        return values


@dataclass(frozen=True)
class Constant:
    value: float
    shape: tuple[int, ...] = (1,)

    def read(self, region: Region = ()) -> np.ndarray:
        return np.full(self.shape, self.value, np.float32)[region]


def every_axis(region: Region, shape: tuple[int, ...]) -> Region:
    padded = region + (slice(None),) * (len(shape) - len(region))
    return tuple(slice(*axis.indices(size)[:2]) for axis, size in zip(padded, shape, strict=True))

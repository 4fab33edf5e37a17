"""Where the numbers of a parameter lie in Hugging Face's tensors, however it is fused or split."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Region = tuple[slice, ...]


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, region: Region = ()) -> np.ndarray:
        """The region as float32; by default the whole tensor."""


Tensors = Mapping[str, Readable]


def fits_bfloat16(tensor: Readable) -> bool:
    """Whether a tensor says that bfloat16 holds its numbers exactly."""
    return getattr(tensor, "fits_bfloat16", False)


def read_into(tensor: Readable, region: Region, target: np.ndarray) -> None:
    """Fills `target` with the region. A tensor that has its own `read_into` skips the copy in float32."""
    if own := getattr(tensor, "read_into", None):
        own(region, target)
    else:
        target[...] = tensor.read(region)


@dataclass(frozen=True)
class Placement:
    """A box of a parameter. `source` is the same box in the named tensor."""

    name: str
    local: tuple[range, ...]
    source: tuple[range, ...]


@dataclass(frozen=True)
class FlatRegion:
    """A region of a named tensor, and where it lies in a flat run of a parameter's numbers."""

    name: str
    region: Region
    _run: slice
    _shape: tuple[int, ...]
    _box: Region

    def view(self, flat: np.ndarray) -> np.ndarray:
        """Its part of `flat`, shaped like its region."""
        return flat[self._run].reshape(self._shape)[self._box]


def flat_regions(
    placements: tuple[Placement, ...], shape: tuple[int, ...], start: int, count: int
) -> Iterator[FlatRegion]:
    """The regions among `count` numbers from `start` of a flattened parameter. Padding is in none."""
    position = 0
    for box in _boxes(shape, start, min(start + count, math.prod(shape))):
        box_shape = tuple(map(len, box))
        run = slice(position, position + math.prod(box_shape))
        position = run.stop
        for placement in placements:
            common = [
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, placement.local, strict=True)
            ]
            if all(common):
                region = _shifted(
                    common, [s.start - o.start for s, o in zip(placement.source, placement.local, strict=True)]
                )
                within = _shifted(common, [-axis.start for axis in box])
                yield FlatRegion(placement.name, region, run, box_shape, within)


def _shifted(box: list[range], shifts: list[int]) -> Region:
    return tuple(slice(axis.start + shift, axis.stop + shift) for axis, shift in zip(box, shifts, strict=True))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cuts a flat run into boxes. In a matrix they are at most a row's end, whole rows, and a row's start."""
    width = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, width)
        if offset == 0 and (rows := (stop - start) // width):
            yield range(row, row + rows), *map(range, shape[1:])
            start += rows * width
        else:
            end = min(width, offset + stop - start)
            yield from ((range(row, row + 1), *box) for box in _boxes(shape[1:], offset, end))
            start += end - offset

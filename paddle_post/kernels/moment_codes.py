"""AdamW's two moments of a parameter in one int16, for `adamw_8bit`. This needs only NumPy.

From the top, a code holds the first moment's sign, 6 bits for its size over the second moment's root, and 9 bits for
the second moment. Both fields are short floating-point numbers. No scale is shared, so a code does not depend on its
neighbours, and therefore not on the layout.

One step changes a moment by much less than the gap between two codes. Rounding therefore adds a dither, which varies by
step, so that the stored moments are right on average.
"""

from functools import cache
from typing import NamedTuple

import numpy as np


class CodeField(NamedTuple):
    """A run of a float32's bits. Adding 1 to a field gives the next number that it can hold."""

    dropped: int  # the low bits that are rounded away
    lowest: int  # the remaining bits of the number whose field is 0
    highest: int  # the largest field

    def of(self, values: np.ndarray, dither: float) -> np.ndarray:
        rounded = (values.astype(np.float32).view(np.int32) + int(dither * (1 << self.dropped))) >> self.dropped
        return (rounded - self.lowest).clip(0, self.highest)

    def values(self) -> np.ndarray:
        return (np.arange(self.lowest, self.lowest + self.highest + 1, dtype=np.int32) << self.dropped).view(np.float32)


SECOND = CodeField(21, (127 - 104) << 2, 511)  # from 2^-104 to 2^24
RATIO = CodeField(20, (127 - 4) << 3, 63)  # of the ratio plus the offset, from 2^-4 to 15
RATIO_OFFSET = 2.0**-4  # makes a field of 0 a ratio of 0, and spaces small ratios evenly


def dithers(step: int) -> tuple[float, float]:
    """For the first and the second moment. Multiples of these two numbers cover a square evenly."""
    return step * 0.7548776662466927 % 1, step * 0.5698402909980532 % 1


def encode(first: np.ndarray, second: np.ndarray, dither: tuple[float, float] = (0.5, 0.5)) -> np.ndarray:
    """By default this takes the nearest code, so decoded moments get their code back."""
    field = SECOND.of(second, dither[1])
    ratio = RATIO.of(np.abs(first) / np.sqrt(SECOND.values())[field] + np.float32(RATIO_OFFSET), dither[0])
    return ((first < 0).astype(np.int32) << 15 | ratio << 9 | field).astype(np.int16)


def decode(codes: np.ndarray, moment: int) -> np.ndarray:
    """The first moments for a `moment` of 0, and the second for 1, in float32."""
    return moments_by_code()[moment][codes.view(np.uint16)]


@cache
def moments_by_code() -> np.ndarray:
    """[2, 65536], for codes that are read as unsigned."""
    sizes = (RATIO.values() - np.float32(RATIO_OFFSET))[:, None] * np.sqrt(SECOND.values())
    return np.stack([np.append(sizes, -sizes), np.tile(SECOND.values(), 2 * len(sizes))])

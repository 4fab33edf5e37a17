"""Rotary positions: the frequency at which each pair of a head's numbers rotates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class LongRope(NamedTuple):
    """A divisor for each frequency. A sequence beyond the original length uses the long ones at all positions."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_length: int


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    dim: int  # how many of a head's first numbers rotate
    theta: float
    linear: float | None = None  # the factor
    llama3: tuple[float, ...] | None = None  # the factor, its low and high frequency factors, and the original length
    yarn: tuple[float, float, float] | None = None  # the factor, and the frequencies where its ramp starts and ends
    longrope: LongRope | None = None
    turning: int | None = None  # in proportional rope, how many of the frequencies are not zero
    scale: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # neighbours are paired, and not the two halves

    def angles(self, positions: int) -> np.ndarray:
        """[positions, dim / 2], rounded to float32 as they were when the model was trained.

        With `longrope`, the short and the long angles of a position stand one after the other.
        """
        frequencies = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        frequencies[len(frequencies) if self.turning is None else self.turning :] = 0
        factor, unscaled_share = self.linear or 1, np.zeros_like(frequencies)
        if self.llama3:
            factor, low, high, original_length = self.llama3
            turns = original_length * frequencies / (2 * math.pi)
            unscaled_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
        elif self.yarn:
            factor, first, last = self.yarn
            unscaled_share = 1 - np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
        frequencies = frequencies * (unscaled_share + (1 - unscaled_share) / factor)
        if self.longrope:
            frequencies = frequencies / [self.longrope.short, self.longrope.long]
        return np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32)).reshape(
            -1, self.dim // 2
        )

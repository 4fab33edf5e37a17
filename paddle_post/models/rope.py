"""Rotary positions: the speed at which each pair of a head's numbers turns."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class LongRope(NamedTuple):
    """A divisor for each speed. A sequence beyond the original length takes the long ones at all its positions."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_length: int


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    dim: int  # a head's first numbers, which are those that turn
    theta: float
    linear: float | None = None  # the factor
    llama3: tuple[float, ...] | None = None  # the factor, its low and high frequency factors, and the original length
    yarn: tuple[float, float, float] | None = None  # the factor, and the frequencies where its ramp starts and ends
    longrope: LongRope | None = None
    scale: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # neighbours are paired, and not the two halves

    def angles(self, positions: int) -> np.ndarray:
        """[positions, dim / 2], rounded to float32 as they were when the model was trained.

        With `longrope`, the short and the long angles of a position stand one after the other.
        """
        speeds = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        factor, unscaled_share = self.linear or 1, np.zeros_like(speeds)
        if self.llama3:
            factor, low, high, original_length = self.llama3
            turns = original_length * speeds / (2 * math.pi)
            unscaled_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
        elif self.yarn:
            factor, first, last = self.yarn
            unscaled_share = 1 - np.clip((np.arange(len(speeds)) - first) / (last - first or 1e-3), 0, 1)
        speeds = speeds * (unscaled_share + (1 - unscaled_share) / factor)
        if self.longrope:
            speeds = speeds / [self.longrope.short, self.longrope.long]
        return np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32)).reshape(-1, self.dim // 2)

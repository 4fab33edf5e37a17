"""What a feed-forward block computes between its two matmuls. Every device reads this, so it needs no Triton."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    """A gated unit gives `gate * sigmoid(linear * gate + cubic * gate^3) * (up + up_offset)`.

    That covers SiLU, and GELU by its tanh formula. A unit without a gate gives the square of its ReLU.
    """

    linear: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float = 0.0  # first clamps the gate from above and the up projection from both sides; 0 for none
    is_interleaved: bool = False  # a row alternates gates and up projections, instead of having all gates first
    is_gated: bool = True

    @property
    def projections(self) -> int:
        """The inputs of a unit."""
        return 2 if self.is_gated else 1


SILU = Activation()
GELU = Activation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
SQUARED_RELU = Activation(is_gated=False)


def clamped_glu(alpha: float, limit: float) -> Activation:
    """gpt-oss's."""
    return Activation(linear=float(alpha), up_offset=1.0, limit=float(limit), is_interleaved=True)

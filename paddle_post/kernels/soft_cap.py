"""A soft cap squeezes scores or logits into (-cap, cap)."""

import triton
import triton.language as tl


@triton.jit
def soft_capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(x / cap)`, of float32 numbers."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)

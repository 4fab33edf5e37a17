"""The ops on a GPU, from Paddle's fused kernels and our Triton kernels."""

from paddle_post.ops.gpu import (
    activation,
    adamw,
    attention,
    decoding,
    determinism,
    divergence,
    experts,
    flashmask,
    graphs,
    hardware,
    head,
    linear,
    norm,
    pointwise,
    recurrence,
    sampling,
)

__all__ = [
    "activation",
    "adamw",
    "attention",
    "decoding",
    "determinism",
    "divergence",
    "experts",
    "flashmask",
    "graphs",
    "hardware",
    "head",
    "linear",
    "norm",
    "pointwise",
    "recurrence",
    "sampling",
]

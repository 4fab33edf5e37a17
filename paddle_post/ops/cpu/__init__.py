"""The ops on our C++ kernels and the matmul libraries in Paddle's wheel."""

from paddle_post.ops.cpu import (
    adamw,
    attention,
    cache,
    columns,
    divergence,
    experts,
    head,
    linear,
    matmul,
    native,
    plain,
    pointwise,
    recurrence,
    rope,
)

__all__ = [
    "adamw",
    "attention",
    "cache",
    "columns",
    "divergence",
    "experts",
    "head",
    "linear",
    "matmul",
    "native",
    "plain",
    "pointwise",
    "recurrence",
    "rope",
]

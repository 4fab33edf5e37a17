"""Attention over a forest on FlashMask, whose mask is our start rows."""

from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.common.errors import InputError, RunError
from paddle_post.common.log import logger
from paddle_post.ops import parity, reference
from paddle_post.ops.devices import Precision
from paddle_post.ops.gpu import hardware

# The kernel skips masked blocks from 1,024 tokens on, so the check takes a pack from each side of that.
_CHECKED_TOKENS = (256, 1280)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, tiled: bool) -> Tensor:
    if not tiled or mask.ndim != 1 or _obstacle(q.dtype != paddle.float32, q.shape[2]):
        return reference.blocked_attention(q.astype("float32"), k.astype("float32"), v.astype("float32"), mask).astype(
            q.dtype
        )
    # `training` stays true: it only switches dropout, and version 3 of the kernel refuses false.
    out = paddle.nn.functional.flashmask_attention(
        *(x.unsqueeze(0) for x in (q, k, v)), mask.reshape([1, 1, -1, 1]), causal=True
    )
    return out.squeeze(0)


def _obstacle(is_mixed: bool, head_dim: int) -> str | None:
    """Why FlashMask can't run."""
    capability = hardware.capability()
    if capability < (8, 0):
        return f"FlashMask needs compute capability 8.0, and the {hardware.name()} has {capability[0]}.{capability[1]}"
    if not is_mixed:
        return "FlashMask needs bf16 or fp16"
    largest = 256 if capability in ((8, 0), (9, 0)) else 192  # its backward pass needs their shared memory
    if head_dim % 8 or head_dim > largest:
        return f"FlashMask here needs a head size that is a multiple of 8 and at most {largest}, not {head_dim}"
    return None


def check_attention(heads: int, kv_heads: int, head_dim: int, precision: Precision, tiled: bool) -> bool:
    """Say which attention the run will use, and return whether it is the kernel, which is first checked."""
    if not hardware.supports(precision):
        raise InputError(f"bf16 needs compute capability 8.0, which the {hardware.name()} lacks. Use fp16.")
    if obstacle := _obstacle(precision.is_mixed, head_dim) or (None if tiled else "use_flash_attention is false"):
        logger.warning("Attention runs on Paddle's plain ops, which is slower: %s.", obstacle)
        return False
    remedy = "Run `paddle-post doctor`, or set use_flash_attention to false."
    groups = min(kv_heads, 2)  # more would only make the reference larger
    try:
        error = max(
            _kernel_error(tokens, heads // kv_heads * groups, groups, head_dim, precision) for tokens in _CHECKED_TOKENS
        )
    except (OSError, RuntimeError, ValueError, AssertionError) as failure:  # as Paddle reports a kernel's errors
        raise RunError(f"FlashMask does not run on the {hardware.name()}: {str(failure).strip()}\n{remedy}") from None
    if error > parity.tolerance(precision):
        raise RunError(f"FlashMask is off from the reference by {error:.1e} on the {hardware.name()}. {remedy}")
    logger.info("Attention runs on FlashMask, which is within %.0e of the reference on this GPU.", error)
    return True


def _kernel_error(tokens: int, heads: int, kv_heads: int, head_dim: int, precision: Precision) -> float:
    rng = np.random.default_rng(0)
    mask = paddle.to_tensor(parity.random_start_rows(rng, tokens))
    inputs = [parity.random_tensor(rng, tokens, n, head_dim, dtype=precision.name) for n in (heads, kv_heads, kv_heads)]
    return parity.worst_error(
        partial(attention, mask=mask, tiled=True), partial(reference.attention, mask=mask), inputs
    )

"""Attention over a forest: on FlashMask where that can serve, and otherwise on our Triton kernel."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import kernels
from paddle_post.kernels.attention_blocks import BlockMask
from paddle_post.kernels.device import dtype_of
from paddle_post.ops import reference
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gpu import flashmask, linear, triton_device
from paddle_post.ops.gradients import apply
from paddle_post.ops.mask import ForestMask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ForestMask | Tensor,
    tiled: bool,
    precision: Precision = FLOAT32,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """The tensors are in `precision` already."""
    if tiled and isinstance(mask, ForestMask):
        is_plain = sinks is None and not soft_cap and not mask.is_windowed and mask.queries is None
        if is_plain and not flashmask_obstacle(dtype_of(q), q.shape[2], v.shape[2]):
            return flashmask.attention(q, k, v, mask)
        if triton_device.usable("attention"):
            return _on_kernel(q, k, v, mask, sinks, soft_cap)
    q32, k32, v32 = (x.astype("float32") for x in (q, k, v))
    return reference.blocked_attention(q32, k32, v32, mask, sinks, soft_cap).astype(q.dtype)


def _on_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: ForestMask, sinks: Tensor | None, soft_cap: float | None
) -> Tensor:
    """The kernel has a row for every token. It skips nearly all the work of a block of tokens that has no query."""
    if mask.queries is not None:
        q = linear.take_rows(q, mask.device_query_places)
    out = apply(_Attention, q.contiguous(), k.contiguous(), v.contiguous(), sinks, mask.blocks, soft_cap)
    return out if mask.queries is None else paddle.gather(out, mask.device_query_rows)


def flashmask_obstacle(dtype: str, head_dim: int, value_dim: int) -> str | None:
    if "flashmask" in triton_device.failed:
        return "FlashMask failed its check"
    return flashmask.obstacle(dtype, head_dim, value_dim)


class _Attention(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: BlockMask, soft_cap: float | None
    ) -> Tensor:
        ctx.options = mask, sinks, soft_cap
        ctx.wanted = [not x.stop_gradient for x in (q, k, v, sinks) if x is not None]
        out, log_totals = kernels.attention.forward(triton_device.current(), q, k, v, *ctx.options)
        ctx.save_for_backward(q, k, v, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensor()
        gradients = kernels.attention_backward.backward(
            triton_device.current(), saved[:3], saved[3:], dout.contiguous(), *ctx.options
        )
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, ctx.wanted, strict=True))

"""Rope and swiglu on Paddle's fused kernels."""

from functools import lru_cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as fused

from paddle_post.ops import reference
from paddle_post.ops.gpu import triton_device
from paddle_post.ops.reference import Rotation


def rope(x: Tensor, rotation: Rotation) -> Tensor:
    if "rope" in triton_device.failed:
        return reference.rope(x.astype("float32"), rotation).astype(x.dtype)
    cos, sin = _rows(rotation.cos, rotation.sin, rotation.positions, rotation.interleaved, x.dtype)
    turning, still = (x, None) if cos.shape[-1] == x.shape[-1] else x.split([cos.shape[-1], -1], axis=2)
    # To Paddle, "neox" means that neighbours are paired.
    turned, _, _ = fused.fused_rotary_position_embedding(
        turning.contiguous().unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=rotation.interleaved
    )
    return turned.squeeze(0) if still is None else paddle.concat([turned.squeeze(0), still], axis=2)


def split_qkv(
    qkv: Tensor, heads: int, kv_heads: int, rotation: Rotation | None, narrow: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = reference.split_heads(qkv, heads, kv_heads)
    return (q, k, v) if rotation is None else (rope(q, rotation), rope(k, rotation), v)


@lru_cache(maxsize=2)  # by identity: a pack's layers share a result, or one for each type of layer
def _rows(cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, dtype: Any) -> tuple[Tensor, ...]:
    """Given positions, the kernel would refuse a padded pack that is longer than the tables. So they are read here."""
    halves = (paddle.gather(table, positions) for table in (cos, sin))
    doubled = (paddle.stack([half, half], 2 if interleaved else 1) for half in halves)
    return tuple(table.astype(dtype).reshape([1, table.shape[0], 1, -1]) for table in doubled)


def swiglu(x: Tensor) -> Tensor:
    if "swiglu" in triton_device.failed:
        return reference.activate(x.astype("float32")).astype(x.dtype)
    return paddle.nn.functional.swiglu(x)

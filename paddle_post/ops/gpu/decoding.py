"""The cache of keys and values on a GPU."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import kernels
from paddle_post.kernels import decoding_schedule
from paddle_post.kernels.device import dtype_of
from paddle_post.ops import devices, paged
from paddle_post.ops.gpu import hardware, triton_device
from paddle_post.ops.reference import Rotation

_SHARE_OF_FREE_MEMORY = 0.8  # the rest is for activations, logits and NCCL


def has_kernels() -> bool:
    """Whether the kernels run. Unlike the plain ops, they accept rows of padding, whose slot is -1."""
    return devices.uses_gpu_forms() and triton_device.usable("decoding")


def cache_budget() -> float:
    """The bytes that a cache may take. Memory that Paddle has reserved and does not use counts as free."""
    idle = paddle.device.cuda.memory_reserved() - paddle.device.cuda.memory_allocated()
    return _SHARE_OF_FREE_MEMORY * (paddle.cuda.mem_get_info()[0] + idle)


def cache_write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    if not has_kernels():
        return paged.cache_write(keys, values, slots, k, v)
    kernels.cache_write.write(triton_device.current(), keys, values, slots, k.contiguous(), v.contiguous())


def cache_append(
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    qkv: Tensor,
    bias: Tensor | None,
    norms: tuple[Tensor, Tensor, float, float] | None,
    rotation: Rotation | None,
) -> Tensor:
    """The queries, after the bias, head norms and rope. `norms` is q's and k's weights, an epsilon and an offset."""
    writes = kernels.cache_write
    rope = rotation and writes.Rope(rotation.cos, rotation.sin, rotation.positions, rotation.interleaved)
    return writes.append(triton_device.current(), keys, values, slots, qkv, bias, norms and writes.Norms(*norms), rope)


def schedule(shape: decoding_schedule.Heads, rows: int, segments: paged.Segments) -> np.ndarray:
    tiles = decoding_schedule.tiling(triton_device.current().card, shape)
    return decoding_schedule.schedule(tiles, rows, segments.table, segments.pages, segments.positions, segments.window)


def cache_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: paged.Segments,
    scale: float,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    if not has_kernels():
        return paged.cache_attention(q, keys, values, segments, scale, sinks, soft_cap, hardware.to_device)
    if (tasks := segments.schedule) is None:
        (rows, heads, dim), (_, kv_heads, key_dim) = q.shape, keys.shape
        shape = decoding_schedule.Heads(heads, kv_heads, key_dim, values.shape[2], dim > key_dim, dtype_of(q))
        tasks = hardware.to_device(schedule(shape, rows, segments))
    return kernels.decoding.attend(triton_device.current(), q.contiguous(), keys, values, tasks, scale, sinks, soft_cap)

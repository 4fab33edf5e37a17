"""Stand-ins for the parts of Fleet that assume a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_storage


class _SumGradient(PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _summed(grad, ctx.group)


class _Sum(PyLayer):
    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.contiguous().clone()
    paddle.distributed.all_reduce(total, group=group)
    return total


def install() -> None:
    paddle.distributed.ParallelEnv._device_id = 0
    mp_ops._c_identity = lambda tensor, group, **_: _SumGradient.apply(tensor, group)
    mp_ops._mp_allreduce = lambda tensor, group, **_: _Sum.apply(tensor, group)
    group_sharded_storage.cvt_to_device = lambda tensor, *_: tensor


@contextmanager
def sharding_allowed() -> Iterator[None]:
    """The constructors of stages 2 and 3 ask for an accelerator and read its number, though they need neither."""
    with (
        patch.object(core, "is_compiled_with_xpu", lambda: True),
        patch.object(paddle, "get_device", lambda: "cpu:0"),
        patch.object(Tensor, "cpu", lambda tensor: tensor.clone()),  # they free the original and keep the copy
    ):
        yield

"""Routing and the experts' MLPs, made of the CPU's other ops."""

from copy import copy
from functools import partial

import paddle
from paddle import Tensor

from paddle_post.ops import experts, reference
from paddle_post.ops.cpu import linear, native, pointwise
from paddle_post.ops.cpu.matmul import has_fast
from paddle_post.ops.cpu.pointwise import typed


def _sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None, dtype: paddle.dtype = paddle.float32) -> Tensor:
    if not native.serves(x, also_bfloat16=True):
        return reference.sum_rows(x, rows, weights)
    y, weights = native.empty(rows.shape[0], x.shape[1], dtype=dtype), None if weights is None else weights.contiguous()
    native.call("sum_rows", *typed(x.contiguous()), rows, weights, *typed(y), *rows.shape, x.shape[1])
    return y


def _row_products(x: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    if not native.serves(x, also_bfloat16=True):
        return reference.row_products(x, rows, others)
    products = native.empty(*rows.shape)
    native.call("row_products", *typed(x.contiguous()), rows, others.contiguous(), products, *rows.shape, x.shape[1])
    return products


_OPS = experts.DeviceOps(
    native.to_device,
    _sum_rows,
    _row_products,
    linear.linear,
    linear.adapted_linear,
    pointwise.activate,
    reference.take_rows,
)
_NARROW_OPS = _OPS._replace(
    linear=partial(linear.linear, narrow=True), adapted_linear=partial(linear.adapted_linear, narrow=True)
)


class _Dispatch(experts.HostDispatch):
    def through(self, mlps: experts.ExpertMLPs, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """A token has several rows, so they are held in bfloat16 where only our own kernels read them."""
        dispatch = self
        if has_fast(mlps.precision) and native.serves(x) and mlps.gate_up.bias is None and mlps.down.bias is None:
            dispatch = copy(self)
            dispatch._ops, dispatch._spread_rows = _NARROW_OPS, partial(_sum_rows, dtype=paddle.bfloat16)
        return experts.HostDispatch.through(dispatch, mlps, x, weights)


route = partial(experts.route, _OPS)
dispatch = partial(_Dispatch, _OPS)

"""Routing and the experts' MLPs, made of the CPU's other ops."""

from functools import partial

from paddle_post.ops import experts, reference
from paddle_post.ops.cpu import linear, native, pointwise

_OPS = experts.DeviceOps(
    native.to_device,
    pointwise.sum_rows,
    pointwise.row_products,
    linear.linear,
    linear.adapted_linear,
    pointwise.activate,
    reference.take_rows,
)

route = partial(experts.route, _OPS)
dispatch = partial(experts.HostDispatch, _OPS)

"""A linear layer in 16 bits whose weight gradient is summed in float32."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gpu import determinism, quantized
from paddle_post.ops.gpu.triton_device import add_product
from paddle_post.ops.gradients import Lookup, gradient_listener, weight_gradients
from paddle_post.ops.reference import Counts, Weight, by_expert, zero_product


def linear(
    x: Tensor,
    weight: Weight,
    precision: Precision = FLOAT32,
    counts: Counts = None,
    backward_only: bool = False,
    narrow: bool = False,
) -> Tensor:
    """The result is always `narrow`."""
    return _Linear.apply(x.astype(precision.name), weight, counts, backward_only)


def adapted_linear(
    x: Tensor,
    weight: Weight,
    a: Tensor,
    b: Tensor,
    precision: Precision = FLOAT32,
    counts: Counts = None,
    backward_only: bool = False,
    narrow: bool = False,
    diagonal: Tensor | None = None,
) -> Tensor:
    b = b if diagonal is None else reference.placed(b, diagonal)
    frozen, low = linear(x, weight, precision, counts, backward_only), linear(x, a, precision, counts)
    return frozen + linear(low, b, precision, counts, backward_only)


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    return Lookup.apply(tokens, weight, _add_rows)


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Runs as an embedding lookup, because that has a deterministic gradient kernel and `gather` has none."""
    rows = paddle.nn.functional.embedding(index, x.reshape([x.shape[0], -1]))
    return rows.reshape([index.shape[0], *x.shape[1:]])


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    if not determinism.is_on():
        return reference.add_rows(total, tokens, rows)
    # A deterministic `index_add` runs on one thread. The gradient of a whole table takes more memory, but little time.
    table = total.detach()
    table.stop_gradient = False
    with paddle.enable_grad():
        take_rows(table, tokens).backward(rows)
    total.add_(table.grad)


def _product(x: Tensor, weight: Weight, transposed: bool, counts: Counts) -> Tensor:
    """A quantized weight is widened for each product, so that only one is ever whole.

    Only a GPU that cannot run the experts' kernels gives `counts`.
    """
    if counts is None and quantized.has_kernels(weight):
        return quantized.product(x.contiguous(), weight, transposed)
    x, weight = x.contiguous(), reference.widened(weight, x.dtype)
    if counts is None:
        return paddle.matmul(x, weight, transpose_y=transposed)
    return paddle.concat(
        [paddle.matmul(rows, part, transpose_y=transposed) for part, rows in by_expert(weight, counts, x)]
    )


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, counts: Counts, backward_only: bool) -> Tensor:
        ctx.weight, ctx.counts, ctx.needs_dx = weight, counts, not x.stop_gradient
        ctx.on_dx = gradient_listener(x)
        if not weight.stop_gradient:
            ctx.save_for_backward(x)
        return zero_product(x, weight, counts) if backward_only else _product(x, weight, True, counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def add_to(total: Tensor) -> None:
            sides = (dy.contiguous(), ctx.saved_tensor()[0].contiguous())
            for expert_total, left, right in (
                [(total, *sides)] if ctx.counts is None else by_expert(total, ctx.counts, *sides)
            ):
                add_product(expert_total, left, right)

        dx = None
        if ctx.needs_dx:
            ctx.on_dx(dx := _product(dy, ctx.weight, False, ctx.counts))
        return dx, *weight_gradients(ctx.weight, add_to)

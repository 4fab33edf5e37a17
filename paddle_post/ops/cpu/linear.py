"""The matmul of a linear layer, and the lookup of an embedding."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import add_weight_gradient, matmul, operand, rounded
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Lookup, gradient_of


class Recipe(NamedTuple):
    """The way to make an op's result again, as its `recipe`, so that a linear need not keep it for its backward pass.

    Norms and the activation are a third of what a layer would keep, and take about as long to make as to fetch.
    """

    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # tiny, or kept by their own op anyway


def linear(x: Tensor, weight: Tensor, precision: Precision = FLOAT32) -> Tensor:
    """`x` is [tokens, inputs] and `weight` [inputs, outputs]."""
    return _Linear.apply(x, weight, precision)


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, precision: Precision) -> Tensor:
        ctx.precision, ctx.needs_dx = precision, not x.stop_gradient
        ctx.make_x, sources = getattr(x, "recipe", None) or Recipe(lambda kept: kept, (x,))
        ctx.save_for_backward(weight, *(() if weight.stop_gradient else sources))
        return rounded(matmul(operand(x, precision), operand(weight, precision)), precision)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (weight, *sources), precision = ctx.saved_tensor(), ctx.precision
        dy = operand(dy, precision)

        def add_to(total: Tensor) -> None:
            add_weight_gradient(total, operand(ctx.make_x(*sources), precision), dy, precision)

        dweight = gradient_of(weight, add_to)
        return rounded(matmul(dy, operand(weight, precision), "NT"), precision) if ctx.needs_dx else None, dweight


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """In float32."""
    return Lookup.apply(tokens.astype("int64"), weight, _add_rows if native.library() else reference.add_rows)


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    native.call("embedding_backward", tokens.contiguous(), rows.contiguous(), total, *rows.shape)

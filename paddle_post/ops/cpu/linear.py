"""The matmul of a linear layer, and the lookup of an embedding."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import add_weight_gradient, matmul, operand
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Lookup, gradient_of, weight_gradients
from paddle_post.ops.reference import Weight


class Recipe(NamedTuple):
    """The way to make an op's result again, as its `recipe`, so that a linear need not keep it for its backward pass.

    Norms and the activation are a third of what a layer would keep, and take about as long to make as to fetch.
    """

    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # tiny, or kept by their own op anyway


def linear(x: Tensor, weight: Weight, precision: Precision = FLOAT32) -> Tensor:
    """`x` is [tokens, inputs] and `weight` [outputs, inputs]."""
    return _Linear.apply(x, weight, precision)


def adapted_linear(x: Tensor, weight: Weight, a: Tensor, b: Tensor, precision: Precision = FLOAT32) -> Tensor:
    """By a frozen `weight`, plus `b` times `a`."""
    return _AdaptedLinear.apply(x, weight, a, b, precision)


def _product(x: Tensor, weight: Weight, layout: str, precision: Precision, onto: Tensor | None = None) -> Tensor:
    return matmul(x, operand(weight, precision), layout, onto, onto is not None, precision, rounds=True)


def _recipe_of(x: Tensor) -> Recipe:
    return getattr(x, "recipe", None) or Recipe(lambda kept: kept, (x,))


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, precision: Precision) -> Tensor:
        ctx.weight, ctx.precision, ctx.needs_dx = weight, precision, not x.stop_gradient
        if not weight.stop_gradient:
            ctx.make_x, sources = _recipe_of(x)
            ctx.save_for_backward(*sources)
        return _product(operand(x, precision), weight, "NT", precision)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, precision, dy = ctx.weight, ctx.precision, operand(dy, ctx.precision)

        def add_to(total: Tensor) -> None:
            add_weight_gradient(total, dy, operand(ctx.make_x(*ctx.saved_tensor()), precision), precision)

        return _product(dy, weight, "NN", precision) if ctx.needs_dx else None, *weight_gradients(weight, add_to)


class _AdaptedLinear(PyLayer):
    """The adapter's products are added as they are made, which spares Paddle's slow sums of whole activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Tensor, b: Tensor, precision: Precision) -> Tensor:
        ctx.weight, ctx.precision, ctx.needs_dx = weight, precision, not x.stop_gradient
        (ctx.make_x, sources), x = _recipe_of(x), operand(x, precision)
        low = _product(x, a, "NT", precision)
        ctx.save_for_backward(a, b, low, *sources)
        return _product(low, b, "NT", precision, onto=_product(x, ctx.weight, "NT", precision))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *sources), precision = ctx.saved_tensor(), ctx.precision
        x, dy = operand(ctx.make_x(*sources), precision), operand(dy, precision)
        dlow, dx = _product(dy, b, "NN", precision), None
        if ctx.needs_dx:
            dx = _product(dlow, a, "NN", precision, onto=_product(dy, ctx.weight, "NN", precision))
        da = gradient_of(a, lambda total: add_weight_gradient(total, dlow, x, precision))
        db = gradient_of(b, lambda total: add_weight_gradient(total, dy, low, precision))
        return dx, *weight_gradients(ctx.weight, lambda _frozen: None), da, db


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """In float32."""
    return Lookup.apply(tokens.astype("int64"), weight, _add_rows if native.library() else reference.add_rows)


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    native.call("embedding_backward", tokens.contiguous(), rows.contiguous(), total, *rows.shape)

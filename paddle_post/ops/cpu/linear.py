"""The matmul of a linear layer, and the lookup of an embedding."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import native, plain
from paddle_post.ops.cpu.matmul import add_weight_gradient, matmul, operand
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Lookup, apply, gradient_listener, gradient_of, recipe_of, weight_gradients
from paddle_post.ops.reference import Counts, Weight, by_expert, zero_product


def linear(
    x: Tensor, weight: Weight, precision: Precision = FLOAT32, counts: Counts = None, backward_only: bool = False
) -> Tensor:
    """`x` is [tokens, inputs] and `weight` [outputs, inputs]. `backward_only` gives zeros, but the right gradients."""
    return apply(_Linear, x, weight, _Products(precision, counts, backward_only))


def adapted_linear(
    x: Tensor,
    weight: Weight,
    a: Tensor,
    b: Tensor,
    precision: Precision = FLOAT32,
    counts: Counts = None,
    backward_only: bool = False,
) -> Tensor:
    """Like `linear`, with the matrix `weight + b @ a`, where `weight` is frozen."""
    return apply(_AdaptedLinear, x, weight, a, b, _Products(precision, counts, backward_only))


@dataclass(frozen=True)
class _Products:
    precision: Precision
    counts: Counts
    backward_only: bool

    def operand(self, x: Tensor) -> Tensor:
        return operand(x.contiguous(), self.precision)

    def times(self, x: Tensor, weight: Weight, layout: str, onto: Tensor | None = None) -> Tensor:
        weight, adds = operand(weight, self.precision), onto is not None
        if self.counts is None:
            return matmul(x, weight, layout, onto, adds, self.precision, rounds=True)
        width = weight.shape[0] // len(self.counts) if layout == "NT" else weight.shape[1]
        result = native.empty(x.shape[0], width) if onto is None else onto
        for expert_weight, rows, into in by_expert(weight, self.counts, x, result):
            matmul(rows, expert_weight, layout, into, adds, self.precision, rounds=True)
        return result

    def add_gradient(self, dy: Tensor, x: Tensor, total: Tensor) -> None:
        for expert_total, left, right in (
            [(total, dy, x)] if self.counts is None else by_expert(total, self.counts, dy, x)
        ):
            add_weight_gradient(expert_total, left, right, self.precision)


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, products: _Products) -> Tensor:
        ctx.weight, ctx.products, ctx.needs_dx = weight, products, not x.stop_gradient
        ctx.on_dx = gradient_listener(x)
        if not weight.stop_gradient:
            ctx.make_x, sources = recipe_of(x)
            ctx.save_for_backward(*sources)
        if products.backward_only:
            return zero_product(x, weight, products.counts)
        return products.times(products.operand(x), weight, "NT")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, products, dy = ctx.weight, ctx.products, ctx.products.operand(dy)

        def add_to(total: Tensor) -> None:
            products.add_gradient(dy, products.operand(ctx.make_x(*ctx.saved_tensor())), total)

        dx = None
        if ctx.needs_dx:
            ctx.on_dx(dx := products.times(dy, weight, "NN"))
        return dx, *weight_gradients(weight, add_to)


class _AdaptedLinear(PyLayer):
    """The adapter's products are added as they are made, which spares Paddle's slow sums of whole activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Tensor, b: Tensor, products: _Products) -> Tensor:
        ctx.weight, ctx.products, ctx.needs_dx = weight, products, not x.stop_gradient
        (ctx.make_x, sources), x = recipe_of(x), products.operand(x)
        low = products.times(x, a, "NT")
        ctx.save_for_backward(a, b, low, *sources)
        if products.backward_only:
            return zero_product(x, weight, products.counts)
        return products.times(low, b, "NT", onto=products.times(x, weight, "NT"))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *sources), products = ctx.saved_tensor(), ctx.products
        x, dy = products.operand(ctx.make_x(*sources)), products.operand(dy)
        dlow = products.times(dy, b, "NN")
        dx = products.times(dlow, a, "NN", onto=products.times(dy, ctx.weight, "NN")) if ctx.needs_dx else None
        da = gradient_of(a, partial(products.add_gradient, dlow, x))
        db = gradient_of(b, partial(products.add_gradient, dy, low))
        return dx, *weight_gradients(ctx.weight, lambda _frozen: None), da, db


def embedding(tokens: Tensor, weight: Tensor) -> Tensor:
    """Returns the tokens' rows of `weight` in float32."""
    if native.is_observed() and native.serves(weight, also_bfloat16=True):
        return plain.look_up(tokens, weight)
    return Lookup.apply(tokens.astype("int64"), weight, _add_rows if native.library() else reference.add_rows)


def _add_rows(total: Tensor, tokens: Tensor, rows: Tensor) -> None:
    native.call("embedding_backward", tokens.contiguous(), rows.contiguous(), total, *rows.shape)

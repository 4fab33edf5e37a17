"""The matmul of a linear layer, and the lookup of an embedding."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops import reference
from paddle_post.ops.cpu import adapters, native, plain
from paddle_post.ops.cpu.matmul import add_weight_gradient, has_fast, matmul, operand
from paddle_post.ops.derived import derived, is_keeping_derived
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gradients import Lookup, apply, gradient_listener, gradient_of, recipe_of, weight_gradients
from paddle_post.ops.reference import Counts, Weight, by_expert


def linear(
    x: Tensor,
    weight: Weight,
    precision: Precision = FLOAT32,
    counts: Counts = None,
    backward_only: bool = False,
    narrow: bool = False,
) -> Tensor:
    """`x` is [tokens, inputs] and `weight` [outputs, inputs]. `backward_only` gives zeros, but the right gradients.

    `x` may have the `narrow_dtype`, and with `narrow` the result has it.
    """
    return apply(_Linear, x, weight, _Products.of(precision, counts, backward_only, narrow))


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
    """Like `linear`, with the matrix `weight + b @ a`, where `weight` is frozen.

    With a `diagonal`, `b` stands for `reference.placed(b, diagonal)`.
    """
    products = _Products.of(precision, counts, backward_only, narrow)
    if diagonal is not None and counts is None and adapters.serves(precision):
        return adapters.adapted_linear(x, weight, a, b, diagonal, precision, products.dtype, backward_only)
    if diagonal is not None:
        b = reference.placed(b, diagonal)
    elif is_keeping_derived() and counts is None:
        a, b = derived((a, b), partial(_in_whole_vectors, a, b, precision))
    return apply(_AdaptedLinear, x, weight, a, b, products)


def _in_whole_vectors(a: Tensor, b: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
    """An adapter's factors as decoding reads them fastest: in the matmul's type, and with zeros to fill the rank."""
    dtype, multiple = ("bfloat16", 32) if has_fast(precision) else ("float32", 16)
    lacking = -a.shape[0] % multiple
    a, b = (paddle.nn.functional.pad(x, sides) for x, sides in ((a, [0, lacking, 0, 0]), (b, [0, 0, 0, lacking])))
    return a.astype(dtype), b.astype(dtype)


@dataclass(slots=True)
class _Products:
    precision: Precision
    counts: Counts
    backward_only: bool
    is_fast: bool
    dtype: paddle.dtype  # of the result

    @classmethod
    def of(cls, precision: Precision, counts: Counts, backward_only: bool, narrow: bool) -> "_Products":
        is_fast = has_fast(precision)
        return cls(precision, counts, backward_only, is_fast, paddle.bfloat16 if narrow and is_fast else paddle.float32)

    def operand(self, x: Any) -> Any:
        return x if self.is_fast else operand(x, self.precision)

    def width(self, weight: Weight, layout: str) -> int:
        return (
            weight.shape[0] // (1 if self.counts is None else len(self.counts)) if layout == "NT" else weight.shape[1]
        )

    def forward(self, x: Tensor, weight: Weight, plus: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if self.backward_only:
            return paddle.zeros([x.shape[0], self.width(weight, "NT")], self.dtype)
        return self.times(x, weight, "NT", self.dtype, plus)

    def thin(self, x: Tensor, factor: Tensor, layout: str) -> Tensor:
        return self.times(x, factor, layout, paddle.bfloat16 if self.is_fast else x.dtype)

    def times(
        self, x: Tensor, weight: Weight, layout: str, dtype: paddle.dtype, plus: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        weight, plus = self.operand(weight), plus and (plus[0], self.operand(plus[1].contiguous()))
        is_plain = self.counts is None and not self.is_fast
        result = None if is_plain else native.empty(x.shape[0], self.width(weight, layout), dtype=dtype)
        if self.counts is None:
            return matmul(x, weight, layout, result, False, self.precision, True, plus)
        thin = by_expert(plus[1], self.counts, plus[0]) if plus else None
        for expert_weight, rows, into in by_expert(weight, self.counts, x, result):
            factor, low = next(thin) if thin else (None, None)
            matmul(rows, expert_weight, layout, into, False, self.precision, True, (low, factor) if thin else None)
        return result

    def add_gradient(self, dy: Tensor, x: Tensor, total: Tensor) -> None:
        for expert_total, left, right in (
            [(total, dy, x)] if self.counts is None else by_expert(total, self.counts, dy, x)
        ):
            add_weight_gradient(expert_total, left, right, self.precision)


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, products: _Products) -> Tensor:
        ctx.weight, ctx.products, ctx.needs_dx, ctx.dtype = weight, products, not x.stop_gradient, x.dtype
        ctx.on_dx = gradient_listener(x)
        if not weight.stop_gradient:
            ctx.make_x, sources = recipe_of(x)
            ctx.save_for_backward(*sources)
        return products.forward(products.operand(x.contiguous()), weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, products, dy = ctx.weight, ctx.products, ctx.products.operand(dy.contiguous())

        def add_to(total: Tensor) -> None:
            products.add_gradient(dy, products.operand(ctx.make_x(*ctx.saved_tensor()).contiguous()), total)

        dx = None
        if ctx.needs_dx:
            ctx.on_dx(dx := products.times(dy, weight, "NN", ctx.dtype))
        return dx, *weight_gradients(weight, add_to)


class _AdaptedLinear(PyLayer):
    """The adapter's second product is summed together with the weight's, so that each result is written once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Tensor, b: Tensor, products: _Products) -> Tensor:
        ctx.weight, ctx.products, ctx.needs_dx, ctx.dtype = weight, products, not x.stop_gradient, x.dtype
        (ctx.make_x, sources), x = recipe_of(x), products.operand(x.contiguous())
        low = products.thin(x, a, "NT")
        ctx.save_for_backward(a, b, low, *sources)
        return products.forward(x, weight, (low, b))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, low, *sources), products = ctx.saved_tensor(), ctx.products
        x, dy = products.operand(ctx.make_x(*sources).contiguous()), products.operand(dy.contiguous())
        dlow = products.thin(dy, b, "NN")
        dx = products.times(dy, ctx.weight, "NN", ctx.dtype, (dlow, a)) if ctx.needs_dx else None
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

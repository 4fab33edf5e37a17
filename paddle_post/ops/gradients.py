"""Adds a weight's gradient in place. Autograd would allocate a new gradient for each pack, and then add the two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops.reference import Weight


class Recipe(NamedTuple):
    """How to recompute an op's result, so that a CPU's linear layer need not keep its input for the backward pass.

    Norms and the activation are a third of what a layer would keep, and take about as long to recompute as to fetch.
    """

    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # these are tiny, or the op that made the result keeps them anyway


def recipe_of(x: Tensor) -> Recipe:
    return getattr(x, "recipe", None) or Recipe(lambda kept: kept, (x,))


def flattened(x: Tensor) -> Tensor:
    """From [tokens, heads, dim] to rows that keep its `Recipe`."""
    rows = x.flatten(1)
    if recipe := getattr(x, "recipe", None):
        make, inputs = recipe
        rows.recipe = Recipe(lambda *kept: make(*kept).flatten(1), inputs)
    return rows


class _Unrecorded:
    """The context of a pass that has no backward pass."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        pass


def apply(op: type[PyLayer], *inputs: Any) -> Any:
    """Like `op.apply`, but skips autograd where it is off, as decoding runs hundreds of small ops per token."""
    return op.apply(*inputs) if paddle.is_grad_enabled() else op.forward(_Unrecorded(), *inputs)


def contiguous(*tensors: Any) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def wanted_gradients(*inputs: Tensor | None) -> list[bool | None]:
    """Whether each input needs a gradient, or None where it is absent."""
    return [None if x is None else not x.stop_gradient for x in inputs]


def returned_gradients(wanted: list[bool | None], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """Autograd expects an entry for each input that is a tensor."""
    return tuple(grad if wants else None for wants, grad in zip(wanted, grads, strict=True) if wants is not None)


def gradient_listener(x: Tensor) -> Callable[[Tensor], None]:
    """What a linear calls with the gradient of `x` before it computes its weight's. The call may overwrite it."""
    return getattr(x, "gradient_listener", lambda _gradient: None)


def gradient_of(weight: Tensor, add_to: Callable[[Tensor], object]) -> Tensor | None:
    """What a backward pass returns for `weight`: nothing where it has a float32 `main_grad`, as in Megatron."""
    if weight.stop_gradient:
        return None
    if (kept := getattr(weight, "main_grad", None)) is not None:
        add_to(kept)
        return None
    add_to(fresh := paddle.zeros(weight.shape, "float32"))
    return fresh


def weight_gradients(weight: Weight, add_to: Callable[[Tensor], object]) -> tuple[Tensor | None, ...]:
    """Like `gradient_of`, as a tuple. It is empty for a quantized matrix, which autograd does not see as an input."""
    return (gradient_of(weight, add_to),) if isinstance(weight, Tensor) else ()


class Lookup(PyLayer):
    """Rows of an embedding. It spares each pack a gradient of the whole table, nearly all zeros."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, add_rows: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        ctx.add_rows = add_rows
        ctx.save_for_backward(tokens, weight)
        return paddle.nn.functional.embedding(tokens, weight).astype("float32")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None]:
        tokens, weight = ctx.saved_tensor()
        return None, gradient_of(weight, lambda total: ctx.add_rows(total, tokens, dy))

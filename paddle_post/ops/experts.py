"""Routes each token to its experts, and collects their outputs.

The forms here sort on the host and multiply one expert at a time. A CPU uses them, and so does a GPU without kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from paddle_post.kernels.activation_spec import Activation
from paddle_post.ops.devices import Precision
from paddle_post.ops.gradients import Recipe, recipe_of
from paddle_post.ops.reference import Weight

if TYPE_CHECKING:
    from paddle_post.kernels.routing import RouterSettings


class Balance(NamedTuple):
    """What a router needs to measure its experts' loads, and to add the loss that evens them out."""

    paths: Tensor  # how many paths go through each token, which counts that many times
    dprobabilities: Tensor | None = None  # the loss's gradient for each expert's summed probabilities
    ranks: int = 1  # how many ranks each add the loss and then sum their gradients


class Choices(NamedTuple):
    experts: Tensor  # [tokens, chosen]
    weights: Tensor  # of those experts' outputs. Their gradient carries that of the balancing loss
    loads: Tensor | None = None  # how often each expert was chosen
    probabilities: Tensor | None = None  # each expert's, summed over the tokens


class ExpertMatrices(NamedTuple):
    """One projection of a rank's experts, stacked. An expert's matrix is its part of `weight`, plus `b @ a`."""

    weight: Weight
    a: Tensor | None = None
    b: Tensor | None = None
    bias: Tensor | None = None  # [experts x outputs], in float32


class ExpertMLPs(NamedTuple):
    """The MLPs of this rank's experts."""

    experts: int
    gate_up: ExpertMatrices
    down: ExpertMatrices
    activation: Activation
    precision: Precision


class DeviceOps(NamedTuple):
    """One device's forms of the ops from which this module builds routing and dispatch."""

    to_device: Callable[..., Tensor]
    sum_rows: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    row_products: Callable[[Tensor, Tensor, Tensor], Tensor]
    linear: Callable[..., Tensor]
    adapted_linear: Callable[..., Tensor]
    activate: Callable[[Tensor, Precision, Activation], Tensor]
    take_rows: Callable[[Tensor, Tensor], Tensor]


def route(
    ops: DeviceOps, logits: Tensor, router: "RouterSettings", bias: Tensor | None, balance: Balance | None
) -> Choices:
    """`bias` is added to the scores for the choice alone."""
    scores = nn.functional.softmax(logits) if router.scoring == "softmax" else nn.functional.sigmoid(logits)
    chosen = _choose(scores.detach() if bias is None else scores.detach() + bias, router)
    weights, loads, probabilities = paddle.take_along_axis(scores, chosen, axis=1), None, None
    if router.least_total is not None:
        weights = weights / weights.sum(axis=1, keepdim=True).clip(min=router.least_total)
    if balance:
        uses = balance.paths.numpy().repeat(router.chosen)
        loads = ops.to_device(np.bincount(chosen.numpy().ravel(), uses, logits.shape[1]))
    if balance and balance.dprobabilities is not None:
        sums = (scores / scores.sum(axis=1, keepdim=True) * balance.paths.unsqueeze(1)).sum(axis=0)
        weights, probabilities = (
            _WithLoss.apply(weights, (sums * balance.dprobabilities).sum() / balance.ranks),
            sums.detach(),
        )
    return Choices(chosen, weights * router.scale if router.scale != 1 else weights, loads, probabilities)


def _choose(scores: Tensor, router: "RouterSettings") -> Tensor:
    if router.chosen_groups < router.groups:
        groups = scores.reshape([0, router.groups, -1])
        best = groups.topk(2)[0].sum(axis=2).topk(router.chosen_groups)[1]
        is_open = nn.functional.one_hot(best, router.groups).sum(axis=1)
        scores = (groups + is_open.log().unsqueeze(2)).flatten(1)
    return scores.topk(router.chosen)[1]


class _WithLoss(PyLayer):
    """Gives `x` back, and adds `loss` to whatever is backpropagated through it, on any stage of a pipeline."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, paddle.ones([], "float32")


class Dispatch(ABC):
    """A row for each choice of each token, sorted by expert. Both directions gather rows, so writes never race."""

    def __init__(self, ops: DeviceOps, choice_of_row: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> None:
        self._ops, self._spread_rows = ops, ops.sum_rows
        self._choice_of_row, self._token_of_row, self._rows_of_token = choice_of_row, token_of_row, rows_of_token

    @abstractmethod
    def counts(self) -> Tensor:
        """Returns how many rows each expert has, in int32."""

    @abstractmethod
    def through(self, mlps: ExpertMLPs, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sums the outputs of each token's experts by its `weights`. Each tensor rank gets a partial sum."""

    def spread(self, x: Tensor) -> Tensor:
        rows = _Spread.apply(x, self)
        make, inputs = recipe_of(x)
        rows.recipe = Recipe(lambda *kept: self.to_rows(make(*kept)), inputs)
        return rows

    def collect(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each token's rows, summed by its `weights`."""
        return _Collect.apply(rows, weights, self)

    def to_rows(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is not None:
            padded = paddle.concat([weights.flatten(), paddle.zeros([1], weights.dtype)])
            weights = paddle.gather(padded, self._choice_of_row).unsqueeze(1)
        return self._spread_rows(x, self._token_of_row, weights)

    def to_tokens(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._ops.sum_rows(rows, self._rows_of_token, weights)

    def weights_gradient(self, rows: Tensor, dy: Tensor) -> Tensor:
        return self._ops.row_products(rows, self._rows_of_token, dy)


class HostDispatch(Dispatch):
    def __init__(self, ops: DeviceOps, chosen: Tensor, experts: int, idle_expert: int | None = None) -> None:
        """`chosen` is [tokens, choices]. `idle_expert` gets one more row, which nothing reads."""
        tokens, each = chosen.shape
        choices = np.append(chosen.numpy(), np.array([] if idle_expert is None else [idle_expert], np.int32))
        order = np.argsort(choices, kind="stable").astype(np.int32)
        rows_of_token = np.argsort(order).astype(np.int32)[: tokens * each].reshape(tokens, each)
        super().__init__(ops, *map(ops.to_device, (order, (order // each % tokens)[:, None], rows_of_token)))
        self._counts: list[int] = np.bincount(choices, minlength=experts).tolist()

    def counts(self) -> Tensor:
        return self._ops.to_device(self._counts, "int32")

    def through(self, mlps: ExpertMLPs, x: Tensor, weights: Tensor | None = None) -> Tensor:
        def product(rows: Tensor, matrices: ExpertMatrices) -> Tensor:
            weight, a, b, bias = matrices
            if a is None:
                y = self._ops.linear(rows, weight, mlps.precision, self._counts)
            else:
                y = self._ops.adapted_linear(rows, weight, a, b, mlps.precision, self._counts)
            return y if bias is None else y + self._by_row(bias).astype(y.dtype)

        activated = self._ops.activate(product(self.spread(x), mlps.gate_up), mlps.precision, mlps.activation)
        return self.collect(product(activated, mlps.down), weights)

    def _by_row(self, bias: Tensor) -> Tensor:
        """Each row's expert's part of `bias`."""
        experts = len(self._counts)
        picks = self._ops.to_device(np.arange(experts, dtype=np.int32).repeat(self._counts))
        return self._ops.take_rows(bias.reshape([experts, -1]), picks)


class _Spread(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dispatch: Dispatch) -> Tensor:
        ctx.dispatch = dispatch
        return dispatch.to_rows(x)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> Tensor:
        return ctx.dispatch.to_tokens(drows)


class _Collect(PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, dispatch: Dispatch) -> Tensor:
        ctx.dispatch, ctx.is_weighted = dispatch, weights is not None
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return dispatch.to_tokens(rows, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor | tuple[Tensor, Tensor | None]:
        if not ctx.is_weighted:
            return ctx.dispatch.to_rows(dy)
        rows, weights = ctx.saved_tensor()
        dweights = None if weights.stop_gradient else ctx.dispatch.weights_gradient(rows, dy)
        return ctx.dispatch.to_rows(dy, weights), dweights

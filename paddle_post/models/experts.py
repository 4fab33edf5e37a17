"""Which experts each token goes to, and its way there and back."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Routing
from paddle_post.models.spec import ExpertsSpec
from paddle_post.ops.gradients import Recipe


class Router(nn.Layer):
    """In float32, in every precision."""

    def __init__(self, config: DecoderConfig, spec: ExpertsSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index, self.ranks = spec, index, config.tensor_parallel
        self.weight = config.whole_parameter(spec.router)
        self.correction_bias = config.whole_parameter(spec.correction_bias) if spec.correction_bias else None

    def forward(self, x: Tensor, routing: Routing | None) -> tuple[np.ndarray, Tensor]:
        """Each token's experts, on the host, and the weights of their outputs."""
        spec, logits = self.spec, ops.linear(x, self.ranks.replicated(self.weight))
        scores = nn.functional.softmax(logits) if spec.scoring == "softmax" else nn.functional.sigmoid(logits)
        chosen = self._choose(scores.detach())
        weights, on_host = paddle.take_along_axis(scores, chosen, axis=1), chosen.numpy()
        if spec.least_total is not None:
            weights = weights / weights.sum(axis=1, keepdim=True).clip(min=spec.least_total)
        if routing:
            routing.loads[self.index] = np.bincount(on_host.ravel(), routing.paths.repeat(spec.chosen), spec.count)
        if routing and routing.slopes is not None:
            paths = ops.to_device(routing.paths[:, None], "float32")
            chances = (scores / scores.sum(axis=1, keepdim=True) * paths).sum(axis=0)
            routing.chances[self.index] = chances.detach()
            # Every tensor rank adds this term, and their gradients are summed.
            weights = _WithLoss.apply(weights, (chances * routing.slopes[self.index]).sum() / self.ranks.degree)
        return on_host, weights * spec.scale if spec.scale != 1 else weights

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if self.correction_bias is not None:
            scores = scores + self.correction_bias
        if spec.chosen_groups < spec.groups:
            groups = scores.reshape([0, spec.groups, -1])
            best = groups.topk(2)[0].sum(axis=2).topk(spec.chosen_groups)[1]
            is_open = nn.functional.one_hot(best, spec.groups).sum(axis=1)
            scores = (groups + is_open.log().unsqueeze(2)).flatten(1)
        return scores.topk(spec.chosen)[1]


class _WithLoss(PyLayer):
    """Gives `x` back, and adds `loss` to whatever is backpropagated through it, on any stage of a pipeline."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy, paddle.ones([], "float32")


class Dispatch:
    """A row for each choice of each token, sorted by expert. Both ways are sums of rows, so no writes ever race."""

    def __init__(self, chosen: np.ndarray, experts: int, idle_expert: int | None = None) -> None:
        """`chosen` is [tokens, choices]. `idle_expert` gets one more row, which nothing reads."""
        choices = np.append(chosen, np.array([] if idle_expert is None else [idle_expert], chosen.dtype))
        order = np.argsort(choices, kind="stable").astype(np.int32)
        self.counts = np.bincount(choices, minlength=experts)
        self._choice_of_row = ops.to_device(order)
        self._token_of_row = ops.to_device((order // chosen.shape[1] % len(chosen))[:, None])
        self._rows_of_token = ops.to_device(np.argsort(order).astype(np.int32)[: chosen.size].reshape(chosen.shape))

    def spread(self, x: Tensor) -> Tensor:
        rows = _Spread.apply(x, self)
        make, inputs = getattr(x, "recipe", None) or Recipe(lambda kept: kept, (x,))
        rows.recipe = Recipe(lambda *kept: self.to_rows(make(*kept)), inputs)
        return rows

    def collect(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Each token's rows, summed by its `weights`."""
        return _Collect.apply(rows, weights, self)

    def to_rows(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is not None:
            padded = paddle.concat([weights.flatten(), paddle.zeros([1], weights.dtype)])
            weights = paddle.gather(padded, self._choice_of_row).unsqueeze(1)
        return ops.sum_rows(x, self._token_of_row, weights)

    def to_tokens(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return ops.sum_rows(rows, self._rows_of_token, weights)

    def weights_gradient(self, rows: Tensor, dy: Tensor) -> Tensor:
        return ops.row_products(rows, self._rows_of_token, dy)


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

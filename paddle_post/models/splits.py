"""Where a decoder that is split over ranks is joined. These base classes are a single rank, and join nothing."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_post import ops

SharedExpert = Callable[[Tensor], Tensor]


class TensorParallel:
    degree = 1
    rank = 0
    group: Any = None
    splits_tokens = False

    def share(self, size: int) -> range:
        """This rank's part of an axis. Where the axis does not divide evenly, the last parts are shorter."""
        each = -(-size // self.degree)
        return range(min(self.rank * each, size), min((self.rank + 1) * each, size))

    def column_input(self, hidden: Tensor, has_one_reader: bool = False) -> Tensor:
        """From the residual stream to the input of a matmul whose outputs are split.

        If only one `ops.linear` reads the result, ranks sum its gradient while that op computes its weight's.
        """
        return hidden

    def row_output(self, partial: Tensor) -> Tensor:
        """From the output of a matmul whose inputs are split to the residual stream."""
        return partial

    def replicated(self, weight: Tensor) -> Tensor:
        """A weight that every rank holds, and applies to its part of the work."""
        return weight

    def on_residual(self, weight: Tensor) -> Tensor:
        """A weight that applies to the residual stream."""
        return self.replicated(weight) if self.splits_tokens else weight

    def all_tokens(self, hidden: Tensor) -> Tensor:
        """From the tokens that this rank carries between layers to all tokens."""
        return hidden

    def local_tokens(self, values: Tensor) -> Tensor:
        """From a value for every token, to those of the tokens that this rank carries between layers."""
        return values.chunk(self.degree)[self.rank] if self.splits_tokens else values

    def summed(self, term: Tensor) -> Tensor:
        """The sum over the ranks, each of which then uses it in its part of the work."""
        return term

    def joined(self, part: Tensor, axis: int) -> Tensor:
        """All ranks' parts of a small tensor, which each rank then uses in its part of the work."""
        zeros = paddle.zeros_like(part)
        return self.summed(paddle.concat([part if rank == self.rank else zeros for rank in range(self.degree)], axis))

    def all_columns(self, logits: Tensor) -> Tensor:
        """The logits of all ranks, side by side. The result has no gradient."""
        return logits


class ExpertParallel:
    degree = 1
    rank = 0

    def share(self, experts: int) -> range:
        each = experts // self.degree
        return range(self.rank * each, (self.rank + 1) * each)

    def through(
        self, mlps: ops.ExpertMLPs, x: Tensor, chosen: Tensor, weights: Tensor, shared: SharedExpert | None
    ) -> Tensor:
        """The outputs of each token's `chosen` experts, summed by its `weights`, plus that of any `shared` expert.

        `mlps` are this rank's experts.
        """
        y = ops.dispatch(chosen, mlps.experts).through(mlps, x, weights)
        return y if shared is None else y + shared(x).astype(y.dtype)

"""Where tensor and sequence parallelism join a decoder's parts. This base class is a single rank, and joins nothing."""

from typing import Any

from paddle import Tensor


class TensorParallel:
    degree = 1
    rank = 0
    group: Any = None
    splits_tokens = False

    def share(self, size: int) -> range:
        """This rank's part of an axis. Where the axis does not divide evenly, the last parts are shorter."""
        each = -(-size // self.degree)
        return range(min(self.rank * each, size), min((self.rank + 1) * each, size))

    def column_input(self, hidden: Tensor) -> Tensor:
        """From the residual stream to the input of a matmul whose outputs are split."""
        return hidden

    def row_output(self, partial: Tensor) -> Tensor:
        """From the output of a matmul whose inputs are split to the residual stream."""
        return partial

    def replicated(self, weight: Tensor) -> Tensor:
        """A weight that every rank holds, and applies to its own part of the work."""
        return weight

    def on_residual(self, weight: Tensor) -> Tensor:
        """A weight that applies to the residual stream."""
        return self.replicated(weight) if self.splits_tokens else weight

    def all_tokens(self, hidden: Tensor) -> Tensor:
        """From the tokens that this rank carries between layers."""
        return hidden

    def all_columns(self, logits: Tensor) -> Tensor:
        """Every rank's, side by side. It has no gradient."""
        return logits

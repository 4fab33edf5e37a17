"""One micro-batch's way through the model: its tensors going in, and its replies' sums coming out."""

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.decoder import forest_context
from paddle_post.objectives.base import HITS, TokenScores, TokenTerms
from paddle_post.packing import MicroBatch

PackLoss = Callable[[MicroBatch, dict[str, Tensor]], Tensor]  # from the sums of each token term, by reply


class PackPass:
    def __init__(
        self, config: DecoderConfig, micro_batch: MicroBatch, multiple: int, terms: TokenTerms, loss: PackLoss | None
    ) -> None:
        self.micro_batch, self._terms, self._loss, edges = micro_batch, terms, loss, micro_batch.edges

        def on_device(values: np.ndarray, multiple: int = 1) -> Tensor:
            # An empty pack has one idle edge, so that it runs the same ops and collectives as any other.
            return ops.to_device(np.pad(values, (0, -len(values) % multiple if len(values) else multiple)))

        self.tokens = ops.to_device(micro_batch.forest.tokens)
        self.context = forest_context(config, micro_batch.forest, outputs=on_device(edges.predictors, multiple))
        self._parents, self._targets = on_device(edges.parents, multiple), on_device(edges.targets, multiple)
        self._uses, self._replies = on_device(edges.uses), on_device(edges.replies)
        self.sums: list[Tensor] = []  # of each term, once `finish` has run on this rank

    def finish(self, head: nn.Layer, states: Tensor) -> Tensor:
        """From the predictors' final states to the loss, which is 0 where there is none."""
        scores, hits = head(ops.take_rows(states, self._parents), self._targets, HITS in self._terms)
        if not self.micro_batch.examples:
            return (scores.sum() * 0).reshape([1])
        tokens = TokenScores(
            self.micro_batch.examples, self._by_token(scores), hits if hits is None else self._by_token(hits)
        )
        sums = {name: self._by_reply(term(tokens)) for name, term in self._terms.items()}
        self.sums = [values.detach() for values in sums.values()]
        return (self._loss(self.micro_batch, sums) if self._loss else scores.sum() * 0).astype("float32").reshape([1])

    def _by_token(self, of_edges: Tensor) -> Tensor:
        """In float64, so that the order of a reply's sum does not show."""
        return ops.take_rows(of_edges.astype("float64"), self._uses)

    def _by_reply(self, values: Tensor) -> Tensor:
        return paddle.index_add(paddle.zeros([len(self.micro_batch.replies)], "float64"), self._replies, 0, values)

"""One micro-batch's pass through the model, from its input tensors to the sums for each reply."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context, Routing, forest_attention, segments_of, table_rows
from paddle_post.models.heads import SoftTargets
from paddle_post.objectives.base import HITS, SCORE, TEACHER_MEASURES, TokenScores, TokenTerms
from paddle_post.packing import MicroBatch
from paddle_post.parallel.all_to_all import ContextParallel

PackLoss = Callable[[MicroBatch, dict[str, Tensor]], Tensor]  # from the sums of each token term, by reply
# A teacher's targets for a pack, valid within the context: logits for this rank's edges, or top tokens for all edges.
PackTargets = Callable[[MicroBatch], AbstractContextManager[SoftTargets]]


class LocalPart(NamedTuple):
    """What one context rank has of a pack."""

    tokens: slice
    predictors: slice
    edges: slice

    @classmethod
    def of(cls, micro_batch: MicroBatch, ranks: ContextParallel) -> "LocalPart":
        tokens, edges = ranks.share(len(micro_batch.forest.tokens)), micro_batch.edges
        predictors = slice(*edges.predictors.searchsorted([tokens.start, tokens.stop]))
        return cls(tokens, predictors, slice(*edges.parents.searchsorted([predictors.start, predictors.stop])))


@dataclass(frozen=True)
class WeightedScores:
    """A `PackLoss` whose gradient is known before the pass, which spares the head from computing its logits twice."""

    weights: np.ndarray  # of each of the batch's replies

    def __call__(self, pack: MicroBatch, sums: dict[str, Tensor]) -> Tensor:
        return (sums[SCORE] * ops.to_device(self.weights[pack.replies])).sum()

    def of_edges(self, pack: MicroBatch) -> np.ndarray:
        edges = pack.edges
        return np.bincount(edges.uses, self.weights[pack.replies][edges.replies], len(edges.targets)).astype(np.float32)


class PackPass:
    def __init__(
        self,
        config: DecoderConfig,
        ranks: ContextParallel,
        micro_batch: MicroBatch,
        multiple: int,
        terms: TokenTerms,
        loss: PackLoss | None,
        router_gradients: Tensor | None,
        teacher: PackTargets | None = None,
    ) -> None:
        self.micro_batch, self._ranks, self._terms, self._loss = micro_batch, ranks, terms, loss
        self._teacher, self._multiple, forest, edges = teacher, multiple, micro_batch.forest, micro_batch.edges

        def on_device(values: np.ndarray, multiple: int = 1) -> Tensor:
            return ops.to_device(_padded(values, multiple))

        tokens, predictors, self._edges = LocalPart.of(micro_batch, ranks)
        self.tokens = ops.to_device(forest.tokens[tokens])
        outputs, routing = edges.predictors[predictors] - np.int32(tokens.start), None
        if config.spec.routed:
            routing = Routing(ops.to_device(forest.path_counts()[tokens], "float32"), router_gradients)
        self.context = Context(
            table_rows(config, forest.positions[tokens], forest.is_long[tokens]),
            segments_of(forest.parents()),
            ranks.attending(forest_attention(config, forest, edges.predictors)),
            outputs=on_device(outputs, multiple),
            output_rows=outputs,
            routing=routing,
            ranks=ranks if ranks.group else None,
        )
        self._parents = on_device(edges.parents[self._edges] - np.int32(predictors.start), multiple)
        self._targets = on_device(edges.targets[self._edges], multiple)
        self._uses, self._replies = on_device(edges.uses), on_device(edges.replies)
        self._dscores: Tensor | None = None
        if isinstance(loss, WeightedScores):
            self._dscores = on_device(loss.of_edges(micro_batch)[self._edges], multiple)
        self.sums: list[Tensor] = []  # of each term, once `finish` has run on this rank
        self.token_scores: Tensor | None = None

    def finish(self, head: nn.Layer, states: Tensor) -> Tensor:
        """Computes the loss from the predictors' final states. Without a loss function the result is 0."""
        scores, hits, measures = self._scores(head, ops.take_rows(states, self._parents))
        if not self.micro_batch.examples:
            return (scores.sum() * 0).reshape([1])
        tokens = TokenScores(
            self.micro_batch.examples,
            self._by_token(scores),
            hits if hits is None else self._by_token(hits),
            {name: self._by_token(values) for name, values in measures.items()},
        )
        sums = {name: self._by_reply(term(tokens)) for name, term in self._terms.items()}
        self.sums, self.token_scores = [values.detach() for values in sums.values()], tokens.scores.detach()
        return (self._loss(self.micro_batch, sums) if self._loss else scores.sum() * 0).astype("float32").reshape([1])

    def _scores(self, head: nn.Layer, states: Tensor) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
        if self._teacher is None:
            scores, hits = head(states, self._targets, HITS in self._terms, self._dscores)
            return scores, hits, {}
        with self._teacher(self.micro_batch) as targets:
            if isinstance(top := targets.teacher, ops.TopK):
                targets = targets._replace(teacher=ops.TopK(*(_padded(x[self._edges], self._multiple) for x in top)))
            scores, *measures = head(states, targets, False, self._dscores)
        return scores, None, dict(zip(TEACHER_MEASURES, measures, strict=True))

    def _by_token(self, of_edges: Tensor) -> Tensor:
        """Returns float64, so that the order in which a reply's tokens are summed does not matter."""
        whole = self._ranks.joined(of_edges, self._edges, len(self.micro_batch.edges.targets))
        return ops.take_rows(whole.astype("float64"), self._uses)

    def _by_reply(self, values: Tensor) -> Tensor:
        return paddle.index_add(paddle.zeros([len(self.micro_batch.replies)], "float64"), self._replies, 0, values)


class StatesPass(PackPass):
    """Stops before the head, and keeps the final state of each of this rank's edges."""

    states: Tensor | None = None  # only a pipeline's last stage has them

    def finish(self, head: nn.Layer, states: Tensor) -> Tensor:
        self.states = ops.take_rows(states, self._parents)
        return paddle.zeros([1], "float32")


def _padded(values: np.ndarray, multiple: int) -> np.ndarray:
    """An empty pack has one idle edge, so that it runs the same ops and collectives as any other."""
    rows = -len(values) % multiple if len(values) else multiple
    return np.pad(values, [(0, rows), *[(0, 0)] * (values.ndim - 1)])

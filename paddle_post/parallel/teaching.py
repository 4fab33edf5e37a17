"""A teacher that runs beside its student, on the same ranks and the same forests."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np

from paddle_post import ops
from paddle_post.data.example import scored_count
from paddle_post.models.heads import SoftTargets
from paddle_post.packing import Batch, MicroBatch
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.pack_pass import PackTargets


class HeldTeacher:
    """Only its final states and its head reach the student's head, which computes both models' logits in blocks."""

    def __init__(self, engine: Engine, beta: float, vocabulary: int) -> None:
        self._engine, self._beta, self._vocabulary = engine, beta, vocabulary

    def targets(self, batch: Batch) -> PackTargets:
        """A pipeline runs all the batch's packs now. Otherwise each pack runs when the student's head needs it."""
        engine = self._engine
        ahead = engine.micro_batches(batch) if engine.layout.pipeline > 1 else []
        states = dict(zip(map(id, ahead), engine.final_states(ahead), strict=False)) if ahead else {}

        @contextmanager
        def of_pack(micro_batch: MicroBatch) -> Iterator[SoftTargets]:
            head = engine.chunks[-1].head
            (hidden,) = [states.pop(id(micro_batch))] if ahead else engine.final_states([micro_batch])
            with engine.parameters.holding(head):
                yield SoftTargets(head.lazy_logits(hidden), self._beta, self._vocabulary)

        return of_pack

    def top_k(self, batch: Batch, k: int) -> list[ops.TopK]:
        """Returns to every rank the likeliest tokens in place of each scored token, with one entry for each reply."""
        engine, targets_of = self._engine, self.targets(batch)
        counts = np.array([scored_count(reply) for example in batch.examples() for reply in example.replies])
        places, parts = np.split(np.arange(counts.sum()), counts.cumsum()[:-1]), []
        for micro_batch in engine.micro_batches(batch) if engine.chunks[-1].is_last else ():
            with targets_of(micro_batch) as targets:
                top = engine.chunks[-1].head.top_k(targets, k)
            if micro_batch.examples and engine.groups.tensor_rank == 0:
                uses, edges = micro_batch.edges.uses, engine.local_edges(micro_batch)
                is_local = (uses >= edges.start) & (uses < edges.stop)
                tokens = np.concatenate([places[reply] for reply in micro_batch.replies])
                parts.append((tokens[is_local], *(x[uses[is_local] - edges.start] for x in top)))
        tokens, ids, logps = map(np.concatenate, zip(*chain(*engine.ranks.gather(parts)), strict=True))
        order = np.argsort(tokens)
        return [ops.TopK(ids[order[of_reply]], logps[order[of_reply]]) for of_reply in places]

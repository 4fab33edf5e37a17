"""Run many token sequences as one prefix tree, a pack at a time, so that no shared token is computed twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import RunError
from paddle_post.data import TokenPath
from paddle_post.data.example import common_length
from paddle_post.inference.requests import Continuation, Likelihood
from paddle_post.models.context import Context, forest_attention, segments_of, table_rows
from paddle_post.packing.forest import Edges, Forest, marked_long
from paddle_post.packing.trie import Ints
from paddle_post.parallel.decoding import Decoding

NOT_FINITE = "The model's logits are not finite. Try --dtype float32, or an earlier checkpoint."


@dataclass(frozen=True)
class Prefilled:
    nodes: dict[int, Ints]  # for each of a pack's sequences, by number, the row of each token in the tensors below
    states: Tensor  # the final hidden states
    kept: dict[int, Sequence[Tensor]]  # by layer of this rank: a row for each token, or a state for each of `ends`
    ends: Ints


class Prefiller:
    """Sorted sequences walk their tree depth first, so all that a pack needs of earlier ones is the last path."""

    def __init__(self, model: Decoding, pack_tokens: int) -> None:
        self.model, self.decoder, self.pack_tokens = model, model.chunks[-1], pack_tokens
        self.computed_tokens = 0
        self._last: tuple[Ints, Ints, Prefilled] | None = None  # that path's ids and rows
        # States are kept only where a sequence ends, so a recurrent model computes a shared prefix once per pack.
        self._carries = not any(layer.mixer.cache(1).is_state for layer in model.config.spec.layers)

    def marked(self, ids: Ints) -> Ints:
        return marked_long(ids, len(ids), self.decoder.config.spec.long_from)

    def packs(self, sequences: Sequence[Ints], keeps_states: bool = True) -> Iterator[Prefilled]:
        """Computes `marked` sequences. Only a pack with `keeps_states` can be decoded from."""
        members: dict[int, Ints] = {}
        previous, load = np.zeros(0, np.int32), 0
        for number in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">i4").tobytes()):
            ids = sequences[number]
            shared = common_length(previous, ids)
            # A carried path still goes through attention, so a long one is spread over more new tokens.
            if shared < len(ids) and load >= max(self.pack_tokens, 2 * shared):
                yield self._run(members, keeps_states)
                members, load = {}, 0
            members[number], previous, load = ids, ids, load + len(ids) - shared
        if members:
            yield self._run(members, keeps_states)

    def likelihoods(self, requests: Sequence[Continuation]) -> Iterator[dict[int, Likelihood]]:
        """Yields the likelihoods of each pack's requests, by number."""
        for pack in self.packs([self.marked(request.ids[:-1]) for request in requests], keeps_states=False):
            members = (requests[number] for number in pack.nodes)
            paths = [(TokenPath(ids, np.arange(len(ids)) >= len(ids) - scored),) for ids, scored in members]
            edges = Edges.of(paths, list(pack.nodes.values()))
            states = paddle.gather(pack.states, ops.to_device(edges.predictors[edges.parents])).astype("float32")
            logps, hits = (x.numpy()[edges.uses] for x in self.decoder.head(states, ops.to_device(edges.targets), True))
            sums, misses = np.bincount(edges.replies, logps), np.bincount(edges.replies, 1 - hits)
            if not np.isfinite(sums).all():
                raise RunError(NOT_FINITE)
            yield dict(zip(pack.nodes, map(Likelihood, sums.tolist(), (misses == 0).tolist()), strict=True))

    @paddle.no_grad()
    def _run(self, members: dict[int, Ints], keeps_states: bool) -> Prefilled:
        sequences, carried, config = list(members.values()), 0, self.decoder.config
        past: dict[int, Sequence[Tensor]] = {}
        forest = Forest.of(sequences)
        if self._last:
            last_ids, last_nodes, last = self._last
            if carried := min(common_length(last_ids, sequences[0]), forest.real_tokens - 1):
                carried_rows = ops.to_device(last_nodes[:carried])
                past = {layer: [paddle.gather(x, carried_rows) for x in kept] for layer, kept in last.kept.items()}
        ends = np.unique([nodes[-1] for nodes in forest.nodes[: None if keeps_states else 1]])
        kept: dict[int, Sequence[Tensor]] = {}
        positions = table_rows(config, forest.positions[carried:], forest.is_long[carried:])
        attend = forest_attention(config, forest)
        context = Context(positions, segments_of(forest.parents(), ends), attend, past=past, kept=kept)
        states = self.model.forward(ops.to_device(forest.tokens[carried:]), context)
        if carried:
            states = paddle.concat([paddle.gather(last.states, carried_rows), states])
        pack = Prefilled(dict(zip(members, forest.nodes, strict=True)), states, kept, ends)
        self._last = (sequences[-1], forest.nodes[-1], pack) if self._carries else None
        self.computed_tokens += forest.real_tokens - carried
        return pack

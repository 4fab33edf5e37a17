"""Run many token sequences as one prefix tree, a pack at a time, so that no shared token is computed twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.errors import RunError
from paddle_post.data import TokenPath
from paddle_post.data.example import common_length
from paddle_post.inference.carried_states import CarriedStates
from paddle_post.inference.requests import Continuation, Likelihood
from paddle_post.models.context import Context, forest_attention, segments_of, table_rows
from paddle_post.ops.mask import places_among
from paddle_post.ops.tensors import without_gradients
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
        self._carried = CarriedStates()  # and its states
        self._recurrent = {i for i, layer in enumerate(model.config.spec.layers) if layer.mixer.cache(1).is_state}

    def marked(self, ids: Ints) -> Ints:
        return marked_long(ids, len(ids), self.decoder.config.spec.long_from)

    def packs(
        self, sequences: Sequence[Ints], keeps_states: bool = True, read: Sequence[int] | None = None
    ) -> Iterator[Prefilled]:
        """Computes `marked` sequences. Only a pack with `keeps_states` can be decoded from.

        `read` says of how many of each sequence's last tokens the final states are needed. The others' are arbitrary.
        """
        read = read or [len(ids) for ids in sequences]
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">i4").tobytes())
        # For each sequence after the first, the depth at which it leaves the one before it.
        forks = np.array([common_length(sequences[a], sequences[b]) for a, b in pairwise(order)], np.int32)
        members: dict[int, Ints] = {}
        load = 0
        for place, number in enumerate(order):
            ids, shared = sequences[number], int(forks[place - 1]) if place else 0
            # A carried path still goes through attention, so a long one is spread over more new tokens.
            if shared < len(ids) and load >= max(self.pack_tokens, 2 * shared):
                yield self._run(members, read, keeps_states, np.minimum.accumulate(forks[place - 1 :]))
                members, load = {}, 0
            members[number], load = ids, load + len(ids) - shared
        if members:  # a later call may well start with what all of these start with
            yield self._run(members, read, keeps_states, np.sort(forks)[:1])

    def likelihoods(self, requests: Sequence[Continuation]) -> Iterator[dict[int, Likelihood]]:
        """Yields the likelihoods of each pack's requests, by number."""
        sequences = [self.marked(request.ids[:-1]) for request in requests]
        for pack in self.packs(sequences, keeps_states=False, read=[scored for _, scored in requests]):
            members = (requests[number] for number in pack.nodes)
            paths = [(TokenPath(ids, np.arange(len(ids)) >= len(ids) - scored),) for ids, scored in members]
            edges = Edges.of(paths, list(pack.nodes.values()))
            states = paddle.gather(pack.states, ops.to_device(edges.predictors[edges.parents])).astype("float32")
            logps, hits = (x.numpy()[edges.uses] for x in self.decoder.head(states, ops.to_device(edges.targets), True))
            sums, misses = np.bincount(edges.replies, logps), np.bincount(edges.replies, 1 - hits)
            if not np.isfinite(sums).all():
                raise RunError(NOT_FINITE)
            yield dict(zip(pack.nodes, map(Likelihood, sums.tolist(), (misses == 0).tolist()), strict=True))

    @without_gradients
    def _run(self, members: dict[int, Ints], read: Sequence[int], keeps_states: bool, later_forks: Ints) -> Prefilled:
        """`later_forks` are the depths at which the sequences of later packs leave the last of `members`."""
        sequences, config = list(members.values()), self.decoder.config
        forest = Forest.of(sequences)
        parents, ends = forest.parents(), np.unique([nodes[-1] for nodes in forest.nodes])
        carried = min(common_length(self._last[0], sequences[0]), forest.real_tokens - 1) if self._last else 0
        segments, outputs = segments_of(parents), None
        if config.spec.sources:  # the layers that reuse keys compute only the tokens that are read
            outputs = np.unique(
                np.concatenate([nodes[-read[n] :] for n, nodes in zip(members, forest.nodes, strict=True)])
            )
            carried = min(carried, int(outputs[0]))
        if self._recurrent:
            carried = self._carried.longest_start(parents, min(carried, ends[0]))
            depths = np.union1d(later_forks[later_forks > 0], [len(sequences[-1])])
            stops = forest.nodes[-1][depths - 1]
            ends = np.union1d(ends[: None if keeps_states else 0], stops[stops >= carried]).astype(np.int32)
            segments = segments_of(self._carried.parents_after(parents, carried), ends - np.int32(carried))

        past: dict[int, Sequence[Tensor]] = {}
        if self._last and carried:
            _, last_nodes, last = self._last
            carried_rows, past = ops.to_device(last_nodes[:carried]), dict(self._carried.by_layer)
            for layer in last.kept.keys() - self._recurrent:
                past[layer] = [paddle.gather(x, carried_rows) for x in last.kept[layer]]
        kept: dict[int, Sequence[Tensor]] = {}
        positions = table_rows(config, forest.positions[carried:], forest.is_long[carried:])
        context = Context(positions, segments, forest_attention(config, forest, outputs), past=past, kept=kept)
        if outputs is not None:
            rows = outputs - np.int32(carried)
            context = replace(context, outputs=ops.to_device(rows), output_rows=rows)
        states = self.model.forward(ops.to_device(forest.tokens[carried:]), context)
        if outputs is not None:
            states = paddle.gather(states, ops.to_device(places_among(outputs, len(forest.tokens))))
        elif carried:
            states = paddle.concat([paddle.gather(last.states, carried_rows), states])

        pack = Prefilled(dict(zip(members, forest.nodes, strict=True)), states, kept, ends)
        self._last = (sequences[-1], forest.nodes[-1], pack)
        if self._recurrent:
            of_states = {layer: kept[layer] for layer in sorted(kept.keys() & self._recurrent)}
            self._carried = self._carried.next(carried, stops, depths, ends, of_states)
        self.computed_tokens += forest.real_tokens - carried
        return pack

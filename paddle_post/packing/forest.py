"""The model's input: a forest in which each shared token appears once, and the edges that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paddle_post.data.example import Reply
from paddle_post.packing.trie import Ints, build_trie

SQUARE_TOKENS = 1024  # the largest forest whose mask and attention weights are ever built as square matrices
GPU_MULTIPLE = 256  # GPU sizes are rounded up to this, since fewer distinct shapes fragment memory less
_LONG = np.int32(1 << 30)


def marked_long(ids: Ints, length: int, long_from: int | None) -> Ints:
    """Mark the ids of a sequence that uses RoPE's long factors, so that it shares no token with a short one."""
    return ids | _LONG if long_from and length >= long_from else ids


@dataclass(frozen=True)
class Forest:
    """Token `i` sees token `j` when `j <= i < start_rows[j]`: exactly itself and its ancestors."""

    tokens: Ints
    positions: Ints
    start_rows: Ints
    nodes: list[Ints]  # for each sequence, where its tokens are
    real_tokens: int  # without padding
    is_long: NDArray[np.bool_]

    @classmethod
    def of(cls, sequences: Sequence[Ints], length: int = 1, multiple: int = 1, fork_cost: float = 0) -> "Forest":
        """Build a forest that is padded to at least `length` tokens, and to a multiple of `multiple`.

        Padding is computed anyway. So its place goes to repeating tokens, where sharing them would save less than the
        `fork_cost` of a state.
        """
        trie = build_trie(sequences)
        size = -(-max(trie.size, length) // multiple) * multiple
        if fork_cost > 1 and size > trie.size:
            trie = build_trie(sequences, fork_cost, size - trie.size)
        tokens, positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        start_rows = np.arange(1, size + 1, dtype=np.int32)  # padding sees only itself
        for sequence, nodes in zip(sequences, trie.nodes, strict=True):
            tokens[nodes], positions[nodes] = sequence, np.arange(len(nodes))
            start_rows[nodes] = np.maximum(start_rows[nodes], nodes[-1] + 1)
        return cls(tokens & ~_LONG, positions, start_rows, trie.nodes, trie.size, tokens >= _LONG)

    def parents(self) -> Ints:
        """The index of each token's parent, or -1 for a root. The padding is one path, which costs a scan least."""
        parents = np.full(len(self.tokens), -1, np.int32)
        parents[self.real_tokens + 1 :] = np.arange(self.real_tokens, len(parents) - 1)
        for nodes in self.nodes:
            parents[nodes[1:]] = nodes[:-1]
        return parents

    def path_counts(self) -> np.ndarray:
        """Count the sequences that pass through each token."""
        return np.bincount(np.concatenate([np.zeros(0, np.int32), *self.nodes]), minlength=len(self.tokens))

    def attended_pairs(self, window: int | None = None, queries: Ints | None = None) -> int:
        """Count the pairs of a query and a key that it attends to. By default every real token has a query."""
        return int(
            (self.positions[slice(self.real_tokens) if queries is None else queries] + 1)
            .clip(1, window)
            .sum(dtype=np.int64)
        )


@dataclass(frozen=True)
class Edges:
    """The labels, as edges from a token to the id that it predicts. An edge that replies share appears once."""

    predictors: Ints  # the tokens whose final states are read
    parents: Ints  # each edge's index in `predictors`
    targets: Ints
    uses: Ints  # the edge of each scored token, reply by reply
    replies: Ints  # the reply of each scored token

    @classmethod
    def of(cls, replies: Sequence[Reply], nodes: Sequence[Ints]) -> "Edges":
        """Build the edges. `nodes` comes from the forest, and has an entry for each path of each reply, in order."""
        paths = [(number, path) for number, reply in enumerate(replies) for path in reply]
        pairs, owners = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for (number, path), path_nodes in zip(paths, nodes, strict=True):
            scored = np.flatnonzero(path.scored)
            pairs.append(path_nodes[scored - 1].astype(np.int64) << 32 | path.input_ids[scored])
            owners.append(np.full(len(scored), number))
        edges, uses = np.unique(np.concatenate(pairs), return_inverse=True)
        predictors, parents = np.unique(edges >> 32, return_inverse=True)
        columns = (predictors, parents, edges & 0xFFFFFFFF, uses, np.concatenate(owners))
        return cls(*(column.astype(np.int32) for column in columns))

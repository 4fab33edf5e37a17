"""A pack as the model reads it: a forest whose shared tokens stand once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_post.data.example import Example
from paddle_post.packing.trie import Ints, build_trie, computed_ids


@dataclass(frozen=True)
class Forest:
    """Token `i` sees token `j` when `j <= i < start_rows[j]`: exactly itself and its ancestors.

    Labels are edges: the hidden state at `parents[e]` predicts `targets[e]`, and that log-prob counts towards
    reply `edge_replies[e]`. Replies are numbered through the examples in order.
    """

    tokens: Ints
    positions: Ints
    start_rows: Ints
    parents: Ints
    targets: Ints
    edge_replies: Ints
    reply_count: int
    real_tokens: int  # without padding


def build_forest(examples: Sequence[Example], length: int = 1, multiple: int = 1) -> Forest:
    """Pad to at least `length` tokens and to a `multiple`. With no examples it is padding that scores nothing."""
    replies = [reply for example in examples for reply in example.replies]
    paths = [(number, path) for number, reply in enumerate(replies) for path in reply]
    sequences = [computed_ids(path) for _, path in paths]
    trie = build_trie(sequences)

    size = -(-max(trie.size, length) // multiple) * multiple
    tokens, positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
    start_rows = np.arange(1, size + 1, dtype=np.int32)  # padding sees only itself
    none = np.zeros(0, np.int32)
    parents, targets, edge_replies = [none], [none], [none]
    for (number, path), sequence, nodes in zip(paths, sequences, trie.nodes, strict=True):
        tokens[nodes] = sequence
        positions[nodes] = np.arange(len(nodes))
        start_rows[nodes] = np.maximum(start_rows[nodes], nodes[-1] + 1)
        scored = np.flatnonzero(path.scored)
        parents.append(nodes[scored - 1])
        targets.append(path.input_ids[scored])
        edge_replies.append(np.full(len(scored), number, np.int32))
    return Forest(
        tokens=tokens,
        positions=positions,
        start_rows=start_rows,
        parents=np.concatenate(parents),
        targets=np.concatenate(targets),
        edge_replies=np.concatenate(edge_replies),
        reply_count=len(replies),
        real_tokens=trie.size,
    )

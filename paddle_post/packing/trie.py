"""Token sequences as one prefix tree, numbered in depth-first preorder."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from paddle_post.data.example import TokenPath, common_length

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Trie:
    size: int
    nodes: list[Ints]  # for each sequence, the node of each of its tokens
    # True where a sequence ends or branches off, so the same sequences run through all nodes between two marks.
    ends_run: NDArray[np.bool_]


def computed_ids(path: TokenPath) -> Ints:
    """Return the tokens that the model must read. The last scored token is only a target, and later ones are unused."""
    return path.input_ids[: path.scored.nonzero()[0][-1]]


def build_trie(sequences: Sequence[Ints], fork_cost: float = 0, spare_tokens: int = 0) -> Trie:
    """A fork that saves fewer than `fork_cost` tokens is left out, as long as `spare_tokens` pay for that."""
    # In sorted order a sequence shares most with the one before it, and its other tokens come next in preorder.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">i4").tobytes())
    previous_nodes = np.zeros(0, np.int32)
    pairs = list(pairwise([previous_nodes, *(sequences[index] for index in order)]))
    lengths = [common_length(*pair) for pair in pairs]
    if spare_tokens:
        forks = {place: length for place, length in enumerate(lengths) if length < len(pairs[place][0])}
        moved = _without_short_forks(forks, fork_cost, spare_tokens)
        lengths = [moved.get(place, length) for place, length in enumerate(lengths)]
    nodes = [previous_nodes] * len(sequences)
    marks = []
    size = 0
    for index, shared in zip(order, lengths, strict=True):
        fresh = np.arange(size, size + len(sequences[index]) - shared, dtype=np.int32)
        nodes[index] = np.concatenate([previous_nodes[:shared], fresh])
        marks.append(nodes[index][-1])
        if shared:
            marks.append(previous_nodes[shared - 1])
        size += len(fresh)
        previous_nodes = nodes[index]
    ends_run = np.zeros(size, np.bool_)
    ends_run[np.array(marks, np.int64)] = True
    return Trie(size, nodes, ends_run)


def _without_short_forks(forks: dict[int, int], fork_cost: float, spare_tokens: int) -> dict[int, int]:
    """`forks` has the depth at which each sequence leaves the one before it. Returns the depths that change.

    The sequences that leave a fork can instead leave at the fork above it, and each repeat the tokens in between.
    """
    moved: dict[int, int] = {}
    path: list[tuple[int, list[int]]] = [(0, [])]  # each fork above the last sequence's end, with those that leave it
    for place, depth in [*forks.items(), (-1, 0)]:
        while path[-1][0] > depth:
            deepest, leaving = path.pop()
            if path[-1][0] < depth:
                path.append((depth, []))
            above, leaving_above = path[-1]
            if (repeated := (deepest - above) * len(leaving)) < fork_cost and repeated <= spare_tokens:
                spare_tokens -= repeated
                moved |= dict.fromkeys(leaving, above)
                leaving_above += leaving
        if path[-1][0] < depth:
            path.append((depth, []))
        path[-1][1].append(place)
    return moved

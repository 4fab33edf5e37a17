"""A fork costs a model with state something, so a few shared tokens may not be worth one."""

import numpy as np
import pytest

from paddle_post.data import Example, TokenPath
from paddle_post.packing import Costs
from paddle_post.packing.forest import Forest
from paddle_post.packing.packer import Packer


def forks(forest):
    parents = forest.parents()[: forest.real_tokens]
    return np.count_nonzero(np.bincount(parents[parents >= 0], minlength=1) > 1)


@pytest.mark.parametrize("seed", range(40))
def test_padding_pays_for_short_forks_and_each_token_still_sees_its_ancestors(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(0, 2, rng.integers(1, 12), np.int32) for _ in range(rng.integers(1, 14))]
    multiple = int(rng.integers(1, 40))
    shared, forest = Forest.of(sequences, 1, multiple), Forest.of(sequences, 1, multiple, rng.uniform(1, 9))
    assert len(forest.tokens) == len(shared.tokens) and forks(forest) <= forks(shared)
    for sequence, nodes in zip(sequences, forest.nodes, strict=True):
        seen = [key for key in range(nodes[-1] + 1) if nodes[-1] < forest.start_rows[key]]
        assert seen == nodes.tolist() and forest.tokens[nodes].tolist() == sequence.tolist()


@pytest.mark.parametrize(
    ("paths", "length", "tokens"), [(2, 99, 2 * 13), (3, 99, 3 * 13), (4, 99, 3 + 4 * 10), (3, 38, 3 + 3 * 10)]
)
def test_three_tokens_are_shared_where_that_saves_more_than_a_fork_or_no_padding_is_left(paths, length, tokens):
    sequences = [np.int32([7, 7, 7, *[path] * 10]) for path in range(paths)]
    assert Forest.of(sequences, length, fork_cost=8).real_tokens == tokens


@pytest.mark.parametrize(("shared", "joins"), [(2, False), (12, True)])
def test_an_example_joins_a_pack_for_the_tokens_that_they_share_only_if_those_pay_for_the_fork(shared, joins):
    def example(ids):
        return Example(1, ((TokenPath(np.int32([*ids, 0]), np.arange(len(ids) + 1) == len(ids)),),))

    examples = [example([1] * 40), example([2] * 40), example([1] * shared + [3] * (20 - shared))]
    for costs, expected in ((Costs(), True), (Costs(fork=8), joins)):
        packer = Packer(examples, costs)
        packer.fill_evenly(60, 2)
        assert ([0, 2] in packer.members) == expected
    assert packer.loads[1].sum() == 100 + joins * (8 - shared)

"""Windows by depth, narrow values, sinks and the soft cap, against attention along each token's own path."""

from functools import partial

import numpy as np
import paddle
import pytest
import torch

from paddle_post import ops
from paddle_post.data.example import Example, TokenPath
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import AttentionOptions, forest_attention
from paddle_post.models.spec import Work
from paddle_post.packing.forest import Forest
from paddle_post.packing.packer import Packer
from paddle_post.training.start.job import costs_of
from paddle_post.weights.loading.find import read_config
from tests.forests import forest_of
from tests.models.families import folder_of


def random_forest(rng, sequences, longest):
    """Each sequence branches off an earlier one, at any depth. There is padding too."""
    paths = [np.zeros(0, np.int32)]
    for _ in range(sequences):
        parent = paths[rng.integers(len(paths))]
        fresh = rng.integers(1000, size=rng.integers(1, longest), dtype=np.int32)
        paths.append(np.concatenate([parent[: rng.integers(len(parent) + 1)], fresh]))
    return Forest.of(paths[1:], multiple=7)


def along_paths(forest, window, q, k, v, sinks=None, soft_cap=None):
    """In torch, with a mask that is built from the sequences and not from the start rows."""
    sees = np.eye(len(forest.tokens), dtype=bool)
    for nodes in forest.nodes:
        for depth, node in enumerate(nodes):
            sees[node, nodes[max(depth + 1 - (window or depth + 1), 0) : depth]] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5
    weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).exp() * torch.tensor(sees)
    totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hij,jhd->ihd", weights / totals, v)


def assert_same(op, formula, arrays, rng):
    ours = [paddle.to_tensor(array, "float32", stop_gradient=False) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    actual, expected = op(*ours), formula(*theirs)
    upstream = rng.standard_normal(expected.shape)
    actual.backward(paddle.to_tensor(upstream, "float32"))
    expected.backward(torch.tensor(upstream))
    for one, other in [(actual, expected.detach()), *((x.grad, y.grad) for x, y in zip(ours, theirs, strict=True))]:
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=3e-5, equal_nan=False)


@pytest.mark.parametrize("window", [None, 1, 2, 31, 32, 33, 100])
@pytest.mark.parametrize(("sequences", "longest", "widths"), [(40, 12, (8, 8)), (6, 150, (48, 22)), (1, 90, (6, 40))])
def test_a_window_counts_depth(window, sequences, longest, widths):
    rng = np.random.default_rng([sequences, window or 0])
    forest = random_forest(rng, sequences, longest)
    mask, tokens = ops.ForestMask(forest.start_rows, window), len(forest.tokens)
    arrays = [rng.standard_normal((tokens, *shape)) for shape in ((4, widths[0]), (2, widths[0]), (2, widths[1]))]
    assert (mask.depths == forest.positions).all()
    for form, tiled in ((mask, True), (mask, False), (mask.square, False)):
        assert_same(partial(ops.attention, mask=form, tiled=tiled), partial(along_paths, forest, window), arrays, rng)


@pytest.mark.parametrize("sequences", [3, 14])  # the larger forest goes a block of queries at a time
def test_sinks_and_the_soft_cap(sequences):
    rng = np.random.default_rng(1)
    forest = random_forest(rng, sequences, 200)
    mask, tokens = ops.ForestMask(forest.start_rows, 50), len(forest.tokens)
    assert (tokens > 1024) == (sequences == 14)
    arrays = [*(rng.standard_normal((tokens, heads, 8)) for heads in (2, 1, 1)), np.array([-1.0, 2.0])]
    assert_same(
        lambda q, k, v, sinks: ops.attention(q, k, v, mask, True, sinks=sinks, soft_cap=1.5),
        partial(along_paths, forest, 50, soft_cap=1.5),
        arrays,
        rng,
    )


def replies_to_one_prompt(prompt, replies, length):
    scored = np.arange(prompt + length) >= prompt
    ids = (np.int32([1] * prompt + [2 + reply] * length) for reply in range(replies))
    return Example(1, tuple((TokenPath(path, scored),) for path in ids))


def test_a_window_copies_no_token(tiny, monkeypatch):
    forest, sizes, op = forest_of([replies_to_one_prompt(100, 16, 5)]), [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda q, k, *rest: sizes.append((len(q), len(k))) or op(q, k, *rest))
    spec = read_config(folder_of("mistral", tiny))[1]
    x = paddle.ones([len(forest.tokens), 2, 8])
    forest_attention(DecoderConfig(spec=spec, max_positions=256), forest)(AttentionOptions(20), x, x, x)
    assert spec.attention.window == 20 and sizes == [(100 + 16 * 4,) * 2]


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_the_packer_counts_only_the_keys_within_a_window(tiny, family):
    spec, example = read_config(folder_of(family, tiny))[1], replies_to_one_prompt(15, 4, 200)
    forest = forest_of([example])
    masks = (ops.ForestMask(forest.start_rows, window) for window in (None, 20))
    attended, within_window = (int((mask.square == 0).sum()) for mask in masks)
    work = Work(0, forest.real_tokens, 800, 800, attended, within_window)
    in_tokens = spec.training_flops(work, False) / spec.training_flops(Work(tokens=1), False)
    assert Packer([example], costs_of(spec)).works == [pytest.approx(in_tokens)]

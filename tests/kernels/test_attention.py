"""Forest attention in Triton: the blocks that it skips, the edges of windows, large offsets, and Paddle's side."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from paddle_post import ops
from paddle_post.kernels import attention, attention_backward, norm
from paddle_post.kernels.attention_blocks import BlockMask
from paddle_post.kernels.cases.attention import ForestAttention, random_forest
from paddle_post.ops import parity, reference
from paddle_post.ops.gpu import triton_device
from tests.gpu.stand_ins import Gpu
from tools.kernels.benches.attention import Pack
from tools.kernels.torch_device import interpreter


def true_blocks(start_rows, depths, window, queries, keys):
    query, tokens = np.arange(len(depths))[:, None], len(depths)
    sees = (query >= query.T) & (query < start_rows) & (depths[:, None] - depths < (window or np.inf))
    padded = np.pad(sees, ((0, -tokens % queries), (0, -tokens % keys)))
    blocks = padded.reshape(len(padded) // queries, queries, -1, keys)
    return blocks.any((1, 3)), blocks.all((1, 3))


def test_no_block_is_wrongly_skipped_or_left_unmasked():
    rng = np.random.default_rng(0)
    for _ in range(300):
        start_rows, depths = random_forest(rng, rng.integers(1, 300), rng.integers(1, 30))
        window, sizes = rng.choice([None, *rng.integers(1, 100, 3)]), rng.choice([4, 8, 32], 2)
        visited, unmasked = BlockMask(start_rows, depths, window, np.asarray).blocks(*sizes)
        some, every = true_blocks(start_rows, depths, window, *sizes)
        assert (visited >= some).all() and (unmasked == every).all()
        assert window or (visited == some).all()


def test_a_window_skips_the_blocks_that_it_empties():
    start_rows, depths = Pack(1, 1, 8, 8, None, prompts=2, prompt_tokens=1500, replies=8, reply_tokens=90).forest()
    whole, windowed = (BlockMask(start_rows, depths, window, np.asarray).blocks(64, 64)[0] for window in (None, 200))
    assert windowed.sum() <= 1.02 * true_blocks(start_rows, depths, 200, 64, 64)[0].sum() < 0.4 * whole.sum()


@pytest.mark.parametrize("window", [1, 127, 128, 129, 256])
def test_windows_that_end_at_the_edge_of_a_tile(window):
    case = ForestAttention(tokens=390, heads=1, kv_heads=1, dim=16, window=window, branches=2, sinks=True, seed=4)
    assert case.forest()[1].max() > 256
    assert max(replace(case, dtype="float16").errors(interpreter()).values()) < 2e-3


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (192, 128), (256, 256)])
def test_the_tiles_of_smaller_cards(dim, value_dim):
    case = ForestAttention(tokens=100, heads=1, kv_heads=1, dim=dim, value_dim=value_dim, window=70, branches=2)
    assert max(case.errors(interpreter((8, 9))).values()) < case.tolerance()


@pytest.mark.parametrize("failed", [set(), {"attention"}])
def test_paddle_gets_every_gradient_from_the_kernel_or_else_from_the_reference(failed):
    rng = np.random.default_rng(0)
    mask = ops.ForestMask(random_forest(rng, 90, 4)[0], 11)
    inputs = [parity.random_tensor(rng, *shape) for shape in ((90, 2, 24), (90, 1, 24), (90, 1, 8), (2,))]
    inputs[1].stop_gradient = True  # as in the first layer, when only other projections have adapters
    with Gpu().installed() as device:
        triton_device.failed.update(failed)
        error = parity.worst_error(
            lambda q, k, v, sinks: ops.attention(q, k, v, mask, True, sinks=sinks, soft_cap=2.0),
            lambda q, k, v, sinks: reference.attention(q, k, v, mask, sinks, 2.0),
            inputs,
        )
    assert error < 1e-5 and device.calls["attention_backward"] == (not failed)


def test_attention_offsets_pass_two_to_the_31():
    """Only the last program runs, so the arrays stay untouched but for a few pages."""
    device, tokens, heads, dim = interpreter(), 128 * 129, 1024, 128
    device.programs = 1
    # The last block has the least work, so its program is the last. Its tokens see only themselves.
    start_rows = np.concatenate([np.full(tokens - 128, tokens - 128), np.arange(tokens - 128, tokens) + 1])
    depths = np.concatenate([np.arange(tokens - 128), np.zeros(128, int)])
    options = BlockMask(start_rows, depths, None, device.upload), None, None
    q, k, v, dout = (torch.empty(tokens, heads, dim, dtype=torch.bfloat16) for _ in range(4))
    torch.manual_seed(0)
    for x in (q, k, v, dout):
        x[-128:, -1] = torch.randn(128, dim)
    results = attention.forward(device, q, k, v, *options)
    assert (tokens - 128) * heads * dim >= 2**31 and torch.equal(results[0][-64:, -1], v[-64:, -1])
    dq, _, _ = attention_backward.backward(device, (q, k, v), results, dout, *options)
    assert dq[-1, -1].abs().max() < 1e-3, "a token that sees one key has no gradient for its query"


def test_norm_offsets_pass_two_to_the_31():
    device, x, weight = interpreter(), torch.empty((1 << 24) + 32, 128, dtype=torch.bfloat16), torch.ones(128)
    device.programs, x[-32:] = 1, 3
    _, y = norm.forward(device, x, None, weight, 0, 1, "bfloat16")
    dx, _, _ = norm.backward(device, x, weight, y, x, 0, 1, wants_x=True, wants_weight=False)
    assert (y[-32:] == 2).all() and (dx[-32:] == 3).all()

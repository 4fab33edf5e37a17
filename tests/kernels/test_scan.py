"""The kernels of mixers with state beyond their cases: any order of tokens, repeated keys, and offsets past 2^31."""

import numpy as np
import pytest
import torch

from paddle_post.kernels import convolution, gated_norm, scan, scan_backward, scan_step
from paddle_post.kernels.scan import ScanInputs
from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
from paddle_post.kernels.scan_tiles import ScanSizes
from tests.ops.test_recurrence import FORESTS, forest, plain_conv, plain_scan
from tools.kernels.torch_device import interpreter

DELTA = ScanHeads(1, 1, 16, 16, is_delta=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def segments_of(parents, device):
    return ForestSegments(parents, np.zeros(0, np.int32), device.upload)


def assert_like_autograd(actual, plain, inputs, dy, limit):
    wide = [x.double().requires_grad_() for x in inputs]
    y = plain(*wide)[0]
    for ours, expected in zip(actual, (y.detach(), *torch.autograd.grad(y, wide, dy.double())), strict=True):
        assert (ours - expected).norm() < limit * expected.norm()


def check_delta_rule(parents, qkv, log_decay, rate, limit):
    device, dy = interpreter(), torch.randn(len(qkv), 16).to(qkv.dtype)
    segments = segments_of(parents, device)
    arguments = (device, ScanInputs(qkv, log_decay, rate, None), DELTA, segments, None)
    actual = (scan.forward(*arguments)[0], *scan_backward.backward(*arguments, dy)[:3])
    assert_like_autograd(
        actual, lambda *x: plain_scan(segments, DELTA, *x, None, None), (qkv, log_decay, rate), dy, limit
    )


def test_a_forest_need_not_be_in_depth_first_order():
    parents = forest((-1, 4), (-1, 2), (1, 2), (4, 1), (3, 3), (1, 1))
    check_delta_rule(parents, torch.randn(13, 48), -torch.rand(13, 1), torch.rand(13, 1), 1e-5)


def test_a_token_that_repeats_without_decay_keeps_its_precision_in_bfloat16():
    """All keys overlap, which is the hardest system for a chunk's inverse."""
    qkv = torch.randn(1, 48) + torch.randn(130, 48) * torch.tensor([0.05, 0.05, 1]).repeat_interleave(16)
    check_delta_rule(forest((-1, 130)), qkv.bfloat16(), torch.full((130, 1), -1e-4), torch.full((130, 1), 0.99), 3e-2)


@pytest.mark.parametrize("name", ["one token", "within reach", "random 0"])
def test_a_convolutions_gradient_reaches_true_ancestors(name):
    device, tokens = interpreter(), len(FORESTS[name])
    segments, (x, dy), weight = segments_of(FORESTS[name], device), torch.randn(2, tokens, 5), torch.randn(5, 1, 4)
    arguments = (device, x, convolution.Filter(weight, None, True), segments, None)
    actual = (convolution.forward(*arguments)[0], *convolution.backward(*arguments, dy, trains=True)[:2])
    assert_like_autograd(actual, lambda *x: plain_conv(segments, True, *x, None, None), (x, weight), dy, 1e-5)


def huge(rows, last):
    """An array that ends with `last`. Its other pages are never touched."""
    whole = torch.empty(rows, *last.shape[1:], dtype=last.dtype)
    whole[-len(last) :] = last
    return whole


def test_a_state_past_two_to_the_31_numbers():
    inputs, state = ScanInputs(torch.randn(1, 48), -torch.rand(1, 1), torch.rand(1, 1), None), torch.randn(1, 1, 16, 16)

    def stepped(slots):
        pool, slot = huge(slots, state), torch.tensor([slots - 1]).int()
        return scan_step.step(interpreter(), inputs, DELTA, pool, slot, slot), pool[-1]

    torch.testing.assert_close(stepped(2**31 // 256 + 1), stepped(1), rtol=0, atol=0)


def test_tokens_past_two_to_the_31_numbers():
    """A sequence of 16 tokens ends a long pack, and only the programs of its last columns run."""
    heads, tokens = ScanHeads(1, 512, 16, 16, is_delta=False), 2**18
    x, gates = torch.randn(16, sum(heads.sections)).bfloat16(), torch.rand(16, 512)
    conv, sizes = convolution.Filter(torch.randn(x.shape[1], 1, 4), None, True), ScanSizes.of(heads, "bfloat16")

    def results(rows):
        device = interpreter()
        device.programs, parents = 1, np.arange(rows, dtype=np.int32) - 1
        parents[-16] = -1
        segments, whole = segments_of(parents, device), huge(rows, x)
        factors = scan.prepare(
            device, sizes, segments, ScanInputs(whole, huge(rows, -gates), huge(rows, gates), None)
        ).factors
        dqkv = device.empty(whole.shape, "bfloat16")
        factors[-1] = factors[-1, -1].clone()
        scan.outputs(device, sizes, segments, whole, factors, None, None, huge(rows, x[:, :8192]), dqkv, backward=True)
        normed = gated_norm.forward(device, whole, whole, torch.ones(32), 32, 1e-6, True)
        return dqkv[-16:, 8176:8192], convolution.forward(device, whole, conv, segments)[0][-1, -32:], normed[-1, -32:]

    torch.testing.assert_close(results(tokens), results(16), rtol=0, atol=0)

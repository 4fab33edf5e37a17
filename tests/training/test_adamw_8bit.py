"""`optim: adamw_8bit`: its codes, its three forms, and whole runs."""

import numpy as np
import paddle
import pytest
import torch

from paddle_post import ops
from paddle_post.kernels import moment_codes
from paddle_post.ops import reference
from tests.gpu.stand_ins import Gpu
from tests.launching import launch_cases
from tests.tiny import metrics, weights

SETTINGS = {"optim": "adamw_8bit", "max_steps": 4, "save_steps": 2}


def step(number):
    return ops.AdamWStep(number=number, learning_rate=0.01, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.1)


def test_decoded_moments_get_their_code_back():
    codes = np.arange(1 << 16).astype(np.int16)
    moments = [moment_codes.decode(codes, moment) for moment in (0, 1)]
    is_minus_zero = (codes < 0) & (moments[0] == 0)
    np.testing.assert_array_equal(moment_codes.encode(*moments), np.where(is_minus_zero, codes & 511, codes))


def test_rounding_is_right_on_average():
    rng = np.random.default_rng(0)
    second = 10 ** rng.uniform(-24, 4, 200)
    first = rng.uniform(-7, 7, 200) * np.sqrt(second)
    codes = np.stack([moment_codes.encode(first, second, moment_codes.dithers(number)) for number in range(3000)])
    means = [moment_codes.decode(codes, moment).mean(0, np.float64) for moment in (0, 1)]
    np.testing.assert_allclose(means[1], second, rtol=2e-3)
    np.testing.assert_allclose(means[0] / np.sqrt(second), first / np.sqrt(second), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("form", ["cpu", "reference", "gpu"])
def test_each_form_stores_the_codes_of_the_exact_moments(form):
    rng = np.random.default_rng(1)
    grads = rng.standard_normal((2, 3000), np.float32) * 10 ** rng.uniform(-12, 5, 3000).astype(np.float32)
    grads[:, :5] = 0
    weight, codes = paddle.ones([3000]), paddle.zeros([3000], "int16")
    for number, grad in enumerate(grads, 1):
        first, second = (moment_codes.decode(codes.numpy(), moment).astype(float) for moment in (0, 1))
        if form == "reference":
            reference.adamw_update(weight, paddle.to_tensor(grad), [codes], step(number))
        else:
            with Gpu().installed() if form == "gpu" else paddle.no_grad():
                ops.adamw_update(weight, None, paddle.to_tensor(grad), [codes], step(number))
        exact = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad.astype(float) ** 2
        assert np.mean(codes.numpy() != moment_codes.encode(*exact, moment_codes.dithers(number))) < 2e-3
    np.testing.assert_allclose(weight.numpy()[:5], 0.999**2, rtol=1e-6)


def test_it_follows_torchs_adamw_on_gradients_of_any_size():
    """Half of the parameters stop getting gradients. Rounding to the nearest code would leave their moments stuck."""
    rng = np.random.default_rng(2)
    scale, drift = 10 ** rng.uniform(-7, 1, 2000), rng.standard_normal(2000) * 0.3
    weight, codes = paddle.zeros([2000]), paddle.zeros([2000], "int16")
    theirs = torch.zeros(2000, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    for number in range(1, 1001):
        grad = scale * (drift + rng.standard_normal(2000))
        grad[1000:] *= number < 300
        ops.adamw_update(weight, None, paddle.to_tensor(grad, "float32"), [codes], step(number))
        theirs.grad = torch.tensor(grad)
        optimizer.step()
    expected = theirs.detach().numpy()
    assert np.linalg.norm(weight.numpy() - expected) < 0.1 * np.linalg.norm(expected)
    ratios = moment_codes.decode(codes.numpy(), 1) / optimizer.state[theirs]["exp_avg_sq"].numpy()
    assert [ratios[:1000].mean(), ratios[1000:].mean()] == pytest.approx([1, 1], abs=0.25), "the gap between codes"


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("8bit") / "whole", **SETTINGS)


def distance(actual, expected, start):
    ours, theirs, before = (
        np.concatenate([x.ravel() for _, x in sorted(weights(f).items())]) for f in (actual, expected, start)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - before)


def test_a_run_is_near_float32s_and_resumes_bit_for_bit(tiny, whole, tmp_path):
    resumed = tiny.train(tmp_path / "resumed", **SETTINGS, resume_from_checkpoint=whole / "checkpoint-2")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    exact = tiny.train(tmp_path / "exact", **SETTINGS | {"optim": "adamw"})
    assert 0.005 < distance(whole, exact, tiny.model()) < 0.1


def test_it_resumes_on_other_layouts(tiny, whole, tmp_path):
    layouts = {
        "tensor": {"tensor_parallel_degree": 2},
        "sharded": {"sharding": "stage3", "sharding_parallel_degree": 2},
    }
    settings = SETTINGS | {"resume_from_checkpoint": whole / "checkpoint-2"}
    launch_cases(2, [("dpo", tiny.config(tmp_path / name, **settings, **keys)) for name, keys in layouts.items()])
    for name in layouts:
        assert metrics(tmp_path / name)[4] == pytest.approx(metrics(whole)[4], rel=1e-4)
        assert distance(tmp_path / name, whole, tiny.model()) < 2e-3


def test_offloaded_codes_resume_on_a_gpu(tiny, whole, tmp_path):
    with Gpu().installed():
        settings = SETTINGS | {"resume_from_checkpoint": whole / "checkpoint-2", "offload_optim": True}
        run = tiny.train(tmp_path / "gpu", **settings)
    assert distance(run, whole, tiny.model()) < 2e-3

"""The divergence between two heads, in each of its forms, against autograd on whole float64 logits."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest
import torch

from paddle_post import ops
from paddle_post.ops.cpu import native
from paddle_post.ops.gpu import triton_device
from tests.gpu.stand_ins import Gpu

TOKENS, ROWS, REAL = 11, 1090, 1083  # the heads' last rows are padding
CAPS = (3.0, 5.0)


@pytest.fixture(params=["kernels", "plain ops", "Triton", "plain ops on a GPU"])
def form(request, monkeypatch):
    monkeypatch.setattr(ops.cpu.divergence, "_SLICE", 40)
    if request.param == "plain ops":
        monkeypatch.setattr(native, "library", lambda: None)
    with Gpu().installed() if request.param in ("Triton", "plain ops on a GPU") else nullcontext() as device:
        if request.param == "plain ops on a GPU":
            monkeypatch.setattr(triton_device, "failed", {"divergence"})
        form = ops.divergence_form(range(REAL), None, ops.FLOAT32)
        monkeypatch.setattr(type(form), "block_rows", lambda _form, _vocabulary: 6)
        yield form
        assert not device or bool(device.calls["_divergence_sums"]) == (request.param == "Triton")


def heads():
    """The states and the weight of a student, and of a wider teacher."""
    rng = np.random.default_rng(0)
    shapes = [(rows, width) for width in (8, 12) for rows in (TOKENS, ROWS)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def whole_logps(hidden, weight, cap):
    logits = hidden @ weight[:REAL].T
    return (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)


def in_buckets(logps, ids):
    """The log-probs of `ids`, and of all the other tokens together."""
    return torch.cat([logps.gather(1, ids), logps.scatter(1, ids, -1e4).logsumexp(1, keepdim=True)], 1)


def expected(beta, caps, k, dlosses):
    hidden, weight, *teacher = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in heads())
    s, t = whole_logps(hidden, weight, caps[0]), whole_logps(*teacher, caps[1]).detach()
    entropy = -(s.exp() * s).sum(1)
    if k:
        s, t = (in_buckets(logps, t.topk(min(k, REAL)).indices) for logps in (s, t))

    def kl(p, q):
        return (p.exp() * (p - q)).sum(1)

    m = (beta * t.exp() + (1 - beta) * s.exp() + 1e-300).log()
    loss = {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, m) + (1 - beta) * kl(s, m))
    loss.backward(torch.tensor(dlosses))
    return [x.detach().numpy() for x in (loss, kl(t, s), kl(s, t), entropy, hidden.grad, weight.grad)]


@pytest.mark.parametrize(
    ("beta", "caps", "k"),
    [
        (0, CAPS, None),
        (1, (None, None), None),
        (0.3, CAPS, None),
        (1, CAPS, 5),
        (0.3, (None, None), 1),
        (0, CAPS, REAL),
    ],
)
def test_losses_and_gradients(form, beta, caps, k):
    hidden, weight, *others = map(paddle.to_tensor, heads())
    hidden.stop_gradient = weight.stop_gradient = False
    dlosses = np.linspace(-1, 2, TOKENS, dtype=np.float32)
    student, teacher = ops.Logits(hidden, weight, caps[0]), ops.Logits(*others, caps[1])
    teacher = form.top_k(teacher, k) if k else teacher
    found = form.divergences(student, teacher, beta, paddle.to_tensor(dlosses))
    found.loss.backward(paddle.to_tensor(dlosses))
    for ours, theirs in zip((*found, hidden.grad, weight.grad), expected(beta, caps, k, dlosses), strict=True):
        assert np.linalg.norm(ours.numpy() - theirs) < 2e-5 * np.linalg.norm(theirs) + 2e-6
    assert abs(weight.grad.numpy()[REAL:]).max() < 1e-30
    assert (form.divergences(student, teacher, beta, None).loss.numpy() == found.loss.numpy()).all()


def test_a_sure_teacher_keeps_its_remaining_probability():
    hidden, weight = np.float32([[40.0]]), np.float32([[1.0], [0.0], [0.25], [0.0]])
    top = ops.divergence_form(range(4), None, ops.FLOAT32).top_k(
        ops.Logits(*map(paddle.to_tensor, (hidden, weight))), 2
    )
    assert top.ids.tolist() == [[0, 2]] and top.logps[0] == pytest.approx([0, -30, np.log(2) - 40], abs=1e-5)

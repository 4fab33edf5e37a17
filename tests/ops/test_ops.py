"""Each fast form against its reference in float64, forward and backward, at every vector width."""

import numpy as np
import paddle
import pytest
import torch
from platformdirs import user_cache_path

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.ops import head
from paddle_post.ops.attention import reference_attention
from paddle_post.ops.cpu import build, native
from paddle_post.ops.norm import reference_rms_norm
from paddle_post.ops.rope import reference_rope
from paddle_post.ops.swiglu import reference_swiglu


@pytest.fixture(scope="module", params=["this CPU", "4 lanes", "16 lanes, own threads", "no compiler"], autouse=True)
def kernels(request):
    if request.param == "this CPU":
        library = native.library()
        assert library is not None
    elif request.param == "no compiler":
        library = None
    else:  # without an instruction set's flags, the compiler builds wide vectors from narrow ones
        flags, folder = f"-DLANES={request.param.split()[0]} -O1", user_cache_path("paddle-post") / "kernels"
        path = folder / build.library_name(flags)
        library = native.load(path if path.exists() else build.compile_library(flags, folder))
        if "own threads" in request.param:
            library.use_threads(None, 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "library", lambda: library)
        yield


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_matches(fast, reference, *arrays):
    results = []
    for function, dtype in ((fast, "float32"), (reference, "float64")):
        inputs = [paddle.to_tensor(array, dtype, stop_gradient=False) for array in arrays]
        output = function(*inputs)
        output.backward(paddle.to_tensor(normal(*output.shape, seed=9), dtype))
        results.append([output.numpy(), *(tensor.grad.numpy() for tensor in inputs)])
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * max(np.abs(expected).max(), 1), equal_nan=False)


def random_start_rows(tokens, seed, climb):
    """A random forest in preorder; `climb` is the chance that a token is no child of the one before."""
    rng, ends, open_path = np.random.default_rng(seed), np.full(tokens, tokens, np.int32), []
    for token in range(tokens):
        if open_path and rng.random() < climb:
            depth = rng.integers(0, len(open_path))
            ends[open_path[depth:]], open_path = token, open_path[:depth]
        open_path.append(token)
    return ends


@pytest.mark.parametrize("climb", [0, 0.02, 0.5])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 2), (33, 4, 2, 8), (64, 2, 2, 64), (331, 9, 3, 22), (200, 4, 1, 128)])
def test_attention(sizes, climb):
    tokens, heads, kv_heads, dim = sizes
    mask = paddle.to_tensor(random_start_rows(tokens, tokens, climb))
    q, k, v = (
        3 * normal(tokens, heads, dim),
        normal(tokens, kv_heads, dim, seed=1),
        normal(tokens, kv_heads, dim, seed=2),
    )
    assert_matches(lambda *x: ops.attention(*x, mask, True), lambda *x: reference_attention(*x, mask), q, k, v)


def test_reference_attention_is_torchs():
    ends = random_start_rows(50, 0, 0.2)
    sees = torch.tensor([[j <= i < ends[j] for j in range(50)] for i in range(50)])
    arrays = [normal(50, 6, 8), normal(50, 2, 8, seed=1), normal(50, 2, 8, seed=2)]
    by_head = [torch.tensor(array).transpose(0, 1) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, sees, enable_gqa=True).transpose(0, 1)
    ours = reference_attention(*map(paddle.to_tensor, [*arrays, ends]))
    np.testing.assert_allclose(ours.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (70, 37), (33, 576)])
def test_norm_rope_and_swiglu(rows, width):
    x = normal(rows, width)
    assert_matches(lambda *t: ops.rms_norm(*t, 1e-2), lambda *t: reference_rms_norm(*t, 1e-2), x, normal(width))
    assert_matches(ops.swiglu, reference_swiglu, 40 * normal(rows, 2 * width))
    angles, positions = normal(9, width), paddle.to_tensor(np.arange(rows, dtype=np.int32) * 5 % 9)

    def turning(function):
        return lambda t: function(t, *(paddle.to_tensor(f(angles), t.dtype) for f in (np.cos, np.sin)), positions)

    assert_matches(turning(ops.rope), turning(reference_rope), normal(rows, 3, 2 * width))


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 5), (40, 1003)])
def test_head(rows, vocabulary, monkeypatch):
    monkeypatch.setitem(head._BLOCK_LOGITS, "cpu", 1)  # several blocks, the last one short
    targets = paddle.to_tensor(np.linspace(vocabulary - 1, 0, rows).astype(np.int32))
    assert_matches(
        lambda hidden, weight: ops.token_logps(hidden, weight, targets, range(vocabulary)),
        lambda hidden, weight: head.reference_token_logps(hidden, weight[:vocabulary], targets),
        8 * normal(rows, 24),
        normal(vocabulary + 2, 24),  # two rows of padding
    )


def test_adamw_is_torchs():
    start = normal(301, 257)
    weight, moments = paddle.to_tensor(start), [paddle.zeros([start.size]) for _ in range(2)]
    theirs = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    for number in (1, 2, 3):
        grad = normal(301, 257, seed=number)
        settings = {"learning_rate": 0.1, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-3, "weight_decay": 0.2}
        ops.adamw_update(
            weight, paddle.to_tensor(grad), *moments, ops.AdamWStep(number=number, grad_scale=0.5, **settings)
        )
        theirs.grad = torch.tensor(0.5 * grad, dtype=torch.float64)
        optimizer.step()
    np.testing.assert_allclose(weight.numpy(), theirs.detach().numpy(), atol=2e-6)
    assert float(ops.sum_squares(weight)) == pytest.approx(float(theirs.detach().square().sum()), rel=1e-6)


def test_nan_is_not_swallowed():
    x = normal(4, 2, 8)
    x[1, 0, 3] = np.nan
    bad, good, mask = paddle.to_tensor(x), paddle.to_tensor(normal(4, 2, 8)), paddle.full([4], 4, "int32")
    assert np.isnan(ops.attention(good, bad, good, mask, True).numpy()[1:, 0]).all()
    assert np.isnan(ops.token_logps(good.flatten(1), bad.flatten(1), paddle.zeros([4], "int32")).numpy()).all()


def test_instruction_set_follows_the_cpus_flags(monkeypatch):
    avx512 = "avx2 fma avx512f avx512dq avx512vl avx512bw avx512cd"
    for flags, expected in {"sse2 avx": "baseline", "avx2 fma avx512f": "avx2", avx512: "avx512"}.items():
        monkeypatch.setattr(machine, "cpu_facts", lambda flags=flags: {"flags": flags})
        assert machine.instruction_set() == expected

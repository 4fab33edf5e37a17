"""The path for CPUs with bfloat16 instructions. Elsewhere oneDNN's float32 product, which takes the same arguments,
stands in for its bfloat16 one."""

import ctypes

import numpy as np
import paddle
import pytest

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.ops import reference
from paddle_post.ops.cpu import head, matmul, native

BFLOAT16 = ops.Precision("bfloat16")
SGEMM = native.bundled("libdnnl.so.3", "dnnl_sgemm")
pytestmark = pytest.mark.skipif(SGEMM is None, reason="this build of Paddle has no oneDNN")


def stand_in(a_mark, b_mark, rows, width, depth, alpha, a, a_width, b, b_width, *result):
    def widened(pointer, count):
        halves = np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint16)), [count])
        return (halves.astype(np.uint32) << 16).ctypes

    wide_a, wide_b = widened(a, rows.value * depth.value), widened(b, depth.value * width.value)
    return SGEMM(a_mark, b_mark, rows, width, depth, alpha, wide_a, a_width, wide_b, b_width, *result)


@pytest.fixture
def use_gemm(monkeypatch):
    def use(gemm):
        monkeypatch.setattr(machine, "has_bfloat16", lambda: True)
        monkeypatch.setattr(matmul, "_bfloat16_gemm", lambda: gemm)
        matmul.has_bfloat16.cache_clear()

    yield use
    matmul.has_bfloat16.cache_clear()


def results(function, *shapes):
    rng = np.random.default_rng(0)
    inputs = [paddle.to_tensor(rng.standard_normal(shape), "float32", stop_gradient=False) for shape in shapes]
    for _ in range(2):
        output = function(*inputs)
        output.backward(paddle.to_tensor(rng.standard_normal(output.shape), "float32"))
    return [output.numpy(), *(tensor.grad.numpy() for tensor in inputs)]


def error(ours, expected):
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def test_it_gives_the_emulations_numbers(use_gemm, monkeypatch):
    if not machine.has_bfloat16():
        use_gemm(stand_in)
    assert matmul.has_fast(BFLOAT16) and not matmul.has_fast(ops.Precision("float16"))
    monkeypatch.setattr(head, "_BLOCK_LOGITS", 1)
    targets = paddle.arange(0, 600, 20, dtype="int32")

    def low(x):
        return x.astype("bfloat16").astype("float32")

    def emulated_head(hidden, weight):
        return reference.token_logps(low(hidden), low(weight), targets)

    for fast, emulated, shape in (
        (lambda *t: ops.linear(*t, BFLOAT16), lambda x, weight: low(low(x) @ low(weight)), (40, 50)),
        (lambda *t: ops.token_logps(*t, targets, precision=BFLOAT16), emulated_head, (600, 40)),
    ):
        output, *gradients = map(error, results(fast, (30, 40), shape), results(emulated, (30, 40), shape))
        assert output < 3e-4  # float32's own result is ten times as far
        assert max(gradients) < 4e-3  # they are rounded at other points


@pytest.mark.parametrize(("status", "reason"), [(3, "status 3"), (0, "product is wrong")])
def test_a_failing_library_is_not_used(use_gemm, monkeypatch, status, reason):
    warnings = []
    monkeypatch.setattr(matmul.logger, "warning", lambda text, *values: warnings.append(text % values))
    use_gemm(lambda *_: status)
    assert not matmul.has_fast(BFLOAT16)
    assert len(warnings) == 1 and reason in warnings[0]

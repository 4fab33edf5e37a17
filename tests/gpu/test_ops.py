"""The GPU forms, on stand-ins."""

import numpy as np
import paddle
import pytest

from paddle_post import ops
from paddle_post.doctor.op_cases import cases
from paddle_post.ops import gpu, parity, reference
from tests.gpu.stand_ins import H100, RTX, V100, Gpu
from tests.tiers import in_tier

BF16, FP16 = ops.Precision("bfloat16"), ops.Precision("float16")
PRECISIONS = in_tier([ops.FLOAT32, FP16, BF16], thorough=[FP16])
EVERY_CASE = [(precision, name) for precision in PRECISIONS for name in cases(precision, on_gpu=True)]
# These are sized for FlashMask. In float32 the interpreter would take seconds, and tests/kernels has smaller ones.
EVERY_CASE.remove((ops.FLOAT32, "attention, a long pack, heads of 128"))
EVERY_CASE.remove((ops.FLOAT32, "attention, grouped heads of 64"))
# These take the interpreter several seconds each. test_hybrids.py and tests/kernels have smaller ones.
EVERY_CASE = [case for case in EVERY_CASE if case[1] not in ("gated delta net", "Mamba 2")]
EVERY_CASE += [pytest.param(BF16, name, marks=pytest.mark.thorough) for name in ("gated delta net", "Mamba 2")]


def error_of(name, precision):
    return cases(precision, on_gpu=True)[name](np.random.default_rng(0), precision)


@pytest.mark.parametrize(("precision", "name"), EVERY_CASE, ids=lambda value: getattr(value, "name", value))
def test_op_matches_its_reference(precision, name):
    limit = parity.tolerance(precision)  # a CPU's, as the stand-ins have no TF32
    with Gpu().installed():
        assert error_of(name, precision) < limit


def test_sampling_in_several_blocks_never_waits(monkeypatch):
    monkeypatch.setattr(gpu.sampling, "_SORTED_LOGITS", 6 * 1003)
    with Gpu(*V100).installed() as device:
        assert error_of("sampling", ops.FLOAT32) == 0
    assert device.calls["upload"] == 1 + 3 and device.waits == ["op_cases.py"]


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.sort(),
        lambda x: x.cumsum(),
        lambda x: x.copy_(x + 1, True),
        lambda x: paddle.to_tensor([1, 2]),
        lambda x: range(x.argmax()),
    ],
)
def test_the_stand_ins_notice_each_kind_of_wait(waiting):
    with Gpu().installed() as device:
        x = ops.to_device([0.0, 1.0, 2.0]) * paddle.arange(3, dtype="float32") + paddle.to_tensor(1.0)
        assert not device.waits
        waiting(x)
    assert set(device.waits) == {"a test"}


@pytest.mark.parametrize(
    ("card", "precision", "dim", "tiled", "dense", "kernel"),
    [
        ((), BF16, 64, True, False, "flashmask_attention"),
        ((), FP16, 256, True, False, "flashmask_attention"),
        ((*H100, 3), BF16, 64, True, False, "flashmask_attention_v2"),
        ((), BF16, 64, True, True, None),
        ((), BF16, 64, False, False, None),
        ((), BF16, 64, False, True, None),
        ((), ops.FLOAT32, 64, True, False, "attention_forward"),
        ((), BF16, 20, True, False, "attention_forward"),
        (RTX, BF16, 256, True, False, "attention_forward"),
        (V100, FP16, 64, True, False, None),
    ],
)
def test_every_way_to_attend_applies_the_forest_mask(card, precision, dim, tiled, dense, kernel):
    rng = np.random.default_rng(0)
    rows = ops.ForestMask(parity.random_start_rows(rng, 64))
    mask = rows.square if dense else rows
    inputs = [parity.random_tensor(rng, 64, heads, dim, dtype=precision.name) for heads in (4, 2, 2)]
    with Gpu(*card).installed() as device:
        with paddle.no_grad():
            assert ops.attention(*inputs, mask, tiled).dtype == inputs[0].dtype
        error = parity.worst_error(
            lambda *qkv: ops.attention(*qkv, mask, tiled), lambda *qkv: reference.attention(*qkv, rows), inputs
        )
    assert error < parity.tolerance(precision)
    assert [name for name in device.calls if name.startswith(("flash", "attention_f"))] == [kernel] * bool(kernel)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 PCIe", 756), (H100[0], 989), ("NVIDIA RTX A1000", None)],
)
def test_peak_rate(name, tflops):
    with Gpu(name).installed():
        assert gpu.hardware.peak_flops(BF16) == (tflops and tflops * 1e12)
        assert gpu.hardware.peak_flops(ops.FLOAT32) is None

"""The allocations really fail: they ask for more than any address space holds."""

import numpy as np
import paddle
import pytest
from paddle.autograd import PyLayer

from paddle_post import ops
from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.errors import RunError
from paddle_post.parallel.layout import Layout
from paddle_post.training.control.out_of_memory import explaining_out_of_memory


class FailsBackward(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, dy):
        return dy + paddle.zeros([2**58])[0]


def message(fail, layout=None, *flags):
    settings = load_settings(["--model_name_or_path", "model", *flags])
    with pytest.raises(RunError) as error, explaining_out_of_memory(settings, layout or Layout()):
        fail()
    return str(error.value)


def test_a_run_ends_with_the_settings_to_change(tiny, tmp_path, monkeypatch, capsys):
    swiglu = ops.activate
    monkeypatch.setattr(ops, "activate", lambda *given: FailsBackward.apply(swiglu(*given)))
    assert main(["dpo", str(tiny.config(tmp_path / "run", max_seq_len=900))]) == 1
    said = capsys.readouterr().err
    assert "error: The run ran out of host memory" in said and "recompute: true" in said and "(now 900)" in said


@pytest.mark.parametrize("allocate", [np.zeros, bytearray, lambda size: paddle.zeros([size])])
def test_only_what_is_left_to_try_is_named(allocate):
    plain = message(lambda: allocate(2**58))
    thrifty = message(lambda: allocate(2**58), Layout(sharding=2, sharding_stage=1, tensor=2), "--recompute", "--lora")
    for remedy in ("recompute: true", "lora: true"):
        assert remedy in plain and remedy not in thrifty
    for remedy in ("sharding: stage2", "sequence_parallel: true"):
        assert remedy in thrifty and remedy not in plain
    assert "bf16" not in plain  # it would save a CPU nothing


def test_a_gpus_error_adds_its_own_remedies():
    def fail():
        raise MemoryError("Out of memory error on GPU 0. Cannot allocate 1.500000GB memory on GPU 0")

    said = message(fail, Layout(sharding=2, sharding_stage=1, pipeline=2), "--use_flash_attention", "false")
    assert "Rank 0 ran out of GPU memory on a request for 1.500000GB" in said
    assert "bf16: true" in said and "offload_optim: true" in said and "stage2" not in said
    assert said.index("bf16: true") < said.index("use_flash_attention") < said.index("more ranks")


def test_other_errors_pass(tmp_path):
    with pytest.raises(FileNotFoundError):
        message((tmp_path / "out of memory").read_text)
    with pytest.raises(ValueError, match="InvalidArgument"):
        message(lambda: paddle.zeros([2]).reshape([3]))

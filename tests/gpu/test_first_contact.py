"""A job checks each kernel that it will use, in another process, and does without any that fails."""

import ctypes
import logging
import os
import re
import time

import pytest

from paddle_post.common.errors import RunError
from paddle_post.ops.gpu import first_contact, triton_device
from paddle_post.ops.gpu.first_contact import KernelCheck
from tests.gpu.stand_ins import Gpu, short_start
from tests.gpu.test_start import said  # noqa: F401
from tests.models.families import build, save
from tests.online.jobs import run_job
from tests.tiers import slow
from tests.tiny import metrics


def test_a_crash_a_hang_and_an_error_are_each_named_and_the_other_checks_run(monkeypatch):
    def wrong():
        raise RunError("is off by 3")

    slow("starts processes")
    monkeypatch.setattr(first_contact.determinism, "is_on", lambda: False)  # a CPU build lacks the flag
    checks = {"pid": os.getpid, "crash": lambda: ctypes.string_at(0), "wrong": wrong, "error": lambda: 1 / 0}
    checks |= {"again": os.getpid, "hang": lambda: time.sleep(60)}
    found = {}
    for outcome in first_contact.run_apart(KernelCheck(name, "", run) for name, run in checks.items()):
        found[outcome.kernel] = outcome.fault or outcome.result
        monkeypatch.setattr(first_contact, "SECONDS_PER_CHECK", 0.5 if outcome.kernel == "again" else 120)
    assert len({os.getpid(), found.pop("pid"), found.pop("again")}) == 3
    assert found == {
        "crash": "crashed the process that checked it",
        "wrong": "is off by 3",
        "error": "does not run (ZeroDivisionError: division by zero)",
        "hang": "did not finish in 0.5 seconds",
    }


class Checked(Gpu):
    """Notes the kernels that the checks launch. A Triton kernel's first program is enough for that."""

    def run_checks(self, checks):
        checks, before = list(checks), self.calls.copy()
        self.triton.programs = 1
        for check in checks:
            if check.kernel != "graphs":
                first_contact.CheckRunner("cpu", False, set(), {}).run(check.run)
        self.triton.programs = None
        self.in_checks = getattr(self, "in_checks", set()) | set(self.calls - before)
        self.calls = before
        return []


@pytest.mark.parametrize(
    ("family", "sizes", "keys"),
    [
        ("gemma3_text", {"sliding_window": 4}, {}),
        pytest.param("deepseek_v3", {}, {}, marks=pytest.mark.thorough),
        ("qwen3_moe", {"hidden_size": 64, "moe_intermediate_size": 64}, {"lora": True, "weight_quantize_algo": "nf4"}),
    ],
)
def test_every_kernel_that_a_job_launches_was_checked(tiny, tmp_path, family, sizes, keys):
    layers = {"num_hidden_layers": 2} | ({"layer_types": None} if "gemma" in family else {})
    model = save(build(family, **sizes | layers), tiny, tmp_path / "model")
    short = {"max_steps": 1, "global_batch_size": 1, "max_completion_length": 3, "repetition_penalty": 1.1}
    with Checked().installed() as device, short_start():
        run_job(tiny, tmp_path / "run", model_name_or_path=model, bf16=True, do_eval=False, **short, **keys)
    stock = {"matmul", "upload", "download", "squared_l2_norm", "scatter_"}
    assert len(set(device.calls) - stock) > 8 and set(device.calls) - stock <= device.in_checks


class Faulty(Gpu):
    checked_kernels = ("rope", "swiglu", "adamw", "weight gradient", "norm", "head")

    def swiglu(self, x, y):
        return super().swiglu(x, y) * 1.1

    def fused_rotary_position_embedding(self, q, k, v, sin, cos, *others):
        return super().fused_rotary_position_embedding(q, k, v, cos, sin, *others)

    def fused_linear_param_grad_add(self, x, dout, dweight, *others):
        return super().fused_linear_param_grad_add(x, dout, dweight.zero_(), *others)


def test_a_job_names_the_kernels_that_fail_and_trains_without_them(tiny, tmp_path, said, monkeypatch):  # noqa: F811
    keys = {"model_name_or_path": tiny.model(intermediate_size=64), "max_steps": 2, "global_batch_size": 4}
    expected = tiny.train(tmp_path / "cpu", **keys)
    with Faulty().installed() as device, short_start():
        monkeypatch.setattr(device.triton, "_run", lambda *_: None)  # so every Triton kernel writes nothing
        run = tiny.train(tmp_path / "gpu", bf16=True, **keys)
        assert triton_device.failed == set(Faulty.checked_kernels)
    warnings = " ".join(record.getMessage() for record in said.records if record.levelno == logging.WARNING)
    assert sorted(re.findall(r'GPU kernel "([\w ]+)"', warnings)) == sorted(Faulty.checked_kernels)
    assert metrics(run, "loss") == pytest.approx(metrics(expected, "loss"), rel=0.02)
    assert metrics(run, "grad_norm") == pytest.approx(metrics(expected, "grad_norm"), rel=0.05)

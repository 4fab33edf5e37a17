import re

import pytest

from paddle_post import ops
from paddle_post.cli import main
from paddle_post.common.errors import RunError
from paddle_post.common.ranks import Ranks
from paddle_post.doctor import install, op_cases, step
from paddle_post.doctor.examination import examine
from paddle_post.doctor.findings import Severity
from tests.gpu.stand_ins import H100, Gpu, short_start
from tests.launching import launch_command, rank_logs, started
from tests.shared_data import ROOT

# A sound examination, then one in which the first rank gets nothing back from a reduce-scatter in place.
TWICE = """
import sys
sys.path.insert(0, {root!r})
from paddle_post.cli import main
assert main(["doctor", "--device", "cpu"]) == 0
import paddle.distributed as dist
from paddle_post.doctor import op_cases
op_cases.cases = lambda *_, **__: dict()
if dist.get_rank() == 0:
    scatter = dist.stream.reduce_scatter
    dist.stream.reduce_scatter = lambda out, whole, **options: scatter(out.clone() if options else out, whole)
sys.exit(main(["doctor", "--device", "cpu"]))
"""


def faults(text):
    return [line for line in text.splitlines() if line.startswith("FAULT")]


def test_a_wrong_op_and_a_failing_one_are_named_and_the_rest_still_run(monkeypatch, capsys):
    def fail(_x):
        raise OSError("illegal\ninstruction")

    swiglu = ops.swiglu
    monkeypatch.setattr(op_cases, "CASES", {"swiglu": op_cases.CASES["swiglu"]})
    monkeypatch.setattr(op_cases, "precisions", lambda: [ops.FLOAT32])
    # The result is right, and only its gradient is wrong.
    monkeypatch.setattr(ops, "swiglu", lambda x, precision: swiglu(x) * 1.01 - swiglu(x).detach() * 0.01)
    monkeypatch.setattr(ops, "sum_squares", fail)
    assert main(["doctor", "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    wrong, failed, _step = faults(out)
    assert "swiglu" in wrong and "error 1.0e-02" in wrong
    assert "gradient norm" in failed and "OSError: illegal instruction" in failed
    assert "ok    float32 copies to the device" in out and "3 of" in err


def test_a_model_that_does_not_learn_is_a_fault(monkeypatch):
    monkeypatch.setattr(ops, "adamw_update", lambda *_: None)
    finding = step.check(Ranks(), "cpu", ops.FLOAT32)
    assert finding.verdict == Severity.FAULT and "did not fall" in finding.text


@pytest.mark.parametrize(
    ("versions", "words"),
    [({"paddlepaddle": "3.3.1", "paddlepaddle-gpu": "3.3.1"}, "Uninstall both"), ({"numpy": "1.20"}, "'numpy>=1.26'")],
)
def test_a_bad_install_is_a_fault(versions, words, monkeypatch):
    monkeypatch.setattr(install, "_version", ({"paddle-post": "0.1", "numpy": "2.0"} | versions).get)
    monkeypatch.setattr(install.metadata, "requires", lambda _: ["numpy>=1.26", 'torch; extra == "test"'])
    (fault,) = (found for check in install.checks("cpu").values() if (found := check()).verdict == Severity.FAULT)
    assert words in fault.text


def test_the_gpu_branch(monkeypatch, capsys):
    monkeypatch.setattr(op_cases, "CASES", {"rope": op_cases.CASES["rope"]})
    monkeypatch.setitem(step._MODELS, "gpu", step._MODELS["cpu"])
    monkeypatch.setitem(step._PAIRS, "gpu", 1)
    with Gpu("Tesla V100", (7, 0)).installed():
        examine("gpu")
    out = capsys.readouterr().out
    assert "too old for bf16" in out and "ok    float16 training step" in out and "moments in host memory" in out
    assert "ok    deterministic training" in out and "bfloat16" not in out and "FlashMask," not in out


def test_a_lacking_version_3_is_a_note_and_a_run_that_varies_is_a_fault(monkeypatch, capsys):
    class Odd(Gpu):
        def flashmask_attention_v2(self, *_):
            raise NotImplementedError("not in this wheel")

        def squared_l2_norm(self, x):
            return super().squared_l2_norm(x) * self.calls["squared_l2_norm"]

    monkeypatch.setattr(op_cases, "cases", lambda *_, **__: {})
    monkeypatch.setitem(step._MODELS, "gpu", (64, 32, 64, 2, 1))
    monkeypatch.setitem(step._PAIRS, "gpu", 1)
    with Odd(*H100).installed(), short_start(), pytest.raises(RunError, match="failed: deterministic training"):
        examine("gpu")
    assert re.search("note  choice of FlashMask, heads of 128 .*not in this wheel", capsys.readouterr().out)


def test_on_two_ranks(tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(TWICE.format(root=str(ROOT)))
    with started(launch_command(2, script, entry=[script]), script) as process:
        assert process.wait(200) == 1, rank_logs(script)
    sound, _, broken = (script.with_suffix(".log") / "workerlog.0").read_text().partition("checks on 2 CPU ranks.")
    assert not faults(sound) and "ok    reduce-scatter" in sound and "tokens/s" in sound, sound
    assert "ok    messages between hosts" in sound and "uint8, int8" in sound and "ok    all-to-all" in sound
    (fault,) = (" ".join(line.split()) for line in faults(broken))
    assert fault == "FAULT reduce-scatter in place on rank 0: gave wrong numbers in float32"

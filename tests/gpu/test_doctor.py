import re
from types import SimpleNamespace

import pytest

from paddle_post import ops
from paddle_post.cli import main
from paddle_post.common.doctor_file import DoctorFile
from paddle_post.common.errors import RunError
from paddle_post.common.ranks import Ranks
from paddle_post.common.runtime import start_paddle
from paddle_post.doctor import install, op_cases, speeds, step
from paddle_post.doctor.examination import examine
from paddle_post.doctor.findings import Severity
from paddle_post.kernels.cases.norm import Norm
from paddle_post.kernels.checking import TOLERANCE
from tests.gpu.stand_ins import H100, Gpu, short_start
from tests.gpu.test_start import said  # noqa: F401
from tests.launching import launch_command, rank_logs, started
from tests.shared_data import ROOT

# A sound examination, then one in which the first rank gets nothing back from a reduce-scatter in place.
TWICE = """
import sys
sys.path.insert(0, {root!r})
from paddle_post.cli import main
command = ["doctor", "--device", "cpu", "--output", {output!r}]
assert main(command) == 0
import paddle.distributed as dist
from paddle_post.doctor import op_cases
op_cases.cases = lambda *_, **__: dict()
if dist.get_rank() == 0:
    scatter = dist.stream.reduce_scatter
    dist.stream.reduce_scatter = lambda out, whole, **options: scatter(out.clone() if options else out, whole)
sys.exit(main(command))
"""


@pytest.fixture(autouse=True)
def small_timings(monkeypatch, tmp_path):
    monkeypatch.setattr("paddle_post.cli.doctor_command.user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(speeds, "SIZES", dict.fromkeys(("cpu", "gpu"), speeds.Sizes(32, 32, 8, 8, 8)))
    monkeypatch.setattr(speeds, "_RUNS", 1)


def faults(text):
    return [line for line in text.splitlines() if line.startswith("FAULT")]


def test_a_wrong_op_and_a_failing_one_are_named_and_the_rest_still_run(monkeypatch, capsys):
    def fail(_x):
        raise OSError("illegal\ninstruction")

    swiglu = ops.activate
    monkeypatch.setattr(op_cases, "CASES", {"swiglu": op_cases.CASES["swiglu"]})
    monkeypatch.setattr(op_cases, "precisions", lambda: [ops.FLOAT32])
    # The result is right, and only its gradient is wrong.
    monkeypatch.setattr(ops, "activate", lambda x, **_: swiglu(x) * 1.01 - swiglu(x).detach() * 0.01)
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


def test_the_gpu_branch(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(op_cases, "CASES", {"rope": op_cases.CASES["rope"]})
    monkeypatch.setitem(step._MODELS, "gpu", step._MODELS["cpu"])
    monkeypatch.setitem(step._PAIRS, "gpu", 1)
    with Gpu("Tesla V100", (7, 0)).installed():
        examine("gpu", tmp_path / "doctor.json")
    out = capsys.readouterr().out
    assert "too old for bf16" in out and "ok    float16 training step" in out and "moments in host memory" in out
    assert "ok    deterministic training" in out and "bfloat16" not in out and "kernel flashmask" not in out


def test_a_lacking_version_3_is_a_note_and_a_run_that_varies_is_a_fault(monkeypatch, capsys, tmp_path):
    class Odd(Gpu):
        def flashmask_attention_v2(self, *_):
            raise NotImplementedError("not in this wheel")

        def squared_l2_norm(self, x):
            return super().squared_l2_norm(x) * self.calls["squared_l2_norm"]

    monkeypatch.setattr(op_cases, "cases", lambda *_, **__: {})
    monkeypatch.setitem(step._MODELS, "gpu", (64, 32, 64, 2, 1))
    monkeypatch.setitem(step._PAIRS, "gpu", 1)
    with Odd(*H100).installed(), short_start(), pytest.raises(RunError, match="failed: deterministic training"):
        examine("gpu", tmp_path / "doctor.json")
    assert re.search("note  kernel flashmask .*not in this wheel.*heads of 128", capsys.readouterr().out)


def test_the_file_has_every_finding_with_the_kernels_times_and_the_speeds_for_plan(monkeypatch, tmp_path):
    class Timed(Gpu):
        checked_kernels = ("norm",)

    cases = SimpleNamespace(MODELS=[Norm(rows=4, width=16), Norm(rows=4, width=16, dtype="float32")])
    monkeypatch.setattr("paddle_post.doctor.kernel_checks.case_modules", lambda: {"norm": cases})
    monkeypatch.setattr(op_cases, "cases", lambda *_, **__: {})
    monkeypatch.setattr(step, "_train", lambda *_: step._Training([2, 1], [], ""))
    monkeypatch.setattr(op_cases, "precisions", lambda: [ops.Precision("bfloat16")])
    monkeypatch.setitem(TOLERANCE, "float32", 0.0)
    with Timed().installed(), pytest.raises(RunError, match="failed: kernel norm"):
        examine("gpu", tmp_path / "doctor.json")
    file = DoctorFile.read(tmp_path / "doctor.json")
    sound, faulty = (line for line in file.checks if line["check"] == "kernel norm")
    assert sound["verdict"] == "ok" and " ms, for Norm(" in sound["text"] and "is off" in faulty["text"]
    assert "A100" in file.hardware and "triton" in file.software and list(file.speeds) == ["bfloat16"]


def test_a_file_that_is_not_the_doctors_is_left_alone(tmp_path, capsys):
    (tmp_path / "mine.json").write_text("{}")
    assert main(["doctor", "--output", str(tmp_path / "mine.json")]) == 2
    assert "not an earlier output" in capsys.readouterr().err and (tmp_path / "mine.json").read_text() == "{}"


@pytest.mark.parametrize(("version", "verdict"), [("3.4.0", "note"), ("3.3.2", "ok"), ("3.2.2", "FAULT")])
def test_a_newer_paddle_is_a_note(version, verdict, monkeypatch, said):  # noqa: F811
    monkeypatch.setattr("paddle.__version__", version)
    assert install.checks("cpu")["Paddle"]().verdict.name == verdict
    assert start_paddle("cpu") == "cpu" and ("is tested with 3.3.1" in said.text) == (verdict == "note")


def test_on_two_ranks(tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(TWICE.format(root=str(ROOT), output=str(tmp_path / "doctor.json")))
    with started(launch_command(2, script, entry=[script]), script) as process:
        assert process.wait(200) == 1, rank_logs(script)
    sound, _, broken = (script.with_suffix(".log") / "workerlog.0").read_text().partition("checks on 2 CPU ranks.")
    assert not faults(sound) and "ok    reduce-scatter" in sound and "tokens/s" in sound, sound
    assert "ok    messages between hosts" in sound and "uint8, int8" in sound and "ok    all-to-all" in sound
    (fault,) = (" ".join(line.split()) for line in faults(broken))
    assert fault == "FAULT reduce-scatter in place on rank 0: gave wrong numbers in float32"

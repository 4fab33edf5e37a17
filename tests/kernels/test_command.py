"""`tools/gpu_kernels.py` runs where there are only torch, Triton and NumPy, and exits with 1 on a fault."""

import sys

import pytest

from tests.shared_data import ROOT
from tests.tiny import run

WITHOUT_THE_TRAINER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["paddle", "yaml", "platformdirs", "ml_dtypes", "tokenizers", "transformers"]))
{change}
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
WRONG_DOWNLOAD = "import torch; torch.Tensor.double = lambda x: x.to(torch.float64) * 1.1 + 1"


def tool(*words, change=""):
    return run(sys.executable, "-c", WITHOUT_THE_TRAINER.format(change=change), ROOT / "tools/gpu_kernels.py", *words)


@pytest.mark.parametrize(("change", "status"), [("", 0), (WRONG_DOWNLOAD, 1)])
def test_check(change, status):
    result = tool("check", "--interpret", "--only", "norm", change=change)
    assert result.returncode == status and ("FAULT error" in result.stdout) == bool(status), result.stdout


@pytest.mark.thorough
def test_every_benchmark_runs_at_toy_sizes():
    result = tool("bench", "--interpret")
    assert result.returncode == 0 and result.stdout.count("(target ") >= 6, result.stdout + result.stderr

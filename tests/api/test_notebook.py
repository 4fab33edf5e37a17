"""The example notebook, in a real kernel, with a tiny model in a folder that has the hub model's name."""

import re
import shutil

import nbformat
from nbclient import NotebookClient
from platformdirs import user_cache_path

from tests.shared_data import ROOT
from tests.tiers import slow
from tests.tiny import metrics, weights

NOTEBOOK = ROOT / "examples/notebook/dataset_to_merged_model.ipynb"
KERNELS = user_cache_path("paddle-post") / "kernels"


def test_the_notebook_runs_and_draws_each_bar_in_place(tiny, tmp_path, monkeypatch):
    slow("it starts a kernel")
    shutil.copytree(tiny.model(), tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("XDG_CACHE_HOME", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (cache := tmp_path / "XDG_CACHE_HOME/paddle-post").mkdir(parents=True)
    (cache / "kernels").symlink_to(KERNELS)  # or they would be compiled again
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()

    def outputs(source, kind):
        (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and source in cell.source)
        return [output for output in cell.outputs if output.output_type == kind]

    steps = max(metrics(tmp_path / "output/sums"))
    bars = [output.data["text/html"] for output in outputs("SFTTrainer", "display_data")]
    (bar,) = (bar for bar in bars if "Training" in bar)
    assert steps > 1 and f'<progress value="{steps}" max="{steps}">' in bar and "loss" in bar
    streams = [
        output for source in ("SFTTrainer", "post.compare", "load_model") for output in outputs(source, "stream")
    ]
    assert not re.search(r"\r|\x1b|Training: step", "".join(output.text for output in streams))
    in_red = "".join(output.text for output in streams if output.name == "stderr")
    assert all(line.startswith("warning: ") for line in in_red.splitlines()), in_red

    (table,) = (output.data["text/plain"] for output in outputs("post.compare", "execute_result"))
    assert "has_the_form" in table and "agreement" in table and "'replies'" not in table
    assert weights(tmp_path / "output/sums_merged").keys() == weights(tiny.model()).keys()
    assert not outputs("load_model", "display_data")
    assert "What is 20 plus 5? " in "".join(output.text for output in outputs("load_model", "stream"))

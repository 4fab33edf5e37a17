"""Many packs a step, and the shipped configs' batch shapes, against one process."""

import json

import pytest

from paddle_post import ops
from paddle_post.cli import main
from paddle_post.doctor import examination
from paddle_post.training.optimizer import AdamW
from tests.launching import launch_cases
from tests.shared_data import ROOT
from tools.sweep_layouts import draw

PRELUDE = """
from pathlib import Path
from tools.sweep_layouts import run_on_ranks
run_on_ranks(Path({folder!r}), {seeds})
from paddle_post.doctor import examination
examination._machine_checks = lambda *_: dict()
"""
# By the number of ranks: the sweep's seeds, and a shipped config with the layout that it has without tensor ranks.
LAUNCHES = {
    2: ([4, 28], "dpo_8b_one_node.json", {}, "sharding 2 (stage 2)"),
    6: ([222], "dpo_70b_four_nodes.json", {"pipeline_parallel_degree": 3}, "data 2 x pipeline 3 (2 virtual stages)"),
}


@pytest.fixture(scope="module", params=LAUNCHES)
def launched(tiny, tmp_path_factory, request):
    folder, (seeds, name, degrees, layout) = tmp_path_factory.mktemp("proportions"), LAUNCHES[request.param]
    changes = {"model_name_or_path": str(tiny.model(num_hidden_layers=7)), "output_dir": str(folder / "out")}
    changes |= {"tensor_parallel_degree": 1, **degrees}
    (folder / name).write_text(json.dumps(json.loads((ROOT / "configs" / name).read_text()) | changes))
    launch_cases(request.param, [("doctor", folder / name)], PRELUDE.format(folder=str(folder), seeds=seeds))
    return folder, seeds, layout


def test_drawn_jobs_agree_with_one_process(launched):
    folder, seeds, _ = launched
    assert all(draw(seed).keys["pipeline_parallel_degree"] > 1 for seed in seeds)
    findings = list(map(json.loads, (folder / "findings.jsonl").read_text().splitlines()))
    assert [finding[:2] for finding in findings] == [[seed, True] for seed in seeds], findings


def test_a_shipped_config_passes_the_doctor(launched):
    folder, _, layout = launched
    assert f"ok    the job on {layout}" in next(folder.glob("*.log/workerlog.0")).read_text()
    assert not list(folder.glob(".doctor*")) and not (folder / "out").exists()


def test_those_are_all_the_shipped_configs_for_several_ranks():
    shipped = {path.name for path in (ROOT / "configs").iterdir() if "parallel_degree" in path.read_text()}
    assert shipped == {name for _, name, _, _ in LAUNCHES.values()}


@pytest.mark.slow
def test_the_doctor_finds_a_run_that_differs(tiny, tmp_path, monkeypatch, capsys):
    step, update, steps = AdamW.step, ops.adamw_update, []

    def skipping_one_tensor_once(weight, *rest):
        if len(steps) != 4 or weight.size != 64:  # the first run's last update, which no loss of a step sees
            update(weight, *rest)

    monkeypatch.setattr(examination, "_machine_checks", lambda *_: {})
    config = str(tiny.config(tmp_path / "out", global_batch_size=2))
    assert main(["doctor", config]) == 0
    monkeypatch.setattr(AdamW, "step", lambda *arguments: steps.append(1) or step(*arguments))
    monkeypatch.setattr(ops, "adamw_update", skipping_one_tensor_once)
    assert main(["doctor", config]) == 1 and "FAULT the job on one process" in capsys.readouterr().out


def test_the_doctor_refuses_a_layout_that_the_real_model_cannot_take(tiny, tmp_path, capsys):
    assert main(["doctor", str(tiny.config(tmp_path / "out", tensor_parallel_degree=4))]) == 2
    assert "2 key-value heads" in capsys.readouterr().err

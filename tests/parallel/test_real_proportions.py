"""Many packs a step, and the shipped configs' batch shapes, against one process."""

import json

import pytest

from paddle_post import ops
from paddle_post.cli import main
from paddle_post.doctor import examination
from paddle_post.training.optimizer import AdamW
from tests.launching import launch_cases, launch_commands
from tests.models.families import build, save
from tests.shared_data import ROOT
from tests.tiers import in_tier
from tools.sweep_layouts import draw

SWEEP = """
from pathlib import Path
from tools.sweep_layouts import run_on_ranks
run_on_ranks(Path({folder!r}), {seeds})
"""
WITHOUT_MACHINE_CHECKS = """
from paddle_post.doctor import examination
examination._machine_checks = lambda *_: dict()
"""
SEEDS = {2: in_tier([353, 1596], plain=[353]), 6: [323]}  # of the sweep, by the number of ranks
NO_TENSOR, EXPERTS = {"tensor_parallel_degree": 1}, {"expert_parallel_degree": 2}
# Each shipped config's ranks here, its family, its degrees as cut to those ranks, and the layout that they give.
SHIPPED = {
    "dpo_8b_one_node.json": (2, None, NO_TENSOR, "sharding 2 (stage 2) "),
    "dpo_ernie_21b_a3b_one_node.json": (2, "ernie4_5_moe", EXPERTS, "sharding 2 (stage 2), with experts over 2"),
    "dpo_qwen3_30b_a3b_one_node.json": (2, "qwen3_moe", EXPERTS, "sharding 2 (stage 2), with experts over 2"),
    "dpo_qwen3_5_35b_a3b_one_node.json": (2, "qwen3_5_moe_text", EXPERTS, "sharding 2 (stage 2), with experts over 2"),
    "dpo_gpt_oss_20b_one_node.json": (2, "gpt_oss", EXPERTS, "sharding 2 (stage 2), with experts over 2"),
    "sft_8b_128k_one_node.json": (2, None, {"context_parallel_degree": 2}, "sharding 1 (stage 2) x context 2"),
    "dpo_70b_four_nodes.json": (
        6,
        None,
        NO_TENSOR | {"pipeline_parallel_degree": 3},
        "data 2 x pipeline 3 (2 virtual stages)",
    ),
}


@pytest.mark.parametrize("ranks", in_tier(SEEDS, thorough=[6]))
def test_drawn_jobs_agree_with_one_process(tmp_path, ranks):
    seeds = SEEDS[ranks]
    assert all(draw(seed).keys["pipeline_parallel_degree"] > 1 for seed in seeds)
    launch_commands(ranks, [], tmp_path / "sweep", SWEEP.format(folder=str(tmp_path), seeds=seeds))
    findings = list(map(json.loads, (tmp_path / "findings.jsonl").read_text().splitlines()))
    assert [finding[:2] for finding in findings] == [[seed, True] for seed in seeds], findings


@pytest.mark.parametrize("name", in_tier(SHIPPED, plain=["sft_8b_128k_one_node.json"]))
def test_a_shipped_config_passes_the_doctor(tiny, tmp_path, name):
    ranks, family, degrees, layout = SHIPPED[name]
    model = save(build(family), tiny, tmp_path / "model") if family else tiny.model(num_hidden_layers=7)
    changes = {"model_name_or_path": str(model), "output_dir": str(tmp_path / "out"), **degrees}
    (tmp_path / name).write_text(json.dumps(json.loads((ROOT / "configs" / name).read_text()) | changes))
    launch_cases(ranks, [(["doctor", "--task", name.partition("_")[0]], tmp_path / name)], WITHOUT_MACHINE_CHECKS)
    assert f"ok    the job on {layout}" in next(tmp_path.glob("*.log/workerlog.0")).read_text()
    assert not list(tmp_path.glob(".doctor*")) and not (tmp_path / "out").exists()


def test_those_are_all_the_shipped_configs_for_several_ranks():
    shipped = {path.name for path in (ROOT / "configs").iterdir() if "parallel_degree" in path.read_text()}
    assert shipped == set(SHIPPED)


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

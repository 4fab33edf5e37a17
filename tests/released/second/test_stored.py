"""What commit 8fafbbb stored opens whole, and leads to that commit's numbers."""

import re
from pathlib import Path

import pytest

from paddle_post.cli import main
from tests.released.comparing import assert_holds, assert_nothing_set_aside, assert_same_outcome
from tests.released.jobs import STOPPED_AFTER
from tests.released.second.jobs import COMPARE, JOBS, SAMPLE
from tests.released.surface import file_keys, lost, read_json, released, run_keys
from tests.tiny import snapshot


@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_run_resumes_and_a_finished_one_is_left_alone(stored, restore, capsys, name):
    job = JOBS[name]
    output, expected = restore(job.output), stored / job.finished
    job.run()
    log = capsys.readouterr().err
    assert f"after step {STOPPED_AFTER}" in log and not re.findall(r"^warning: .*(changed|aside)", log, re.MULTILINE)
    assert_same_outcome(output, expected, 5e-5)
    if (expected / "rollouts.jsonl").exists():
        assert_holds(read_json(output / "rollouts.jsonl"), read_json(expected / "rollouts.jsonl"))
    assert lost(run_keys(output), released()["run files"].get(name, {})) == []
    assert_nothing_set_aside()

    output.rename("resumed")
    before = snapshot(restore(job.finished, to=output))
    job.run()
    assert "finished already" in capsys.readouterr().err and snapshot(output) == before


def test_the_stopped_runs_hold_what_they_are_there_for(stored):
    assert (stored / f"runs/grpo/checkpoint-{STOPPED_AFTER}/sample.json").exists()
    assert list((stored / f"runs/expert-ranks/checkpoint-{STOPPED_AFTER}").glob("*.rank-*"))


@pytest.mark.parametrize("name", ["groups", "stopped"])
def test_a_sample_is_finished_or_resumed(stored, restore, name):
    restore("outputs")
    assert main([*SAMPLE, f"outputs/{name}.jsonl"]) == 0
    lines, expected = read_json(Path(f"outputs/{name}.jsonl")), read_json(stored / "outputs/groups.jsonl")
    assert_holds(lines, [{key: value for key, value in line.items() if key != "sampled"} for line in expected])
    assert set(released()["outputs"]["sample"]) <= set(file_keys(Path(f"outputs/{name}.jsonl")))


@pytest.mark.parametrize("task", ["dpo", "kto", "rm", "sft"])
def test_a_sample_trains(restore, task):
    restore("outputs")
    flags = ["--model_name_or_path=models/talker", "--train_dataset_path=outputs/groups.jsonl", "--cache_dir=cache"]
    assert main([task, *flags, "--output_dir=run", "--max_steps=1"]) == 0


def test_a_comparison_reuses_its_replies_and_verdicts_and_replaces_its_files(stored, restore):
    restore("finished/grpo")
    restore("outputs")
    before = snapshot(restore("compare-cache"))
    assert main([*COMPARE, "outputs/compared.json"]) == 0
    assert snapshot(Path("compare-cache")) == before
    expected = read_json(stored / "outputs/compared.json")
    del expected["notes"]  # they are messages, and that commit repeated one for each model
    assert_holds(read_json(Path("outputs/compared.json")), expected)
    assert set(released()["outputs"]["compare"]) <= set(file_keys(Path("outputs/compared.json")))


def test_a_stopped_sample_keeps_no_score_of_a_reward_that_was_edited_since(restore):
    restore("outputs")
    with Path("data/rewards.py").open("a") as file:
        file.write("\ndef vowels(completions, **_): return [-7] * len(completions)\n")
    assert main([*SAMPLE, "outputs/stopped.jsonl"]) == 0
    lines = read_json(Path("outputs/stopped.jsonl"))
    assert {reply["rewards"]["vowels"] for line in lines for reply in line["details"] + line["left_out"]} == {-7}

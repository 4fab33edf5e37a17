"""Episodes on several ranks agree with one process, run each call once, and resume exactly."""

import signal

import pytest

from tests.episodes.jobs import calling_model, code, config, run_job
from tests.launching import Job, launch_cases, logged_steps
from tests.online.jobs import rollouts
from tests.tiny import assert_close_weights, assert_identical_run, metrics, read_lines, weights

RUN = {"template": "qwen3", "max_steps": 2, "do_eval": True, "num_generations_eval": 2, "sampling_batch_size": 2}
ENVIRONMENT = {"tools": [code("divide")], "environment_factory": code("RandomTally"), "reward_funcs": [code("tallied")]}
JOBS = {"tools": ("online_dpo", {"lora": True}), "environment": ("grpo", ENVIRONMENT | {"eval_replies": 3})}
CASES = [
    ("environment", None),
    ("environment", "tensor"),
    pytest.param("tools", "pipeline", marks=pytest.mark.thorough),
    pytest.param("environment", "context", marks=pytest.mark.thorough),
]


@pytest.mark.parametrize(("job", "axis"), CASES)
def test_a_layout_agrees_with_one_process_and_runs_each_call_once(tiny, tmp_path, monkeypatch, job, axis):
    (task, keys), ours, alone = JOBS[job], tmp_path / "ranks", tmp_path / "alone"
    monkeypatch.setenv("CALLS_FILE", str(tmp_path / "on_ranks"))
    launch_cases(2, [(task, config(tiny, ours, **RUN | keys | ({f"{axis}_parallel_degree": 2} if axis else {})))])
    monkeypatch.setenv("CALLS_FILE", str(tmp_path / "in_one"))
    run_job(tiny, alone, task, **RUN | keys)

    assert rollouts(ours) == rollouts(alone) and any("branches" in line for line in rollouts(alone))
    assert (tmp_path / "on_ranks").read_text() == (tmp_path / "in_one").read_text()
    for key in ("loss", "grad_norm", "entropy", "eval_reward", "tools/call_frequency", "eval_tools/failure_frequency"):
        assert metrics(alone, key) and metrics(ours, key) == pytest.approx(metrics(alone, key), rel=1e-3, abs=1e-6), key
    if job == "environment":
        assert read_lines(ours / "replies.jsonl") == read_lines(alone / "replies.jsonl")
        assert_close_weights(weights(ours), weights(alone), weights(calling_model(tiny, "qwen3")))


def test_killed_ranks_resume_bit_for_bit_though_their_tools_take_random_times(tiny, tmp_path):
    keys = ENVIRONMENT | {"template": "qwen3", "max_steps": 10, "save_steps": 3, "num_iterations": 2}
    killed, whole = (config(tiny, tmp_path / name, **keys, global_batch_size=2) for name in ("killed", "whole"))
    with Job(2, [["grpo", killed]], killed) as job:
        job.wait_until(lambda: logged_steps(tmp_path / "killed") >= 4)
        job.signal(signal.SIGKILL)
    assert not weights(tmp_path / "killed")
    launch_cases(2, [("grpo", killed), ("grpo", whole)])
    assert_identical_run(tmp_path / "killed", tmp_path / "whole")
    assert rollouts(tmp_path / "killed") == rollouts(tmp_path / "whole")

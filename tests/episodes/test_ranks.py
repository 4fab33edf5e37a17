"""Episodes on several ranks agree with one process, run each call once, and resume exactly."""

import signal

import pytest

from tests.episodes.jobs import calling_model, code, config, run_job
from tests.launching import Job, launch, launch_cases, logged_steps
from tests.online.jobs import rollouts
from tests.tiny import assert_close_weights, assert_identical_run, metrics, read_lines, weights

RUN = {"template": "qwen3", "max_steps": 2, "do_eval": True, "num_generations_eval": 2, "sampling_batch_size": 2}
ENVIRONMENT = {"tools": [code("divide")], "environment_factory": code("RandomTally"), "reward_funcs": [code("tallied")]}
JOBS = {"tools": ("online_dpo", {"lora": True}), "environment": ("grpo", ENVIRONMENT | {"eval_replies": 3})}


def test_data_and_tensor_ranks_agree_with_one_process_and_run_each_call_once(tiny, tmp_path, monkeypatch):
    check_layouts(tiny, tmp_path, monkeypatch, "environment", [{}, {"tensor_parallel_degree": 2}])


@pytest.mark.thorough
def test_so_do_stages_and_context_ranks_in_online_dpo_with_an_adapter(tiny, tmp_path, monkeypatch):
    layouts = [{"pipeline_parallel_degree": 2}, {"context_parallel_degree": 2}]
    check_layouts(tiny, tmp_path, monkeypatch, "tools", layouts)


def check_layouts(tiny, folder, monkeypatch, job, layouts):
    (task, keys), alone = JOBS[job], folder / "alone"
    monkeypatch.setenv("CALLS_FILE", str(folder / "in_one"))
    run_job(tiny, alone, task, **RUN | keys)
    assert any("branches" in line for line in rollouts(alone))
    monkeypatch.setenv("CALLS_FILE", str(folder / "on_ranks"))
    configs = [config(tiny, folder / f"ranks{place}", **RUN | keys | layout) for place, layout in enumerate(layouts)]
    for ours in launch_cases(2, [(task, path) for path in configs]):
        assert rollouts(ours) == rollouts(alone)
        for key in ("loss", "grad_norm", "entropy", "eval_reward", "tools/call_frequency", "eval_tools/call_frequency"):
            expected = metrics(alone, key)
            assert expected and metrics(ours, key) == pytest.approx(expected, rel=1e-3, abs=1e-6), key
        if job == "environment":
            assert read_lines(ours / "replies.jsonl") == read_lines(alone / "replies.jsonl")
            assert_close_weights(weights(ours), weights(alone), weights(calling_model(tiny, "qwen3")))
    assert (folder / "on_ranks").read_text() == (folder / "in_one").read_text() * len(layouts)


@pytest.mark.thorough
def test_tools_that_hang_on_every_rank_are_counted_and_the_ranks_exit(tiny, tmp_path):
    (tmp_path / "hanging.py").write_text(
        "import threading\n"
        "def add(a: int, b: int):\n"
        '    """Add.\\n\\nArgs:\\n    a: One.\\n    b: Two."""\n'
        '    return threading.Event().wait() if a == 1 else "9" * 10**7\n'
    )
    keys = {"tools": [f"{tmp_path}/hanging.py:add"], "tool_timeout": 0.2, "max_steps": 2}
    output = launch(2, config(tiny, tmp_path / "out", **keys), "grpo")
    assert weights(output) and set(metrics(output, "tools/failure_frequency").values()) == {1}
    assert all(max(metrics(output, f"tools/failures/{cause}").values()) for cause in ("timeout", "too_long"))


@pytest.mark.thorough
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

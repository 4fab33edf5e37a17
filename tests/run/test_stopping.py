"""A signal gives up work that would take too long, saves the last finished step, and changes no bit of the result."""

import multiprocessing
import signal
import time

import pytest

from paddle_post import Callback
from paddle_post.arguments import load_settings
from paddle_post.ops import adamw_update
from paddle_post.parallel.engine import Engine
from paddle_post.training.launch import train
from paddle_post.training.reference.reference import Reference
from paddle_post.weights.checkpoint_format import checkpoints
from tests.launching import Job, launch_cases, rank_logs
from tests.online import jobs
from tests.run import hangs
from tests.tiny import assert_identical_run, metrics

HANGING = {"reward_funcs": [f"{hangs.__file__}:hanging"]}
IMPATIENT = """
from contextlib import suppress
with suppress(ImportError):
    from paddle_post.training.control import rescue
    rescue.GRACE_SECONDS = 0
"""
STALLING = f"""{IMPATIENT}
from tests.run.hangs import stall_in_backward
for patch in stall_in_backward(3):
    setattr(*patch)
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("paddle_post.training.control.rescue.GRACE_SECONDS", 0)
    monkeypatch.setattr("paddle_post.training.control.rescue._POLL_SECONDS", 0.02)
    monkeypatch.setattr("paddle_post.training.control.rescue._UNWINDING_POLLS", 1000)  # this process must not be ended


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return jobs.run_job(tiny, tmp_path_factory.mktemp("unbroken") / "out", **HANGING)


def run(tiny, output, *callbacks, **changes):
    train(load_settings([str(tiny.config(output, **changes))]), callbacks)
    return output


def stall(*_):
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


def test_a_reward_can_terminate_its_children(tiny, tmp_path, unbroken):
    output = jobs.run_job(tiny, tmp_path / "out", reward_funcs=[f"{hangs.__file__}:time_limited"])
    assert metrics(output, "reward") == metrics(unbroken, "reward")


@pytest.mark.parametrize("way", hangs.HANGS)
def test_a_step_whose_reward_is_in_flight_is_given_up(tiny, tmp_path, unbroken, monkeypatch, way):
    output = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setenv("HANG", way)
        jobs.run_job(tiny, output, **HANGING)
    assert list(checkpoints(output)) == [hangs.AT_STEP] and not multiprocessing.active_children()
    assert_identical_run(jobs.run_job(tiny, output, **HANGING), unbroken)
    assert jobs.rollouts(output) == jobs.rollouts(unbroken)


class CountSteps(Callback):
    begun = 0

    def on_step_begin(self, run):
        self.begun += 1

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state):
        self.begun = state["begun"]


@pytest.mark.parametrize(
    "changes", [{"logging_steps": 4}, {"unified_checkpoint_config": "async_save", "save_steps": 2}]
)
def test_a_backward_pass_is_given_up(tiny, tmp_path, monkeypatch, changes):
    output, counter = tmp_path / "out", CountSteps()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        for change in hangs.stall_in_backward(3):
            patch.setattr(*change)
        run(tiny, output, CountSteps(), **changes)
    assert list(checkpoints(output)) == [2]
    assert_identical_run(run(tiny, output, counter, **changes), run(tiny, tmp_path / "whole", Callback(), **changes))
    assert counter.begun == 6


def test_an_evaluation_is_given_up_and_made_after_the_resume(tiny, tmp_path, monkeypatch):
    output, settings = tmp_path / "out", {"dev_dataset_path": tiny.dev_path, "do_eval": True, "eval_steps": 2}

    class Stall(Callback):
        def on_step_end(self, run):
            if run.step == 2:
                patch.setattr(Engine, "forward", stall)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        run(tiny, output, Stall(), **settings)
    assert list(checkpoints(output)) == [2] and not metrics(output, "eval_loss")
    assert_identical_run(run(tiny, output, **settings), run(tiny, tmp_path / "whole", Callback(), **settings))


def test_the_pass_of_a_reference_that_follows_the_policy_is_given_up(tiny, tmp_path, monkeypatch):
    output, score = tmp_path / "out", Reference.score
    settings = {"ref_model_update_steps": 3, "dev_dataset_path": tiny.dev_path, "do_eval": True}

    def stalling(reference, engine, check_stop):
        score(reference, engine, check_stop if reference.is_starting_model else stall)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Reference, "score", stalling)
        run(tiny, output, **settings)
    assert list(checkpoints(output)) == [3]
    assert_identical_run(run(tiny, output, **settings), run(tiny, tmp_path / "whole", **settings))


def test_an_update_that_has_begun_is_finished(tiny, tmp_path, monkeypatch):
    output, calls = tmp_path / "out", []

    def slow_update(*arguments):
        calls.append(adamw_update(*arguments))
        if len(calls) == 3:  # some weights have changed, and others have not
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("paddle_post.ops.adamw_update", slow_update)
        run(tiny, output)
    assert list(checkpoints(output)) == [1]
    assert_identical_run(run(tiny, output), run(tiny, tmp_path / "whole"))


def assert_given_up_and_resumed(ranks, task, config, whole, prelude, monkeypatch):
    with Job(ranks, [[task, config]], config, prelude) as job:
        assert job.wait(50) == [143] * ranks, rank_logs(config)
    assert list(checkpoints(config.with_suffix(""))) == [2] and "Traceback" not in rank_logs(config)
    monkeypatch.delenv("HANG", raising=False)
    assert_identical_run(*launch_cases(ranks, [(task, config), (task, whole)]))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"sharding": "stage3", "bf16": True}),
        pytest.param(4, {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_ranks_give_up_a_step_together(tiny, tmp_path, monkeypatch, ranks, layout):
    config, whole = (tiny.config(tmp_path / name, max_steps=4, **layout) for name in ("out", "whole"))
    assert_given_up_and_resumed(ranks, "dpo", config, whole, STALLING, monkeypatch)


def test_ranks_save_when_the_reward_of_one_hangs(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HANG", "regex")
    config, whole = (jobs.config(tiny, tmp_path / name, **HANGING) for name in ("out", "whole"))
    assert_given_up_and_resumed(2, "grpo", config, whole, IMPATIENT, monkeypatch)

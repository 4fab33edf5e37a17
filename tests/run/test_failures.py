"""Signals, kills, full disks and dead ranks, with real processes."""

import random
import signal
import time

import numpy as np
import pytest

from paddle_post.weights.checkpoint_format import checkpoints, find_damage
from tests.launching import (
    Job,
    isolated,
    launch,
    launch_cases,
    launch_command,
    logged_steps,
    rank_logs,
    rank_process,
    started,
    wait_until,
)
from tests.tiny import assert_identical_run, metrics, run, script


@pytest.mark.parametrize(
    ("ranks", "kills", "changes"),
    [
        (1, 12, {}),
        pytest.param(
            2, 6, {"tensor_parallel_degree": 2, "unified_checkpoint_config": "async_save"}, marks=pytest.mark.thorough
        ),
    ],
    ids=["one process", "two ranks"],
)
def test_kills_at_random_moments_change_no_bit(tiny, tmp_path, ranks, kills, changes):
    settings = {"global_batch_size": 2, "max_steps": 3 * kills + 5, "save_steps": 1, "save_total_limit": 2, **changes}
    (whole,) = launch_cases(ranks, [("dpo", tiny.config(tmp_path / "whole", **settings))])
    output = tmp_path / "killed"
    config = tiny.config(output, **settings)
    times = list(metrics(whole, "elapsed").values())
    step_seconds, rng, in_saves = np.median(np.diff(times)), random.Random(0), 0
    for kill in range(kills):
        done = logged_steps(output)
        with Job(ranks, [["dpo", config]], config) as job:
            if kill == 0:  # around the reference pass
                job.wait_until((output / "data_report.json").exists)
            else:
                job.wait_until(lambda done=done: logged_steps(output) > done)
            if kill % 2:  # leaves no doubt that saves are among the moments
                job.wait_until(lambda: any(output.glob(".saving*/config.json")))
            time.sleep(rng.uniform(0, step_seconds * (0.1 if kill % 2 else 2)))
            job.signal(signal.SIGSTOP)  # so that no rank sees another die
            job.signal(signal.SIGKILL)
            assert job.wait() == [-signal.SIGKILL] * ranks, rank_logs(config)
        in_saves += any(output.glob(".saving*"))
        assert not any(map(find_damage, checkpoints(output).values()))
    # The last stretch is the user's own command, in new processes with another hash seed and other addresses.
    with started(launch_command(ranks, config) if ranks > 1 else [*script(), config], config) as process:
        assert process.wait(400) == 0
    assert_identical_run(output, whole)
    assert in_saves >= kills // 4


def test_ctrl_c_saves_and_the_same_command_goes_on(tiny, tmp_path):
    whole, output = tiny.train(tmp_path / "whole", max_steps=60), tmp_path / "out"
    config = tiny.config(output, max_steps=60)
    with started([*script(), config], config) as process:
        wait_until(lambda: logged_steps(output), process)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert list(checkpoints(output)) == [logged_steps(output)] != [60]
    assert_identical_run(tiny.train(output, max_steps=60), whole)


def endless(tiny, output):
    return tiny.config(output, max_steps=10000, pipeline_parallel_degree=2)


def assert_saved_its_last_step(output):
    ((step, checkpoint),) = checkpoints(output).items()
    assert step == logged_steps(output) and find_damage(checkpoint) is None


@pytest.mark.thorough
def test_sigterm_to_the_launcher_makes_all_ranks_save(tiny, tmp_path):
    config = endless(tiny, tmp_path / "out")
    with started(launch_command(2, config), config) as process:
        wait_until(lambda: logged_steps(tmp_path / "out"), process)
        process.terminate()
        assert process.wait(60) != 0
    assert_saved_its_last_step(tmp_path / "out")


def test_sigterm_to_one_rank_makes_all_ranks_save(tiny, tmp_path):
    config = endless(tiny, tmp_path / "out")
    with Job(2, [["dpo", config]], config) as job:
        job.wait_until(lambda: logged_steps(tmp_path / "out"))
        job.signal(signal.SIGTERM, ranks=[1])
        assert all(job.wait()), rank_logs(config)
    assert_saved_its_last_step(tmp_path / "out")


def test_a_dead_rank_ends_the_job(tiny, tmp_path):
    config = endless(tiny, tmp_path / "out")
    with started(launch_command(2, config), config) as process:
        wait_until(lambda: logged_steps(tmp_path / "out"), process)
        rank_process(process, 1).kill()
        assert process.wait(60) != 0
    assert "Container failed" in config.with_suffix(".out").read_text()


RANK_1_LEAVES = """
import sys
from paddle_post.common.ranks import launched_rank
from paddle_post.training import launch
if launched_rank() == 1:
    launch.report_hints = lambda settings: settings.output_dir.name == "second" and sys.exit(1)
"""


def test_a_rank_that_leaves_between_two_jobs_is_not_waited_for(tiny, tmp_path):
    cases = [("dpo", tiny.config(tmp_path / name, max_steps=1)) for name in ("first", "second")]
    launch_cases(2, cases, RANK_1_LEAVES, status=1)
    assert "Rank 1 has ended early" in rank_logs(cases[0][1])


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"unified_checkpoint_config": "async_save"}),
        pytest.param(2, {"tensor_parallel_degree": 2}, marks=pytest.mark.thorough),
    ],
    ids=["in the background", "two ranks"],
)
def test_a_full_disk_is_named_and_loses_no_checkpoint(tiny, tmp_path, ranks, changes):
    whole = tiny.train(tmp_path / "whole", save_steps=2)
    size = sum(path.stat().st_size + 4096 for path in (whole / "checkpoint-2").iterdir())
    disk, rescued = tmp_path / "disk", tmp_path / "rescued"
    disk.mkdir()
    config = tiny.config(disk, save_steps=2, save_total_limit=1, **changes)
    command = launch_command(ranks, config) if ranks > 1 else [*script(), config]
    on_small_disk = (
        'mount -t tmpfs -o size=$1 none "$2"; from=$2 to=$3; shift 3; "$@" || status=$?; cp -r "$from" "$to"'
    )
    result = run(*isolated(f"{on_small_disk}; exit $status", size * 17 // 10, disk, rescued, *command), cwd=tmp_path)
    said = result.stderr + rank_logs(config)
    assert result.returncode == 1 and "No space left on device" in said and "Traceback" not in said, said
    assert list(checkpoints(rescued)) == [2]
    assert metrics(tiny.train(rescued, save_steps=2)) == pytest.approx(metrics(whole), rel=1e-4)


def test_bad_input_on_ranks_is_one_message(tiny, tmp_path):
    config = tiny.config(tmp_path / "out", train_dataset_path=tmp_path / "absent.jsonl")
    launch(2, config, status=2)
    assert "absent.jsonl" in rank_logs(config) and "Traceback" not in rank_logs(config)

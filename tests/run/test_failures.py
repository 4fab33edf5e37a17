"""Signals, kills, full disks and dead ranks, with real processes."""

import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from paddle_post.weights.checkpoint_format import checkpoints, find_damage
from tests.launching import (
    isolated,
    launch,
    launch_command,
    logged_steps,
    rank_logs,
    rank_process,
    started,
    wait_until,
)
from tests.tiny import assert_identical_run, metrics, run, script

RESTARTING = Path(__file__).with_name("restarting.py")


class Jobs:
    """Gives orders to restarting.py, and kills the processes that it forks."""

    def __init__(self, process, folder, ranks):
        self.process, self.folder, self.ranks, self.number = process, folder, ranks, -1

    def start(self, config):
        self.number += 1
        (order := self.folder / "order").write_text(str(config))
        order.rename(self.folder / f"{self.number}.order")

    def statuses(self):
        paths = [self.folder / f"{self.number}.{rank}.status" for rank in range(self.ranks)]
        wait_until(lambda: all(map(Path.exists, paths)), self.process)
        return {int(path.read_text()) for path in paths}

    def wait_until(self, condition):
        wait_until(lambda: condition() or any(self.folder.glob(f"{self.number}.*.status")), self.process)

    def kill(self):
        top = psutil.Process(self.process.pid)
        forked = [job for parent in (top.children() if self.ranks > 1 else [top]) for job in parent.children()]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that no rank sees another die
            for job in forked:
                job.send_signal(number)


@pytest.mark.parametrize(
    ("ranks", "kills", "changes"),
    [(1, 20, {}), (2, 6, {"tensor_parallel_degree": 2, "unified_checkpoint_config": "async_save"})],
    ids=["one process", "two ranks"],
)
def test_kills_at_random_moments_change_no_bit(tiny, tmp_path, ranks, kills, changes):
    settings = {"global_batch_size": 2, "max_steps": 3 * kills + 5, "save_steps": 1, "save_total_limit": 2, **changes}
    whole, output, orders = tmp_path / "whole", tmp_path / "killed", tmp_path / "orders"
    config = tiny.config(output, **settings)
    orders.mkdir()
    command = launch_command(ranks, orders, entry=[RESTARTING]) if ranks > 1 else [sys.executable, RESTARTING, orders]
    with started(command, orders) as process:
        jobs = Jobs(process, orders, ranks)
        jobs.start(tiny.config(whole, **settings))
        assert jobs.statuses() == {0}, rank_logs(orders)
        times = list(metrics(whole, "elapsed").values())
        step_seconds, rng, in_saves = np.median(np.diff(times)), random.Random(0), 0
        for kill in range(kills):
            done = logged_steps(output)
            jobs.start(config)
            if kill == 0:  # around the reference pass
                jobs.wait_until((output / "data_report.json").exists)
            else:
                jobs.wait_until(lambda done=done: logged_steps(output) > done)
            if kill % 2:  # leaves no doubt that saves are among the moments
                jobs.wait_until(lambda: any(output.glob(".saving*/config.json")))
            time.sleep(rng.uniform(0, step_seconds * (0.1 if kill % 2 else 2)))
            jobs.kill()
            assert jobs.statuses() == {-signal.SIGKILL}, rank_logs(orders)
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


@pytest.mark.parametrize("target", ["launcher", "one rank"])
def test_sigterm_makes_all_ranks_save(tiny, tmp_path, target):
    output = tmp_path / "out"
    config = tiny.config(output, max_steps=10000, pipeline_parallel_degree=2)
    with started(launch_command(2, config), config) as process:
        wait_until(lambda: logged_steps(output), process)
        (process if target == "launcher" else rank_process(process, 1)).terminate()
        assert process.wait(60) != 0
    ((step, checkpoint),) = checkpoints(output).items()
    assert step == logged_steps(output) and find_damage(checkpoint) is None


def test_a_dead_rank_ends_the_job(tiny, tmp_path):
    config = tiny.config(tmp_path / "out", max_steps=10000, pipeline_parallel_degree=2)
    with started(launch_command(2, config), config) as process:
        wait_until(lambda: logged_steps(tmp_path / "out"), process)
        rank_process(process, 1).kill()
        assert process.wait(60) != 0
    assert "Container failed" in config.with_suffix(".out").read_text()


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {"unified_checkpoint_config": "async_save"}), (2, {"tensor_parallel_degree": 2})],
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

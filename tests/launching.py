"""Real ranks through Paddle's launcher. Its stores listen on every interface, so they get a network of their own."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache

import psutil
import pytest

from tests.shared_data import ROOT
from tests.tiny import run, script


@cache
def _can_isolate():
    return bool(shutil.which("ip") and shutil.which("unshare")) and run("unshare", "-rnm", "true").returncode == 0


def isolated(shell_script, *arguments):
    """A command that runs the script with its own network and mounts."""
    if not _can_isolate():
        pytest.skip("needs Linux namespaces, with `unshare` and iproute2's `ip`")
    return ["unshare", "-rnm", "sh", "-ec", f"ip link set lo up; {shell_script}", "sh", *map(str, arguments)]


def launcher(ranks, log_dir, *options):
    return [
        sys.executable,
        "-m",
        "paddle.distributed.launch",
        "--nproc_per_node",
        ranks,
        "--log_dir",
        log_dir,
        *options,
    ]


def launch_command(ranks, config, task="dpo", entry=None):
    start = launcher(ranks, config.with_suffix(".log"), "--host", "127.0.0.1")
    return isolated('export GLOO_SOCKET_IFNAME=lo; exec "$@"', *start, *(entry or script(task)[1:]), config)


def rank_logs(config):
    return "\n".join(path.read_text()[-3000:] for path in sorted(config.parent.glob(f"{config.stem}.log*/workerlog.*")))


def launch(ranks, config, task="dpo", status=0, entry=None):
    with started(launch_command(ranks, config, task, entry), config) as process:
        assert process.wait(150) == status, rank_logs(config)
    return config.with_suffix("")


def launch_cases(ranks, cases, entry_prelude=None):
    """Runs each `(task, config)` in turn in the same real ranks, which start once. Returns their output folders.

    `task` may be a command's words, as in `["score", "dpo", "--output", path]`. A case may use what an earlier one
    wrote. `entry_prelude` is Python source that every rank runs first.
    """
    commands = [[*([task] if isinstance(task, str) else task), config] for task, config in cases]
    launch_commands(ranks, commands, cases[0][1].with_name(f"{cases[0][1].stem}-cases.json"), entry_prelude)
    return [config.with_suffix("") for _, config in cases]


def launch_commands(ranks, commands, listing, entry_prelude=None):
    """Each of `commands` is the words after `paddle-post`. `listing` is a file to write them to."""
    commands = [list(map(str, words)) for words in commands]
    listing.write_text(json.dumps({"prelude": entry_prelude or "", "commands": commands}))
    with started(launch_command(ranks, listing, entry=[ROOT / "tests" / "run_cases.py"]), listing) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(120 + 30 * len(commands))
        status = process.returncode
    marks = [listing.with_suffix(f".done.{rank}") for rank in range(ranks)]
    done = min(int(mark.read_text() or 0) if mark.exists() else 0 for mark in marks)
    if status != 0 or done < len(commands):
        where = f"case {done}, `{' '.join(commands[done])}`" if done < len(commands) else "the exit after the last case"
        pytest.fail(f"{'Timed out' if status is None else f'Status {status}'} in {where}\n{rank_logs(listing)}")


@contextmanager
def started(command, config):
    """Its output goes beside `config`. Whatever is left of it at the end is killed."""
    with config.with_suffix(".out").open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=config.parent)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        for each in (process, *children):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        wait_until(lambda: not any(map(_is_alive, children)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def rank_process(process, rank):
    children = psutil.Process(process.pid).children(recursive=True)
    return next(child for child in children if child.environ().get("PADDLE_TRAINER_ID") == str(rank))


def wait_until(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.003)


def logged_steps(output):
    path = output / "metrics.jsonl"
    return path.read_bytes().count(b'"grad_norm"') if os.path.exists(path) else 0

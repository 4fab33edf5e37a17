"""Real ranks under Paddle's launcher. Its stores listen on every interface, so they get a network of their own.

To run jobs on ranks, call `launch_cases(2, [("dpo", config), ...])`, or `Job` to send them signals. All tests share one
launch, whose ranks import Paddle once and fork for each call, so a call costs little and leaves nothing to the next.
`launch` and `launch_command` start a launcher of their own, for tests of what the launcher itself does.
"""

import atexit
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.shared_data import ROOT
from tests.tiers import slow
from tests.tiny import run, script

MOST_RANKS = 8
# Paddle's store sends each message in parts, and would wait 40 ms for the first part to be acknowledged.
_LOOPBACK = "ip link set lo up; ip route replace table local local 127.0.0.1 dev lo quickack 1"


@cache
def _can_isolate():
    return bool(shutil.which("ip") and shutil.which("unshare")) and run("unshare", "-rnm", "true").returncode == 0


def _require_isolation():
    slow("it starts ranks, or another program in a network of its own")
    if not _can_isolate():
        pytest.skip("needs Linux namespaces, with `unshare` and iproute2's `ip`")


def isolated(shell_script, *arguments):
    """A command that runs the script with its own network and mounts."""
    _require_isolation()
    return ["unshare", "-rnm", "sh", "-ec", f"{_LOOPBACK}; {shell_script}", "sh", *map(str, arguments)]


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


def launch_cases(ranks, cases, entry_prelude=None, status=0):
    """Runs each `(task, config)` in turn in the same new ranks. Returns their output folders.

    `task` may be a command's words, as in `["score", "dpo", "--output", path]`. A case may use what an earlier one
    wrote, and those on equal degrees are quickest side by side. `entry_prelude` is Python that every rank runs first.
    """
    commands = [[*([task] if isinstance(task, str) else task), config] for task, config in cases]
    launch_commands(ranks, commands, cases[0][1], entry_prelude, status)
    return [config.with_suffix("") for _, config in cases]


def launch_commands(ranks, commands, place, entry_prelude=None, status=0):
    """Each of `commands` is the words after `paddle-post`. What they print is in `rank_logs(place)`."""
    with Job(ranks, commands, place, entry_prelude) as job:
        statuses = job.wait(120 + 30 * len(commands))
    if statuses != [status] * ranks:
        begun = re.findall("^=== (.*)", (job.logs / "workerlog.0").read_text(), re.MULTILINE)
        pytest.fail(f"Statuses {statuses} in or after {begun[-1:]}\n{rank_logs(place)}")


class Job:
    """Commands that run on the first `ranks` of the shared launch, in new processes with this one's environment."""

    def __init__(self, ranks, commands, place, entry_prelude=None):
        assert ranks <= MOST_RANKS, "raise MOST_RANKS"
        self.ranks, self.logs = ranks, place.with_suffix(".log")
        self._launcher, pipes = _shared_launch()
        shutil.rmtree(self.logs, ignore_errors=True)
        self.logs.mkdir()
        order = {"ranks": ranks, "commands": [list(map(str, words)) for words in commands], "logs": str(self.logs)}
        order |= {"prelude": entry_prelude or "", "environment": dict(os.environ)}
        for pipe in pipes[:ranks]:
            print(json.dumps(order), file=pipe, flush=True)
        wait_until(lambda: None not in self._numbers("pid"), self._launcher)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.wait_until(lambda: None not in self.statuses(), or_end=False)

    def _numbers(self, kind):
        paths = (self.logs / f"{kind}.{rank}" for rank in range(self.ranks))
        return [int(path.read_text()) if path.exists() else None for path in paths]

    def statuses(self):
        """None for a rank that still runs."""
        return self._numbers("status")

    def signal(self, number, ranks=None):
        for rank, (pid, status) in enumerate(zip(self._numbers("pid"), self.statuses(), strict=True)):
            if status is None and (ranks is None or rank in ranks):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def wait_until(self, condition, or_end=True):
        wait_until(lambda: condition() or (or_end and set(self.statuses()) != {None}), self._launcher)

    def wait(self, seconds=60):
        """The statuses once all ranks have ended, or when the time is up, as it is soon after one has failed."""
        deadline = time.monotonic() + seconds
        while None in (statuses := self.statuses()) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + 20)
            time.sleep(0.03)
        return statuses


@cache
def _shared_launch():
    """The launcher's process, and a pipe for each rank's orders. It lasts as long as this process."""
    _require_isolation()
    lasting = ExitStack()
    atexit.register(lasting.close)
    folder = Path(lasting.enter_context(TemporaryDirectory()))
    pipes = []
    for rank in range(MOST_RANKS):
        os.mkfifo(folder / str(rank))
        # For reading too, or opening it would wait for the rank.
        pipes.append(lasting.enter_context(os.fdopen(os.open(folder / str(rank), os.O_RDWR), "w")))
    place = folder / "launch"
    command = launch_command(MOST_RANKS, place, entry=[ROOT / "tests" / "forking_rank.py"])
    return lasting.enter_context(started(command, place)), pipes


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
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, f"it has ended: {process.args}"
        time.sleep(0.003)


def logged_steps(output):
    path = output / "metrics.jsonl"
    return path.read_bytes().count(b'"grad_norm"') if os.path.exists(path) else 0

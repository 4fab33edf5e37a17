"""Start this node's ranks with Paddle's launcher, from the variables that PaddleFormers and ERNIEKit read."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.common.paddle_launcher import end_with_parent
from paddle_post.common.runtime import may_use_gpu

# A cluster's scheduler sets these to describe its nodes, but Paddle would read them as describing ranks.
_CLUSTER_VARIABLES = """
    PADDLE_TRAINERS_NUM PADDLE_TRAINER_ID PADDLE_TRAINERS PADDLE_TRAINER_ENDPOINTS DISTRIBUTED_TRAINER_ENDPOINTS
    PADDLE_WORKERS_IP_PORT_LIST PADDLE_NUM_GRADIENT_SERVERS PADDLE_ELASTIC_JOB_ID PADDLE_ELASTIC_TIMEOUT
    FLAGS_START_PORT"""
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Nodes:
    devices: list[str]  # this node's GPUs
    count: int
    rank: int | None  # None lets the launcher number them
    master: str | None
    log_dir: str

    @classmethod
    def of(cls, environment: Mapping[str, str], device: str) -> "Nodes":
        count, address = _number(environment, "NNODES", 1, 1 << 16) or 1, environment.get("MASTER_ADDR")
        if count > 1 and not address:
            raise InputError(f"NNODES is {count}, but MASTER_ADDR is unset. Set it to the first node's address.")
        # One node needs no meeting point, so two jobs on a machine never fight over its port.
        master = f"{address}:{_number(environment, 'MASTER_PORT', 1, 65535) or 8080}" if count > 1 else None
        rank = _number(environment, "RANK", 0, count - 1) if count > 1 else None
        log_dir = environment.get("PADDLEFORMERS_DIST_LOG") or environment.get("ERNIEKIT_DIST_LOG")
        default_log_dir = "log" if rank is None else f"log/node{rank}"  # nodes may share a working directory
        return cls(_devices(environment, device), count, rank, master, log_dir or default_log_dir)

    @property
    def ranks(self) -> int:
        return self.count * max(len(self.devices), 1)

    def command(self, arguments: Sequence[str]) -> list[str]:
        options = ["--log_dir", self.log_dir]
        options += ["--gpus", ",".join(self.devices)] if self.devices else ["--nproc_per_node", "1"]
        options += ["--nnodes", str(self.count), "--master", self.master] if self.master else []
        options += [] if self.rank is None else ["--rank", str(self.rank)]
        entry = [sys.executable, "-u", "-m", "paddle_post", *arguments]
        return [sys.executable, "-m", "paddle.distributed.launch", *options, *entry]


def is_rank() -> bool:
    return "PADDLE_RANK_IN_NODE" in os.environ or "PADDLE_LOCAL_RANK" in os.environ


def forget_cluster_variables() -> None:
    for name in _CLUSTER_VARIABLES.split():
        os.environ.pop(name, None)


def run_ranks(nodes: Nodes, arguments: Sequence[str]) -> None:
    """Runs the ranks. If one fails, this exits with its status, or with 128 plus the signal that stopped them."""
    logger.info(
        "Starting %d of %d ranks here. Their logs go to %s.", nodes.ranks // nodes.count, nodes.ranks, nodes.log_dir
    )
    with suppress(OSError):  # the launcher will report it
        os.makedirs(nodes.log_dir, 0o700, exist_ok=True)  # private, because the launcher logs the environment there
    received: list[int] = []
    heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP
    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in heeded}
    try:
        status = _wait_for(nodes.command(arguments), received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if status:
        raise SystemExit(128 + received[0] if received else _shell_status(status))


def _wait_for(command: list[str], received: list[int]) -> int:
    # It runs in a new session. Otherwise it would get a terminal's Ctrl-C twice, and would then not wait for the ranks.
    launcher, passed_on = subprocess.Popen(command, start_new_session=True, preexec_fn=end_with_parent), 0
    while launcher.poll() is None:
        for number in received[passed_on:]:
            launcher.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
            passed_on += 1
        time.sleep(_POLL_SECONDS)
    return launcher.returncode


def _shell_status(status: int) -> int:
    """The launcher exits with -N for a rank that signal N killed, which arrives here as 256 - N."""
    signed = status - 256 if status > 256 - 32 else status
    return 128 - signed if signed < 0 else signed


def _devices(environment: Mapping[str, str], device: str) -> list[str]:
    listed = environment.get("CUDA_VISIBLE_DEVICES", "all")
    if listed != "all":
        names = [name.strip() for name in listed.split(",") if name.strip()]
        return names[: names.index("-1")] if "-1" in names else names  # CUDA stops reading there
    # Asking Paddle would leave this process holding memory on a GPU.
    if not may_use_gpu(device):
        return []
    if not shutil.which("nvidia-smi"):
        logger.warning("Without nvidia-smi the GPUs can't be counted. List them in CUDA_VISIBLE_DEVICES.")
        return []
    lines = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout.splitlines()
    return [str(number) for number in range(sum(line.startswith("GPU ") for line in lines))]


def _number(environment: Mapping[str, str], name: str, least: int, most: int) -> int | None:
    text = environment.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InputError(
            f"{name} is {text[:40]!r} in the environment. Set it to a whole number from {least} to {most}."
        )
    return int(text) if text else None

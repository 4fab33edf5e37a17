"""How `paddle-post train` starts ranks, and how it ends with them."""

import os
import signal
import sys

import pytest

from paddle_post.cli import main, task_commands
from paddle_post.cli.launcher import Nodes
from paddle_post.common.errors import InputError

JOB = ["--stage", "SFT", "--model_name_or_path", "m"]


def options(**environment):
    command = Nodes.of(environment, "auto").command(["sft", "my job.yaml"])
    assert command[:3] == [sys.executable, "-m", "paddle.distributed.launch"]
    assert command[-6:] == [sys.executable, "-u", "-m", "paddle_post", "sft", "my job.yaml"]
    return " ".join(command[3:-6])


def test_the_launch_line_follows_their_variables():
    assert options(CUDA_VISIBLE_DEVICES="2, 3") == "--log_dir log --gpus 2,3"
    nodes = {"NNODES": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "6170"}
    assert (
        options(CUDA_VISIBLE_DEVICES="0", **nodes)
        == "--log_dir log/node1 --gpus 0 --nnodes 2 --master 127.0.0.1:6170 --rank 1"
    )
    assert [Nodes.of({"CUDA_VISIBLE_DEVICES": listed}, "auto").ranks for listed in ("", "-1", "5", "0,1,2")] == [
        1,
        1,
        1,
        3,
    ]


def test_without_a_list_every_gpu_gets_a_rank(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo '  MIG 1g'; echo 'GPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for installed, device, expected in [(True, "auto", ["0", "1"]), (True, "cpu", []), (False, "auto", [])]:
        monkeypatch.setattr("importlib.metadata.distributions", lambda name, found=installed: [name] * found)
        assert Nodes.of({}, device).devices == expected


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"NNODES": "two"}, "NNODES"),
        ({"NNODES": "2"}, "MASTER_ADDR"),
        ({"NNODES": "2", "MASTER_ADDR": "x", "RANK": "2"}, "RANK"),
    ],
)
def test_a_faulty_variable_is_named(environment, named):
    with pytest.raises(InputError, match=f"{named} is "):
        Nodes.of(environment, "cpu")


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Two GPUs, and a shell script in the launcher's place."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.chdir(tmp_path)
    return lambda script: monkeypatch.setattr(Nodes, "command", lambda *_: ["sh", "-c", script])


@pytest.mark.parametrize(("theirs", "ours"), [(2, 2), (1, 1), (247, 137)])
def test_the_ranks_status_is_passed_on(stand_in, theirs, ours):
    stand_in(f"exit {theirs}")
    with pytest.raises(SystemExit, match=f"^{ours}$"):
        main(["train", *JOB])


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.thorough), signal.SIGTERM])
def test_a_signal_is_passed_on_and_gives_the_shells_status(stand_in, tmp_path, number):
    wait = "for _ in $(seq 500); do sleep 0.02; done"
    stand_in(f"trap 'touch {tmp_path}/told; exit {number:d}' {number:d}; kill -{number:d} {os.getpid()}; {wait}")
    with pytest.raises(SystemExit, match=f"^{128 + number}$"):
        main(["train", *JOB])
    assert (tmp_path / "told").exists()


def test_no_ranks_start_for_faulty_settings_or_under_the_launcher(stand_in, monkeypatch, capsys):
    stand_in("exit 9")
    assert main(["train", *JOB, "--compute_type", "fp8"]) == main(["train", *JOB[2:]]) == 2
    assert "needs a config with `stage`" in capsys.readouterr().err
    ran = []
    monkeypatch.setattr(task_commands, "run", lambda command, argv, _: ran.append(argv[0]))
    monkeypatch.setenv("PADDLE_RANK_IN_NODE", "0")
    assert main(["train", *JOB]) == 0 and ran == ["sft"]

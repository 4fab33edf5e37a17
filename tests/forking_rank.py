"""A rank of the shared launch. It imports Paddle at its first order, and forks a new process for each.

An order is a line of JSON from `launching.Job`. The answers are files beside the logs: `pid.RANK` and `status.RANK`.
"""

import gc
import json
import os
import sys
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

RANK = os.environ["PADDLE_TRAINER_ID"]


@cache
def import_product():
    from paddle_post.common.runtime import start_paddle

    start_paddle("cpu")
    import paddle_post.cli
    import paddle_post.training.launch
    import paddle_post.training.loop  # noqa: F401

    gc.freeze()  # a collection would copy every page into the fork


def take_environment(order):
    """The test's own, with what the launcher would have set for this many ranks."""
    launched = {name: value for name, value in os.environ.items() if name.startswith(("PADDLE_", "GLOO_"))}
    launched |= dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(order["ranks"]))
    launched["PADDLE_TRAINER_ENDPOINTS"] = ",".join(launched["PADDLE_TRAINER_ENDPOINTS"].split(",")[: order["ranks"]])
    os.environ.clear()
    os.environ.update(order["environment"] | launched)


def run(order, logs):
    """One command after another, up to the first that fails."""
    from paddle_post.cli import main
    from paddle_post.common import machine

    with (logs / f"workerlog.{RANK}").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(logs.parent)
    take_environment(order)
    machine.thread_count.cache_clear()
    exec(order["prelude"], {"__name__": "prelude"})
    for number, words in enumerate(order["commands"]):
        print(f"=== case {number}: {' '.join(words)}", file=sys.stderr, flush=True)
        if status := main(words):
            return status
    return 0


def answer(logs, kind, number):
    (partial := logs / f"partial.{RANK}").write_text(str(number))
    partial.rename(logs / f"{kind}.{RANK}")


if __name__ == "__main__":
    # Gloo's threads then don't interrupt one another, which with more ranks than cores saves a fifth of the CPU time.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with Path(sys.argv[1]).with_name(RANK).open() as orders:
        for order in map(json.loads, orders):
            import_product()
            logs = Path(order["logs"])
            if not (pid := os.fork()):
                sys.exit(run(order, logs))
            answer(logs, "pid", pid)
            answer(logs, "status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

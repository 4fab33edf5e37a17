"""`doctor`."""

import argparse

from paddle_post.arguments import TASKS, load_settings
from paddle_post.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG ...] [--configs NAME ...] [--KEY VALUE ...]"
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), help="Default: a GPU, if found.")
    parser.add_argument("--task", choices=TASKS, help="Default: the one that the configs point to, or else dpo.")
    parser.epilog = (
        "Given a job's settings, it also trains a small model on that job's layout and batch shape. "
        "To check several ranks: python -m paddle.distributed.launch --gpus 0,1 paddle-post doctor args.json"
    )


def run(options: argparse.Namespace) -> None:
    from paddle_post.common.runtime import start_paddle  # not needed for --help
    from paddle_post.planning import infer_task

    job, words = None, options.rest
    if words:
        flags = ["--device", options.device] if options.device else []
        job = load_settings([*words, *flags], options.task or infer_task(words))
    elif options.task:
        raise InputError("--task is for a job's settings. Give its config too.")
    device = start_paddle(job.training.device if job else options.device or "auto")

    from paddle_post.doctor.examination import examine  # needs Paddle

    examine(device, job)

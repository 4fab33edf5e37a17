"""Trains each task for 2,000 steps, dense and with experts, and fails if resident memory keeps growing.

    python tools/memory_growth.py                                  # all twelve runs
    python tools/memory_growth.py --tasks grpo --models experts    # only this one

The models are tiny and random. Each run has a process of its own, logs every step, and evaluates and saves every
100 steps. Growth is measured from the end of the first tenth of the run to its last step. Two more
columns show a small leak long before resident memory does: the bytes that `malloc` has handed out, and the number of
Python's small blocks. It needs Linux with glibc.
"""

import argparse
import ctypes
import gc
import json
import logging
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped, unused-ignore]

from paddle_post import Callback, Run
from paddle_post.arguments import TASKS, load_settings
from paddle_post.common.runtime import start_paddle

MIB = 1 << 20
LIMIT, STEPS = 20 * MIB, 2000
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "llama"},
    "experts": {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 16},
}
_SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_EPOCH_STEPS, _SAVE_STEPS = 50, 100


class Memory(NamedTuple):
    resident: int  # bytes
    allocated: int  # bytes
    blocks: int


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def current_memory() -> Memory:
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    heap = mallinfo()
    return Memory(psutil.Process().memory_info().rss, heap.uordblks + heap.hblkhd, sys.getallocatedblocks())


class _Probe(Callback):
    def __init__(self, steps: Sequence[int]) -> None:
        self.steps, self.readings = steps, list[Memory]()

    def on_step_end(self, run: Run) -> None:
        if run.step in self.steps:
            self.readings.append(current_memory())


def evenness(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs among a random model's replies, so that the steps have a gradient."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def growth(task: str, model: str, steps: int, settled: int, changes: dict[str, Any] | None = None) -> Memory:
    """Runs the job in this process, and returns its growth after step `settled`. `changes` are further settings."""
    start_paddle("cpu")

    from paddle_post.doctor.miniature import write_miniature
    from paddle_post.parallel.layout import Layout
    from paddle_post.training.launch import train

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {
            "model_name_or_path": f"{name}/model",
            "train_dataset_path": f"{name}/train.jsonl",
            "dev_dataset_path": f"{name}/dev.jsonl",
            "output_dir": f"{name}/output",
            "cache_dir": f"{name}/cache",
            "device": "cpu",
            "max_seq_len": 96,
            "global_batch_size": 2,
            "max_steps": steps,
            "logging_steps": 1,
            "do_eval": True,
            "evaluation_strategy": "steps",
            "eval_steps": _SAVE_STEPS,
            "save_steps": _SAVE_STEPS,
            "save_total_limit": 1,
            "disable_tqdm": True,
        }
        if task in ("grpo", "online_dpo"):
            keys |= {"reward_funcs": [f"{__file__}:evenness"], "num_generations": 4, "max_completion_length": 8}
        elif task == "distill":
            keys |= {"teacher_model_name_or_path": str(folder / "reference"), "max_completion_length": 8}
        elif task != "rm":
            keys |= {"eval_replies": 2, "eval_reply_length": 8}
        (folder / "args.json").write_text(json.dumps(keys | (changes or {})))
        settings = load_settings([str(folder / "args.json")], task)
        write_miniature(settings, _SIZES | MODELS[model], Layout(), folder, [0.3] * _EPOCH_STEPS)
        train(settings, [probe := _Probe([settled, steps])])
    return Memory(*(after - before for before, after in zip(*probe.readings, strict=True)))


def _silence() -> None:
    logging.disable(logging.WARNING)
    sys.stdout = tempfile.TemporaryFile("w")  # noqa: SIM115


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    if args.steps < 10:
        parser.error("--steps must be at least 10.")
    settled, faults = args.steps // 10, 0
    print(f"Growth in MiB from step {settled} to step {args.steps}. Resident memory must grow by less than 20.")
    print(f"{'task':<12}{'model':<9}{'resident':>9}{'allocated':>11}{'blocks':>9}", flush=True)
    for task in args.tasks:
        for model in args.models:
            with ProcessPoolExecutor(1, get_context("spawn"), _silence) as process:
                grown = process.submit(growth, task, model, args.steps, settled).result()
            faults += (is_fault := grown.resident >= LIMIT)
            row = f"{task:<12}{model:<9}{grown.resident / MIB:>9.1f}{grown.allocated / MIB:>11.1f}{grown.blocks:>9}"
            print(row + "  FAULT" * is_fault, flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())

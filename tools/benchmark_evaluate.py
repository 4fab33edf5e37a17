"""Our lm-eval back end beside the harness's transformers one, on the same GSM8K items.

Each has a process to itself and is loaded and warm, in float32. Ours has no cache of answers.
The time is the harness's whole `evaluate` call. It fails if an item's result differs. Run nothing else meanwhile.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.measure import put_tools_last
from gsm8k_tasks import write_tasks

from paddle_post.common import machine
from paddle_post.weights.loading.find import fetch_model

_KINDS = ("letters", "numbers", "written")
_LOGP_TOLERANCE = 1e-3


def timed(lm: Any, task: Any, items: int) -> tuple[float, list[Any]]:
    """Seconds, and the response to each request."""
    from lm_eval import evaluator

    task.set_fewshot_seed(0)
    started = time.perf_counter()
    results = evaluator.evaluate(lm=lm, task_dict={"tasks": {task.task_name: task}}, limit=items, bootstrap_iters=0)
    seconds = time.perf_counter() - started
    return seconds, [reply[0] for sample in results["samples"][task.task_name] for reply in sample["resps"]]


def best_batch(peer: Any, task: Any, items: int, sizes: list[int]) -> tuple[int, float, list[Any]]:
    """Tries the sizes in turn for as long as the peer gets faster."""
    best: tuple[int, float, list[Any]] = (0, float("inf"), [])
    for size in sizes:
        peer.batch_size_per_gpu = size
        seconds, responses = timed(peer, task, items)
        print(f"  transformers, {items} items, batch size {size}: {seconds:.1f} s", flush=True)
        if seconds >= best[1]:
            break
        best = (size, seconds, responses)
    return best


def agreement(ours: list[Any], theirs: list[Any]) -> tuple[bool, str]:
    if isinstance(ours[0], str):
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        return same == len(ours), f"{same} of {len(ours)} replies identical"
    logps, flags = np.abs(np.array(ours) - np.array(theirs)).max(axis=0)
    return bool(logps < _LOGP_TOLERANCE and not flags), f"log-probs within {logps:.1e}, is_greedy equal: {not flags}"


def load_cases(files: dict[str, Path], args: argparse.Namespace) -> dict[Any, int]:
    """Each task with its number of items."""
    from paddle_post.evaluation.tasks import load_tasks

    tasks = load_tasks(list(map(str, files.values())), (), allows_code=False)["tasks"]
    tasks["gsm8k_written"].set_config("generation_kwargs", {"max_gen_toks": args.max_gen_toks}, update=True)
    tasks["gsm8k_written"].set_config("num_fewshot", 2)
    return {tasks[f"gsm8k_{name}"]: items for name in _KINDS if (items := getattr(args, name))}


def warm_up(lm: Any) -> None:
    """It also leaves ours with no prefix of the task before."""
    from lm_eval.api.instance import Instance

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    lm.loglikelihood([Instance("loglikelihood", {}, (f"{time.time()}" + " warm" * 50, " up"), 0)])


def run_peer(folder: Path, files: dict[str, Path], args: argparse.Namespace) -> dict[str, tuple[int, float, list[Any]]]:
    import torch
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.set_num_threads(machine.thread_count())
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    peer, results = HFLM(model, tokenizer=PreTrainedTokenizerFast.from_pretrained(folder)), {}
    warm_up(peer)
    for task, items in load_cases(files, args).items():
        print(task.task_name, flush=True)
        if task.OUTPUT_TYPE == "generate_until":
            results[task.task_name] = best_batch(peer, task, items, [items >> n for n in range(items.bit_length())])
        else:
            probe = 4 if task.task_name == "gsm8k_letters" else 1  # four sequences, as it scores letters in one pass
            peer.batch_size_per_gpu = size = best_batch(peer, task, probe, [1, 2, 4])[0]
            results[task.task_name] = (size, *timed(peer, task, items))
    return results


def run_ours(folder: Path, files: dict[str, Path], args: argparse.Namespace) -> dict[str, tuple[float, list[Any]]]:
    from paddle_post.evaluation.backend import PaddlePostLM

    ours, results = PaddlePostLM(folder, device="cpu"), {}
    for task, items in load_cases(files, args).items():
        warm_up(ours)
        results[task.task_name] = timed(ours, task, items)
        print(f"paddle-post, {task.task_name}, {items} items: {results[task.task_name][0]:.1f} s", flush=True)
    return results


def main() -> None:
    put_tools_last()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's test.jsonl.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--letters", type=int, default=24, help="Items with choices of one token. 0 leaves them out.")
    parser.add_argument("--numbers", type=int, default=6, help="Items with longer choices, and their own examples.")
    parser.add_argument("--written", type=int, default=8, help="Items with a generated answer.")
    parser.add_argument("--max_gen_toks", type=int, default=64)
    args = parser.parse_args()
    folder = fetch_model(args.model, "--model")
    print(f"{args.model} on {machine.describe()}", flush=True)
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=work, TQDM_DISABLE="1")
        files = write_tasks(args.data, Path(work))
        numbers = files["gsm8k_numbers"]  # examples drawn for each item: little but its choices shares a prefix
        numbers.write_text(numbers.read_text().replace("first_n", "default"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ours = process.submit(run_ours, folder, files, args).result()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            theirs = process.submit(run_peer, folder, files, args).result()

    all_agree = True
    for name, (seconds, responses) in ours.items():
        size, their_seconds, their_responses = theirs[name]
        agrees, how = agreement(responses, their_responses)
        all_agree &= agrees
        print(
            f"{name}: transformers {their_seconds:.1f} s at batch size {size}, paddle-post {seconds:.1f} s, "
            f"{their_seconds / seconds:.2f} times the speed; {how}"
        )
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()

"""Training beside TRL: each a whole process, from the same rows and model to a saved result, with empty caches."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks import rows
from benchmarks.measure import Cost, measure, measure_call
from paddle_post.common import machine
from paddle_post.common.runtime import start_paddle

HH_FILE = "hh_harmless_test.jsonl.gz"
FAST_ATTENTION = {"use_flash_attention": True, "use_attn_mask_start_row_indices": True, "device": "cpu"}


@dataclass(frozen=True)
class Case:
    task: str
    file: str
    read: Callable[[Path], Iterator[rows.Row]]
    size: int
    batch: int
    probe_size: int  # rows on which TRL's micro-batch is chosen, and so the largest that is tried
    lora_rank: int = 0


CASES = {
    "dpo": Case("dpo", HH_FILE, rows.hh_pairs, 64, 8, 4),
    "dpo_long": Case("dpo", "dpo_en_demo.json", rows.sharegpt_pairs, 6, 2, 2),
    "lora": Case("dpo", HH_FILE, rows.hh_pairs, 16, 8, 4, lora_rank=8),
    "sft": Case("sft", HH_FILE, rows.hh_chats, 32, 8, 4),
    "rm": Case("rm", "oasst_trees.jsonl", rows.oasst_lists, 16, 4, 2),
}


def compare(case: Case, model: Path, data: Path, work: Path, default_padding: bool) -> None:
    """TRL pads to a multiple of 128 for the sake of GPUs. That is turned off, and with `default_padding` also on."""
    own = list(islice(case.read(data / case.file), case.size))
    peers = rows.as_pairs(own) if case.task == "rm" else own
    # As many steps as ours, or fewer.
    peer_batch = 1 << (-(-len(peers) * case.batch // len(own)) - 1).bit_length()
    print(f"{len(own)} rows, {case.batch} a step; TRL gets {len(peers)}, {peer_batch} a step", flush=True)
    job = {"task": case.task, "model": model, "output": work / "trl", "lora_rank": case.lora_rank, "batch": peer_batch}

    sample = rows.write_rows(work / "probe.jsonl", _typical(peers, min(case.probe_size, len(peers))))
    precisions = [False, True] if machine.has_bfloat16() else [False]
    trials = measure_call(
        "trl_peer", "probe", **job, rows=sample, precisions=precisions, pad_to_multiple_of=None
    ).result
    for trial in trials:
        print("  TRL's probe with micro-batch {micro_batch}, bf16 {bf16}: {seconds:.1f} s".format(**trial), flush=True)
    best = min(trials, key=lambda trial: trial.pop("seconds"))

    ours = _train(case, model, rows.write_rows(work / "rows.jsonl", own), len(own), work)
    job |= best | {"rows": rows.write_rows(work / "trl.jsonl", peers)}
    for name, padding in [("TRL", None), ("TRL, default padding", "auto")][: 1 + default_padding]:
        peer = measure_call("trl_peer", "train", **job, pad_to_multiple_of=padding)
        if peer.result["rows"] != len(peers):
            sys.exit(f"TRL trained on {peer.result['rows']} of {len(peers)} rows")
        print(
            f"  {name}: {peer.seconds:.1f} s, {peer.peak_gib:.2f} GiB; its steps {peer.result['seconds']:.1f} s. "
            f"Ours: {peer.seconds / ours.seconds:.2f} times the speed, {ours.peak_gib / peer.peak_gib:.2f} the memory",
            flush=True,
        )


def _typical(all_rows: list[rows.Row], count: int) -> list[rows.Row]:
    """Evenly spaced in length, and mixed so that neighbours differ about as much as shuffled rows do."""
    ordered = sorted(all_rows, key=lambda row: len(json.dumps(row)))
    spaced = [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]
    return spaced[::2] + spaced[1::2]


def _train(case: Case, model: Path, path: Path, count: int, work: Path) -> Cost:
    settings: dict[str, Any] = FAST_ATTENTION | {
        "model_name_or_path": model,
        "train_dataset_path": path,
        "output_dir": work / "ours",
        "cache_dir": work / "cache",
        "global_batch_size": case.batch,
        "learning_rate": 1e-6,
        "logging_steps": 1,
        "max_seq_len": 8192,
        "bf16": machine.has_bfloat16(),
    }
    if case.lora_rank:
        settings |= {"lora": True, "lora_rank": case.lora_rank}
    (work / "args.json").write_text(json.dumps(settings, default=str))
    rate_before = measure_call("cases", "matmul_rate").result
    cost = measure([sys.executable, "-m", "paddle_post", case.task, work / "args.json"])
    rates = (rate_before, measure_call("cases", "matmul_rate").result)
    steps = [json.loads(line) for line in (work / "ours" / "metrics.jsonl").read_text().splitlines()]
    if (trained := sum(step["examples"] for step in steps)) != count:
        sys.exit(f"paddle-post trained on {trained} of {count} rows")
    reached = float(re.findall(r"ran at (\S+) model GFLOP/s", cost.output)[-1])
    print(
        f"  paddle-post: {cost.seconds:.1f} s, {cost.peak_gib:.2f} GiB; its steps {reached:.0f} GFLOP/s, which is "
        f"{reached / mean(rates):.0%} of the matmul rate ({rates[0]:.0f} before, {rates[1]:.0f} after)",
        flush=True,
    )
    return cost


def matmul_rate() -> float:
    """In GFLOP/s. Called in a process of its own, so that our tuning does not reach the peer's environment."""
    start_paddle("cpu")
    from paddle_post import ops

    precision = ops.Precision("bfloat16" if machine.has_bfloat16() else "float32")
    return median(ops.peak_flops(precision) or 0 for _ in range(20)) / 1e9

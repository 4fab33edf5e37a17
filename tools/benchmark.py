"""DPO beside TRL in one run: each a whole process in float32, from the same files to a saved model.

Our caches start empty, so tokenising and the reference pass are in our time. Run nothing else meanwhile.
"""

import argparse
import gzip
import json
import re
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from measure_process import Cost, measure

from paddle_post.common import machine
from paddle_post.common.hub import SMALL_FILES, WEIGHT_FILES, model_folder

TOOLS = Path(__file__).resolve().parent


def messages(transcript: str) -> list[dict[str, str]]:
    _, *parts = re.split(r"\n\n(Human|Assistant): ?", transcript)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[role], "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def read_pairs(path: Path, count: int) -> list[dict[str, Any]]:
    """The first hh-rlhf rows that differ in a last, non-empty turn, in the layout that both trainers read."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        sides = ((messages(row["chosen"]), messages(row["rejected"])) for row in map(json.loads, file))
        plain = (
            {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}
            for chosen, rejected in sides
            if chosen[:-1] == rejected[:-1] and chosen[-1]["content"].strip() and rejected[-1]["content"].strip()
        )
        return list(islice(plain, count))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_ours(model: Path, rows: Path, batch: int, work: Path) -> Cost:
    settings = {
        "model_name_or_path": str(model),
        "train_dataset_path": str(rows),
        "output_dir": str(work / "ours"),
        "cache_dir": str(work / "cache"),
        "global_batch_size": batch,
        "learning_rate": 1e-6,
        "use_flash_attention": True,
        "use_attn_mask_start_row_indices": True,
        "device": "cpu",
    }
    (work / "args.json").write_text(json.dumps(settings))
    return measure([sys.executable, TOOLS.parent / "llm" / "run_dpo.py", work / "args.json"], work / "ours.log")


def run_trl(model: Path, rows: Path, batch: int, micro_batch: int, work: Path) -> tuple[Cost, float]:
    """The whole process, and the seconds that its steps took."""
    command = [sys.executable, TOOLS / "trl_dpo.py", model, rows, work / "trl", batch, micro_batch]
    return measure(command, work / "trl.log"), json.loads((work / "trl" / "seconds.json").read_text())


def best_micro_batch(model: Path, rows: Path, batch: int, work: Path) -> int:
    """Doubles it for as long as TRL's step gets faster."""
    best, best_seconds, size = 1, float("inf"), 1
    while batch % size == 0:
        _, seconds = run_trl(model, rows, batch, size, work)
        print(f"TRL's first {batch} pairs with micro-batch {size}: {seconds:.1f} s", flush=True)
        if seconds >= best_seconds:
            break
        best, best_seconds, size = size, seconds, 2 * size
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="An hh-rlhf file, such as harmless-base/test.jsonl.gz.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8, help="Pairs a step.")
    args = parser.parse_args()
    model = model_folder(args.model, "--model", SMALL_FILES + WEIGHT_FILES)
    pairs = read_pairs(args.data, args.pairs)
    print(f"{len(pairs)} pairs, {args.batch} a step, on {machine.describe()}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        micro_batch = best_micro_batch(model, write_rows(work / "probe.jsonl", pairs[: args.batch]), args.batch, work)
        rows = write_rows(work / "rows.jsonl", pairs)
        trl, _ = run_trl(model, rows, args.batch, micro_batch, work)
        ours = run_ours(model, rows, args.batch, work)
    for name, cost in {f"TRL, micro-batch {micro_batch}": trl, "paddle-post": ours}.items():
        print(f"{name:<20}{cost.seconds:8.1f} s{cost.peak_gib:8.2f} GiB")
    print(
        f"{trl.seconds / ours.seconds:.2f} times TRL's speed in {ours.peak_gib / trl.peak_gib:.2f} of its peak memory"
    )


if __name__ == "__main__":
    main()

"""Time and peak memory of `paddle-post preprocess sft`, beside TRL's preparation of the same rows on the same cores.

python tools/benchmark_data.py [--rows 100000 1000000] [--trl_rows 100000] [--file chats.jsonl]
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from benchmarks.measure import Cost, hand_back, measure, put_tools_last

from paddle_post.common.hub import model_folder
from paddle_post.common.machine import cpu_facts
from paddle_post.data.store.workers import worker_count

_MAX_SEQ_LEN = 2048
_BLOCK_ROWS = 10_000
_CORE_WORDS = 8_000
_INVENTED_WORDS = 2_000_000


def generated_rows(model: Path, seed: int) -> Iterator[str]:
    """Chats of one or two exchanges, whose words follow Zipf's law, and thin out faster beyond a core vocabulary.

    The common words are the tokenizer's own. The long tail is compounds and numbers, so that new words keep coming,
    as they do in real text.
    """
    vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    pieces = sorted(vocabulary, key=vocabulary.get)
    common = [piece[1:] for piece in pieces if piece[0] in "Ġ▁" and piece[1:].isascii() and piece[1:].isalpha()]
    rng = np.random.default_rng(seed)
    parts = rng.integers(len(common), size=(_INVENTED_WORDS, 2)).tolist()
    words = common + [common[a] + common[b] if a % 8 else str(b) for a, b in parts]
    ranks = np.arange(len(words)) + 2.7
    shares = np.cumsum(1 / ranks / np.maximum(ranks / _CORE_WORDS, 1) ** 0.8)
    marks = [""] * 24 + [",", ",", ".", ".", ".\n"]
    while True:
        sizes = rng.integers([6, 15, 4, 10], [30, 90, 20, 60], size=(_BLOCK_ROWS, 4))
        drawn = shares.searchsorted(rng.random(sizes.sum()) * shares[-1]).tolist()
        after = rng.integers(len(marks), size=len(drawn)).tolist()
        stream = (words[word] + marks[mark] for word, mark in zip(drawn, after, strict=True))
        for lengths, is_long in zip(sizes.tolist(), rng.random(_BLOCK_ROWS) < 0.25, strict=True):
            texts = [" ".join(itertools.islice(stream, n)).replace("\n ", "\n").rstrip(",.\n") for n in lengths]
            messages = [
                {"role": ("user", "assistant")[turn % 2], "content": text[0].upper() + text[1:] + "?."[turn % 2]}
                for turn, text in enumerate(texts[: 4 if is_long else 2])
            ]
            yield json.dumps({"messages": messages}) + "\n"


def write_files(lines: Iterator[str], counts: list[int], folder: Path) -> dict[int, Path]:
    """Each smaller file is the start of the largest."""
    paths = {count: folder / f"rows_{count}.jsonl" for count in sorted(counts, reverse=True)}
    for count, path in paths.items():
        with path.open("w", encoding="utf-8") as file:
            written = sum(bool(file.write(line)) for line in itertools.islice(lines, count))
        if written < count:
            raise SystemExit(f"The file has {written:,} rows, and {count:,} were asked for. Lower --rows.")
        lines = _lines_of(path)
    return paths


def _lines_of(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8") as file:
        yield from file


def prepare_with_trl(model: str, rows: str, folder: str) -> None:
    """What SFTTrainer does to a file before its first step, on every core. Hands back its seconds and tokens."""
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    config = AutoConfig.from_pretrained(model, num_hidden_layers=1)  # the weights play no part
    network, tokenizer = AutoModelForCausalLM.from_config(config), PreTrainedTokenizerFast.from_pretrained(model)
    settings = SFTConfig(
        output_dir=folder,
        max_length=_MAX_SEQ_LEN,
        assistant_only_loss=True,
        dataset_num_proc=worker_count(),
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    started = time.monotonic()
    data = load_dataset("json", data_files=rows, split="train", cache_dir=folder)
    trainer = SFTTrainer(network, settings, train_dataset=data, processing_class=tokenizer)
    seconds = time.monotonic() - started
    tokens = sum(len(chunk.flatten()) for chunk in trainer.train_dataset.data.column("input_ids").chunks)
    hand_back({"prepared_in": seconds, "tokens": tokens})


def main() -> None:
    put_tools_last()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl_rows", type=int, nargs="*", default=[100_000], help="the sizes at which TRL runs too")
    parser.add_argument("--file", type=Path, help="JSON Lines of `messages`, instead of generated rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which the rows and the stores stay")
    parser.add_argument("--run_trl", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run_trl:
        return prepare_with_trl(*arguments.run_trl)

    model = model_folder(arguments.model, "--model")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # neither side is timed on the network
    print(f"{worker_count()} cores of {cpu_facts().get('model name', 'an unknown CPU')}\n")
    print("| Rows | Tokens | Program | Seconds | Rows a second | CPU seconds | Peak MiB |\n" + "|---" * 7 + "|")

    def show(count: int, tokens: int, program: str, cost: Cost, seconds: float | None = None) -> None:
        """`seconds` are those of a part of the process, whose CPU time is not known."""
        cpu, seconds = "" if seconds else f"{cost.cpu_seconds:.1f}", seconds or cost.seconds
        times = f"{seconds:.1f} | {count / seconds:,.0f} | {cpu}"
        print(f"| {count:,} | {tokens:,} | {program} | {times} | {cost.peak_gib * 1024:,.0f} |", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=not arguments.keep)  # a warm cache would be no measurement
        lines = _lines_of(arguments.file) if arguments.file else generated_rows(model, arguments.seed)
        for count, path in sorted(write_files(lines, [*arguments.rows, *arguments.trl_rows], folder).items()):
            output = folder / f"output_{count}"
            flags = {"model_name_or_path": model, "train_dataset_path": path, "max_seq_len": _MAX_SEQ_LEN}
            flags |= {"cache_dir": folder / "cache", "output_dir": output}
            command = [
                sys.executable,
                "-m",
                "paddle_post",
                "preprocess",
                "sft",
                *(f"--{k}={v}" for k, v in flags.items()),
            ]
            for program in ("`preprocess`", "`preprocess` again"):
                ours = measure(command, family=True)
                tokens = json.loads((output / "data_report.json").read_bytes())["train"]["tokens"]
                show(count, tokens, program, ours)
            if count in arguments.trl_rows:
                theirs = measure(
                    [sys.executable, __file__, "--run_trl", str(model), str(path), f"{scratch}/trl_{count}"],
                    family=True,
                )
                inner = theirs.result
                show(count, inner["tokens"], "TRL, whole process", theirs)
                show(count, inner["tokens"], "TRL, without its start", theirs, inner["prepared_in"])


if __name__ == "__main__":
    main()

"""Time and peak memory of every command, as a whole process, on a small input and on one ten times as large.

python tools/benchmark_commands.py FOLDER [--only CASE ...] [--checkout ../old]
python tools/benchmark_commands.py --summary
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.command_cases import CASES, Job
from benchmarks.command_inputs import TEXT_FILE, Inputs, command_line
from benchmarks.measure import TOOLS, Cost, measure, measure_call

from paddle_post.common.tables import markdown_table

_GROWTH = 10
_WITHOUT_PADDLE = ("preprocess", "inspect", "plan", "convert", "merge-lora", "report")


def _command(job: Job) -> Cost:
    command = [sys.executable, "-m", "paddle_post", *command_line(*job)]
    return measure(command, family=job.words[0] in ("preprocess", "inspect"))  # which start workers


def _costs(name: str, job: Job, scratch: Path) -> Iterator[tuple[str, Cost]]:
    """Each form of the job starts in an empty folder, which also takes its caches."""
    for in_python in (False, True)[: 1 + CASES[name].in_python]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            os.chdir(folder)
            os.environ["HF_DATASETS_CACHE"] = folder
            if in_python:
                yield f"`{name}`, in Python", measure_call("python_forms", "call", **job._asdict())
            else:
                yield f"`{name}`", _command(job)
            if CASES[name].resume:
                yield f"`{name}`, resumed", _command(job._replace(keys=job.keys | CASES[name].resume))
            os.chdir(scratch)


def run(names: list[str], inputs: Inputs, checkout: Path, results: Path) -> None:
    os.environ.update(PYTHONPATH=str(checkout), HF_HUB_OFFLINE="1")
    os.chdir(results.parent)  # `python -m` would prefer a package in the working folder
    is_warm = False
    for name in names:
        case = CASES[name]
        for size in (case.size, _GROWTH * case.size):
            job = case.job(inputs, size)
            if not is_warm and job.words[0] not in _WITHOUT_PADDLE:  # the first job may compile the kernels
                is_warm = bool(list(_costs("nf4", CASES["nf4"].job(inputs, 1), results.parent)))
            for title, cost in _costs(name, job, results.parent):
                line = {"checkout": str(checkout), "case": name, "title": title, "size": size, "unit": case.unit}
                line |= {"seconds": round(cost.seconds, 2), "mib": round(cost.peak_gib * 1024)}
                print(f"{title}, {size:,} {case.unit}: {line['seconds']} s, {line['mib']} MiB", file=sys.stderr)
                with results.open("a") as file:
                    file.write(json.dumps(line) + "\n")


def summary(results: Path, names: list[str]) -> str:
    """A table for each checkout, with the latest result of each case."""
    latest: dict[str, dict[str, dict[int, Any]]] = {}
    lines = [line for line in map(json.loads, results.read_bytes().splitlines()) if line["case"] in names]
    for line in sorted(lines, key=lambda line: names.index(line["case"])):
        latest.setdefault(line["checkout"], {}).setdefault(line["title"], {})[line["size"]] = line
    tables = []
    for checkout, by_title in latest.items():
        rows = [["Case", "Small input", "Seconds", "At 10 times", "Growth", "Peak MiB", "At 10 times", "Growth"]]
        for title, by_size in by_title.items():
            size = CASES[next(iter(by_size.values()))["case"]].size
            if (small := by_size.get(size)) and (large := by_size.get(_GROWTH * size)):
                rows.append([title, f"{size:,} {small['unit']}"])
                for key, style in (("seconds", ".1f"), ("mib", ",")):
                    rows[-1] += [f"{small[key]:{style}}", f"{large[key]:{style}}", f"{large[key] / small[key]:.1f}"]
        tables.append(f"{checkout}\n\n{markdown_table(rows)}")
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help=f"It holds {TEXT_FILE}.")
    add("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--checkout", type=Path, default=TOOLS.parent, help="The checkout whose code is timed. Default: this one.")
    add("--results", type=Path, default=Path("output/commands.jsonl"), help="The inputs are kept beside this file.")
    add("--summary", action="store_true", help="Print what has been measured, and run nothing.")
    args = parser.parse_args()
    results = args.results.resolve()
    if args.summary and not results.exists():
        parser.error(f"{results} does not exist. Run some cases first.")
    if not args.summary:
        if not (args.folder and (args.folder / TEXT_FILE).exists()):
            parser.error(f"give a folder that holds {TEXT_FILE}, or --summary")
        results.parent.mkdir(parents=True, exist_ok=True)
        inputs = Inputs(results.parent / "command_inputs", args.folder.resolve() / TEXT_FILE)
        run(args.only, inputs, args.checkout.resolve(), results)
    print(summary(results, args.only))


if __name__ == "__main__":
    main()

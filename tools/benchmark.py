"""Speed and memory beside TRL and torch on this CPU. Run nothing else meanwhile. See docs/benchmarks.md."""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import attention, decoding, llama_cpp, passes
from benchmarks.agent import AGENT, warmed_up
from benchmarks.cases import CASES, HH_FILE, SMALL_MODEL, TEACHER_KEY, Case
from benchmarks.comparison import Comparison
from benchmarks.random_model import RANDOM_QWEN, random_qwen
from benchmarks.results import Results

from paddle_post.common import machine
from paddle_post.weights.loading.find import fetch_model

_PASSES = ["decoding", "ideas", "attention", "memory"]
_USUAL = [*(name for name, case in CASES.items() if case.is_usual), *_PASSES]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, files = parser.add_argument, ", ".join(sorted({case.file for case in CASES.values()}))
    add("data", type=Path, nargs="?", help=f"A folder that holds {files}.")
    add("--only", nargs="+", choices=[*CASES, *_PASSES], default=_USUAL, help=f"Default: {' '.join(_USUAL)}.")
    add("--model", help="For every case, in place of its own model.")
    add("--teacher", help="For the cases that distil, in place of their own teacher.")
    add("--rows", type=int, help="For every case, in place of its own number.")
    add("--skip", type=int, default=0, help="Start after this many rows, to time rows that nothing was tuned on.")
    add("--runs", type=int, default=3, help="Of each trainer. With 0, only TRL's variant is chosen.")
    precision = "bfloat16" if machine.has_bfloat16() else "float32"
    add("--precision", choices=["float32", "bfloat16"], default=precision, help="Of every trainer's matmuls.")
    add("--trl", type=json.loads, default={}, help='Choices that the trial is not to make, as {"weights": "float32"}.')
    add("--without-trl", action="store_true")
    add("--peer-checkout", type=Path, help="Another checkout of paddle-post, to run beside this one.")
    add("--llama-cpp", type=Path, help=f"For decoding, a folder that holds {' and '.join(llama_cpp.PROGRAMS)}.")
    add("--results", type=Path, default=Path("output/benchmark.jsonl"), help="Each trial and run adds a line to it.")
    add("--summary", action="store_true", help="Only print what the results file holds.")
    args = parser.parse_args()
    if args.summary:
        if not args.results.is_file():
            parser.error(f"There is no {args.results}.")
        return args

    needs = {name: case.file for name, case in CASES.items()} | {"ideas": HH_FILE}
    for file in (needs[part] for part in args.only if part in needs):
        if not args.data or not (args.data / file).is_file():
            parser.error(f"Give a folder that holds {file}. docs/benchmarks.md says where it comes from.")
    if args.teacher and not any(TEACHER_KEY in case.keys for name, case in CASES.items() if name in args.only):
        parser.error("--teacher is for the cases that distil, and --only names none of them.")
    if args.llama_cpp and "decoding" not in args.only:
        parser.error("--llama-cpp is for decoding, and --only does not name it.")
    if args.llama_cpp and not all((args.llama_cpp / name).is_file() for name in llama_cpp.PROGRAMS):
        parser.error(f"--llama-cpp needs a folder that holds {' and '.join(llama_cpp.PROGRAMS)}.")
    if args.peer_checkout and not (args.peer_checkout / "paddle_post").is_dir():
        parser.error(f"{args.peer_checkout} is not a checkout of paddle-post.")
    if min(args.runs, args.skip) < 0 or (args.rows is not None and args.rows < 1):
        parser.error("--rows must be at least 1, and --runs and --skip at least 0.")
    if args.precision == "bfloat16" and not machine.has_bfloat16():
        parser.error("This CPU does not multiply in bfloat16.")
    choices = [case.trl_choices(args.precision) for name, case in CASES.items() if name in args.only]
    if not isinstance(args.trl, dict):
        parser.error("--trl takes a JSON object.")
    for key, value in args.trl.items():
        if not any(value in choice.get(key, []) for choice in choices):
            parser.error(f"--trl: none of these cases can have {key} {value}. They have {json.dumps(choices)}.")
    return args


def compare(name: str, case: Case, model: Path, args: argparse.Namespace, work: Path) -> None:
    comparison = Comparison(name, case, model, args.data, args.precision, work, Results(args.results))
    if args.peer_checkout:
        comparison.add_checkout(args.peer_checkout.resolve())
    if case.has_trl and not args.without_trl:
        comparison.add_trl(args.trl)
    comparison.run(args.runs)


def find_folder(name: str, args: argparse.Namespace) -> Path:
    results_folder = args.results.parent.resolve()
    if name == AGENT:
        return warmed_up(results_folder, fetch_model(SMALL_MODEL, "--model"), args.data / CASES["episodes"].file)
    if name == RANDOM_QWEN:
        return random_qwen(results_folder, fetch_model(SMALL_MODEL, "--model"))
    return fetch_model(name, "--model")


def main() -> None:
    args = parse_arguments()
    if args.summary:
        print(Results(args.results).summary())
        return
    names = {part: args.model or (CASES[part].model if part in CASES else SMALL_MODEL) for part in args.only}
    models = {name: find_folder(name, args) for name in set(names.values())}
    taught = (part for part in args.only if part in CASES and TEACHER_KEY in CASES[part].keys)
    teachers = {part: fetch_model(args.teacher or CASES[part].keys[TEACHER_KEY], "--teacher") for part in taught}
    # Neither side is timed on the network.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="NO")
    print(machine.describe())
    for part, name in names.items():
        print(f"\n{part}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if part == "decoding":
                decoding.compare(models[name], args.precision, args.runs, args.llama_cpp, Path(folder))
            elif part == "ideas":
                passes.compare_ideas(models[name], args.data / HH_FILE, Path(folder))
            elif part == "attention":
                attention.compare()
            elif part == "memory":
                passes.show_memory(models[name])
            else:
                case = replace(CASES[part], model=name, size=args.rows or CASES[part].size, skip=args.skip)
                if part in teachers:
                    case = replace(case, keys=case.keys | {TEACHER_KEY: str(teachers[part])})
                compare(part, case, models[name], args, Path(folder))


if __name__ == "__main__":
    main()

"""Speed and memory beside TRL and torch on this CPU. Run nothing else meanwhile. See docs/performance.md."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import attention, cases, passes

from paddle_post.common import machine
from paddle_post.weights.model_folder import fetch_model

PARTS = [*cases.CASES, "ideas", "attention", "memory"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    files = ", ".join(sorted({case.file for case in cases.CASES.values()}))
    parser.add_argument("data", type=Path, help=f"A folder that holds {files}.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="For every case, in place of its own number.")
    parser.add_argument("--default_padding", action="store_true", help="Also run TRL with its default padding.")
    args = parser.parse_args()
    needs = {name: case.file for name, case in cases.CASES.items()} | {"ideas": cases.HH_FILE}
    for file in (needs[part] for part in args.only if part in needs):
        if not (args.data / file).is_file():
            parser.error(f"{args.data} has no {file}. docs/performance.md says where it comes from.")
    model = fetch_model(args.model, "--model")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # neither side is timed on the network
    print(machine.describe())
    for part in args.only:
        print(f"\n{part}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if part == "ideas":
                passes.compare_ideas(model, args.data / cases.HH_FILE, Path(folder))
            elif part == "attention":
                attention.compare()
            elif part == "memory":
                passes.show_memory(model)
            else:
                case = replace(cases.CASES[part], size=args.rows or cases.CASES[part].size)
                cases.compare(case, model, args.data, Path(folder), args.default_padding)


if __name__ == "__main__":
    main()

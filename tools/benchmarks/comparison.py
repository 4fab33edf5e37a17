"""One case's trainers, taking turns. A run is a whole process, from the same rows and model to a saved result."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import matmul, rows
from benchmarks.cases import FAST_ATTENTION, Case
from benchmarks.measure import TOOLS, Cost, measure, measure_call
from benchmarks.results import Line, Results
from paddle_post.common import machine

_SIZES = {"reply_tokens": "completions/mean_length", "calls": "tools/call_frequency"}
_COMPILE = "from paddle_post.ops.cpu import native; native.library()"


class Comparison:
    def __init__(
        self, name: str, case: Case, model: Path, data: Path, precision: str, work: Path, results: Results
    ) -> None:
        self._case, self._model, self._precision, self._work, self._results = case, model, precision, work, results
        self._setting = {"case": name, "model": case.model, "precision": precision, "machine": machine.describe()}
        self._rows = list(islice(case.read(data / case.file), case.skip, case.skip + case.size))
        if not self._rows:
            sys.exit(f"{case.file} has no rows after its first {case.skip}. Give a smaller --skip.")
        self._rows_path = rows.write_rows(work / "rows.jsonl", self._rows)
        # Each takes an empty folder, for its output and its caches.
        self._trainers: dict[str, Callable[[Path], tuple[Cost, Line]]] = {
            trainer: partial(self._run_checkout, TOOLS.parent, keys)
            for trainer, keys in ({"paddle-post": case.keys} | case.baselines).items()
        }

    def add_checkout(self, checkout: Path) -> None:
        measure(["env", "-C", checkout, sys.executable, "-c", _COMPILE])  # or its first run would be charged for that
        self._trainers["the other checkout"] = partial(self._run_checkout, checkout, self._case.keys)

    def add_trl(self, fixed: dict[str, Any]) -> None:
        """In its fastest variant of those that have the `fixed` choices."""
        case = self._case
        trl_rows = rows.as_pairs(self._rows) if case.task == "rm" else self._rows
        job = {"task": case.task, "model": self._model, "keys": case.keys, "precision": self._precision}
        choices = case.trl_choices(self._precision)
        choices |= {key: [value] for key, value in fixed.items() if key in choices}
        job["variant"] = self._choose_variant(job, choices, _typical(trl_rows, min(case.trial_size, len(trl_rows))))
        job["rows"] = rows.write_rows(self._work / "trl.jsonl", trl_rows)
        # As many steps as ours, or fewer.
        job["batch"] = 1 << (-(-len(trl_rows) * min(case.batch, len(self._rows)) // len(self._rows)) - 1).bit_length()
        self._trainers["TRL"] = partial(_run_trl, job, len(trl_rows))

    def run(self, turns: int) -> None:
        if not turns:
            return
        setting = self._setting | {"began": datetime.now().isoformat(timespec="seconds")}
        sizes = {"rows": len(self._rows), "skip": self._case.skip}
        shared = setting | sizes | {"matmul_gflops": matmul.rates(self._precision)}
        for _ in range(turns):
            for trainer, train in self._trainers.items():
                with TemporaryDirectory(dir=self._work) as folder:
                    cost, facts = train(Path(folder))
                costs = {"seconds": cost.seconds, "cpu_seconds": cost.cpu_seconds, "peak_gib": cost.peak_gib}
                self._results.add("run", shared | {"trainer": trainer} | costs | facts)
                print(f"  {trainer}: {cost.seconds:.1f} s, {cost.peak_gib:.2f} GiB", flush=True)
        print(self._results.summary(**setting), flush=True)

    def _choose_variant(self, job: dict[str, Any], choices: dict[str, list[Any]], sample: list[rows.Row]) -> Line:
        """The trial is run once for a results file."""
        if all(len(values) == 1 for values in choices.values()):
            return {key: value for key, (value,) in choices.items()}
        setting = self._setting | {"version": version("trl"), "choices": choices, "rows": len(sample)}
        if not self._results.find("trial", **setting):
            path = rows.write_rows(self._work / "trial.jsonl", sample)
            one_step = {"rows": path, "batch": len(sample), "output": self._work / "trial"}
            trial = measure_call("trl_trial", "choose", choices=choices, **job, **one_step).result
            self._results.add("trial", setting | trial)
        trial = self._results.find("trial", **setting)[-1]
        for tried in trial["tried"]:
            outcome = tried.get("error") or f"{tried['seconds']:.1f} s"
            print(f"  TRL's trial of {json.dumps(tried['variant'])}: {outcome}", flush=True)
        return trial["best"]

    def _run_checkout(self, checkout: Path, keys: dict[str, Any], folder: Path) -> tuple[Cost, Line]:
        settings = FAST_ATTENTION | {
            "model_name_or_path": self._model,
            "train_dataset_path": self._rows_path,
            "output_dir": folder / "output",
            "cache_dir": folder / "cache",
            "global_batch_size": self._case.batch,
            "num_train_epochs": 1,
            "learning_rate": 1e-6,
            "logging_steps": 1,
            "save_strategy": "no",  # as in TRL: the final model, and no checkpoint
            "max_seq_len": 8192,
            "bf16": self._precision == "bfloat16",
        }
        (folder / "args.json").write_text(json.dumps(settings | keys, default=str))
        script = checkout / "llm" / f"run_{self._case.task}.py"
        cost = measure(["env", f"PYTHONPATH={checkout}", sys.executable, script, folder / "args.json"])
        steps = [json.loads(line) for line in (folder / "output" / "metrics.jsonl").read_text().splitlines()]
        if (trained := sum(step["examples"] for step in steps)) != len(self._rows):
            sys.exit(f"{checkout} trained on {trained} of {len(self._rows)} rows")
        facts = {"version": _commit(checkout)} | _of_steps(steps)
        if rate := re.search(r"ran at (\S+) model GFLOP/s", cost.output):
            facts["gflops"] = float(rate[1])
        return cost, facts


def _run_trl(job: dict[str, Any], count: int, folder: Path) -> tuple[Cost, Line]:
    cost = measure_call("trl_peer", "train", **job, output=folder)
    if cost.result["rows"] != count:
        sys.exit(f"TRL trained on {cost.result['rows']} of {count} rows")
    return cost, {"version": version("trl"), "variant": job["variant"]} | _of_steps(cost.result["steps"])


def _of_steps(steps: list[Line]) -> Line:
    """What shows that two trainers did the same work."""
    sizes = {name: [step[metric] for step in steps if metric in step] for name, metric in _SIZES.items()}
    return {"losses": [step["loss"] for step in steps]} | {name: mean(each) for name, each in sizes.items() if each}


def _commit(checkout: Path) -> str:
    if not (checkout / ".git").exists():
        return "outside git"
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty"]
    return subprocess.check_output(command, text=True).strip()


def _typical(all_rows: list[rows.Row], count: int) -> list[rows.Row]:
    """Evenly spaced in length."""
    ordered = sorted(all_rows, key=lambda row: len(json.dumps(row)))
    return [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]

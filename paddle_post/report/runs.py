"""What an output folder says about its run. The run may still be going, and any file but one may be absent."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object
from paddle_post.data import REPORT_FILES
from paddle_post.report.dev_sets import DevSet, read_dev_sets
from paddle_post.report.splits import SplitSummary, read_splits
from paddle_post.run.dev_scores import DEV_SCORES
from paddle_post.weights.checkpoint_format import METRICS

T = TypeVar("T")


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    name: str
    task: str
    finished: bool | None  # None where the folder does not say, as in a checkpoint
    settings: dict[str, Any]
    train: dict[str, Curve]  # by metric
    dev: dict[str, dict[str, Curve]]  # by dev set, then by metric
    splits: list[SplitSummary]
    dev_sets: list[DevSet]

    @property
    def steps(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.train.values()), default=0)


def dev_title(name: str) -> str:
    return f"dev {name}".strip()


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    return [_read_run(path, name) for path, name in zip(paths, _names(paths), strict=True)]


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]


def _read_run(folder: Path, name: str) -> RunRecord:
    data_report = folder / REPORT_FILES[0]
    if not ((folder / METRICS).is_file() or data_report.is_file()):
        raise InputError(f"{folder} has no {METRICS} and no {data_report.name}. Give a run's output_dir.")
    task, finished = _read(folder / "run.json", lambda run: (run["run"]["steps"]["task"], run["finished"]), ("", None))
    splits: list[SplitSummary] = _read(data_report, read_splits, [])
    sources = {split.dev_name: [source.title for source in split.sources] for split in splits}
    curves = _read_curves(folder / METRICS)
    return RunRecord(
        name=name,
        task=task,
        finished=finished,
        settings=_read(folder / "args.json", dict, {}),
        train={key: curve for key, curve in curves.items() if not key.startswith("eval_")},
        dev=_by_dev_set(curves),
        splits=splits,
        dev_sets=_read(folder / DEV_SCORES, lambda content: read_dev_sets(content, sources), []),
    )


def _read(path: Path, parse: Callable[[dict[str, Any]], T], absent: T) -> T:
    if not path.exists():
        return absent
    try:
        return parse(read_json_object(path))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is damaged, or comes from a newer paddle-post ({error!r}). Move it away to report on the rest."
        ) from None


def _read_curves(path: Path) -> dict[str, Curve]:
    try:
        texts = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    points: dict[str, dict[int, float]] = {}
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text, parse_int=float)
            step = int(line["step"])
        except (ValueError, TypeError, KeyError, OverflowError):
            if not text.strip() or not text.endswith(b"\n"):  # the last line may be half written
                continue
            raise InputError(f"{path}:{number} is not a JSON object with a step. Repair or delete that line.") from None
        for key, value in line.items():
            if key not in ("step", "elapsed") and _is_number(value) and not _all_tied(line, key):
                points.setdefault(key, {})[step] = value
    return {key: Curve(*np.array(sorted(values.items()), float).T) for key, values in points.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _all_tied(line: dict[str, Any], key: str) -> bool:
    """While the policy is still the reference, an accuracy of 0 only says that no reward differs."""
    return key.endswith("rewards/accuracies") and line[key] == line.get(key.removesuffix("accuracies") + "margins") == 0


def _by_dev_set(curves: dict[str, Curve]) -> dict[str, dict[str, Curve]]:
    """Keys are `eval_[NAME_]METRIC`, and both parts may hold underscores. Every set logs `examples`."""
    prefixes = [key.removesuffix("examples") for key in curves if key.startswith("eval_") and key.endswith("_examples")]
    sets: dict[str, dict[str, Curve]] = {}
    for key, curve in curves.items():
        if key.startswith("eval_"):
            prefix = max(filter(key.startswith, prefixes), key=len, default="eval_")
            sets.setdefault(prefix.removeprefix("eval_")[:-1], {})[key.removeprefix(prefix)] = curve
    return sets

"""Which curves and tables the page has. It holds no script and fetches nothing, and all text in it is escaped."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from paddle_post.common.errors import InputError
from paddle_post.common.files import atomic_file
from paddle_post.report.charts import FRAME, Chart, Series, curve_chart, number, scatter_chart
from paddle_post.report.findings import Finding, findings
from paddle_post.report.runs import Curve, RunRecord, dev_title, read_runs


class _Metric(NamedTuple):
    title: str
    percent: bool = False
    from_zero: bool = False


# In the page's order. Whatever else a run logs is drawn under its own name.
_METRICS = {
    "loss": _Metric("Loss"),
    "rewards/accuracies": _Metric("Reward accuracy", percent=True),
    "accuracy": _Metric("Accuracy", percent=True),
    "rewards/margins": _Metric("Reward margin"),
    "logps/chosen": _Metric("Log-prob of chosen replies"),
    "logps/rejected": _Metric("Log-prob of rejected replies"),
    "tokens_per_second": _Metric("Tokens a second", from_zero=True),
    "rewards/chosen": _Metric("Reward of chosen replies"),
    "rewards/rejected": _Metric("Reward of rejected replies"),
    "mfu": _Metric("Model FLOPs utilisation", percent=True, from_zero=True),
    "grad_norm": _Metric("Gradient norm", from_zero=True),
    "learning_rate": _Metric("Learning rate", from_zero=True),
}
_MAIN_SETTINGS = ("model_name_or_path", "train_dataset_path", "dpo_loss_type", "learning_rate", "global_batch_size")
_OPENING = b'initial-scale=1">\n<title>Training report: '
_SUMMARY_SHARE = 0.1  # of the training lines: one step's loss depends on its examples


def write_report(folders: Sequence[Path], output: Path) -> list[tuple[str, Finding]]:
    """Returns the trouble that the page points out, with each run's name."""
    if output.exists() and not _is_report(output):
        raise InputError(f"--output: {output} exists, and is not an earlier report. Give another name.")
    runs = read_runs(folders)
    found = [(run.name, finding) for run in runs for finding in findings(run)]
    page = _render(runs, found)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(output) as file:
            file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"--output: cannot write {output}: {error.strerror}. Give a writable place.") from None
    return found


def _is_report(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _OPENING in file.read(1024) or not path.stat().st_size
    return False


def _render(runs: Sequence[RunRecord], found: Sequence[tuple[str, Finding]]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "commas": "{:,}".format, "percent": "{:.1%}".format}
    environment.globals |= {"frame": FRAME, "dev_title": dev_title, "scatter_chart": scatter_chart}
    dev_names = list(dict.fromkeys(name for run in runs for name in run.dev))
    logged = dict.fromkeys(key for run in runs for curves in (run.train, *run.dev.values()) for key in curves)
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        findings=found,
        dev_names=dev_names,
        summary=_summary(runs, dev_names),
        charts=[_chart(key, runs, dev_names) for key in _METRICS if key in logged],
        other_charts=[_chart(key, runs, dev_names) for key in logged if key not in _METRICS],
        settings=_settings(runs),
    )


def _chart(key: str, runs: Sequence[RunRecord], dev_names: Sequence[str]) -> Chart:
    series = []
    for colour, run in enumerate(runs):
        if key in run.train:
            series.append(Series(run.name, colour, None, run.train[key]))
        for name, curves in run.dev.items():
            if key in curves:
                series.append(Series(f"{run.name}, {dev_title(name)}", colour, dev_names.index(name), curves[key]))
    title, percent, from_zero = _METRICS.get(key, _Metric(key, percent="accurac" in key))
    return curve_chart(title, series, percent, from_zero)


def _summary(runs: Sequence[RunRecord], dev_names: Sequence[str]) -> dict[str, list[str]]:
    """Each row's cell for each run."""
    rows = {
        "Task": [run.task for run in runs],
        "Steps": [f"{run.steps:,}" + ", not finished" * (run.finished is False) for run in runs],
        "Training loss": [_change(run.train.get("loss"), _SUMMARY_SHARE) for run in runs],
    }
    for name in dev_names:
        for key in ("loss", "accuracy", "rewards/accuracies", "rewards/margins"):
            cells = [_dev_change(run.dev.get(name, {}), key) for run in runs]
            rows[f"{_METRICS[key].title} on {dev_title(name)}"] = cells
    rates = (run.train.get("tokens_per_second") for run in runs)
    rows["Tokens a second, median"] = [number(float(np.median(rate.values))) if rate else "" for rate in rates]
    return {title: cells for title, cells in rows.items() if any(cells)}


def _dev_change(curves: dict[str, Curve], key: str) -> str:
    curve, margins = curves.get(key), curves.get("rewards/margins")
    if curve and margins and key == "rewards/accuracies" and margins.steps[0] < curve.steps[0]:
        return f"all tied → {number(curve.values[-1], percent=True)}"
    return _change(curve, 0, _METRICS[key].percent)


def _change(curve: Curve | None, share: float, percent: bool = False) -> str:
    if curve is None:
        return ""
    count = max(int(share * len(curve.values)), 1)
    first, last = (number(part.mean(), percent) for part in (curve.values[:count], curve.values[-count:]))
    return f"{first} → {last}" if len(curve.values) > 1 else last


def _settings(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    """The main ones, and all in which the runs that have them differ."""
    rows = {}
    for key in dict.fromkeys([*_MAIN_SETTINGS, *(key for run in runs for key in run.settings)]):
        cells = [_setting(run, key) for run in runs]
        given = {cell for cell, run in zip(cells, runs, strict=True) if key in run.settings}
        if key != "output_dir" and len(given) > (key not in _MAIN_SETTINGS):
            rows[key] = cells
    return rows


def _setting(run: RunRecord, key: str) -> str:
    value = run.settings.get(key, "")
    if key == "train_dataset_path":  # unless another key has taken its place
        value = run.settings.get("train_datasets") or run.settings.get("dataset_name_or_path") or value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

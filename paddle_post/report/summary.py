"""The report's tables. Each maps a row's title to one cell for each run."""

import json
from collections.abc import Sequence

import numpy as np

from paddle_post.common.statistics import Interval
from paddle_post.report.charts import number
from paddle_post.report.metrics import alike, family_of, metric
from paddle_post.report.ranking import Ranking
from paddle_post.report.runs import RunRecord
from paddle_post.run.records.history import Curve, dev_title

Table = dict[str, list[str]]

_MAIN_SETTINGS = ("model_name_or_path", "train_dataset_path", "dpo_loss_type", "learning_rate", "global_batch_size")
_NAMES = ("output_dir", "logging_dir", "run_name", "cache_dir", "hub_model_id")  # they differ as a matter of course
_DEV_METRICS = ("replies/reward", "loss", "accuracy", "rewards/accuracies", "rewards/margins")
_SHARE = 0.1  # the share of training lines averaged at each end, since one step's loss is noisy


def summary(runs: Sequence[RunRecord], dev_names: Sequence[str]) -> Table:
    rows = {
        "Task": [run.task for run in runs],
        "Steps": [f"{run.steps:,}" + ", not finished" * (run.finished is False) for run in runs],
        "Saved step": [f"{run.model_step:,}" if run.model_step else "" for run in runs],
    }

    def add(title: str, key: str, cells: list[str]) -> None:
        for ending, group in alike(key, runs).items():
            names = {run.name for run in group}
            rows[title + ending] = [cell * (run.name in names) for cell, run in zip(cells, runs, strict=True)]

    for key in ("reward", "loss"):
        add(f"Training {key}", key, [_change(_until(run.train, run.model_step).get(key), _SHARE) for run in runs])
    for name in dev_names:
        judged = [_until(run.dev_curves.get(name, {}), run.judged_step) for run in runs]
        passes = (key for curves in judged for key in curves if family_of(key)[0] == "pass@K")
        for key in ("reward", *passes, *_DEV_METRICS):
            title = "Reward of greedy replies" if key == "replies/reward" else metric(key).title
            add(f"{title} on {dev_title(name)}", key, [_dev_change(curves, key) for curves in judged])
    speeds = (run.train.get("tokens_per_second") for run in runs)
    rates = (speed.values[speed.values > 0] if speed else () for speed in speeds)  # a step may have nothing to learn
    rows["Tokens a second, median"] = [number(float(np.median(rate))) if len(rate) else "" for rate in rates]
    return {title: cells for title, cells in rows.items() if any(cells)}


def _until(curves: dict[str, Curve], step: int | None) -> dict[str, Curve]:
    cut = {key: curve.until(step) if step else curve for key, curve in curves.items()}
    return {key: curve for key, curve in cut.items() if len(curve.steps)}


def _dev_change(curves: dict[str, Curve], key: str) -> str:
    """An arrow starts at the starting model, as the verdict does. Where that is not known there is none."""
    if (curve := curves.get(key)) is None:
        return ""
    margins, last = curves.get("rewards/margins"), number(curve.values[-1], metric(key).percent)
    if margins and key == "rewards/accuracies" and margins.steps[0] < curve.steps[0]:
        return f"all tied → {last}"
    return _change(curve, 0, metric(key).percent) if curve.steps[0] == 0 else last


def _change(curve: Curve | None, share: float, percent: bool = False) -> str:
    if curve is None:
        return ""
    count = max(int(share * len(curve.values)), 1)
    first, last = (number(part.mean(), percent) for part in (curve.values[:count], curve.values[-count:]))
    return f"{first} → {last}" if len(curve.values) > 1 else last


def standings(runs: Sequence[RunRecord], rankings: Sequence[Ranking]) -> Table:
    """Two rows for each ranking: the runs' values, and their differences from the leader's."""
    rows: Table = {}
    for ranking in rankings:
        found, percent = [ranking.standings.get(run.name) for run in runs], ranking.measure.percent
        title = ranking.title[0].upper() + ranking.title[1:]
        title += f" ({', '.join(ranking.standings)})" * (title in rows)
        rows[title] = [number(one.value, percent) if one else "" for one in found]
        rows[f"{title}, minus the leader's (95%)"] = [
            _difference(one.difference, percent) if one else "" for one in found
        ]
    return rows


def _difference(difference: Interval | None, percent: bool) -> str:
    if difference is None:
        return "leads"
    mean, *ends = (None if value is None else f"{value:+.1%}" if percent else f"{value:+.3g}" for value in difference)
    return f"{mean} ({ends[0]} to {ends[1]})" if ends[0] else str(mean)


def settings(runs: Sequence[RunRecord]) -> tuple[Table, Table]:
    """The settings whose values differ between the runs that have them, and the main ones that do not."""
    differing, same = Table(), Table()
    if len({run.task for run in runs}) > 1:
        differing["task"] = [run.task for run in runs]
    for key in dict.fromkeys([*_MAIN_SETTINGS, *(key for run in runs for key in run.settings)]):
        cells = [_setting(run, key) for run in runs]
        given = {cell for cell, run in zip(cells, runs, strict=True) if key in run.settings}
        if len(given) > 1 and key not in _NAMES:
            differing[key] = cells
        elif given and key in _MAIN_SETTINGS:
            same[key] = cells
    return differing, same


def _setting(run: RunRecord, key: str) -> str:
    value = run.settings.get(key, "")
    if key == "train_dataset_path":  # unless another key has taken its place
        value = run.settings.get("train_datasets") or run.settings.get("dataset_name_or_path") or value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

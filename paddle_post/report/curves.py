"""Chooses what is drawn. A metric that was measured once, or never changed, is a row of a table instead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paddle_post.report.charts import Chart, Series, curve_chart, number
from paddle_post.report.metrics import METRICS, alike, family_of, metric
from paddle_post.report.runs import RunRecord
from paddle_post.report.summary import Table
from paddle_post.run.records.history import dev_title


class Curves(NamedTuple):
    charts: list[Chart]
    figures: Table


def curves(runs: Sequence[RunRecord], dev_names: Sequence[str]) -> tuple[Curves, Curves]:
    """Those of the metrics that we know, and those of any others."""
    logged = dict.fromkeys(key for run in runs for found in (run.train, *run.dev_curves.values()) for key in found)
    known = [key for family in METRICS for key in logged if family_of(key)[0] == family]
    return _curves(known, runs, dev_names), _curves((key for key in logged if key not in known), runs, dev_names)


def _curves(keys: Iterable[str], runs: Sequence[RunRecord], dev_names: Sequence[str]) -> Curves:
    found, places = Curves([], {}), {run.name: place for place, run in enumerate(runs)}
    for key in keys:
        title, percent, from_zero = metric(key)
        for ending, group in alike(key, runs).items():
            series = [each for run in group for each in _series(key, run, places[run.name], dev_names)]
            if any(np.ptp(each.curve.values) for each in series):
                found.charts.append(curve_chart(title + ending, series, percent, from_zero))
                continue
            for each in series:
                where = "training" if each.shape is None else dev_title(dev_names[each.shape])
                cells = found.figures.setdefault(f"{title}, {where}", [""] * len(runs))
                cells[each.colour] = number(each.curve.values[0], percent)
    return found


def _series(key: str, run: RunRecord, colour: int, dev_names: Sequence[str]) -> Iterator[Series]:
    if key in run.train:
        yield Series(run.name, colour, None, run.train[key])
    for name, of_set in run.dev_curves.items():
        if key in of_set:
            yield Series(f"{run.name}, {dev_title(name)}", colour, dev_names.index(name), of_set[key])

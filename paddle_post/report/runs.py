"""Reads everything that the page shows of a run. The run may be unfinished, and most of its files may be absent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.data import REPORT_FILES
from paddle_post.report.dev_sets import DevSet, read_dev_sets
from paddle_post.report.samples import Group, read_groups
from paddle_post.report.splits import SplitSummary, read_splits
from paddle_post.run.records.dev_groups import GroupScores
from paddle_post.run.records.dev_scores import DEV_SCORES
from paddle_post.run.records.history import Curve, History, all_tied, read_history, read_part, read_step_log
from paddle_post.run.records.replies import reply_metrics
from paddle_post.run.records.step_log import DEV_GROUPS
from paddle_post.weights.checkpoint_format import METRICS


@dataclass(frozen=True, kw_only=True)
class RunRecord(History):
    name: str
    splits: list[SplitSummary]
    dev_sets: list[DevSet]
    groups: list[Group]
    dev_curves: dict[str, dict[str, Curve]]  # as `dev`, from the starting model on
    group_scores: list[GroupScores]  # at the judged step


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
    splits: list[SplitSummary] = read_part(data_report, read_splits, [])
    sources = {split.dev_name: [source.title for source in split.sources] for split in splits}
    history = read_history(folder)
    return RunRecord(
        **vars(history),
        name=name,
        splits=splits,
        dev_sets=read_part(folder / DEV_SCORES, lambda content: read_dev_sets(content, sources), []),
        groups=read_groups(folder),
        dev_curves={name: _from_start(history, name) for name in history.dev},
        group_scores=_group_scores(folder, history.judged_step),
    )


def _from_start(history: History, name: str) -> dict[str, Curve]:
    """Adds the figures that the verdict starts from, which metrics.jsonl has only with eval_on_start."""
    start, curves = history.evaluation(name, 0), dict(history.dev[name])
    if replies := history.replies.get(0):
        rewards = [reply.reward for reply in replies if reply.reward is not None]
        start = reply_metrics(replies) | ({"replies/reward": fmean(rewards)} if rewards else {}) | start
    for key, curve in curves.items():
        if key in start and curve.steps[0] > 0 and not all_tied(start, key):
            curves[key] = Curve(np.append(0, curve.steps), np.append(start[key], curve.values))
    return curves


def _group_scores(folder: Path, step: int) -> list[GroupScores]:
    lines = filter(None, read_step_log(folder / DEV_GROUPS, GroupScores.from_line))
    return list({(line.dev_set, line.measure): line for line in lines if line.step == step}.values())

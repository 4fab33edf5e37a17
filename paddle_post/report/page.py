"""The report's page, and what it concludes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paddle_post.common.errors import InputError
from paddle_post.common.files import atomic_file
from paddle_post.common.ownership import marked, refuse_foreign_output
from paddle_post.common.tables import listed
from paddle_post.report.charts import FRAME, number, scatter_chart
from paddle_post.report.curves import curves
from paddle_post.report.findings import Finding, findings
from paddle_post.report.ranking import Pick, pick
from paddle_post.report.rendering import render
from paddle_post.report.runs import RunRecord, read_runs
from paddle_post.report.samples import dev_replies
from paddle_post.report.summary import settings, standings, summary
from paddle_post.run.records.history import dev_title
from paddle_post.run.verdict.verdict import Verdict, judge

_OPENING = b'initial-scale=1">\n<title>Training report: '


class Conclusions(NamedTuple):
    """What the page says, with the names of the runs that it is about."""

    verdicts: list[tuple[str, Verdict]]
    findings: list[tuple[str, Finding]]
    pick: Pick | None  # among several runs


def write_report(folders: Sequence[Path], output: Path) -> Conclusions:
    refuse_foreign_output(output, marked(_OPENING, within=1024), another="name")
    runs = read_runs(folders)
    verdicts = {run.name: verdict for run in runs if (verdict := judge(run))}
    troubles: dict[Finding, list[str]] = {}
    for run in runs:
        for finding in findings(run):
            troubles.setdefault(finding, []).append(run.name)
    found = Conclusions(
        list(verdicts.items()),
        [(listed(names), finding) for finding, names in troubles.items()],
        pick(runs, verdicts) if len(runs) > 1 else None,
    )
    page = _render(runs, found)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(output) as file:
            file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"--output: cannot write {output}: {error.strerror}. Give a writable place.") from None
    return found


def _render(runs: Sequence[RunRecord], found: Conclusions) -> str:
    dev_names = list(dict.fromkeys(name for run in runs for name in run.dev_curves))
    (main_curves, other_curves), (differing, same) = curves(runs, dev_names), settings(runs)
    return render(
        "page.html.jinja",
        {"number": number, "commas": "{:,}".format, "percent": "{:.1%}".format},
        {"frame": FRAME, "dev_title": dev_title, "scatter_chart": scatter_chart, "dev_replies": dev_replies},
        runs=runs,
        **found._asdict(),
        dev_names=dev_names,
        standings=standings(runs, found.pick.rankings if found.pick else ()),
        summary=summary(runs, dev_names),
        main_curves=main_curves,
        other_curves=other_curves,
        differing_settings=differing,
        settings=same,
    )

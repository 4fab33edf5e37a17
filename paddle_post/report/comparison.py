"""What `compare` found, as text and as a page with the replies side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_post.common.tables import text_table
from paddle_post.report.rendering import render

PAGE_OPENING = b'initial-scale=1">\n<title>Comparison: '
_MOST_SHOWN = 300


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 3}f}"


def _reward_row(name: str, figures: dict[str, Any]) -> list[str]:
    if figures["difference"] is None:
        return [name, _number(figures["mean"]), "-", "-", figures["verdict"]]
    difference, win_rate = _number(figures["difference"], "+"), f"{figures['win_rate']:.0%}"
    if figures["low"] is not None:
        difference += f" ({_number(figures['low'], '+')} to {_number(figures['high'], '+')})"
        win_rate += f" ({figures['win_rate_low']:.0%} to {figures['win_rate_high']:.0%})"
    needed = f"; it takes about {figures['prompts_needed']:,}" if figures["prompts_needed"] else ""
    return [name, _number(figures["mean"]), difference, win_rate, figures["verdict"] + needed]


def _tables(models: Sequence[dict[str, Any]]) -> list[list[list[str]]]:
    """The tables of the comparison. The first row of each is its header."""
    first, *others = models
    tables = [
        [
            [name, "mean", "difference (95%)", "win rate (95%)", "verdict"],
            [first["name"], _number(figures["mean"]), "", "", ""],
            *(_reward_row(model["name"], model["rewards"][name]) for model in others),
        ]
        for name, figures in first["rewards"].items()
    ]
    lengths = [
        [model["name"], f"{model['mean_tokens']:.1f}", f"{model['median_tokens']:g}", f"{model['never_stopped']:.0%}"]
        for model in models
    ]
    header = ["replies", "mean tokens", "median", "never stopped"]
    if "tools/call_frequency" in first:
        header += ["calls an episode", "calls that failed"]
        for row, model in zip(lengths, models, strict=True):
            row += [f"{model['tools/call_frequency']:.2f}", f"{model['tools/failure_frequency']:.0%}"]
    if _is_chained(models):
        for table in tables:
            for row, cell in zip(
                table, ["against", "", *(models[one["against"]]["name"] for one in others)], strict=True
            ):
                row.insert(2, cell)
    return [*tables, [header, *lengths]]


def _is_chained(models: Sequence[dict[str, Any]]) -> bool:
    return any(model["against"] for model in models)


def comparison_text(results: dict[str, Any]) -> str:
    blocks = [f"Prompts: {results['prompts']:,}", *(text_table(rows, gap="   ") for rows in _tables(results["models"]))]
    return "\n\n".join(filter(None, [*blocks, "\n".join(results["notes"])]))


def _largest_changes_first(entries: Sequence[dict[str, Any]], baselines: list[int]) -> list[dict[str, Any]]:
    """Sorts by the largest change of a score, in standard deviations, then by changes of stopping, length and text."""

    def changes(values: Any) -> np.ndarray:
        return np.nan_to_num(np.abs(values - values[:, baselines])).max(axis=1)

    def table(key: str) -> list[list[Any]]:
        return [[model[key] for model in entry["models"]] for entry in entries]

    by_score = np.zeros(len(entries))
    for name in entries[0]["models"][0]["rewards"]:
        scores = np.array([[model[name] for model in row] for row in table("rewards")], np.float64)
        if not np.isnan(scores).all() and (spread := np.nanstd(scores)):
            by_score = np.maximum(by_score, changes(scores) / spread)
    by_text, by_stop = ([len(set(row)) for row in table(key)] for key in ("reply", "finish"))
    order = np.lexsort(-np.array([by_text, changes(np.array(table("tokens"))), by_stop, by_score]))
    return [entries[index] for index in order]


def comparison_page(results: dict[str, Any]) -> str:
    models = results["models"]
    return render(
        "comparison.html.jinja",
        {"number": _number, "short": str},  # replies are shown whole
        {},
        results=results,
        names=[model["name"] for model in models],
        tables=_tables(models),
        is_chained=_is_chained(models),
        entries=_largest_changes_first(results["replies"], [model["against"] for model in models])[:_MOST_SHOWN],
    )

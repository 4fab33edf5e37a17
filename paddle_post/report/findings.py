"""Known kinds of trouble, each with its evidence and what to try. docs/report.md states the thresholds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paddle_post.report.runs import RunRecord, dev_title

_STANDARD_ERRORS = 3  # beyond which a difference is not put down to chance
_COLLAPSE = 0.25
_FEWEST_LINES = 3
_CORRELATION = 0.4
_OVERFIT = 0.1
_DROPPED = 0.1


class Finding(NamedTuple):
    title: str
    evidence: str
    advice: str


def findings(run: RunRecord) -> list[Finding]:
    checks = (_collapse, _length, _overfitting, _not_finite, _drops, _overlap)
    return [finding for check in checks for finding in check(run)]


def _collapse(run: RunRecord) -> Iterator[Finding]:
    for where, before, after in _chosen_changes(run):
        if after < before * (1 + _COLLAPSE) < 0:
            yield Finding(
                "Chosen log-probs are collapsing",
                f"They fell from {before:.1f} to {after:.1f} {where}. The preferred replies are becoming less likely, "
                "and a margin can grow while the model's writing gets worse.",
                "Read some generations. Lower learning_rate, stop earlier"
                + (", raise dpo_beta, or set sft_loss_ratio." if run.task == "dpo" else ", or raise kto_beta."),
            )
            return


def _chosen_changes(run: RunRecord) -> Iterator[tuple[str, float, float]]:
    """Dev sets first, as they compare the same examples. Training steps differ by chance."""
    for name, curves in run.dev.items():
        if curve := curves.get("logps/chosen"):
            where = f"on {dev_title(name)}, between steps {curve.steps[0]:.0f} and {curve.steps[-1]:.0f}"
            yield where, curve.values[0], curve.values[-1]
    curve = run.train.get("logps/chosen")
    if curve and len(curve.values) >= 2 * _FEWEST_LINES:
        count = max(len(curve.values) // 10, _FEWEST_LINES)
        first, last = curve.values[:count], curve.values[-count:]
        # From neighbours, so that a trend does not count as noise.
        variance = sum(np.mean(np.diff(part) ** 2) / 2 for part in (first, last)) / count
        if first.mean() - last.mean() > _STANDARD_ERRORS * math.sqrt(variance):
            yield f"in training, from the first {count} logged steps to the last {count}", first.mean(), last.mean()


def _length(run: RunRecord) -> Iterator[Finding]:
    for dev in run.dev_sets:
        correlation = dev.length_correlation or 0.0
        if abs(correlation) >= _CORRELATION and abs(correlation) * math.sqrt(dev.examples - 1) > _STANDARD_ERRORS:
            yield Finding(
                "Reward tracks length",
                f"On {dev_title(dev.name)}, {'longer' if correlation > 0 else 'shorter'} replies get higher rewards "
                f"whatever their label: the rank correlation is {correlation:.2f} over {dev.examples:,} examples.",
                "Balance the lengths of good and bad replies in the data"
                + (", or use ld_alpha or a loss by mean log-prob, such as simpo." if run.task == "dpo" else "."),
            )


def _overfitting(run: RunRecord) -> Iterator[Finding]:
    for name, curves in run.dev.items():
        if curve := curves.get("loss"):
            best, last = curve.values.min(), curve.values[-1]
            if last - best > _OVERFIT * abs(best):
                step = curve.steps[curve.values.argmin()]
                yield Finding(
                    "Dev loss has risen",
                    f"On {dev_title(name)} it was {best:.4g} at step {step:.0f}, and is {last:.4g} "
                    f"at step {curve.steps[-1]:.0f}.",
                    "Take an earlier checkpoint, train for fewer steps, or lower learning_rate.",
                )


def _not_finite(run: RunRecord) -> Iterator[Finding]:
    for dev in run.dev_sets:
        if dev.not_finite:
            yield Finding(
                "Some rewards are not finite",
                f"{dev.not_finite:,} of the {dev.total:,} examples of {dev_title(dev.name)} are left out below.",
                "Lower learning_rate, or use bf16 in place of fp16.",
            )


def _drops(run: RunRecord) -> Iterator[Finding]:
    for split in run.splits:
        drops = [drop for drop in split.drops if not drop.asked_for]
        lost = sum(drop.rows for drop in drops)
        if lost > _DROPPED * (lost + split.rows_used) > 0:
            yield Finding(
                "Many rows were dropped",
                f"{split.title} lost {lost:,} of {lost + split.rows_used:,} rows. "
                f"The main cause, for {drops[0].rows:,}: {drops[0].reason}.",
                "skipped_rows.jsonl, in the run's folder, lists them.",
            )


def _overlap(run: RunRecord) -> Iterator[Finding]:
    for split in run.splits:
        if split.prompts_in_train:
            yield Finding(
                "Dev prompts are in the training data",
                f"{split.prompts_in_train:,} of the {split.examples:,} examples of {split.title} open with a question "
                "that was trained on, so its scores flatter the model.",
                "Remove them, or hold out whole prompts with dev_fraction.",
            )

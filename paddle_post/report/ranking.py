"""Which of several runs is best on held-out data. Runs meet only on a measure that means the same for each."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from paddle_post.common.statistics import Interval, paired_difference
from paddle_post.common.tables import listed
from paddle_post.report.runs import RunRecord
from paddle_post.run.records.dev_groups import GroupScores
from paddle_post.run.records.history import dev_title
from paddle_post.run.verdict.verdict import Verdict


class Measure(NamedTuple):
    title: str
    better: int  # the sign of a change for the better
    percent: bool = False


# A reward comes first, as it is the user's own definition of a good reply.
_MEASURES = {
    "reward": Measure("reward of sampled replies", 1),
    "replies/reward": Measure("reward of greedy replies", 1),
    "accuracy": Measure("accuracy", 1, percent=True),
    "loss": Measure("loss", -1),
}
_COMPARABLE = "the same dev data, and the same rewards, reference model or teacher"
_USE_COMPARE = "paddle-post compare scores any models on the same prompts."


class Standing(NamedTuple):
    value: float
    difference: Interval | None  # minus the leader's value, and None for the leader
    is_behind: bool  # beyond chance


class Ranking(NamedTuple):
    measure: Measure
    dev_set: str
    standings: dict[str, Standing]  # by run, the leader first

    @property
    def title(self) -> str:
        return f"{self.measure.title} on {dev_title(self.dev_set)}"

    @property
    def level(self) -> list[str]:
        """The leader, and the runs that are not shown to be behind it."""
        return [name for name, standing in self.standings.items() if not standing.is_behind]

    def __str__(self) -> str:
        (leader, *level), behind = self.level, [name for name in self.standings if name not in self.level]
        parts = [f"is ahead of {listed(behind)}"] * bool(behind)
        parts += [f"differs from {listed(level)} by no more than chance would give"] * bool(level)
        return f"By the {self.title}, {leader} {', and '.join(parts)}."


class Pick(NamedTuple):
    kind: Literal["better", "level", "warning", "unknown"]
    headline: str
    evidence: list[str]
    rankings: Sequence[Ranking] = ()  # the first decides

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {text}" for text in self.evidence)])


def pick(runs: Sequence[RunRecord], verdicts: Mapping[str, Verdict]) -> Pick:
    """Each run stands at the step that its verdict judges."""
    rankings = _rankings(runs)
    ranked = rankings[0].standings if rankings else {}
    unmeasured = [run.name for run in runs if not run.group_scores]
    apart = [run.name for run in runs if run.group_scores and run.name not in ranked]
    reasons = [f"No held-out results by example were recorded for {listed(unmeasured)}."] * bool(unmeasured)
    if apart and len(runs) - len(unmeasured) > 1:
        others = "the ranked runs" if rankings else "one another"
        reasons.append(
            f"{listed(apart)} cannot be set against {others}: that needs one kind of measure, {_COMPARABLE}."
        )
    reasons += [_USE_COMPARE] * bool(reasons)
    if not rankings:
        return Pick("unknown", "These runs share no held-out measure, so none can be called best.", reasons)

    level, evidence = rankings[0].level, [*map(str, rankings), *reasons]
    if len(level) > 1:
        return Pick("level", f"The held-out data cannot tell {listed(level)} apart.", evidence, rankings)
    among = f"Of {listed(list(ranked))}, " * (len(ranked) < len(runs))
    headline, verdict = f"{among}{level[0]} is best on held-out data", verdicts.get(level[0])
    if verdict and verdict.warns:
        if sound := next((name for name in ranked if name in verdicts and not verdicts[name].warns), None):
            evidence.append(f"Of the runs that show no harm, {sound} has the best {rankings[0].title}.")
        return Pick("warning", f"{headline}, but its own verdict is {verdict.grade}.", evidence, rankings)
    return Pick("better", f"{headline}.", evidence, rankings)


def _rankings(runs: Sequence[RunRecord]) -> list[Ranking]:
    """Those that cover the most runs come first, and among them those of the first dev set."""
    shared: dict[tuple[str, str, int], dict[str, GroupScores]] = {}
    for run in runs:
        for scores in run.group_scores:
            if scores.measure in _MEASURES:
                shared.setdefault((scores.measure, scores.basis, len(scores.sums)), {})[run.name] = scores
    rankings = [_ranking(by_run) for by_run in shared.values() if len(by_run) > 1]
    sets, measures = [ranking.dev_set for ranking in rankings], list(_MEASURES.values())
    return sorted(rankings, key=lambda one: (-len(one.standings), sets.index(one.dev_set), measures.index(one.measure)))


def _ranking(by_run: dict[str, GroupScores]) -> Ranking:
    first = next(iter(by_run.values()))
    measure = _MEASURES[first.measure]
    leader, *others = sorted(by_run, key=lambda name: -measure.better * by_run[name].mean)
    standings, best = {leader: Standing(by_run[leader].mean, None, False)}, _influences(by_run[leader])
    for name in others:
        reach = 1.0 if measure.percent else None
        paired = paired_difference(best, _influences(by_run[name]), np.arange(len(best)), reach)
        assert paired
        standings[name] = Standing(by_run[name].mean, paired.difference, paired.verdict in ("higher", "lower"))
    return Ranking(measure, first.dev_set, standings)


def _influences(scores: GroupScores) -> np.ndarray:
    """A value for each group, whose plain mean has the measure's value and its standard error (the delta method)."""
    return np.round(scores.mean + (scores.sums - scores.mean * scores.weights) / scores.weights.mean(), 12)

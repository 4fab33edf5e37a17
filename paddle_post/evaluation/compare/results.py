"""Computes the figures of the output file from the scored replies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_post.common.statistics import FEWEST_PROMPTS, TOO_FEW, paired_difference
from paddle_post.common.tables import listed
from paddle_post.data.rollout import Rollout, tool_metrics
from paddle_post.evaluation.compare.judges import Judged, transcript
from paddle_post.evaluation.prompt_files import Question

_PAIRED_KEYS = ("difference", "low", "high", "win_rate", "win_rate_low", "win_rate_high")


class ModelReplies(NamedTuple):
    name: str
    replies: list[Rollout]
    scores: dict[str, np.ndarray]  # NaN where a reply has none
    baseline: int = 0  # the place of the model that it is compared with


def results(
    asked: Sequence[Question], models: Sequence[ModelReplies], left_out: list[int], judged: Judged | None
) -> dict[str, Any]:
    """`judged` has each later model's contests with its baseline, one model after another."""
    numbers: dict[str, int] = {}
    prompts = np.array([numbers.setdefault(repr((one.turns, one.context)), len(numbers)) for one in asked])
    judge = "judge" if "judge" not in models[0].scores else "the judge"
    if judged:
        shares = [np.full(len(asked), 0.5), *np.split(judged.shares, len(models) - 1)]
        models = [one._replace(scores=one.scores | {judge: share}) for one, share in zip(models, shares, strict=True)]
    summaries = [_summary(model, models[model.baseline], prompts, judge) for model in models]
    if judged:
        for summary, decided in zip(summaries[1:], np.split(judged.order_decided, len(models) - 1), strict=True):
            summary["rewards"][judge]["order_decided"] = int(decided.sum())
    return {
        "models": summaries,
        "prompts": len(numbers),
        "rows_too_long": left_out,
        "notes": _notes(summaries, len(numbers), len(asked), judge if judged else None),
        "replies": [_entry(question, place, models) for place, question in enumerate(asked)],
    }


def _summary(model: ModelReplies, baseline: ModelReplies, prompts: np.ndarray, judge: str) -> dict[str, Any]:
    rewards, lengths = {}, list(map(_tokens, model.replies))
    pairs = zip(model.replies, baseline.replies, strict=True)
    differs = np.array([(ours.text, ours.episode) != (theirs.text, theirs.episode) for ours, theirs in pairs])
    for name, scores in model.scores.items():
        known = scores[~np.isnan(scores)]
        figures: dict[str, Any] = {"mean": float(known.mean()) if len(known) else None} | dict.fromkeys(_PAIRED_KEYS)
        figures |= {"scored": len(known), "unscored": len(scores) - len(known), "verdict": "not scored"}
        reach = 0.0 if not differs.any() else 0.5 if name == judge else None
        # Identical replies tie without a call to the judge, so those alone say nothing.
        unjudged = np.isnan(scores[differs]) if name == judge else np.zeros(0, bool)
        before = np.full(len(scores), 0.5) if name == judge else baseline.scores[name]
        if (paired := paired_difference(before, scores, prompts, reach)) and not (unjudged.any() and unjudged.all()):
            figures |= dict(zip(_PAIRED_KEYS, (*paired.difference, *paired.win_rate), strict=True))
            figures |= {"wins": paired.wins, "ties": paired.ties, "losses": paired.losses}
            verdict = TOO_FEW if paired.verdict == "tie" and unjudged.any() else paired.verdict
            figures |= {"verdict": verdict, "prompts_needed": paired.prompts_needed}
        rewards[name] = figures
    return {
        "name": model.name,
        "against": model.baseline,
        "rewards": rewards,
        "mean_tokens": float(np.mean(lengths)),
        "median_tokens": float(np.median(lengths)),
        "never_stopped": float(np.mean([reply.finish != "stop" for reply in model.replies])),
    } | tool_metrics(model.replies)


def _tokens(reply: Rollout) -> int:
    """The tokens that the model wrote in all its turns, without the last stop token."""
    return reply.length - (reply.stop_id is not None)


def _episode(reply: Rollout) -> dict[str, Any]:
    observation = {"observation": reply.observation} if reply.observation else {}
    return {"messages": reply.messages, **observation} if reply.messages else {}


def _entry(question: Question, place: int, models: Sequence[ModelReplies]) -> dict[str, Any]:
    turns = question.turns
    return {
        "row": question.row,
        "prompt": turns[0].content if len(turns) == 1 else transcript(turns),
        "answer": question.prompt and question.prompt.answer,
        **({"tools": question.context.tools} if question.context.tools else {}),
        **({"expected_tool_calls": question.prompt.calls} if question.prompt and question.prompt.calls else {}),
        "models": [
            {
                "reply": model.replies[place].text,
                "tokens": _tokens(model.replies[place]),
                "finish": model.replies[place].finish,
                "rewards": {name: None if np.isnan(x[place]) else x[place] for name, x in model.scores.items()},
                **_episode(model.replies[place]),
            }
            for model in models
        ],
    }


def _notes(summaries: Sequence[dict[str, Any]], prompts: int, replies: int, judge: str | None) -> list[str]:
    notes = []
    if prompts < FEWEST_PROMPTS and len(summaries) > 1:
        notes.append(f"These are too few prompts to tell models apart: {prompts}. A verdict needs {FEWEST_PROMPTS}.")
    if replies > prompts:
        notes.append(f"A model's {replies} replies answer {prompts} distinct prompts. The intervals count each once.")
    if cut := [f"{one['name']} ({one['never_stopped']:.0%})" for one in summaries if one["never_stopped"] > 0.1]:
        notes.append(
            f"Many replies never stopped, and were scored as they were cut: those of {listed(cut)}. "
            "Read some, and raise --max_new_tokens if they are sound."
        )
    for reward in summaries[0]["rewards"]:
        by_count: dict[int, list[str]] = {}
        undecided = []
        for name, figures in ((one["name"], one["rewards"][reward]) for one in summaries):
            if figures["unscored"]:
                by_count.setdefault(figures["unscored"], []).append(name)
            if figures.get("order_decided", 0) > figures["scored"] / 2:
                undecided.append(f"{figures['order_decided']} of {figures['scored']} prompts for {name}")
        if counts := [f"{count} of {replies} replies of {listed(names)}" for count, names in by_count.items()]:
            again = " The same command asks for these again." if reward == judge else ""
            notes.append(f"{reward} left {', and '.join(counts)} without a score.{again}")
        if undecided:
            notes.append(
                f"The judge chose the same place in both orders on {listed(undecided)}, so it can hardly tell these "
                "replies apart."
            )
    return notes

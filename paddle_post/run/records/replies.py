"""The lines of replies.jsonl, and what is measured on replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

REPLY_METRICS = ("replies/stopped", "replies/repetition", "replies/mean_length")
_PHRASE = 4  # tokens


@dataclass(frozen=True, kw_only=True)
class DevReply:
    step: int
    row: int
    prompt: str
    completion: str
    completion_ids: list[int]  # without the stop token
    stopped: bool
    limit: int  # the tokens that it was allowed
    target: str | None = None  # the row's reply, where it has a good one
    target_ids: list[int] | None = None
    reward: float | None = None
    messages: list[dict[str, Any]] | None = None  # of an episode, whose last turn is the completion
    tools: list[dict[str, Any]] | None = None  # on offer

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "DevReply":
        target_ids, reward = line.get("target_ids"), line.get("reward")
        return cls(
            step=line["step"],
            row=int(line["row"]),
            prompt=str(line["prompt"]),
            completion=str(line["completion"]),
            completion_ids=list(map(int, line["completion_ids"])),
            stopped=bool(line["stopped"]),
            limit=int(line["limit"]),
            target=line.get("target"),
            target_ids=None if target_ids is None else list(map(int, target_ids)),
            reward=None if reward is None else float(reward),
            messages=line.get("messages"),
            tools=line.get("tools"),
        )


def repetition(ids: Sequence[int]) -> float:
    """Returns the share of the reply's 4-grams that repeat an earlier one."""
    phrases = [tuple(ids[start : start + _PHRASE]) for start in range(len(ids) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def reply_metrics(replies: Sequence[DevReply]) -> dict[str, float]:
    each = [(reply.stopped, repetition(reply.completion_ids), len(reply.completion_ids)) for reply in replies]
    return dict(zip(REPLY_METRICS, map(fmean, zip(*each, strict=True)), strict=True))

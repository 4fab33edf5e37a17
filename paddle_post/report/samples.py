"""The replies that the page shows: a few, however long the run."""

from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from paddle_post.run.records.history import History, read_step_log
from paddle_post.run.records.replies import DevReply
from paddle_post.run.records.step_log import ROLLOUTS

_MOST_PROMPTS = 16
_MOST_GROUPS = 6
_MOST_CHARACTERS = 1500


class LoggedReply(NamedTuple):
    step: int
    row: int
    completion: str
    reward: float | None
    prompt_digest: int  # a row may give several prompts
    prompt: list[dict[str, Any]]  # these three are logged only where tools are on offer
    tools: list[dict[str, Any]]
    messages: list[dict[str, Any]]


class Group(NamedTuple):
    """The best and the worst reply to one training prompt."""

    size: int
    best: LoggedReply
    worst: LoggedReply


def shortened(text: str) -> str:
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)


def dev_replies(run: History) -> list[tuple[DevReply | None, DevReply]]:
    """The dev replies of the step that the verdict judges, each paired with the starting model's reply."""
    step = run.judged_step if run.judged_step in run.replies else max(run.replies, default=0)
    first = {(reply.row, reply.prompt): reply for reply in run.replies.get(0, ()) if step}
    return [(first.get((reply.row, reply.prompt)), reply) for reply in run.replies.get(step, [])[:_MOST_PROMPTS]]


def read_groups(folder: Path) -> list[Group]:
    """One group from each of a few steps, which are evenly spread from the first to the last."""
    groups = []
    for _, rollouts in groupby(read_step_log(folder / ROLLOUTS, _rollout, _MOST_GROUPS), lambda rollout: rollout.step):
        by_row = (
            list(members) for _, members in groupby(rollouts, lambda rollout: (rollout.row, rollout.prompt_digest))
        )
        groups.append(max(map(_group, by_row), key=lambda group: (group.best.reward or 0) - (group.worst.reward or 0)))
    return groups


def _rollout(line: dict[str, Any]) -> LoggedReply:
    reward = None if line["reward"] is None else float(line["reward"])
    text, digest = shortened(str(line["completion"])), hash(tuple(line.get("prompt_ids", ())))
    of_tools = line if "prompt_messages" in line else {}  # or else a reward may have logged anything under these keys
    prompt, tools, messages = (list[Any](of_tools.get(key, ())) for key in ("prompt_messages", "tools", "messages"))
    return LoggedReply(line["step"], int(line["row"]), text, reward, digest, prompt, tools, messages)


def _group(members: list[LoggedReply]) -> Group:
    ranked = sorted([each for each in members if each.reward is not None] or members, key=lambda each: each.reward or 0)
    return Group(len(members), ranked[-1], ranked[0])

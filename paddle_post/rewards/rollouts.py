"""Rewards for sampled replies, wherever they were sampled."""

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_post.common.errors import RunError, SamplingFailed
from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.data.example import common_length
from paddle_post.data.formats.prompts import conversation_of
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.inference.text import ReplyText
from paddle_post.rewards.scorer import ENVIRONMENTS, Answered
from paddle_post.rewards.weighted import Rewards


def reward_groups(
    rewards: Rewards,
    groups: Sequence[ReplyGroup],
    codec: ReplyText,
    ranks: Ranks = ONE_PROCESS,
    step: int = 0,
    total_steps: int = 0,
    is_shared: bool = True,
) -> dict[str, float]:
    """Sets every rollout's rewards and returns the metrics that the functions logged.

    A group is scored on the rank that holds its environments. The ranks share the others, or leave them to the first.
    """
    _read_calls(groups, codec)
    shares: list[list[ReplyGroup]] = [[] for _ in range(ranks.count)]
    for number, group in enumerate(groups, 1):
        rank = (number * ranks.count - 1) // len(groups) if is_shared else 0
        shares[rank if group.host is None else group.host].append(group)
    try:
        local = ranks.each(lambda: rewards.score(list(_answered(shares[ranks.rank], codec)), step, total_steps))
    except RunError as error:
        raise SamplingFailed(str(error)) from None
    parts = ranks.gather(local)
    for share, part in zip(shares, parts, strict=True):
        for place, rollout in enumerate(one for group in share for one in group.rollouts):
            rollout.reward, rollout.rewards = float(part.total[place]), part.by_function[place].tolist()
            rollout.logged = {name: column[place] for name, column in part.extras.items()}
    return mean_metrics([part.metrics for part in parts])


def mean_metrics(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the parts that have it."""
    names = sorted({name for part in parts for name in part})
    return {name: float(np.mean([part[name] for part in parts if name in part])) for name in names}


def _final_ids(rollout: Rollout) -> list[int]:
    """All turns and results, as they stood when the last turn was sampled."""
    if not rollout.branches:
        return rollout.ids
    path = rollout.branches[-1][0]
    return path[common_length(np.array(rollout.prompt_ids), np.array(path)) :]


def _read_calls(groups: Sequence[ReplyGroup], codec: ReplyText) -> None:
    """Parses the replies whose prompts offer tools that nothing runs."""
    for _, rollouts, row in groups:
        if not (row and (row.tools or row.calls is not None) and codec.parser):
            continue
        last = conversation_of(row)[0][-1]
        begun = last.content if last.role == "assistant" else ""
        for rollout in (one for one in rollouts if not one.episode):
            turn = codec.parser.parse(rollout.ids_before_stop, rollout.prompt_ids, row.tools or (), begun)
            rollout.calling_turn = message_fields(turn) if turn.tool_calls else None


def _answered(groups: Sequence[ReplyGroup], codec: ReplyText) -> Iterator[Answered]:
    for row, rollouts, prompt in groups:
        assert prompt
        for rollout in rollouts:
            columns = rollout.columns | ({} if rollout.host is None else {ENVIRONMENTS: rollout.environment})
            seen = prompt._replace(columns=prompt.columns | columns).with_observation(rollout.observation)
            in_thought = codec.opens_in_thought(rollout.prompt_ids)
            opening, reply = map(codec.tokenizer.vocabulary.decode, (rollout.prompt_ids, ids := _final_ids(rollout)))
            rendered = opening, opening + reply
            messages = rollout.episode.messages if rollout.episode else ()
            calls = rollout.calling_turn["tool_calls"] if rollout.calling_turn else ()
            yield Answered(row, seen, rollout.text, ids, in_thought, rollout.stopped, rendered, messages, calls)

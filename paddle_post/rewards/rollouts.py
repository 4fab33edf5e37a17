"""Rewards for sampled replies, wherever they were sampled."""

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_post.common.errors import RunError, SamplingFailed
from paddle_post.common.ranks import ONE_PROCESS, Ranks
from paddle_post.data.rollout import ReplyGroup
from paddle_post.inference.text import ReplyText
from paddle_post.rewards.scorer import Answered
from paddle_post.rewards.weighted import Rewards


def reward_groups(
    rewards: Rewards,
    groups: Sequence[ReplyGroup],
    codec: ReplyText,
    ranks: Ranks = ONE_PROCESS,
    step: int = 0,
    total_steps: int = 0,
) -> dict[str, float]:
    """Sets every rollout's rewards and returns the metrics that the functions logged. Each rank scores a share."""
    first, end = (len(groups) * rank // ranks.count for rank in (ranks.rank, ranks.rank + 1))
    try:
        local = ranks.each(lambda: rewards.score(list(_answered(groups[first:end], codec)), step, total_steps))
    except RunError as error:
        raise SamplingFailed(str(error)) from None
    parts = ranks.gather(local)
    places = [(part, place) for part in parts for place in range(len(part.total))]
    for rollout, (part, place) in zip((one for group in groups for one in group.rollouts), places, strict=True):
        rollout.reward, rollout.rewards = float(part.total[place]), part.by_function[place].tolist()
        rollout.logged = {name: column[place] for name, column in part.extras.items()}
    return mean_metrics([part.metrics for part in parts])


def mean_metrics(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the parts that have it."""
    names = sorted({name for part in parts for name in part})
    return {name: float(np.mean([part[name] for part in parts if name in part])) for name in names}


def _answered(groups: Sequence[ReplyGroup], codec: ReplyText) -> Iterator[Answered]:
    for row, rollouts, prompt in groups:
        assert prompt
        for rollout in rollouts:
            with_columns = prompt._replace(columns=prompt.columns | rollout.columns)
            in_thought = codec.opens_in_thought(rollout.prompt_ids)
            opening, reply = map(codec.tokenizer.vocabulary.decode, (rollout.prompt_ids, rollout.ids))
            rendered = opening, opening + reply
            yield Answered(row, with_columns, rollout.text, rollout.ids, in_thought, rollout.stopped, rendered)

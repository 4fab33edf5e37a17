"""A `Sampler` whose replies are episodes. Every command that takes tools gets them through `with_tools`."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from paddle_post.common.errors import RunError, SamplingFailed
from paddle_post.common.ranks import Ranks
from paddle_post.data.conversation import InvalidRow
from paddle_post.data.example import PromptRow
from paddle_post.data.formats.prompts import conversation_of
from paddle_post.data.rollout import Rollout
from paddle_post.episodes.contexts import EpisodeText, Shortening, observed
from paddle_post.episodes.toolbox import Toolbox
from paddle_post.episodes.turns import Opening, ToolTurns
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampler import Sampler


def with_tools(
    sampler: Sampler, toolbox: Toolbox | None, date: datetime.date, ranks: Ranks, replica: int | None
) -> Sampler:
    """`replica` is the one of which this is the first rank, if it is. `date` is the day that templates see."""
    if toolbox is None:
        return sampler
    text = EpisodeText(sampler.codec.tokenizer, date)
    given = {field.name: getattr(sampler, field.name) for field in fields(sampler)}
    return EpisodeSampler(**given, toolbox=toolbox, episode_text=text, ranks=ranks, replica=replica)


def continuing(sampler: Sampler, rollout: Rollout) -> Sampler:
    """The sampler for the next replies of a chat, which go on in this reply's environment."""
    return replace(sampler, continued=rollout.environment) if isinstance(sampler, EpisodeSampler) else sampler


@dataclass(frozen=True, kw_only=True)
class EpisodeSampler(Sampler):
    """A prompt needs its `row`. Adjacent prompts with the same row are a group, whose environments share a rank."""

    toolbox: Toolbox
    episode_text: EpisodeText
    ranks: Ranks
    replica: int | None
    continued: Any = None  # the environment of a chat, which every reply acts in without a reset

    def sample(self, prompts: Sequence[Prompt], advance: Callable[[int], None] = lambda count: None) -> list[Rollout]:
        if not self.toolbox.offered.has_environments:
            return super().sample(self._episodes(prompts, {}, {}), advance)
        hosts = {replica: rank for rank, replica in enumerate(self.ranks.gather(self.replica)) if replica is not None}
        is_new_group = (one.row is not before.row for before, one in pairwise(prompts))
        groups = list(accumulate(is_new_group, initial=0))
        replicas = [group * len(hosts) // (groups[-1] + 1) for group in groups]
        prompts = [replace(prompt, replica=replica) for prompt, replica in zip(prompts, replicas, strict=True)]
        try:
            started = self.ranks.each(lambda: self._start_environments(prompts))
        except RunError as error:
            raise SamplingFailed(str(error)) from None
        environments = {number: environment for number, (environment, _) in started.items()}
        by_rank = self.ranks.gather({number: text for number, (_, text) in started.items()})
        observations = {number: text for of_rank in by_rank for number, text in of_rank.items()}
        rollouts = super().sample(self._episodes(prompts, environments, observations), advance)
        for number, rollout in enumerate(rollouts):
            rollout.environment, rollout.host = environments.get(number), hosts[replicas[number]]
            rollout.observation = observations[number]
        return rollouts

    def _start_environments(self, prompts: Sequence[Prompt]) -> dict[int, tuple[Any, str]]:
        if self.continued is not None:
            return dict.fromkeys(range(len(prompts)), (self.continued, ""))
        self.toolbox.free_environments()
        return {
            number: self.toolbox.start(_row_of(prompt), prompt.seed)
            for number, prompt in enumerate(prompts)
            if prompt.replica == self.replica
        }

    def _episodes(
        self, prompts: Sequence[Prompt], environments: dict[int, Any], observations: dict[int, str]
    ) -> list[Prompt]:
        episodes, openings = [], dict[tuple[int, str], Opening]()
        for number, prompt in enumerate(prompts):
            observation = observations.get(number, "")
            if (key := (id(prompt.row), observation)) not in openings:
                openings[key] = self._opening(prompt, observation)
            opening = openings[key]
            limit = min(self.max_new_tokens, self.max_length - len(opening.ids))
            tools = self.toolbox.tools_of(environments.get(number))
            turns = ToolTurns(self.episode_text, self.toolbox, tools, opening, limit)
            episodes.append(
                replace(prompt, ids=np.array(opening.ids, np.int32), max_new_tokens=limit, interaction=turns)
            )
        return episodes

    def _opening(self, prompt: Prompt, observation: str) -> Opening:
        """The prompt with the tools on offer, and with what its environment said."""
        text, row = self.episode_text, _row_of(prompt)
        turns, context = stored = conversation_of(row)
        whole = text.ids(turns, context)
        shorten = Shortening(whole, prompt.ids.tolist())
        if (read := text.renderer.prerendered.prompt(turns, context)) and read.turns:
            turns = read.turns
        turns = observed(turns, observation)
        if not any(turn.content.strip() for turn in turns):
            raise SamplingFailed(
                "A row has no prompt, and its environment's reset returned no text. Return the task from reset, or set "
                "field_human to the column that holds it."
            )
        context = self.toolbox.offered.added_to(context, row.columns)
        try:
            ids = shorten(whole if (turns, context) == stored else text.ids(turns, context))
        except InvalidRow as error:
            raise SamplingFailed(f"A prompt cannot be given its tools or its environment's text: {error}.") from None
        if len(ids) >= self.max_length:
            raise SamplingFailed(
                f"With its tools and its environment's text, a prompt has {len(ids)} tokens, which leaves no room for "
                f"a reply in {self.max_length}. Shorten that text, or raise max_seq_len (--max_length for compare)."
            )
        return Opening(turns, context, ids, shorten)


def _row_of(prompt: Prompt) -> PromptRow:
    assert prompt.row
    return prompt.row

"""Runs a comparison: each model answers the prompts, and then the replies are scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.log import Progress, logger
from paddle_post.common.tables import listed
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.evaluation.answers import KeptAnswers, pin_date
from paddle_post.evaluation.compare.judges import Contest, Judge
from paddle_post.evaluation.compare.results import ModelReplies, results
from paddle_post.evaluation.prompt_files import Question
from paddle_post.evaluation.replies import PromptTooLong, ReplyGenerator
from paddle_post.inference.requests import Completion, Prompt
from paddle_post.rewards import Rewards
from paddle_post.rewards.rollouts import reward_groups

_PROMPTS_A_CALL = 256  # the rewards are called in chunks, so that there is progress to show
_EPISODES_AT_ONCE = 256  # each has an environment until it is rewarded


@dataclass(frozen=True, kw_only=True)
class ComparisonJob:
    generators: Sequence[ReplyGenerator]
    rewards: Rewards | None
    with_total: bool
    judge: Judge | None
    cache_dir: Path | None
    against: Literal["first", "previous"] = "first"

    @property
    def _baselines(self) -> list[int]:
        """The model that each is compared with. The first is compared with itself."""
        return [max(place - 1, 0) if self.against == "previous" else 0 for place in range(len(self.generators))]

    def run(self, questions: Sequence[Question]) -> dict[str, Any]:
        """Returns the output file's content. Models are loaded one at a time, and only for uncached replies."""
        model = self.generators[0].model
        ranks = model.ranks
        pin_date([one.model for one in self.generators], self.cache_dir, lambda cache: ["compare", model.digest(cache)])
        asked, prompts, left_out = self._prompts(questions)
        if rewards := self.rewards:
            ranks.each(lambda: rewards.check((one.row, one.prompt) for one in questions if one.prompt))
        replies = [self._answer(one, asked, own) for one, own in zip(self.generators, prompts, strict=True)]
        scores = ranks.leader(lambda: self._reward(asked, replies))
        names = [generator.model.name for generator in self.generators]
        models = list(map(ModelReplies, names, replies, scores, self._baselines))
        judged = None
        if self.judge:
            contests = [
                Contest(question.turns, first.text, other.text)
                for one in models[1:]
                for question, first, other in zip(asked, replies[one.baseline], one.replies, strict=True)
            ]
            judged = self.judge.judge(contests)
        with_tools = [question._replace(context=self.generators[0].context(question)) for question in asked]
        found = results(with_tools, models, left_out, judged)
        return found | {"notes": [*found["notes"], *self._other_wordings(prompts)]}

    def _other_wordings(self, prompts: Sequence[Sequence[Prompt]]) -> list[str]:
        """Notes on models whose template words the prompts differently, which could pass for an effect of training."""
        texts = [
            [generator.model.codec.tokenizer.vocabulary.decode(prompt.ids.tolist()) for prompt in model_prompts]
            for generator, model_prompts in zip(self.generators, prompts, strict=True)
        ]
        names, by_baseline = [generator.model.name for generator in self.generators], dict[int, list[str]]()
        for place, baseline in enumerate(self._baselines):
            if texts[place] != texts[baseline]:
                by_baseline.setdefault(baseline, []).append(names[place])
        cases = [
            f"{listed(others)} {'were' if others[1:] else 'was'} asked in other words than {names[baseline]}"
            for baseline, others in by_baseline.items()
        ]
        cause = "as the chat template or the default system prompt differs"
        remedy = "--system and --chat_template_kwargs hold for all the models."
        return [f"{'; '.join(cases)}, {cause}. {remedy}"] if cases else []

    def _prompts(self, questions: Sequence[Question]) -> tuple[list[Question], list[list[Prompt]], list[int]]:
        """The questions, once for each sample; each model's prompts for them; and the rows that are left out."""
        asked: list[Question] = []
        prompts: list[list[Prompt]] = [[] for _ in self.generators]
        too_long: list[tuple[int, PromptTooLong]] = []
        for question in questions:
            try:
                by_model = [generator.prompts(question) for generator in self.generators]
            except PromptTooLong as error:
                too_long.append((question.row, error))
                continue
            asked += [question] * len(by_model[0])
            for model_prompts, samples in zip(prompts, by_model, strict=True):
                model_prompts += samples
        if not asked:
            raise InputError(f"No prompt leaves room for a reply. {too_long[0][1]}")
        if too_long:
            logger.warning(
                "%d of %d prompts are left out. The first: %s", len(too_long), len(questions), too_long[0][1]
            )
        return asked, prompts, [row for row, _ in too_long]

    @property
    def _has_environments(self) -> bool:
        toolbox = self.generators[0].toolbox
        return bool(toolbox and toolbox.offered.has_environments)

    def _answer(self, generator: ReplyGenerator, asked: Sequence[Question], prompts: Sequence[Prompt]) -> list[Rollout]:
        model = generator.model
        if self._has_environments:
            rollouts = self._act(generator, asked, prompts)
        else:
            kept = KeptAnswers(model.ranks, self.cache_dir, model.digest)

            def complete(started: Sequence[Prompt]) -> Iterator[dict[int, Completion]]:
                yield dict(enumerate(kept.completions(model.name, list(map(generator.key, started)), started, model)))

            rollouts = replace(generator.sampler, complete=complete).sample(prompts)
        model.unload()
        return rollouts

    def _act(self, generator: ReplyGenerator, asked: Sequence[Question], prompts: Sequence[Prompt]) -> list[Rollout]:
        """The rewards read the state of an environment, so its episodes are rewarded at once, and never cached."""
        model, size, rollouts = generator.model, _group_size(asked), list[Rollout]()
        block = max(_EPISODES_AT_ONCE // size, 1) * size
        with Progress(model.name, len(prompts), "reply") as progress:
            for first in range(0, len(prompts), block):
                rollouts += generator.sampler.sample(prompts[first : first + block], progress.advance)
                if self.rewards:
                    groups = _groups(asked[first : first + block], rollouts[first:])
                    reward_groups(self.rewards, groups, model.codec, model.ranks)
        return rollouts

    def _reward(self, asked: Sequence[Question], replies: Sequence[list[Rollout]]) -> list[dict[str, np.ndarray]]:
        """Returns each reward's scores for each model."""
        if self.rewards is None:
            return [{} for _ in replies]
        scores, size = [], _group_size(asked)
        with Progress("Rewarding", len(asked) * len(replies), "reply") as progress:
            for generator, rollouts in zip(self.generators, replies, strict=True):
                groups = [] if self._has_environments else _groups(asked, rollouts)
                for first in range(0, len(groups), _PROMPTS_A_CALL):
                    reward_groups(self.rewards, some := groups[first : first + _PROMPTS_A_CALL], generator.model.codec)
                    progress.advance(len(some) * size)
                columns = np.array([rollout.rewards for rollout in rollouts]).T
                total = {"weighted total": np.array([one.reward for one in rollouts])} if self.with_total else {}
                scores.append(dict(zip(self.rewards.names, columns, strict=True)) | total)
        self.rewards.close()  # the judge needs a reward model's memory next
        return scores


def _group_size(asked: Sequence[Question]) -> int:
    return sum(question is asked[0] for question in asked)


def _groups(asked: Sequence[Question], rollouts: list[Rollout]) -> list[ReplyGroup]:
    size = _group_size(asked)
    return [ReplyGroup(asked[i].row, rollouts[i : i + size], asked[i].prompt) for i in range(0, len(asked), size)]

"""Generates replies to dev prompts during training, and warns as soon as the verdict finds harm."""

import math
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from paddle_post.common.errors import Diverged, InputError
from paddle_post.common.log import logger
from paddle_post.data.rollout import Rollout, tool_metrics
from paddle_post.inference.sampler import Sampler, in_groups
from paddle_post.inference.sampling import Sampling
from paddle_post.packing import StepPlan
from paddle_post.parallel.engine import Engine
from paddle_post.rewards.rollouts import reward_groups
from paddle_post.run.publishing.trackers import Trackers
from paddle_post.run.records.history import read_history
from paddle_post.run.records.replies import DevReply, reply_metrics
from paddle_post.run.records.step_log import REPLIES, StepLog
from paddle_post.run.verdict.verdict import judge
from paddle_post.training.dev import group_scores
from paddle_post.training.dev.dev_prompts import DevPrompts
from paddle_post.training.online.sampler import policy_sampler
from paddle_post.training.start.job import Job

_GREEDY = Sampling(temperature=0)  # two steps' replies then differ only by the weights, and loops show
_MOST_CHARACTERS = 1500  # kept from the end of a prompt
_GROWTH = 1.25  # the step grows by this factor between checks of the curves, which read all the metrics


class Watch:
    """Every rank calls each method."""

    def __init__(self, job: Job, plan: StepPlan | None, asked: DevPrompts | None, trackers: Trackers) -> None:
        self._job, self._trackers, self._total_steps = job, trackers, plan.total_steps if plan else 0
        self._asked = asked if asked and asked.are_answered(job, plan) else None
        self._log = StepLog(job.settings.output_dir / REPLIES)
        self._looked_at, self._warned_of = 0, set[str]()

    def answer(self, engine: Engine, step: int) -> dict[str, float]:
        """Answers the dev prompts with the weights of `step`, and returns the metrics of the replies."""
        if not (asked := self._asked):
            return {}
        sampler = policy_sampler(self._job, engine, _GREEDY, asked.length)
        try:
            rollouts = sampler.sample([sampler.prompt(ids, (one.row,), one.prompt) for one, ids, _ in asked.prompts])
        except Diverged:  # the training steps decide whether the run stops
            logger.warning("Step %d generated no replies, as the model's logits are not finite.", step)
            return {}
        if asked.rewards:
            groups = in_groups([prompt.example for prompt in asked.prompts], rollouts)
            ranks = self._job.ranks
            reward_groups(asked.rewards, groups, sampler.codec, ranks, step, self._total_steps, is_shared=False)
            self._record_rewards(step, asked, np.array([rollout.reward for rollout in rollouts]))
        return self._job.ranks.leader(lambda: self._record(step, asked, sampler, rollouts))

    def warn(self, step: int, is_evaluated: bool) -> None:
        """Warns once for each grade of the verdict. The last step gets the closing verdict instead."""
        settings = self._job.settings
        is_due = is_evaluated or step > _GROWTH * self._looked_at
        if not (is_due and self._job.ranks.leads and 0 < step < self._total_steps) or settings.timing_only:
            return
        self._looked_at = step
        with suppress(InputError):  # `report` names a damaged file
            verdict = judge(read_history(settings.output_dir), step)
            if verdict and verdict.warns and verdict.grade not in self._warned_of:
                logger.warning("%s", verdict)
                self._warned_of.add(verdict.grade)

    def _record_rewards(self, step: int, asked: DevPrompts, rewards: np.ndarray) -> None:
        """Runs of any task can be ranked by these, if they were asked the same prompts and have the same rewards."""
        assert asked.rewards
        job, prompts = self._job, [(one.ids.tolist(), one.answer) for one in asked.prompts]
        basis = [prompts, asked.digest, asked.rewards.code_digest, job.toolbox and job.toolbox.digest]
        rows = np.array([f"{one.example.source} {one.example.row}" for one in asked.prompts])
        name, is_scored = next(iter(job.dev)), ~np.isnan(rewards)
        group_scores.record(job, step, name, "replies/reward", basis, rows, np.nan_to_num(rewards), is_scored)

    def _record(self, step: int, asked: DevPrompts, sampler: Sampler, rollouts: list[Rollout]) -> dict[str, float]:
        of_rewards = {}
        if asked.rewards:
            columns = zip(
                asked.reward_metrics, np.array([[one.reward, *one.rewards] for one in rollouts]).T, strict=True
            )
            of_rewards = {name: float(np.nanmean(values)) for name, values in columns if not np.isnan(values).all()}
        replies = [
            DevReply(
                step=step,
                row=prompt.example.row,
                prompt=sampler.codec.tokenizer.vocabulary.decode(rollout.prompt_ids)[-_MOST_CHARACTERS:],
                completion=rollout.text,
                completion_ids=rollout.ids_before_stop,
                stopped=rollout.stopped,
                limit=sampler.prompt(prompt.ids).max_new_tokens,
                target=prompt.answer if prompt.target_ids is None else sampler.text(prompt.target_ids),
                target_ids=prompt.target_ids,
                reward=None if math.isnan(rollout.reward) else rollout.reward,
                messages=rollout.messages,
                tools=prompt.example.prompt.tools if prompt.example.prompt else None,
            )
            for prompt, rollout in zip(asked.prompts, rollouts, strict=True)
        ]
        metrics = reply_metrics(replies) | of_rewards
        metrics |= {f"replies/{name}": value for name, value in tool_metrics(rollouts).items() if "frequency" in name}
        self._log.rewind(step - 1)
        self._log.append(map(asdict, replies))
        self._trackers.write_replies(replies)
        logger.info("Step %d: %s", step, ", ".join(f"{name} {value:.3g}" for name, value in metrics.items()))
        return {asked.prefix + name: value for name, value in metrics.items()}

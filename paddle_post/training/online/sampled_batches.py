"""Batches of the replies that the policy samples. One sample trains `num_iterations` steps."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data import Example, TokenPath
from paddle_post.data.formats.prompts import conversation_of
from paddle_post.data.rollout import ReplyGroup, Rollout
from paddle_post.data.tokens.prompts import message_fields
from paddle_post.objectives.online import OnlineObjective, is_trainable
from paddle_post.packing import Batch, StepPlan
from paddle_post.packing.plan import around_prefix
from paddle_post.parallel.engine import Engine
from paddle_post.run.checkpoints.resuming import StartingPoint
from paddle_post.run.records.metrics import DIVISOR
from paddle_post.run.records.step_log import ROLLOUTS, StepLog
from paddle_post.training.loss import ReferenceScoring
from paddle_post.training.online.group_sampler import GroupSampler, sample_metrics
from paddle_post.training.online.sampler_correction import CorrectionCheck
from paddle_post.training.reference.frozen_model import FrozenModel
from paddle_post.training.start.job import Job

SAMPLE_FILE, _FORMAT_VERSION = "sample.json", 1  # in a checkpoint between two steps on one sample
_STORED_FIELDS = "prompt_ids ids scored stopped text entropy reward sampler_logps old_logps reference_logps"
_IDLE_SAMPLES_TO_WARN = 5


class SampledBatches:
    def __init__(self, job: Job, plan: StepPlan, engine: Engine, start: StartingPoint) -> None:
        assert job.datasets.train and isinstance(job.objective, OnlineObjective)
        self._job, self._prompts, self._plan, self._engine = job, job.datasets.train, plan, engine
        self._objective, self._options, self._iterations = job.objective, job.settings.sampling, job.batching.repeats
        self._sampler = GroupSampler(job, engine, plan.total_steps)
        self._reference = _reference_model(job, engine) if job.objective.needs_reference else None
        self._correction = CorrectionCheck(self._options, is_resumed=start.state.step > 0)
        self._groups, self._metrics = list[ReplyGroup](), dict[str, float]()  # of the current sample
        self._batch: Batch | None = None
        self._places: dict[Rollout, int] = {}  # among the batch's replies
        self._reference_scores: np.ndarray | None = None
        self._idle_samples, self._sampling_began = 0, 0.0
        if (checkpoint := start.checkpoint) and not self.needs_sample(start.state.step + 1):
            self._groups, self._metrics = job.ranks.each(lambda: _read_sample(checkpoint))

    def needs_sample(self, step: int) -> bool:
        return (step - 1) % self._iterations == 0

    def sample(self, step: int) -> list[ReplyGroup]:
        """Returns a group of `num_generations` replies for each of the step's prompts."""
        self._correction.before_step()
        self._sampling_began = time.monotonic()
        prompts = [self._prompts[index] for index in self._plan.examples(step)]
        seeds = [(self._job.settings.training.seed, step, place) for place in range(len(prompts))]
        return self._sampler.sample(prompts, seeds, self._options.num_generations, step - 1)

    def reward(self, step: int, groups: list[ReplyGroup]) -> None:
        """Rewards the replies, and makes them the sample that the next batches come from."""
        job, logged = self._job, self._sampler.reward(groups, step - 1)
        self._groups, self._batch, self._reference_scores = groups, None, None
        self._metrics = sample_metrics(groups, logged, job.rewards.names)
        tokens = sum(rollout.length for group in groups for rollout in group.rollouts)
        self._metrics["sampled_tokens_per_second"] = round(tokens / (time.monotonic() - self._sampling_began), 1)
        if self._options.log_completions and not job.settings.timing_only:
            log = StepLog(job.settings.output_dir / ROLLOUTS)
            job.ranks.leader(lambda: log.append(_lines(groups, step, job.rewards.names)))
        self._warn_if_idle()

    def batch(self, step: int) -> Batch:
        """The objective turns the rewards into examples: advantages for GRPO, and rankings for online DPO."""
        self._correction.before_step()
        if self._batch is None:
            examples = self._objective.examples(self._groups)
            batching = around_prefix(self._job.batching, [example.rollouts[0].prompt_ids for example in examples])
            self._batch = Batch.of(examples, range(len(examples)), batching)
            self._places = {
                rollout: first + number
                for example, first in zip(examples, self._batch.first_replies, strict=False)
                for number, rollout in enumerate(example.rollouts)
            }
            # Later steps on this sample compare the policy with the one that sampled it.
            if self._iterations > 1 and (unscored := [one for one in self._places if one.old_logps is None]):
                logps = self._engine.token_scores(self._batch)
                for rollout in unscored:
                    rollout.old_logps = logps[self._places[rollout]].tolist()
        return self._batch

    def reference_scores(self, step: int) -> ReferenceScoring | None:
        """The reference scores each sample once. The rollouts keep its log-prob of each token, for the KL term."""
        if not (self._reference and self._batch):
            return None
        if self._reference_scores is None:
            logps = self._reference.token_scores(self._batch)
            self._reference_scores = np.array([of_reply.sum() for of_reply in logps])
            for rollout, place in self._places.items():
                rollout.reference_logps = logps[place].tolist()
        scores = self._reference_scores
        return lambda _batch: scores

    def look_ahead(self, step: int) -> None:
        """The next sample needs the updated weights, so nothing can be prepared."""

    def finish_step(self, step: int, sums: dict[str, float], scored: list[tuple[Batch, np.ndarray]]) -> None:
        if scored:
            self._correction.after_step(sums)
        if step == self._plan.total_steps:
            self._correction.after_last_step()
        sums |= self._metrics | {name + DIVISOR: 1.0 for name in self._metrics} | {"examples": len(self._groups)}

    def small_batch(self, step: int) -> Batch:
        prompt = self._prompts[self._plan.examples(step)[0]]
        ids = np.append(prompt.prompt_ids, np.int32(0))
        path = TokenPath(ids, np.arange(len(ids)) == len(ids) - 1)
        return Batch.of([Example(prompt.row, ((path,),))], [0], self._job.batching)

    def pending_sample(self, step: int) -> dict[str, Any] | None:
        """The content of `SAMPLE_FILE`, if the step after `step` trains on the same sample."""
        if self.needs_sample(step + 1):
            return None
        groups = [{"row": group.row, "rollouts": list(map(_stored, group.rollouts))} for group in self._groups]
        return {"format_version": _FORMAT_VERSION, "groups": groups, "metrics": self._metrics}

    def _warn_if_idle(self) -> None:
        groups = [group for group in self._groups if not (self._job.rewards.names and group.is_tied)]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        is_idle = not any(is_trainable(rollout, self._options) for rollout in rollouts)
        self._idle_samples = self._idle_samples + 1 if is_idle else 0
        if self._idle_samples == _IDLE_SAMPLES_TO_WARN and rollouts:
            logger.warning(
                "For %d samples, mask_truncated_completions has left no reply to learn from. Raise "
                "max_completion_length, or turn that off.",
                self._idle_samples,
            )
        elif self._idle_samples == _IDLE_SAMPLES_TO_WARN:
            logger.warning(
                "For %d samples, all replies to a prompt have had the same reward, so the rewards teach nothing. Read "
                "the replies (log_completions), and try other prompts, more num_generations or a graded reward.",
                self._idle_samples,
            )


def _reference_model(job: Job, policy: Engine) -> FrozenModel:
    if job.model.starts_as_its_base and not job.reference_model:
        return FrozenModel.base_of(policy)
    logger.info("Loading the reference model, which stays beside the policy. With a new LoRA adapter none is needed.")
    return FrozenModel.load(job, job.reference_model or job.model)


def _stored(rollout: Rollout) -> dict[str, Any]:
    branches = {"branches": rollout.branches} if rollout.branches else {}
    return {name: getattr(rollout, name) for name in _STORED_FIELDS.split()} | branches


def _read_sample(checkpoint: Path) -> tuple[list[ReplyGroup], dict[str, float]]:
    path = checkpoint / SAMPLE_FILE
    stored = json.loads(path.read_text()) if path.exists() else {}
    if stored.get("format_version") != _FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} is between two steps on one sample, and has no {SAMPLE_FILE} that this release reads. "
            "Resume from a checkpoint whose step is a multiple of num_iterations."
        )
    groups = [ReplyGroup(group["row"], [Rollout(**one) for one in group["rollouts"]]) for group in stored["groups"]]
    return groups, stored["metrics"]


def _lines(groups: Sequence[ReplyGroup], step: int, reward_names: Sequence[str]) -> Iterator[dict[str, Any]]:
    def number(value: float) -> float | None:
        return None if math.isnan(value) else value

    for group in groups:
        for rollout in group.rollouts:
            line = {
                "step": step,
                "row": group.row,
                "prompt_ids": rollout.prompt_ids,
                "completion_ids": rollout.ids,
                "completion": rollout.text,
                "reward": number(rollout.reward),
                "rewards": dict(zip(reward_names, map(number, rollout.rewards), strict=True)),
            }
            if rollout.episode or not all(rollout.scored):
                line["tool_mask"] = list(map(int, rollout.scored))
            if rollout.messages:
                line["messages"] = rollout.messages
            if group.prompt and (rollout.messages or group.prompt.tools):
                turns = conversation_of(group.prompt.with_observation(rollout.observation))[0]
                line |= {"prompt_messages": list(map(message_fields, turns)), "tools": group.prompt.tools or []}
            if rollout.branches:
                line["branches"] = [{"ids": ids, "tool_mask": list(map(int, mask))} for ids, mask in rollout.branches]
            yield line | {name: value for name, value in rollout.logged.items() if name not in line}

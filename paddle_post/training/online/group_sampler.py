"""Groups of rewarded replies for a task that samples, in its steps and in its evaluations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paddle_post.common.errors import RunError, SamplingFailed
from paddle_post.data import Example
from paddle_post.data.rollout import ReplyGroup, tool_metrics
from paddle_post.inference.sampler import in_groups
from paddle_post.inference.sampling import SAMPLING_KEYS, Sampling
from paddle_post.parallel.engine import Engine
from paddle_post.rewards.rollouts import reward_groups
from paddle_post.training.online.rollout_function import RolloutRun, supplied_rollouts
from paddle_post.training.online.sampler import policy_sampler
from paddle_post.training.start.job import Job

_RESERVED_METRICS = {"step", "loss", "weight", "examples", "kl"}  # which no reward function may log


class GroupSampler:
    """Every rank passes all the prompts, and gets all the groups. `step` is the last step that the policy took."""

    def __init__(self, job: Job, engine: Engine, total_steps: int) -> None:
        self._job, self._engine, self._total_steps, options = job, engine, total_steps, job.settings.sampling
        sampling = Sampling(**{key: getattr(options, key) for key in SAMPLING_KEYS})
        self._sampler = policy_sampler(job, engine, sampling, options.max_completion_length)

    def sample(
        self, prompts: Sequence[Example], seeds: Sequence[tuple[int, ...]], size: int, step: int
    ) -> list[ReplyGroup]:
        """Gets `size` replies to each prompt from the policy, or from the user's rollout_func."""
        job = self._job
        if not job.rollout_function:
            return self._sampler.sample_groups(prompts, seeds, size)
        self._engine.parameters.finish_gathering()  # the function may read the weights
        run = RolloutRun(
            args=replace(job.settings.training, **dict[str, Any](num_generations=size)),
            is_leader=True,
            step=step,
            total_steps=self._total_steps,
            model=self._engine.model,
            prompt_ids=[example.prompt_ids.tolist() for example in prompts],
        )
        try:
            rollouts = job.ranks.leader(lambda: supplied_rollouts(job, self._sampler, prompts, size, run))
        except RunError as error:
            raise SamplingFailed(str(error)) from None
        return in_groups(prompts, rollouts)

    def reward(self, groups: Sequence[ReplyGroup], step: int) -> dict[str, float]:
        """Gives every rollout its reward, and returns the metrics that the reward functions logged."""
        return reward_groups(self._job.rewards, groups, self._sampler.codec, self._job.ranks, step, self._total_steps)


def sample_metrics(groups: Sequence[ReplyGroup], logged: dict[str, float], names: Sequence[str]) -> dict[str, float]:
    """Returns a sample's metrics under TRL's names, leaving out undefined ones. `names` names the reward functions."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = np.array([rollout.length for rollout in rollouts])
    metrics = _mean_and_spread(np.array([rollout.reward for rollout in rollouts]), "reward", "reward_std")
    for name, rewards in zip(names, np.array([rollout.rewards for rollout in rollouts]).T, strict=True):
        metrics |= _mean_and_spread(rewards, f"rewards/{name}/mean", f"rewards/{name}/std")
    if names:
        metrics["frac_reward_zero_std"] = float(np.mean([group.is_tied for group in groups]))
    metrics |= {
        "completions/mean_length": float(lengths.mean()),
        "completions/min_length": int(lengths.min()),
        "completions/max_length": int(lengths.max()),
        "completions/clipped_ratio": float(np.mean([not rollout.stopped for rollout in rollouts])),
    }
    metrics |= tool_metrics(rollouts)
    if entropies := [rollout.entropy for rollout in rollouts if rollout.entropy is not None]:
        metrics["entropy"] = sum(entropies) / int(lengths.sum())
    return metrics | {name: logged[name] for name in sorted(logged.keys() - metrics.keys() - _RESERVED_METRICS)}


def _mean_and_spread(values: np.ndarray, mean: str, spread: str) -> dict[str, float]:
    known = values[~np.isnan(values)]
    if not len(known):
        return {}
    return {mean: float(known.mean()), spread: float(known.std(ddof=1)) if len(known) > 1 else 0.0}

"""The rewards of replies to the dev prompts, and the table of them that ends a run."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from paddle_post.arguments.online_options import OnlineOptions
from paddle_post.common.log import Progress
from paddle_post.common.statistics import standard_error
from paddle_post.data import Examples
from paddle_post.data.rollout import ReplyGroup
from paddle_post.rewards.rollouts import mean_metrics
from paddle_post.training.dev.dev_results import DevResults, Metrics, eval_prefix
from paddle_post.training.dev.group_scores import record_dev_set
from paddle_post.training.online.group_sampler import GroupSampler, sample_metrics
from paddle_post.training.start.job import Job
from paddle_post.training.trainer import Trainer

_BATCHES_A_ROUND = 4  # batches that a replica generates between checks for a stop signal
LENGTH_METRICS = ("completions/mean_length", "completions/clipped_ratio")


class OnlineEvaluator:
    """Every evaluation uses the same random seeds, so that two of them differ only because of the weights."""

    def __init__(self, trainer: Trainer, total_steps: int, check_stop: Callable[[], None]) -> None:
        job = trainer.job
        self._job, self._options, self._check_stop = job, job.settings.sampling, check_stop
        self._engine, self._sampler = trainer.engine, GroupSampler(job, trainer.engine, total_steps)
        if job.dev and job.rewards.names:
            job.rewards.correctness.announce()
        self._results = DevResults(job)

    @staticmethod
    def metric_names(job: Job) -> list[str]:
        """The metrics that can pick the best step."""
        sizes = _pass_sizes(_replies_a_prompt(job.settings.sampling)) if job.rewards.correctness.names else []
        metrics = ["reward", *(f"pass@{k}" for k in sizes), *(f"rewards/{name}/mean" for name in job.rewards.names)]
        return [eval_prefix(name) + metric for name in job.dev for metric in (*metrics, *LENGTH_METRICS)]

    @staticmethod
    def cells(metrics: Metrics) -> dict[str, str]:
        """A column of the table that ends a run."""
        column = {"mean reward": f"{metrics['reward']:.3f}"} if "reward" in metrics else {}
        if "reward_stderr" in metrics:
            column["  its 95% interval"] = f"±{1.96 * metrics['reward_stderr']:.3f}"
        column |= {name: f"{value:.1%}" for name, value in metrics.items() if name.startswith("pass@")}
        return column | length_cells(metrics)

    def evaluate(self, step: int, untrained: bool = False) -> Metrics:
        line: Metrics = {"step": step}
        for name in self._job.dev:
            results = self._measure(name, step)
            shown = [metric for metric in results if metric in ("reward", "loss") or metric.startswith("pass@")]
            line |= self._results.record(step, untrained, name, results, shown)
        return line

    def measure_start(self) -> None:
        self._results.measure_start(lambda name: self._measure(name, 0))

    def summary(self) -> str:
        return self._results.tables(self._results.before, self.cells)

    def _samples(self, data: Examples, step: int) -> Iterator[list[ReplyGroup]]:
        """Yields the groups of replies to the prompts, a round at a time."""
        job, options, count = self._job, self._options, _replies_a_prompt(self._options)
        size = max(_BATCHES_A_ROUND * options.sampling_batch_size * job.layout.replicas // count, 1)
        with Progress("Evaluation", len(data), "prompt", plain=job.settings.training.disable_tqdm) as progress:
            for first in range(0, len(data), size):
                self._check_stop()
                indices = range(first, min(first + size, len(data)))
                seeds = [(job.settings.training.seed, 0, index) for index in indices]
                yield self._sampler.sample([data[index] for index in indices], seeds, count, step)
                progress.advance(len(indices))

    def _measure(self, name: str, step: int) -> Metrics:
        job, count, groups, logged = self._job, _replies_a_prompt(self._options), [], []
        data = job.datasets.dev[name]
        for sampled in self._samples(data, step):
            logged.append(self._sampler.reward(sampled, step))
            groups += sampled
        rewards = np.ma.masked_invalid([group.rewards for group in groups])
        metrics = sample_metrics(groups, mean_metrics(logged), job.rewards.names)
        record_dev_set(job, step, name, "reward", rewards.filled(0).sum(axis=1), rewards.count(axis=1))
        if len(means := rewards.mean(axis=1).compressed()) > 1:
            metrics["reward_stderr"] = standard_error(means)
        correct = job.rewards.correctness.of(np.array([one.rewards for group in groups for one in group.rollouts]))
        right = [int(np.nansum(group)) for group in correct.reshape(-1, count) if not np.isnan(group).all()]
        for k in _pass_sizes(count) if right else ():
            metrics[f"pass@{k}"] = float(np.mean([pass_at(k, in_group, count) for in_group in right]))
        return metrics | {"examples": len(data)}


def pass_at(k: int, right: int, count: int) -> float:
    """The probability that `k` of a prompt's `count` replies include one of the `right` ones."""
    return 1 - math.comb(count - right, k) / math.comb(count, k)


def _replies_a_prompt(options: OnlineOptions) -> int:
    return options.num_generations_eval or options.num_generations


def _pass_sizes(count: int) -> list[int]:
    return sorted({*(2**power for power in range(count.bit_length())), count})


def length_cells(metrics: Metrics) -> dict[str, str]:
    column = {"tokens a reply": f"{metrics['completions/mean_length']:.1f}"}
    return column | {"replies cut off": f"{metrics['completions/clipped_ratio']:.1%}"}

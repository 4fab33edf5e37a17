"""The loss on replies that the policy samples to the dev prompts, for a task that samples and has no reward."""

import numpy as np

from paddle_post.common.statistics import standard_error
from paddle_post.objectives.online import OnlineObjective
from paddle_post.packing.batch import batches_of
from paddle_post.run.records.metrics import add_to, means
from paddle_post.training.dev.dev_results import Metrics, eval_prefix
from paddle_post.training.dev.evaluator import loss_cells
from paddle_post.training.dev.group_scores import record_dev_set
from paddle_post.training.dev.online_evaluator import LENGTH_METRICS, OnlineEvaluator, length_cells
from paddle_post.training.loss import BatchLoss
from paddle_post.training.online.group_sampler import sample_metrics
from paddle_post.training.start.job import Job


class SampledEvaluator(OnlineEvaluator):
    @staticmethod
    def metric_names(job: Job) -> list[str]:
        metrics = ["loss", *list(job.objective.token_terms(training=False))[1:], *LENGTH_METRICS]
        return [eval_prefix(name) + metric for name in job.dev for metric in metrics]

    @staticmethod
    def cells(metrics: Metrics) -> dict[str, str]:
        return (loss_cells(metrics) if "loss" in metrics else {}) | length_cells(metrics)

    def _measure(self, name: str, step: int) -> Metrics:
        job, objective, data = self._job, self._job.objective, self._job.datasets.dev[name]
        assert isinstance(objective, OnlineObjective)
        groups = [group for sampled in self._samples(data, step) for group in sampled]
        metrics = sample_metrics(groups, {}, []) | {"examples": len(data)}
        by_prompt = [objective.examples([group]) for group in groups]
        if not (examples := [example for of_prompt in by_prompt for example in of_prompt]):
            return metrics  # mask_truncated_completions has left nothing to score
        totals, scores = dict[str, float](), []
        for batch in batches_of(examples, job.batching):
            self._check_stop()
            loss = BatchLoss(job, batch, self._engine.forward, None, dev_counts=objective.counts(examples))
            add_to(totals, loss.sums(output := self._engine.forward(batch, loss.terms)))
            scores += output.scores.tolist()
        metrics = means(totals) | metrics
        owners = np.repeat(np.arange(len(groups)), [len(of_prompt) for of_prompt in by_prompt])
        losses, weights = np.bincount(owners, scores, len(groups)), np.array(list(map(objective.weight, by_prompt)))
        record_dev_set(job, step, name, "loss", losses, weights)
        if len(groups) > 1:  # the loss is a ratio of two sums over the prompts
            metrics["loss_stderr"] = standard_error((losses - metrics["loss"] * weights) / weights.mean())
        return metrics

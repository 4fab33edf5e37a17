"""The objective on the dev sets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from paddle_post.common.log import Progress, logger
from paddle_post.data import Example
from paddle_post.parallel.model import ParallelModel
from paddle_post.scoring.batch import Batch
from paddle_post.scoring.prepared import Prepared
from paddle_post.trainer.dev_scores import write_dev_scores
from paddle_post.trainer.job import Job
from paddle_post.trainer.measuring import Measure, Policy, add_to, means
from paddle_post.trainer.reference_pass import Reference
from paddle_post.trainer.summary import held_out_table

Metrics = dict[str, float]
Rewarded = list[tuple[Example, np.ndarray]]

_SHOWN = ("loss", "accuracy", "rewards/accuracies", "rewards/margins")


class Evaluator:
    def __init__(
        self,
        job: Job,
        measure: Measure,
        reference: Reference | None,
        model: ParallelModel,
        check_stop: Callable[[], None],
    ) -> None:
        self._job, self._measure, self._reference = job, measure, reference
        self._model, self._check_stop = model, check_stop
        self._before: dict[str, Metrics] = {}
        self._latest: dict[str, Metrics] = {}

    def evaluate(self, step: int, untrained: bool) -> Metrics:
        job, rewarded = self._job, {}
        line: Metrics = {"step": step}
        for name, data in job.dev.items():
            results, rewarded[name] = (untrained and self._of_reference(data)) or self._of_model(data)
            (self._before if untrained and job.train else self._latest)[name] = results
            line |= {_prefix(name) + metric: value for metric, value in results.items()}
            shown = (f"{_prefix(name)}{metric} {results[metric]:.4f}" for metric in _SHOWN if metric in results)
            logger.info("Step %d: %s", step, ", ".join(shown))
        if job.settings.task != "sft" and not job.settings.data.autotuner_benchmark:
            job.ranks.leader(lambda: write_dev_scores(job.settings.output_dir, step, rewarded, job.datasets.tokenizer))
        return line

    def summary(self) -> str:
        tables = []
        for name, after in self._latest.items():
            known = None if name in self._before else self._of_reference(self._job.dev[name])
            before = known[0] if known else self._before.get(name)
            tables.append(held_out_table(name, {"before": before, "after": after} if before else {"after": after}))
        return "\n".join(tables)

    def _of_reference(self, data: Prepared) -> tuple[Metrics, Rewarded] | None:
        """The starting model's results, where the reference's scores are its own."""
        if self._reference is None or not self._reference.is_starting_model:
            return None
        scores = self._reference.scores
        return _evaluate(self._job, self._measure, data, lambda batch: scores.of(batch.keys))

    def _of_model(self, data: Prepared) -> tuple[Metrics, Rewarded]:
        job, measure = self._job, replace(self._measure, reference=self._reference.scores if self._reference else None)

        def policy(batch: Batch) -> np.ndarray:
            self._check_stop()
            return batch.run(self._model, count_hits=_counts_hits(job))

        with Progress("Evaluation", len(data), "example", plain=job.settings.training.disable_tqdm) as progress:
            return _evaluate(job, measure, data, policy, progress.advance)


def metric_names(job: Job, device: str) -> list[str]:
    """Those that an evaluation will report. Needs no model."""

    def zeros(batch: Batch) -> np.ndarray:
        return np.zeros(sum(len(example.replies) for example in batch.examples))

    measure = Measure(job.objective, job.batching(device))
    return [_prefix(name) + key for name, data in job.dev.items() for key in _evaluate(job, measure, data, zeros)[0]]


def _evaluate(
    job: Job, measure: Measure, data: Prepared, policy: Policy, advance: Callable[[int], None] | None = None
) -> tuple[Metrics, Rewarded]:
    totals: Metrics = {}
    rewarded: Rewarded = []
    counts = measure.counts(measure.batches(data))  # of the whole set, as its batches differ from layout to layout
    for batch in measure.batches(data):
        scored = measure.score(batch, policy, counts)
        add_to(totals, measure.sums(scored) | ({"accuracy": batch.hits} if _counts_hits(job) else {}))
        if job.ranks.leads and (rewards := job.objective.rewards(scored.as_scores())):
            rewarded += [(data.original[i], np.array(own)) for i, own in zip(batch.indices, rewards, strict=True)]
        if advance:
            advance(len(batch.examples))
    return means(totals), rewarded


def _counts_hits(job: Job) -> bool:
    return job.settings.task == "sft"


def _prefix(name: str) -> str:
    return f"eval_{name}_" if name else "eval_"

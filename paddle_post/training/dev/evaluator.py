"""Evaluates the objective on the dev sets, and formats the table that ends a run."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from paddle_post.common.log import Progress
from paddle_post.data.example import Example, untied_pairs
from paddle_post.objectives.base import FORWARD_KL, REVERSE_KL, SCORE, TokenTerms
from paddle_post.objectives.supervised import Supervised
from paddle_post.packing import Batch
from paddle_post.parallel.engine import BatchOutput
from paddle_post.run.records.dev_scores import Rewarded, write_dev_scores
from paddle_post.run.records.metrics import DIVISOR, add_to, means
from paddle_post.training.dev.dev_results import DevResults, Metrics, eval_prefix
from paddle_post.training.dev.group_scores import record_dev_set
from paddle_post.training.loss import BatchLoss, ReferenceScoring, total_counts
from paddle_post.training.start.job import Job, ObjectiveExamples
from paddle_post.training.trainer import Trainer

Forward = Callable[..., BatchOutput]  # as `Engine.forward`

_SHOWN = ("loss", "accuracy", "rewards/accuracies", "rewards/margins")


class _Measured(NamedTuple):
    metrics: Metrics
    rewarded: list[Rewarded]  # only on the first rank, as is the next
    by_example: np.ndarray  # each example's part of the loss or of the accuracy, and its weight


class Evaluator:
    def __init__(self, trainer: Trainer, total_steps: int, check_stop: Callable[[], None]) -> None:
        self._job, self._engine, self._reference = trainer.job, trainer.engine, trainer.reference
        self._results, self._check_stop = DevResults(trainer.job), check_stop

    def measure_start(self) -> None:
        """Measures the starting model for the verdict, unless the reference's scores give its results."""
        if not (self._reference_gives_start or self._job.model.spec.reward_head):
            self._results.measure_start(lambda name: self._of_policy(self._job.dev[name])[0])

    @property
    def _reference_gives_start(self) -> bool:
        is_start = self._reference is not None and self._reference.is_starting_model
        return is_start and len(self._job.objective.token_terms(False)) == 1

    def evaluate(self, step: int, untrained: bool = False) -> Metrics:
        """A line of metrics.jsonl, for the weights that the engine now holds, which are those of `step`."""
        job, rewarded = self._job, {}
        line: Metrics = {"step": step}
        for name, data in job.dev.items():
            results, rewarded[name], by_example = (untrained and self._of_reference(data)) or self._of_policy(data)
            line |= self._results.record(step, untrained, name, results, _SHOWN)
            if not job.settings.reference_update_steps:  # a reference that follows the policy is no common yardstick
                measure = "loss" if isinstance(job.objective, Supervised) else "accuracy"
                record_dev_set(job, step, name, measure, *by_example.T)
        folder, tokenizer = job.settings.output_dir, job.datasets.tokenizer
        job.ranks.leader(lambda: write_dev_scores(folder, step, rewarded, tokenizer, self._starting_results()))
        return line

    def summary(self) -> str:
        """The tables of the latest evaluation, if there was one. A single rank may ask for them."""
        return self._results.tables(self._starting_results(), loss_cells) if self._results.latest else ""

    def _starting_results(self) -> dict[str, Metrics]:
        """Returns the starting model's results by dev set, where they are known. A single rank may call it."""
        for name, data in self._job.dev.items():
            if name not in self._results.before and (known := self._of_reference(data)):
                self._results.before[name] = known[0]
        return self._results.before

    def _of_reference(self, data: ObjectiveExamples) -> _Measured | None:
        """The starting model's results, where the reference is that model."""
        reference = self._reference
        if reference is None or not self._reference_gives_start:
            return None
        return self._measure(data, lambda batch, *_: BatchOutput({SCORE: reference.scores.of_batch(batch)}))

    def _of_policy(self, data: ObjectiveExamples) -> _Measured:
        def forward(batch: Batch, *terms: TokenTerms) -> BatchOutput:
            self._check_stop()
            return self._engine.forward(batch, *terms)

        with Progress("Evaluation", len(data), "example", plain=self._job.settings.training.disable_tqdm) as progress:
            return self._measure(data, forward, progress.advance)

    def _measure(
        self, data: ObjectiveExamples, forward: Forward, advance: Callable[[int], None] = lambda count: None
    ) -> _Measured:
        totals: Metrics = {}
        rewarded: list[Rewarded] = []
        objective, by_example = self._job.objective, np.zeros((len(data), 2))
        for batch, loss, output in _scored(
            self._job, data, forward, self._reference.scores.of_batch if self._reference else None
        ):
            add_to(totals, loss.sums(output))
            if isinstance(objective, Supervised):
                weights = [objective.weight([example]) for example in batch.examples()]
                by_example[list(batch.indices)] = np.stack([objective.score_weight * output.scores, weights], axis=1)
            elif self._job.ranks.leads and (rewards := objective.rewards(loss.scores(output))):
                scored = [(data.original[i], np.array(row)) for i, row in zip(batch.indices, rewards, strict=True)]
                by_example[list(batch.indices)] = [(_right(*each) * each[0].weight, each[0].weight) for each in scored]
                rewarded += scored
            advance(len(batch))
        return _Measured(means(totals), rewarded, by_example)

    @staticmethod
    def metric_names(job: Job) -> list[str]:
        """The metrics that an evaluation will report. They are found without a model, usually from one batch."""

        def zeros(batch: Batch, terms: Mapping[str, object] | None = None) -> BatchOutput:
            return BatchOutput(dict.fromkeys(terms or [SCORE], np.zeros(batch.first_replies[-1])))

        names = []
        for name, data in job.dev.items():
            totals: Metrics = {}
            for _, loss, output in _scored(job, data, zeros, None):
                add_to(totals, loss.sums(output))
                if all(value for key, value in totals.items() if key.endswith(DIVISOR)):
                    break
            names += [eval_prefix(name) + metric for metric in means(totals)]
        return names


def _right(example: Example, rewards: np.ndarray) -> float:
    """The share of an example's pairs that are in the right order, or whether a labelled reply has the right sign."""
    if example.label is not None:
        return float(rewards[0] > 0 if example.label else rewards[0] < 0)
    return float(np.mean([rewards[better] > rewards[worse] for better, worse in untied_pairs(example)]))


def _scored(
    job: Job, data: ObjectiveExamples, forward: Forward, reference: ReferenceScoring | None
) -> Iterator[tuple[Batch, BatchLoss, BatchOutput]]:
    counts = total_counts(job.objective, job.dev_batches(data))  # of the whole set, as the layout sizes its batches
    for batch in job.dev_batches(data):
        loss = BatchLoss(job, batch, forward, reference, dev_counts=counts)
        yield batch, loss, forward(batch, loss.terms)


def loss_cells(metrics: Mapping[str, float]) -> dict[str, str]:
    column = {}
    if "rewards/accuracies" in metrics:
        tied = metrics.get("rewards/margins") == metrics["rewards/accuracies"] == 0  # the policy is its reference
        column["reward accuracy"] = "all tied" if tied else f"{metrics['rewards/accuracies']:.1%}"
    elif "accuracy" in metrics:
        column["accuracy"] = f"{metrics['accuracy']:.1%}"
    if "rewards/margins" in metrics:
        column["reward margin"] = f"{metrics['rewards/margins']:.3f}"
    if "logps/accuracies" in metrics:
        column["chosen reply is likelier"] = f"{metrics['logps/accuracies']:.1%}"
        column["log-prob margin"] = f"{metrics['logps/chosen'] - metrics['logps/rejected']:.2f}"
    if FORWARD_KL in metrics:
        column["KL(teacher || student)"] = f"{metrics[FORWARD_KL]:.4f}"
        column["KL(student || teacher)"] = f"{metrics[REVERSE_KL]:.4f}"
    return column | {"loss": f"{metrics['loss']:.4f}"}

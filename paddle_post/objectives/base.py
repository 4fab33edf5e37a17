"""The interface of an objective: the scores that it receives, and the loss and metrics that it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from paddle import Tensor

    from paddle_post.arguments import Settings
    from paddle_post.data import Datasets, Example

Counts = Mapping[str, float]


@dataclass(frozen=True)
class TokenScores:
    """The head's output for a pack, in float64: one number per scored token, reply after reply."""

    examples: Sequence[Example]
    scores: Tensor  # log-probs, divergences from a teacher, or a reward model's single score per reply
    hits: Tensor | None  # 1 where the token was the model's first choice; known only where a term is named HITS
    measures: Mapping[str, Tensor] = field(default_factory=dict)  # each of `TEACHER_MEASURES`, where they are terms


# Named functions that return one number per token. An objective receives their sums over each reply.
TokenTerms = Mapping[str, Callable[[TokenScores], "Tensor"]]
SCORE, HITS = "score", "hits"
# Terms with these names make the head compare the policy with its teacher. A token's score is then their divergence.
TEACHER_MEASURES = FORWARD_KL, REVERSE_KL, ENTROPY = ("kl/forward", "kl/reverse", "entropy")
PLAIN_SCORES: TokenTerms = {SCORE: lambda tokens: tokens.scores}


@dataclass(frozen=True)
class Scores:
    """Summed log-probs, or a reward model's scores, in float64: one for each reply of each example in turn."""

    examples: Sequence[Example]
    policy: Tensor
    reference: Tensor | None
    probes: Scores | None = None  # the scores of the whole step's `Objective.probes`, without gradient
    counts: Counts | None = None  # the counts of the whole step or dev set, if `examples` are only part of it
    terms: Mapping[str, Tensor] = field(default_factory=dict)  # the sums of each of `Objective.token_terms`


class Ratio(NamedTuple):
    """A metric with a separate divisor. Both parts are added up over steps before they are divided."""

    total: Tensor | float
    divisor: Tensor | float


class Objective(ABC):
    """Losses and metrics are sums. Divided by the whole step's `weight`, they don't depend on how it was split."""

    needs_reference = False
    has_probes = False
    empty_weight = 0.0  # the weight of a step without examples, when a line of metrics averages several steps
    temperature = 1.0  # the logits are divided by this before log-probs are taken
    couples = False  # true if the loss is not a sum over examples; `loss` then gets a whole step, in order
    score_weight: float | None = None  # set if `loss` is just this number times the sum of the scores

    def __init__(self, options: Any) -> None:
        """`options` are the task's training arguments."""
        self._options = options

    @classmethod
    def for_job(cls, settings: Settings, datasets: Datasets) -> Objective:
        return cls(settings.training)

    def token_terms(self, training: bool) -> TokenTerms:
        """Add to these for a loss or a metric that looks at single tokens."""
        return PLAIN_SCORES

    def prepare(self, example: Example) -> Example:
        """The example as it is packed and scored."""
        return example

    def probes(self, examples: Sequence[Example]) -> list[Example]:
        """Further examples whose scores a step's loss reads but does not train."""
        return []

    def rewards(self, scores: Scores) -> list[list[float]] | None:
        """For each example, a number for each reply that it had before `prepare`; the higher, the more preferred."""
        return None

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        """What the loss and the metrics divide by. The counts of a step's parts add up to the step's."""
        return {"weight": self.weight(examples)}

    def weight(self, examples: Sequence[Example]) -> float:
        """What these examples add to the divisor of the step's loss."""
        return sum(example.weight for example in examples)

    @abstractmethod
    def loss(self, scores: Scores) -> Tensor: ...

    @abstractmethod
    def metrics(self, scores: Scores) -> Mapping[str, Tensor | Ratio]: ...

"""What an objective is given, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from paddle import Tensor

from paddle_post.data import Example


@dataclass(frozen=True)
class Scores:
    """Summed log-probs in float64, one for each reply of each example in turn."""

    examples: Sequence[Example]
    policy: Tensor
    reference: Tensor | None


class Objective(Protocol):
    """Losses and metrics are sums. Divided by the whole step's `weight`, they don't depend on how it was split."""

    @property
    def needs_reference(self) -> bool: ...

    def weight(self, examples: Sequence[Example]) -> float: ...

    def loss(self, scores: Scores) -> Tensor: ...

    def metrics(self, scores: Scores) -> dict[str, Tensor]: ...

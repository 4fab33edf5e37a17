"""A data set as its objective wants it scored."""

from typing import Any

from paddle_post.data.example import Example, Examples
from paddle_post.data.shuffling import Order
from paddle_post.objectives import Objective


class Prepared:
    def __init__(self, original: Examples, objective: Objective) -> None:
        self.original, self._objective = original, objective
        self.fingerprint, self.max_token_id = original.fingerprint, original.max_token_id

    @property
    def report(self) -> dict[str, Any]:
        return self.original.report

    def __len__(self) -> int:
        return len(self.original)

    def __getitem__(self, index: int, /) -> Example:
        return self._objective.prepare(self.original[index])

    def epoch_order(self, epoch: int, seed: int | None) -> Order:
        return self.original.epoch_order(epoch, seed)

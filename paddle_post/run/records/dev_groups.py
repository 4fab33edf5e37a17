"""dev_groups.jsonl: each evaluation's main measure by group of examples, so that `report` can pair two runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_VERSION = 1
_MOST_GROUPS = 500  # so that the file stays small, however large the dev set


class GroupScores(NamedTuple):
    """A measure on a dev set, which is the sum of `sums` over the sum of `weights`."""

    step: int
    dev_set: str
    measure: str
    basis: str  # a digest of the data and of all else that the measure depends on, apart from the model
    sums: np.ndarray
    weights: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.weights.sum())

    def as_line(self) -> dict[str, Any]:
        lists = {name: [float(f"{value:.7g}") for value in getattr(self, name)] for name in ("sums", "weights")}
        return {"format_version": _VERSION} | self._asdict() | lists

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "GroupScores | None":
        """Returns None for a line of a later version, and for a measure that is not finite."""
        if line["format_version"] != _VERSION:
            return None
        sums, weights = np.array([line["sums"], line["weights"]], float).reshape(2, -1)
        dev_set, measure, basis = (str(line[key]) for key in ("dev_set", "measure", "basis"))
        is_finite = np.isfinite([sums, weights]).all() and weights.sum() > 0
        return cls(line["step"], dev_set, measure, basis, sums, weights) if is_finite else None


def by_group(questions: np.ndarray, values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Adds up the examples' values. Those that share a question are dependent, so they always share a group."""
    return np.bincount(np.unique(questions, return_inverse=True)[1] % _MOST_GROUPS, np.asarray(values, float))

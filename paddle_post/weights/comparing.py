"""Comparisons of large tensors, which read only a few rows at a time."""

import math
from collections.abc import Iterator

import numpy as np

from paddle_post.models.block_specs import EMBEDDING, HEAD
from paddle_post.models.placement import Readable, Tensors

_VALUES_AT_ONCE = 1 << 18  # few enough to stay in the CPU's cache


def _runs_of_rows(tensor: Readable) -> Iterator[np.ndarray]:
    rows = _VALUES_AT_ONCE // max(math.prod(tensor.shape[1:]), 1) + 1
    for start in range(0, tensor.shape[0] if tensor.shape else 0, rows):
        yield tensor.read((slice(start, min(start + rows, tensor.shape[0])),))


def are_equal(first: Readable, second: Readable) -> bool:
    pairs = zip(_runs_of_rows(first), _runs_of_rows(second), strict=True)
    return first.shape == second.shape and all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def has_separate_head(tensors: Tensors) -> bool:
    """Whether the stored head differs from the embedding."""
    return HEAD in tensors and EMBEDDING in tensors and not are_equal(tensors[HEAD], tensors[EMBEDDING])


def rows_near(matrix: Readable, row: int, share: float) -> list[int]:
    """Returns the other rows whose distance from `row` is at most `share` of a typical row's norm."""
    target, squares, distances = matrix.read((slice(row, row + 1),)), 0.0, []
    for run in _runs_of_rows(matrix):
        squares += float(_squared_norms(run).sum(dtype=np.float64))
        distances.append(np.sqrt(_squared_norms(run - target)))
    near = np.concatenate(distances) <= share * math.sqrt(squares / matrix.shape[0])
    return [index for index in np.flatnonzero(near).tolist() if index != row]


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)

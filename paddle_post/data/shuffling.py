"""Seeded orders that stay the same from one release to the next."""

from typing import Protocol

import numpy as np


class Order(Protocol):
    """An epoch's indices: an array, or something that works out the stretch that it is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, stretch: slice, /) -> np.ndarray: ...


def permutation(count: int, seed: int | None, *key: int) -> np.ndarray:
    """Each `key` gives another order. Without a seed it is 0, 1, 2, ..."""
    if seed is None:
        return np.arange(count)
    # NumPy keeps a bit generator's stream fixed between versions, but not its `permutation`: a resume needs that.
    return np.random.PCG64([seed, *key]).random_raw(count).argsort(kind="stable")

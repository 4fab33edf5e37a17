"""What the data layer hands to training: examples as token paths."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TokenPath:
    """One rendered conversation. The first token is never scored, and at least one other is."""

    input_ids: NDArray[np.int32]
    scored: NDArray[np.bool_]


# Nearly always one path. It is one a turn where the template renders earlier turns differently.
Reply = tuple[TokenPath, ...]


@dataclass(frozen=True, eq=False)
class Example:
    row: int  # the file's record, counted from 1
    replies: tuple[Reply, ...]  # best first

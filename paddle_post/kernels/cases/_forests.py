"""The forest, and the cache's slots, on which the ops of mixers with state are checked."""

import numpy as np

from paddle_post.kernels.checking import Operand, given
from paddle_post.kernels.device import Device
from paddle_post.kernels.scan_layout import ForestSegments

LEAST_TOKENS = 170
INITIAL_STATES = 2


def parents_of(tokens: int) -> np.ndarray:
    """Two trees. The first forks at a chunk's edge, inside a chunk, and two tokens later, which makes four levels."""
    parents = np.arange(tokens, dtype=np.int32) - 1
    parents[[0, -30, -29, -27, -22, -20]] = -2, 71, 69, 63, 63, -1
    return parents


def ends_of(tokens: int) -> np.ndarray:
    """The tokens whose states a prefill keeps: a leaf, one within a convolution's reach of a root, and an inner one."""
    return np.array([tokens - 1, tokens - 20, 137], np.int32)


def forest_on(device: Device, tokens: int, prefills: bool) -> ForestSegments:
    return ForestSegments(parents_of(tokens), ends_of(tokens)[: None if prefills else 0], device.upload)


def slots(rows: int) -> dict[str, Operand]:
    """Of `rows + 2` slots. Every other row advances its state in place, and the rest start from a shared one."""
    writes = np.arange(rows, 0, -1, dtype=np.int32)
    return {"reads": given(np.where(np.arange(rows) % 2, rows + 1, writes).astype(np.int32)), "writes": given(writes)}

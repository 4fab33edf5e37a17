"""Divide one decoding step's attention into tasks of similar length. This runs on the host, once for all layers.

A task is a run of cached tokens and the rows that read it. It leaves a partial result for each of those rows, and a
row's partial results are joined afterwards. The schedule's size does not depend on how long the contexts are.
"""

from typing import NamedTuple

import numpy as np

from paddle_post.kernels.device import Card, itemsize

PAGE = 16  # tokens
LEVELS = 3  # a row reads its reply, its prompt, and the start that all prompts share
TASK_FIELDS = 6  # the first row, the number of rows, the first position, the length, the first page, the first part
_SHORTEST_TASK = 256  # keys; below this the partial results cost more than the split gains
_PROGRAMS_PER_PROCESSOR = 6


class Heads(NamedTuple):
    """With a latent cache, a query's first `value_dim` numbers meet the values and the rest meet the keys."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    is_latent: bool
    dtype: str


class Tiling(NamedTuple):
    queries: int  # of a program: some heads of some rows
    keys: int
    warps: int
    stages: int
    heads: int  # of each of a program's rows
    head_blocks: int  # programs for each task
    spare_tasks: int  # the most that splitting long runs may add

    @property
    def rows(self) -> int:
        return self.queries // self.heads

    def tasks(self, rows: int) -> int:
        return LEVELS * rows + self.spare_tasks

    def parts(self, rows: int) -> int:
        return LEVELS * rows + min(self.rows, rows) * self.spare_tasks


def padded(size: int) -> int:
    """A tile's side: a power of two that the tensor cores take."""
    return max(1 << (size - 1).bit_length(), 16)


def _tile(card: Card, shape: Heads) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages. A key's address is loaded too, so each tile fetched ahead takes two stages."""
    row_bytes = padded(max(shape.key_dim, shape.value_dim)) * itemsize(shape.dtype)
    is_roomy = card.shared_memory > 128 * 1024
    if row_bytes <= 256 and shape.dtype != "float32":
        return 64, 64, 4, 5
    if row_bytes <= 512:
        return (16, 16, 4, 5) if shape.dtype == "float32" else (32, 32, 4, 5)
    if row_bytes <= 1024 and shape.dtype != "float32" and is_roomy:
        return (16, 32, 4, 5) if shape.heads // shape.kv_heads <= 16 else (32, 32, 8, 5)
    return 16, 16, 8, 3 if row_bytes <= 1024 else 1


def tiling(card: Card, shape: Heads) -> Tiling:
    queries, keys, warps, stages = _tile(card, shape)
    group = shape.heads // shape.kv_heads
    heads = min(group, queries)
    head_blocks = shape.kv_heads * -(-group // heads)
    spare_tasks = -(-card.processors * _PROGRAMS_PER_PROCESSOR // head_blocks)
    return Tiling(queries, keys, warps, stages, heads, head_blocks, spare_tasks)


def schedule(
    tiles: Tiling, rows: int, table: np.ndarray, pages: np.ndarray, positions: np.ndarray, window: int | None
) -> np.ndarray:
    """In int32: each row's first visible position, where each row's parts start, the tasks, and then `pages`.

    A row of `table` is a run of tokens: its first and end row, its first position, its length, its first place in
    `pages`, and its level. A run's rows lie within those of the runs above it. Rows past `positions` are padding.
    """
    first_row, end_row, first_position, length, first_page, level = table.T
    readers = end_row - first_row
    row_blocks = -(-readers // tiles.rows)
    longest = max(-(-int(row_blocks @ length) // tiles.spare_tasks), _SHORTEST_TASK)
    splits = -(-length // longest)
    step = max(tiles.keys, PAGE)
    each = -(-length // (splits * step)) * step
    splits = -(-length // each)

    parts, first_part = np.zeros(rows, np.int64), np.zeros_like(splits)
    for current in reversed(range(LEVELS)):
        runs = np.flatnonzero(level == current)
        first_part[runs] = parts[first_row[runs]]
        run, place = _spread(readers[runs])
        parts[first_row[runs][run] + place] += splits[runs][run]

    # Tasks that read the same tokens are neighbours, so that all but one find them in the L2 cache.
    run, place = _spread(splits * row_blocks)
    split, row_block = np.divmod(place, row_blocks[run])
    row, start = first_row[run] + row_block * tiles.rows, split * each[run]
    lengths = np.minimum(each[run], length[run] - start)
    fields = (
        row,
        np.minimum(tiles.rows, end_row[run] - row),
        first_position[run] + start,
        lengths,
        first_page[run] + start // PAGE,
        first_part[run] + split,
    )
    tasks = np.zeros((tiles.tasks(rows), TASK_FIELDS), np.int32)
    tasks[: len(run)] = np.stack(fields, axis=1)[np.argsort(-lengths, kind="stable")]

    first_seen = np.zeros(rows, np.int32)
    if window:
        first_seen[: len(positions)] = positions - window + 1
    return np.concatenate([first_seen, [0], parts.cumsum(), tasks.ravel(), pages], dtype=np.int32)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For items that are counted by owner: each item's owner, and its place among that owner's items."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]

"""Splits a source's records into batches of work. The same files and settings always give the same batches."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from paddle_post.data import limits
from paddle_post.data.containers.records import Record, is_hidden
from paddle_post.data.conversation import RowError
from paddle_post.data.example import permutation
from paddle_post.data.formats.samples import SampleReader

_BATCH_CHARACTERS = 1 << 19
_BATCH_UNITS = 2000
_RECORDS_PROBED = 50

# Records that are read together: one, or the messages of a tree, or the replies to a prompt.
Unit = tuple[Record, ...]


@dataclass
class RowChunk:
    units: list[Unit] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # rows that sampling has already accounted for
    characters: int = 0
    checks_only: bool = False  # the build has failed, and keeps reading only to count similar errors


def _group_of(record: Record, reader: SampleReader) -> str | None:
    """Return the key of the record's group, if it has one. Raises `RowError` if the record matches no format."""
    row = reader.row_of(record)
    key = reader.format_of(row).group_key
    return key(row) if key else None


def units_of(records: Iterable[tuple[Record, int]], reader: SampleReader) -> Iterator[tuple[Unit, int]]:
    """Yield units with their sizes. A group's rows may lie anywhere, so a grouped source is held in memory."""
    records = iter(records)
    first: list[tuple[Record, int]] = []
    is_grouped = False
    while sum(size for _, size in first) < limits.ROW_CHARACTERS and len(first) < _RECORDS_PROBED:
        if (item := next(records, None)) is None:
            break
        first.append(item)
        with suppress(RowError):
            row = reader.row_of(item[0], filtered=False)
            is_grouped = is_grouped or reader.format_of(row).group_key is not None
    if not is_grouped:
        yield from (((record,), size) for record, size in chain(first, records))
        return
    groups: dict[object, list[tuple[Record, int]]] = {}
    for number, (record, size) in enumerate(chain(first, records)):
        key = None
        with suppress(RowError):
            key = _group_of(record, reader)
        groups.setdefault(number if key is None else key, []).append((record, size))
    for members in groups.values():
        yield tuple(record for record, _ in members), sum(size for _, size in members)


def sample_of(rows: np.ndarray, max_rows: float) -> np.ndarray:
    """Sample units, given their row counts. Return 1 for a chosen unit, 0 for another, and -1 for an empty one."""
    max_rows = int(max_rows * rows.sum()) if max_rows < 1 else max_rows
    order = permutation(len(rows), 0)  # a fixed seed, so that runs with any seed share the store and the rows
    order = order[rows[order] > 0]
    choice = np.where(rows > 0, 0, -1).astype(np.int8)
    choice[order[: max(int(rows[order].cumsum().searchsorted(max_rows, "right")), 1)]] = 1
    return choice


def batches_of(units: Iterable[tuple[Unit, int]], choice: np.ndarray | None = None) -> Iterator[RowChunk]:
    batch = RowChunk()
    for number, (unit, size) in enumerate(units):
        if choice is not None and number < len(choice) and choice[number] < 1 and unit[0].row:
            reason = "hidden_row" if is_hidden(unit[0]) else "filtered" if choice[number] else "not_sampled"
            batch.left_out[reason] += len(unit)
            continue
        batch.units.append(unit)
        batch.characters += size
        if batch.characters >= _BATCH_CHARACTERS or len(batch.units) >= _BATCH_UNITS:
            yield batch
            batch = RowChunk()
    yield batch

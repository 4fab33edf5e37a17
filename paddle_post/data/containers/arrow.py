"""Parquet and Arrow. Imported only when such a file is read."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]

from paddle_post.common.errors import InputError
from paddle_post.data import limits
from paddle_post.data.containers.records import Item, too_large

_BATCH_ROWS, _BATCH_BYTES = 256, 1 << 27
_ROW_BYTES = 4 * limits.ROW_CHARACTERS
_Converter = Callable[[Any], Any]


def read_arrow(file: BinaryIO, path: Path, head: bytes) -> Iterator[Item]:
    line = 0
    try:
        for whole in _batches(file, head, path):
            whole.validate(full=True)  # a damaged buffer could otherwise crash the process
            convert = _converter(pa.struct(list(whole.schema))) or dict
            for batch in _slices(whole):
                size = batch.nbytes // batch.num_rows
                for row in map(convert, batch.to_pylist()) if size <= _ROW_BYTES else [too_large()]:
                    line += 1
                    yield line, row, False, size
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or cut short ({cause}). Copy or export it again.") from None


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Small enough to turn into Python's objects, or else a single row."""
    if batch.num_rows > _BATCH_ROWS or (batch.num_rows > 1 and batch.nbytes > limits.ROW_CHARACTERS):
        yield from _slices(batch.slice(0, batch.num_rows // 2))
        yield from _slices(batch.slice(batch.num_rows // 2))
    elif batch.num_rows:
        yield batch


def _parquet_batches(file: BinaryIO, path: Path) -> Iterator[pa.RecordBatch]:
    parquet, line = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), 1
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        size = max(sum(group.column(column).total_uncompressed_size for column in range(group.num_columns)), 1)
        if size > limits.SKIPPED_CHARACTERS * max(group.num_rows, 1):
            raise InputError(f"{path}, line {line} or after: {too_large()}.")
        # Parquet stores a repeated value once, so any one row may be as large as its whole group.
        rows = min(max(_BATCH_BYTES // size, 4), _BATCH_ROWS)
        yield from parquet.iter_batches(rows, row_groups=[index], use_threads=False)
        line += group.num_rows


def _batches(file: BinaryIO, head: bytes, path: Path) -> Iterator[pa.RecordBatch]:
    if head.startswith(b"PAR1"):
        yield from _parquet_batches(file, path)
    elif head.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _converter(kind: pa.DataType) -> _Converter | None:
    """What turns a value back into the JSON it was made from; None where it is that already."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pa.types.is_struct(kind):
        inner = {field.name: convert for field in kind if (convert := _converter(field.type))}
        # A struct has every key that any row has. A template would write the absent ones as null.
        return lambda value: {
            key: inner[key](item) if key in inner else item for key, item in value.items() if item is not None
        }
    if pa.types.is_map(kind):
        return dict
    if pa.types.is_floating(kind):
        return lambda value: None if value != value else value  # pandas writes NaN for a missing value
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (each := _converter(kind.value_type)):
        return lambda value: [None if item is None else each(item) for item in value]
    return None

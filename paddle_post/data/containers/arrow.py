"""Parquet and Arrow. Imported only when such a file is read."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]

from paddle_post.common.errors import InputError
from paddle_post.data.containers.records import Item

_BATCH_ROWS = 256
_Converter = Callable[[Any], Any]


def read_arrow(file: BinaryIO, path: Path, head: bytes) -> Iterator[Item]:
    line = 0
    try:
        for whole in _batches(file, head):
            whole.validate(full=True)  # a damaged buffer could otherwise crash the process
            convert = _converter(pa.struct(list(whole.schema))) or dict
            for first in range(0, whole.num_rows, _BATCH_ROWS):
                batch = whole.slice(first, _BATCH_ROWS)
                size = batch.nbytes // batch.num_rows
                for row in batch.to_pylist():
                    line += 1
                    yield line, convert(row), False, size
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or cut short ({cause}). Copy or export it again.") from None


def _batches(file: BinaryIO, head: bytes) -> Iterator[pa.RecordBatch]:
    if head.startswith(b"PAR1"):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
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

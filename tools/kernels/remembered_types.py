"""Triton's interpreter works out each value's type anew, which takes longer than the arithmetic on a small tile.

These replacements keep the answers that Triton gave. Its own code, with all of its checks, still sees each new case.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from triton.language import core
from triton.runtime import interpreter

_SEMANTIC = type(interpreter.interpreter_semantic)
_BLOCK_TYPE, _TENSOR = core.block_type.__init__, core.tensor.__init__
_NUMPY_DTYPE, _BROADCAST = interpreter._get_np_dtype, _SEMANTIC.broadcast_impl_value
_EQUAL = core.dtype.__eq__

# A type's name holds its element type and its shape. Not every type can be hashed.
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, Any] = {}
_broadcast_types: dict[tuple[str, str], tuple[Any, Any]] = {}


@contextmanager
def remembering_types() -> Iterator[None]:
    with (
        patch.object(core.block_type, "__init__", _block_type),
        patch.object(core.dtype, "__eq__", lambda self, other: self is other or _EQUAL(self, other)),
        patch.object(core.tensor, "__init__", _tensor),
        patch.object(interpreter, "_get_np_dtype", _numpy_dtype),
        patch.object(_SEMANTIC, "broadcast_impl_value", _broadcast),
    ):
        yield


def _block_type(self: Any, element: Any, shape: Any) -> None:
    sizes = [getattr(size, "value", size) for size in getattr(shape, "values", shape)]
    key = (element.name, *sizes, *map(type, sizes))  # 16.0 equals 16, and Triton refuses it
    if key not in _block_types:
        _BLOCK_TYPE(self, element, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key])


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if type.name not in _tensors:
        _TENSOR(self, None, type)
        _tensors[type.name] = dict(vars(self))
    vars(self).update(_tensors[type.name], handle=handle)


def _numpy_dtype(dtype: Any) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _NUMPY_DTYPE(dtype)
    return _numpy_dtypes[dtype.name]


def _broadcast(self: Any, left: Any, right: Any) -> tuple[Any, Any]:
    key = (left.type.name, right.type.name)
    if key not in _broadcast_types:
        left, right = _BROADCAST(self, left, right)
        _broadcast_types[key] = (left.type, right.type)
        return left, right
    left_type, right_type = _broadcast_types[key]
    return _spread(left, left_type), _spread(right, right_type)


def _spread(x: Any, wide: Any) -> Any:
    if x.type.name == wide.name:
        return x
    data = np.empty(wide.shape.values, x.handle.data.dtype if x.type.is_block() else _numpy_dtype(x.dtype))
    data[...] = x.handle.data
    return core.tensor(interpreter.TensorHandle(data, x.handle.dtype.scalar), wide)

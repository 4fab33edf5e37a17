"""Paddle's pickles (.pdparams, .pdopt), read without running them and without loading their arrays.

The opcodes are interpreted here, so nothing that a file names is ever imported or called. An array's bytes are skipped
and remembered by position, which lets it be read by region like a safetensors entry.
"""

import math
import os
import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from paddle_post.common.errors import InputError
from paddle_post.models.placement import Readable
from paddle_post.weights.paddlenlp.views import Transposed
from paddle_post.weights.tensor_files import StoredTensor

_ADMITTED = {
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.ndarray": "ndarray",
    "numpy.dtype": "dtype",
    "collections.OrderedDict": "dict",
    "builtins.tuple": "tuple",
}
_CONTAINERS = {"dict": dict, "tuple": tuple}
_DTYPES = {"f8": "F64", "f4": "F32", "f2": "F16", "u2": "U16"}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class _Span:
    offset: int
    size: int


@dataclass(frozen=True)
class _Global:
    kind: str


@dataclass
class _Object:
    """An array or a dtype, as the arguments and state that NumPy would be given."""

    kind: str
    arguments: tuple[Any, ...]
    state: Any = None


@dataclass(frozen=True)
class PickledArray:
    stored: StoredTensor
    column_major: bool

    @property
    def tensor(self) -> Readable:
        return Transposed(self.stored) if self.column_major else self.stored


def read_pickle(path: Path) -> dict[Any, Any]:
    """A dict of plain values, PickledArrays and dicts of the same."""
    try:
        with path.open("rb") as file:
            value = _with_arrays(_interpret(file, path), path)
        if not isinstance(value, dict):
            raise ValueError("it holds no dict")
        return value
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it or download it again.") from None


def _interpret(file: BinaryIO, path: Path) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    while True:
        code = file.read(1)
        if code not in _OPCODES:
            raise ValueError("it is not a pickle" if code else "it is cut off")
        name, reader = _OPCODES[code].name, _OPCODES[code].arg
        if name in _LENGTH_BYTES:
            size = int.from_bytes(file.read(_LENGTH_BYTES[name]), "little")
            stack.append(_Span(file.tell(), size))
            file.seek(size, os.SEEK_CUR)
            continue
        argument: Any = reader.reader(file) if reader else None
        match name:
            case "STOP":
                return stack.pop()
            case "PROTO" | "FRAME":
                pass
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop_from(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop_from(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_from(-2 if name == "SETITEM" else marks.pop())
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                target = ".".join(argument.split(" ") if name == "GLOBAL" else pop_from(-2))
                if target not in _ADMITTED:
                    raise _refusal(path, f"refers to {target}")
                stack.append(_Global(_ADMITTED[target]))
            case "REDUCE":
                function, arguments = pop_from(-2)
                container = _CONTAINERS.get(function.kind)
                stack.append(container(*arguments) if container else _Object(function.kind, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise _refusal(path, f"uses the pickle opcode {name}")


def _refusal(path: Path, fault: str) -> InputError:
    return InputError(
        f"{path} {fault}; only pickles of plain arrays, in protocol 3 or 4, are read. If you trust the file, "
        "load it in PaddleNLP and save it with save_pretrained(safe_serialization=True)."
    )


def _with_arrays(value: Any, path: Path) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item, path) for key, item in value.items()}
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], _Object):
        value = value[1]  # in a nested dict, Paddle saves a tensor as (name, array)
    if not (isinstance(value, _Object) and value.kind == "array"):
        return value
    _, shape, dtype, column_major, data = value.state
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if code not in _DTYPES or byte_order != "<":
        raise InputError(f"{path} holds {byte_order}{code} arrays. Give a model in float32, bfloat16 or float16.")
    if data.size != math.prod(shape) * int(code[1]):
        raise ValueError("the size of an array does not match its shape")
    stored = StoredTensor(path, _DTYPES[code], shape[::-1] if column_major else shape, data.offset)
    return PickledArray(stored, column_major)

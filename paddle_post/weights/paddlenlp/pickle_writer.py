"""A .pdparams file written a tensor at a time; `pickle.dump` needs them all in memory."""

import pickle
from pathlib import Path

import numpy as np

from paddle_post.weights.tensor_files import row_major_bytes

_CODES = {"F32": "f4", "F16": "f2", "U16": "u2"}


class PickleWriter:
    """Takes `count` tensors. After the last, the file is a pickled dict of NumPy arrays."""

    def __init__(self, path: Path, count: int, dtype: str) -> None:
        self.path, self._dtype, self._left = path, dtype, count
        path.write_bytes(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)

    def write(self, name: str, values: np.ndarray) -> None:
        data = row_major_bytes(values, self._dtype)
        # NumPy 2 still reads this module's name, and NumPy 1, which PaddleNLP needs, reads no other.
        array = _call("numpy.core.multiarray", "_reconstruct", _global("numpy", "ndarray"), _plain((0,)), _plain(b"b"))
        dtype = _call("numpy", "dtype", _plain(_CODES[self._dtype]), pickle.NEWFALSE, pickle.NEWTRUE)
        dtype += _plain((3, "<", None, None, None, -1, -1, 0)) + pickle.BUILD
        state = pickle.MARK + _plain(1) + _plain(values.shape) + dtype + pickle.NEWFALSE
        self._left -= 1
        with self.path.open("ab") as file:
            file.write(_plain(name) + array + state + pickle.BINBYTES8 + data.nbytes.to_bytes(8, "little"))
            file.write(data)
            file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM + (b"" if self._left else pickle.STOP))


def _plain(value: object) -> bytes:
    """The opcodes of a value, without the header and the stop. Protocol 3 has no frames."""
    return pickle.dumps(value, protocol=3)[2:-1]


def _global(module: str, name: str) -> bytes:
    return _plain(module) + _plain(name) + pickle.STACK_GLOBAL


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE

"""Record a function's calls to the C++ kernels, and repeat them without Python, as a GPU replays a graph.

Paddle's own ops are not recorded, so a function that computes with one is never replayed. Such an op is found by its
result, which is neither from `native.empty` nor at the same address in two recordings.
"""

import ctypes
import math
import struct
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.ops.cpu import native
from paddle_post.ops.tensors import on_array

_WORDS, _DOUBLES = 24, 8  # `Call` in csrc/replay.cc
_ALIGNMENT = 64
_TYPES: dict[paddle.dtype, np.dtype] = {paddle.float32: np.dtype(np.float32), paddle.bfloat16: np.dtype(np.uint16)}


class _Tape(NamedTuple):
    calls: bytes
    length: int
    structs: list[bytes]  # which the calls point to
    inputs: Tensor
    result: Tensor


class TapeReplayer:
    def __init__(self, movable: Callable[[], Iterable[Tensor]]) -> None:
        """`movable` gives the tensors that the work uses and that may move, which must not be kept alive here."""
        self._movable, self._memory = movable, _Memory()
        self._tapes: dict[Hashable, _Tape] = {}
        self._lasting: dict[int, Tensor] = {}  # by address: what earlier recordings used, but did not make
        self._failures = 0  # recordings in a row that used something new, as the first always does

    def run(self, shape: Hashable, work: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Returns `work(inputs)`, which is valid until the next run.

        For one `shape`, all that changes between runs must be in `inputs`, or in memory that the kernels write.
        """
        if tape := self._tapes.get(shape):
            tape.inputs.copy_(inputs, True)
            native.call("replay", tape.calls, tape.length)
            return tape.result
        if self._failures == 2:
            return work(inputs)
        recording, inputs = _Recording(self._memory), inputs.clone()
        with native.observed(recording):
            result = work(inputs)
            native.pointer(result := result.contiguous())
        start, moving = inputs.data_ptr(), {tensor.data_ptr() for tensor in self._movable()}
        given = range(start, start + math.prod(inputs.shape) * inputs.element_size())
        foreign = {at: tensor for at, tensor in recording.foreign.items() if at not in given and at not in moving}
        if foreign.keys() <= self._lasting.keys() and not recording.is_overwritten:
            self._tapes[shape] = _Tape(
                b"".join(recording.calls), len(recording.calls), recording.structs, inputs, result
            )
            self._failures = 0
        else:
            self._failures += 1
            self._lasting |= foreign if self._failures == 1 else {}
        return result

    def clear(self) -> None:
        """It must be called when a `movable` tensor has moved."""
        self._tapes.clear()


class _Memory:
    """Blocks that never move. One is lent again once no tensor is on it, so a replay's results stay in the caches."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[np.ndarray]] = {}  # by size
        self._users: dict[int, weakref.ref[np.ndarray]] = {}  # by the block's id
        self._spans: list[range] = []

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        blocks = self._blocks.setdefault(size := 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length(), [])
        for block in blocks:
            if self._users[id(block)]() is None:
                break
        else:
            whole = np.empty(size + _ALIGNMENT, np.uint8)
            blocks.append(block := whole[-whole.ctypes.data % _ALIGNMENT :])
            self._spans.append(range(block.ctypes.data, block.ctypes.data + size))
        array = np.ndarray(shape, dtype, block)
        self._users[id(block)] = weakref.ref(array)
        return on_array(array)

    def holds(self, address: int) -> bool:
        return any(address in span for span in self._spans)


class _Recording:
    """A `native.Observer`."""

    def __init__(self, memory: _Memory) -> None:
        self._memory, self._own = memory, set[int]()
        self.calls, self.structs = list[bytes](), list[bytes]()
        self.foreign: dict[int, Tensor] = {}  # by address. They are kept alive, so no other tensor gets that address
        self.is_overwritten = False  # by one of Paddle's ops that work in place

    def empty(self, shape: Sequence[int], dtype: paddle.dtype) -> Tensor | None:
        return self._memory.empty(shape, _TYPES[dtype]) if dtype in _TYPES else None

    def on_pointer(self, tensor: Tensor, address: int) -> None:
        if address in self._own or (address not in self.foreign and self._memory.holds(address)):
            self._own.add(address)
            self.is_overwritten |= tensor.inplace_version > 0
        else:
            self.foreign[address] = tensor

    def on_call(self, kernel: Any, arguments: Sequence[Any]) -> None:
        words, doubles = [ctypes.c_void_p.from_buffer(kernel).value], []
        for each in arguments:
            if type(each) is float:
                doubles.append(each)
            elif type(each) is bytes:
                self.structs.append(each)
                words.append(ctypes.c_void_p.from_buffer(ctypes.c_char_p(each)).value)
            else:
                words.append(each or 0)
        self.calls.append(_layout(len(words) - 1, len(doubles)).pack(*words, *doubles))


@cache
def _layout(words: int, doubles: int) -> struct.Struct:
    return struct.Struct(f"P{words}q{8 * (_WORDS - words)}x{doubles}d{8 * (_DOUBLES - doubles)}x")

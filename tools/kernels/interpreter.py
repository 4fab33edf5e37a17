"""Run Triton kernels on CPU memory, more strictly than Triton's interpreter does by itself.

It rounds bfloat16 and TF32 as a GPU does, and raises on an access out of bounds or an overflow of int32.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from paddle_post.kernels.device import Array, Device, Pointer, itemsize
from tools.kernels.remembered_types import remembering_types

# Each argument gets a range of made-up addresses, far from the others, so an address says which argument it came from.
_RANGE_BITS = 48
_LARGEST_POISONED = 1 << 24
_BUILDER = interpreter.interpreter_builder
_PLAIN = type(_BUILDER)


class KernelError(Exception):
    pass


class Interpreted(Device):
    """Mix this into a device whose arrays are in CPU memory."""

    programs: int | None = None  # run only this many, from the end of each grid

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        """Filled with NaN or -1, so that a value that no program writes shows in the results."""
        array = super().empty(shape, dtype)  # type: ignore[safe-super]
        if 0 < (size := math.prod(shape) * itemsize(dtype)) <= _LARGEST_POISONED:
            np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.uint8) * size).from_address(array.data_ptr())).fill(
                255
            )
        return array

    def _run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], constants: dict[str, Any]) -> None:
        named = {name: value for name, value in constants.items() if name in kernel.arg_names}
        bound = kernel.signature.bind(*arguments, **named)
        bound.apply_defaults()
        memory, sizes = _Memory(kernel.__name__), (*grid, 1, 1)[:3]
        if max(sizes[1:]) > 65535:
            raise KernelError(f"{kernel.__name__} has a grid of {grid}, and only its first size may pass 65,535")
        # The order is the reverse of the usual one, since a GPU promises none.
        programs = itertools.product(*(reversed(range(size)) for size in sizes))
        with _interpreting(memory), np.errstate(all="ignore"):
            values = {
                each.name: bound.arguments[each.name] if each.is_constexpr else memory.argument(each.name, value)
                for each, value in zip(kernel.params, bound.arguments.values(), strict=True)
            }
            _BUILDER.set_grid_dim(*sizes)
            for program in itertools.islice(programs, self.programs):
                _BUILDER.set_grid_idx(*program)
                kernel(**values)


class _Memory:
    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.arrays: list[tuple[str, int, int]] = []  # the name, address and size of each

    def argument(self, name: str, value: Any) -> Any:
        if isinstance(value, float):
            return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
        converted = interpreter._implicit_cvt(value)
        if isinstance(value, Pointer):
            self.arrays.append((name, value.data_ptr(), math.prod(value.array.shape) * itemsize(value.dtype)))
            converted.handle.data[:] = len(self.arrays) << _RANGE_BITS
        return converted

    def real(self, pointers: TensorHandle, mask: TensorHandle | None) -> TensorHandle:
        addresses = pointers.data.astype(np.int64)
        used = addresses if mask is None else addresses[np.broadcast_to(mask.data, addresses.shape)]
        if not used.size:
            return pointers
        first, last = int(used.min()), int(used.max())
        number = (first + (1 << (_RANGE_BITS - 1))) >> _RANGE_BITS
        if not 0 < number <= len(self.arrays):
            raise KernelError(f"{self.kernel} uses an address that comes from none of its arguments")
        (name, address, size), origin = self.arrays[number - 1], number << _RANGE_BITS
        if first < origin or last >= origin + size:
            raise KernelError(
                f"{self.kernel} reaches bytes {first - origin} to {last - origin} of {name}, which has {size}"
            )
        return TensorHandle((addresses + (address - origin)).astype(np.uint64), pointers.dtype)


@contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    def masked(method: Callable[..., Any], mask_place: int) -> Callable[..., Any]:
        return lambda pointers, *rest: method(_BUILDER, memory.real(pointers, rest[mask_place]), *rest)

    def atomic(operation: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any) -> Any:
        return _PLAIN.create_atomic_rmw(_BUILDER, operation, memory.real(pointers, mask), value, mask, *rest)

    changes = {
        "create_masked_load": masked(_PLAIN.create_masked_load, 0),
        "create_masked_store": masked(_PLAIN.create_masked_store, 1),
        "create_atomic_rmw": atomic,
        "create_atomic_cas": lambda at, *rest: _PLAIN.create_atomic_cas(_BUILDER, memory.real(at, None), *rest),
        "cast_impl": _cast,
        "create_dot": _dot,
        "binary_op": _binary,
    }
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(_interpreting.__wrapped__).restore)  # type: ignore[attr-defined]
        stack.enter_context(patch.dict(vars(_BUILDER), changes))
        stack.enter_context(remembering_types())
        stack.enter_context(patch.object(triton.JITFunction, "__call__", _call))
        # `_binary` checks for overflow at a fraction of the cost.
        stack.enter_context(
            patch.object(type(interpreter.interpreter_semantic), "binary_op_sanitize_overflow_impl", _skip)
        )
        yield


assert core is tl.core  # `_patch_lang` patches the modules that it finds among this file's globals


def _skip(*_arguments: Any) -> None:
    pass


def _call(function: Any, *arguments: Any, **named: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **named)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _numbers(x: TensorHandle) -> np.ndarray:
    """The interpreter holds bfloat16 as its bits."""
    return (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype.scalar == tl.bfloat16 else x.data


def _cast(x: TensorHandle, target: Any) -> TensorHandle:
    if target.scalar != tl.bfloat16:
        return TensorHandle(_numbers(x).astype(interpreter._get_np_dtype(target)), target.scalar)
    wide = _numbers(x).astype(np.float32)
    bits = wide.view(np.uint32)
    to_nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(wide), 0x7FC0, to_nearest_even).astype(np.uint16), tl.bfloat16)


def _dot(a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, _imprecise: int) -> TensorHandle:
    sides = [_numbers(x).astype(total.data.dtype) for x in (a, b)]
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        sides = [(side.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for side in sides]
    return TensorHandle(np.matmul(*sides) + total.data, total.dtype.scalar)


def _binary(left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
    if left.dtype.scalar == tl.bfloat16:
        wide = operation(_numbers(left), _numbers(right))
        is_test = wide.dtype == np.bool_
        return TensorHandle(wide, tl.int1) if is_test else _cast(TensorHandle(wide, tl.float32), tl.bfloat16)
    result = _PLAIN.binary_op(_BUILDER, left, right, operation)
    if result.data.dtype == np.bool_:  # Triton labels it with its operands' type, which a broadcast would then give it
        return TensorHandle(result.data, tl.int1)
    is_arithmetic = left.dtype.scalar == tl.int32 and operation in (np.add, np.subtract, np.multiply)
    if is_arithmetic and (operation(left.data.astype(np.int64), right.data) != result.data).any():
        raise KernelError("int32 arithmetic overflows")
    return result

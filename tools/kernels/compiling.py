"""Build a case's kernels for a card without having one, and read what the compiler made of them."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from paddle_post.kernels.checking import KernelCase
from paddle_post.kernels.device import Array, Card, Device

_TENSOR_MEMORY_COLUMNS = 512  # of compute capability 10
_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)(\S*)([^;]*);", re.MULTILINE)


@dataclass(frozen=True)
class Placeholder:
    shape: tuple[int, ...]
    dtype: str

    def data_ptr(self) -> int:
        return 0

    def is_contiguous(self) -> bool:
        return True


@dataclass(frozen=True)
class Build:
    kernel: str
    registers: int
    shared_memory: int
    spills: int  # instructions that move registers to or from local memory
    faults: tuple[str, ...]


class Compiler(Device):
    """A launch builds its kernel, specialised exactly as a real launch would be."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.compiled: dict[str, Any] = {}

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return Placeholder(tuple(shape), dtype)

    zeros = empty

    def upload(self, values: np.ndarray, dtype: str | None = None) -> Array:
        return Placeholder(values.shape, dtype or values.dtype.name)

    def download(self, x: Array) -> np.ndarray:
        raise TypeError("A launcher must not wait for the device")

    def rows(self, x: Array, start: int, stop: int) -> Array:
        return Placeholder((stop - start, *x.shape[1:]), x.dtype)

    def matmul(self, left: Array, right: Array, transpose_right: bool = False) -> Array:
        return Placeholder((left.shape[0], right.shape[0 if transpose_right else 1]), left.dtype)

    def add_product(self, total: Array, left: Array, right: Array) -> None:
        pass

    def _run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], constants: dict[str, Any]) -> None:
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        self.compiled[compiled.hash] = compiled


def build(case: KernelCase, card: Card) -> list[Build]:
    capability = 10 * card.capability[0] + card.capability[1]
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its builds by device
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    device, operands = Compiler(card), case.operands(np.random.default_rng(case.seed))
    case.run(device, {name: Placeholder(tuple(operand.shape), operand.dtype) for name, operand in operands.items()})
    return [_examined(compiled, card) for compiled in device.compiled.values()]


@cache  # many cases share a build
def _examined(compiled: Any, card: Card) -> Build:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
        assembly = _output(triton.knobs.nvidia.nvdisasm.path, "-c", cubin)
    code = [(int(address, 16), name) for address, name, _, _ in _INSTRUCTION.findall(assembly)]
    spills = [address for address, name in code if name in ("LDL", "STL")]
    matmuls = [address for address, name in code if name.endswith("MMA")]
    loops = _inner_loops(assembly, matmuls)
    spills_in_loops = sum(any(address in loop for loop in loops) for address in spills)

    faults = []
    if compiled.metadata.shared > card.shared_memory:
        faults.append(f"needs {compiled.metadata.shared} bytes of shared memory, of {card.shared_memory}")
    if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        faults.append(f"needs {columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
    if spills_in_loops:
        faults.append(f"spills in an inner loop, in {spills_in_loops} instructions")
    if "tt.dot" in compiled.asm["ttir"] and (
        not matmuls or re.search(r"tt\.dot .*-> tensor<\S+ #blocked", compiled.asm["ttgir"])
    ):
        faults.append("has a matmul that is not on the tensor cores")
    registers = int(re.findall(r"REG:(\d+)", usage)[0])
    return Build(compiled.name, registers, compiled.metadata.shared, len(spills), tuple(faults))


def _inner_loops(assembly: str, matmuls: list[int]) -> list[range]:
    """The loops that hold no other. One that only waits for a barrier does not make the loop around it an outer one."""
    labels = {
        label: int(address, 16)
        for label, address in re.findall(r"^(\.L_\w+):\s+/\*([0-9a-f]+)\*/", assembly, re.MULTILINE)
    }
    code, loops = _INSTRUCTION.findall(assembly), []
    ends = [int(address, 16) for address, name, _, _ in code if name == "EXIT"]
    work = [
        int(address, 16) for address, name, _, _ in code if re.match("LD[GS]|ST[GS]|F(ADD|MUL|FMA)", name)
    ] + matmuls
    for address, name, _, operands in code:
        if name == "BRA" and (target := re.search(r"\.L_\w+", operands)) and target[0] in labels:
            loop = range(labels[target[0]], int(address, 16) + 1)
            # Code that the compiler moved past the kernel's end jumps back without being a loop.
            if int(address, 16) < max(ends, default=0) and any(each in loop for each in work):
                loops.append(loop)
    return [
        loop
        for loop in loops
        if not any(other != loop and other.start in loop and other[-1] in loop for other in loops)
    ]


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

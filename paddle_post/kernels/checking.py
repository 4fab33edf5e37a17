"""Compare a kernel with its float64 formula, on any device."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import ClassVar, NamedTuple

import numpy as np

from paddle_post.kernels.device import Array, Device

# A few roundings of each type. A wrong mask, pairing or scale is off by ten times the largest.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}


class Operand(NamedTuple):
    """An input whose values are made only when they are needed, since compiling takes just the shapes."""

    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], np.ndarray]


def given(values: np.ndarray, dtype: str | None = None) -> Operand:
    return Operand(values.shape, dtype or values.dtype.name, lambda: values)


def normal(
    rng: np.random.Generator, shape: Sequence[int], dtype: str, scale: float = 1.0, outliers: float = 1.0
) -> Operand:
    """One column in 64 is `outliers` times as large as the rest, as in the activations of trained models."""

    def values() -> np.ndarray:
        drawn = rng.standard_normal(shape, np.float32) * np.float32(scale)
        drawn[..., ::64] *= np.float32(outliers)
        return drawn

    return Operand(tuple(shape), dtype, values)


@dataclass(frozen=True, kw_only=True)
class KernelCase(ABC):
    """One use of some kernels, forward and backward, at one shape."""

    kernel: ClassVar[str]  # the name under which a job stops using them if the case fails
    dtype: str = "bfloat16"
    seed: int = 0
    # Paddle may choose TF32 for the float32 matmuls that a case leaves to cuBLAS, and that has float16's digits.
    allows_tf32: bool = field(default=False, repr=False)

    @abstractmethod
    def operands(self, rng: np.random.Generator) -> dict[str, Operand]: ...

    @abstractmethod
    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        """Call the launchers on the operands. When compiling, the arrays have shapes and no values."""

    @abstractmethod
    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The same results by a formula, from the operands as the device rounded them, in float64."""

    def checkable(self) -> "KernelCase":
        """The same kernels on few enough rows for the formula to take about a second."""
        return self

    def tolerance(self) -> float:
        return max(TOLERANCE[self.dtype], TOLERANCE["float16"] * self.allows_tf32)

    def on(self, device: Device) -> dict[str, Array]:
        operands = self.operands(np.random.default_rng(self.seed))
        return {name: device.upload(operand.values(), operand.dtype) for name, operand in operands.items()}

    def errors(self, device: Device) -> dict[str, float]:
        """The relative error of each result."""
        arrays = self.on(device)
        expected = self.expected({name: device.download(array) for name, array in arrays.items()})
        actual = self.run(device, arrays)
        return {name: self.error(name, device.download(actual[name]), values) for name, values in expected.items()}

    def error(self, name: str, actual: np.ndarray, expected: np.ndarray) -> float:
        return relative_error(actual, expected)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Infinite for another shape, a value that is not finite, or integers that are not all equal."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    if actual.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    return float(np.linalg.norm((actual - expected).ravel()) / (np.linalg.norm(expected.ravel()) or 1.0))


def case_modules() -> dict[str, ModuleType]:
    """Each has the lists `SMALL`, of ragged shapes for the interpreter, and `MODELS`, of real models' shapes."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("cases"))]))
    return {name: import_module(f"{__package__}.cases.{name}") for name in names if not name.startswith("_")}

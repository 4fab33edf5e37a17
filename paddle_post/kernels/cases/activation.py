"""The activations of dense feed-forward blocks for which Paddle has no fused kernel."""

from dataclasses import dataclass

import numpy as np

from paddle_post import kernels
from paddle_post.kernels.activation_spec import GELU, SQUARED_RELU, Activation, clamped_glu
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device


def _columns(x: np.ndarray, activation: Activation) -> list[slice]:
    """Those of each projection."""
    units = x.shape[1] // activation.projections
    if activation.is_interleaved:
        return [slice(0, None, 2), slice(1, None, 2)]
    return [slice(start, start + units) for start in range(0, x.shape[1], units)]


def activated(x: np.ndarray, activation: Activation) -> np.ndarray:
    if not activation.is_gated:
        return np.maximum(x, 0) ** 2
    (gate, up), limit = (x[:, part] for part in _columns(x, activation)), activation.limit or np.inf
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + activation.up_offset
    if activation == GELU:
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    return gate * np.exp(-np.logaddexp(0, -activation.linear * gate)) * up


def activation_gradient(x: np.ndarray, dy: np.ndarray, activation: Activation) -> np.ndarray:
    """By a difference towards zero, so that a number at the limit has a gradient, as it does in torch."""
    dx = np.zeros_like(x)
    for part in _columns(x, activation):
        moved, step = x.copy(), np.copysign(1e-7, x[:, part])
        moved[:, part] -= step
        dx[:, part] = dy * (activated(x, activation) - activated(moved, activation)) / step
    return dx


@dataclass(frozen=True, kw_only=True)
class ActivationCase(KernelCase):
    kernel = "activation"
    units: int
    activation: Activation
    rows: int = 37

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        x = normal(rng, [self.rows, self.activation.projections * self.units], self.dtype, outliers=10)
        return {"x": x, "dy": normal(rng, [self.rows, self.units], self.dtype)}

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        return {
            "y": kernels.activation.forward(device, x["x"], self.activation),
            "dx": kernels.activation.backward(device, x["x"], x["dy"], self.activation),
        }

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"y": activated(x["x"], self.activation), "dx": activation_gradient(x["x"], x["dy"], self.activation)}


SMALL = [
    ActivationCase(units=52, activation=GELU, dtype="float32"),
    ActivationCase(units=2100, activation=GELU, rows=3),
    ActivationCase(units=52, activation=SQUARED_RELU, dtype="float32"),
    ActivationCase(units=2100, activation=clamped_glu(1.702, 1.0), rows=3),
]
MODELS = [
    ActivationCase(units=15360, activation=GELU),  # Gemma 3
    ActivationCase(units=3712, activation=SQUARED_RELU),  # Nemotron 3 Nano's shared expert
]

"""The gated norm that follows linear attention."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post.kernels import gated_norm
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device

_EPSILON = 1e-3


@dataclass(frozen=True, kw_only=True)
class GatedNorm(KernelCase):
    kernel = "gated norm"
    rows: int
    width: int
    group: int
    gate_first: bool  # as in Mamba 2, whose weight is as wide as a row. The delta rule's groups share theirs
    frozen: bool = False

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        shape = (self.rows, self.width)
        return {
            "x": normal(rng, shape, self.dtype, 0.1, outliers=10),
            "gate": normal(rng, shape, self.dtype, outliers=30),
            "weight": normal(rng, [self.width if self.gate_first else self.group], "float32"),
            "dy": normal(rng, shape, self.dtype),
        }

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        arguments = (x["x"], x["gate"], x["weight"], self.group, _EPSILON, self.gate_first)
        dx, dgate, dweight = gated_norm.backward(device, *arguments, x["dy"], not self.frozen)
        return {"y": gated_norm.forward(device, *arguments), "dx": dx, "dgate": dgate, "dweight": dweight}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        values, gate, dy = (x[name].reshape(self.rows, -1, self.group) for name in ("x", "gate", "dy"))
        weight, sigmoid = x["weight"].reshape(-1, self.group), (1 + np.tanh(gate / 2)) / 2
        before, after = (gate * sigmoid, 1) if self.gate_first else (1, gate * sigmoid)
        rms = np.sqrt(((values * before) ** 2).mean(2, keepdims=True) + _EPSILON)
        normed, dnormed = values * before / rms, dy * weight * after
        dinner = (dnormed - normed * (dnormed * normed).mean(2, keepdims=True)) / rms
        dopened = dinner * values if self.gate_first else dy * weight * normed
        results = {"y": normed * weight * after, "dx": dinner * before}
        results["dgate"] = dopened * sigmoid * (1 + gate * (1 - sigmoid))
        results = {name: each.reshape(self.rows, -1) for name, each in results.items()}
        return results | ({} if self.frozen else {"dweight": (dy * normed * after).reshape(-1, weight.size).sum(0)})

    def checkable(self) -> "GatedNorm":
        return replace(self, rows=min(self.rows, 2_000_000 // self.width))


SMALL = [
    GatedNorm(rows=37, width=72, group=24, gate_first=False, dtype="float32"),
    GatedNorm(rows=19, width=1200, group=600, gate_first=True, dtype="float32"),
    GatedNorm(rows=3, width=48, group=48, gate_first=True, frozen=True),
]

MODELS = [
    GatedNorm(rows=8192, width=4096, group=128, gate_first=False, frozen=True),  # Qwen3.5-35B-A3B, under LoRA
    GatedNorm(rows=8192, width=8192, group=8192, gate_first=True),  # Granite 4.0 H Small
]

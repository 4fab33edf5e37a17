"""The short causal convolution, beside a window that is carried from each token to its children."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post.kernels import convolution
from paddle_post.kernels.cases import _forests
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device


@dataclass(frozen=True, kw_only=True)
class _Convolution(KernelCase):
    channels: int
    tokens: int
    taps: int = 4
    bias: bool = False
    silu: bool = True

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        return {
            "x": normal(rng, (self.tokens, self.channels), self.dtype, outliers=30),
            "weight": normal(rng, (self.channels, 1, self.taps), "float32"),
        } | ({"bias": normal(rng, [self.channels], "float32")} if self.bias else {})

    def _filter(self, x: dict[str, Array]) -> convolution.Filter:
        return convolution.Filter(x["weight"], x.get("bias"), self.silu)

    def _activated(self, x: dict[str, np.ndarray], windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs from [tokens, taps, channels], and the activation's derivative there."""
        total = (windows * x["weight"][:, 0].T).sum(1) + x.get("bias", 0)
        gate = (1 + np.tanh(total / 2)) / 2 if self.silu else np.ones_like(total)
        return total * gate, gate + total * gate * (1 - gate)


@dataclass(frozen=True, kw_only=True)
class ForestConvolution(_Convolution):
    kernel = "convolution"
    tokens: int = _forests.LEAST_TOKENS
    frozen: bool = False
    prefills: bool = False  # it starts from given states, and some final ones are kept

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        dy = normal(rng, (self.tokens, self.channels), self.dtype)
        initial = normal(rng, (_forests.INITIAL_STATES, self.taps - 1, self.channels), "float32")
        return super().operands(rng) | {"dy": dy} | ({"initial": initial} if self.prefills else {})

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        arguments = (x["x"], self._filter(x), _forests.forest_on(device, self.tokens, self.prefills), x.get("initial"))
        results = (
            *convolution.forward(device, *arguments),
            *convolution.backward(device, *arguments, x["dy"], not self.frozen),
        )
        return dict(zip(("y", "final", "dx", "dweight", "dbias"), results, strict=True))

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        initial = x.get("initial", np.zeros((_forests.INITIAL_STATES, self.taps - 1, self.channels)))
        parents, windows = _forests.parents_of(self.tokens), np.empty((self.tokens, self.taps, self.channels))
        for token, parent in enumerate(parents):
            windows[token] = [*(initial[-1 - parent] if parent < 0 else windows[parent, 1:]), x["x"][token]]
        y, derivative = self._activated(x, windows)
        dtotal = x["dy"] * derivative
        dwindows = dtotal[:, None] * x["weight"][:, 0].T
        for token in np.flatnonzero(parents >= 0)[::-1]:
            dwindows[parents[token], 1:] += dwindows[token, :-1]
        results = {"y": y, "dx": dwindows[:, -1]}
        if self.prefills:
            results["final"] = windows[_forests.ends_of(self.tokens), 1:]
        if not self.frozen:
            results["dweight"] = (dtotal[:, None] * windows).sum(0).T[:, None]
        return results | ({"dbias": dtotal.sum(0)} if self.bias and not self.frozen else {})

    def checkable(self) -> "ForestConvolution":
        return replace(self, tokens=_forests.LEAST_TOKENS)


@dataclass(frozen=True, kw_only=True)
class ConvolutionStep(_Convolution):
    kernel = "convolution step"
    tokens: int = 3

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        pool = normal(rng, (self.tokens + 2, self.taps - 1, self.channels), "float32")
        return super().operands(rng) | _forests.slots(self.tokens) | {"pool": pool}

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        y = convolution.step(device, x["x"], self._filter(x), x["pool"], x["reads"], x["writes"])
        return {"y": y, "pool": x["pool"]}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        windows, pool = np.concatenate([x["pool"][x["reads"]], x["x"][:, None]], 1), x["pool"].copy()
        pool[x["writes"]] = windows[:, 1:]
        return {"y": self._activated(x, windows)[0], "pool": pool}


SMALL = [
    ForestConvolution(channels=24, bias=True, prefills=True, dtype="float32"),
    ForestConvolution(channels=260, taps=3, silu=False, frozen=True),
    ConvolutionStep(channels=520, bias=True, dtype="float32"),
    ConvolutionStep(channels=24, taps=2, silu=False),
]

MODELS = [
    ForestConvolution(channels=8192, tokens=8192, frozen=True),  # Qwen3.5-35B-A3B, under LoRA
    ForestConvolution(channels=3328, tokens=8192, bias=True, prefills=True),  # Granite 4.0 H Tiny
    ConvolutionStep(channels=8192),
]

"""The head's log-probs, entropies and gradients."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from paddle_post.kernels import head
from paddle_post.kernels.checking import KernelCase, Operand, given, normal
from paddle_post.kernels.device import Array, Device


@dataclass(frozen=True, kw_only=True)
class HeadCase(KernelCase):
    kernel = "head"
    vocabulary: int  # a rank's rows
    width: int
    tokens: int = 4096
    padding: int = 0  # of those rows
    # Where the log-probs' gradient is known beforehand, there is one pass. A frozen weight has one too.
    form: Literal["two passes", "one pass", "frozen"] = "two passes"
    block_rows: int | None = None
    soft_cap: float | None = None

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        targets = rng.integers(self.vocabulary - self.padding, size=self.tokens, dtype=np.int32)
        targets[:2] = (0, self.vocabulary - self.padding - 1)[: self.tokens]
        return {
            "hidden": normal(rng, (self.tokens, self.width), self.dtype, outliers=8),
            "weight": normal(rng, (self.vocabulary, self.width), self.dtype, scale=1.5 * self.width**-0.5),
            "targets": given(targets),
            "dlogps": normal(rng, (self.tokens,), "float32", scale=16),
        }

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        local_head = head.Head(x["weight"], range(self.vocabulary - self.padding), None, self.block_rows, self.soft_cap)
        dweight = None if self.form == "frozen" else device.zeros(x["weight"].shape, "float32")
        gradients = head.Gradients(x["dlogps"], device.empty(x["hidden"].shape, self.dtype), dweight)
        inputs = (device, local_head, x["hidden"], x["targets"])
        scores, kept = head.forward(*inputs, None if self.form == "two passes" else gradients)
        if self.form == "two passes":
            head.backward(*inputs, scores.log_totals, kept, gradients)
        return {**scores._asdict(), "dhidden": gradients.hidden, "dweight": dweight}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        weight, rows = x["weight"][: self.vocabulary - self.padding], np.arange(self.tokens)
        logits, derivative = x["hidden"] @ weight.T, 1
        if self.soft_cap:
            logits, derivative = self.soft_cap * np.tanh(logits / self.soft_cap), np.cosh(logits / self.soft_cap) ** -2
        shifted = logits - logits.max(1, keepdims=True)
        logps = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        dlogits = -np.exp(logps) * x["dlogps"][:, None]
        dlogits[rows, x["targets"]] += x["dlogps"]
        dlogits *= derivative
        results = {"logps": logps[rows, x["targets"]], "entropies": -(np.exp(logps) * logps).sum(1)}
        results["dhidden"] = dlogits @ weight
        if self.form != "frozen":
            results["dweight"] = np.pad(dlogits.T @ x["hidden"], ((0, self.padding), (0, 0)))
        return results

    def checkable(self) -> "HeadCase":
        """The kernels are built for a vocabulary, and not for a width, so the width can shrink."""
        return replace(self, tokens=min(self.tokens, 40), width=min(self.width, 128), block_rows=16, allows_tf32=True)


SMALL = [
    HeadCase(vocabulary=259, width=24, tokens=37, dtype="float32", block_rows=16),
    HeadCase(vocabulary=20_000, width=16, tokens=3, dtype="float32", form="one pass", block_rows=2, seed=1),
    HeadCase(vocabulary=8200, width=32, tokens=5, padding=3, form="frozen", seed=2),
    HeadCase(vocabulary=1003, width=40, tokens=19, padding=5, dtype="float16", form="one pass", block_rows=8, seed=3),
    HeadCase(vocabulary=512, width=64, tokens=70, block_rows=32, seed=4),
    HeadCase(vocabulary=5, width=32, tokens=2, dtype="float32", form="frozen", seed=5),
    HeadCase(vocabulary=259, width=24, tokens=9, soft_cap=3.0, dtype="float32", seed=6),
    HeadCase(vocabulary=264, width=24, tokens=9, soft_cap=3.0, form="one pass", seed=7),
]
MODELS = [
    HeadCase(vocabulary=128_256, width=4096, form="one pass"),  # Llama 8B
    HeadCase(vocabulary=151_936, width=2048),  # Qwen3-30B-A3B
    HeadCase(vocabulary=262_208, width=5376, form="frozen"),  # Gemma 3
    HeadCase(vocabulary=262_144, width=2560, soft_cap=30.0, form="one pass"),  # Gemma 4
    HeadCase(vocabulary=129_280, width=7168, form="one pass", dtype="float32"),  # DeepSeek-V3, with a float32 head
    HeadCase(vocabulary=49_155, width=1024, form="one pass", dtype="float16"),  # Granite, whose vocabulary is odd
]

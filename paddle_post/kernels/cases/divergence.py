"""The divergence between two models' logits, and its gradient."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post.kernels import divergence
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.head_blocks import NO_LOGIT


@dataclass(frozen=True, kw_only=True)
class DivergenceCase(KernelCase):
    kernel = "divergence"
    vocabulary: int  # a rank's rows
    beta: float
    tokens: int = 2048
    padding: int = 0  # of those rows
    cap: float | None = None  # of the student's logits
    is_stored: bool = False  # the logits that stand for a teacher's stored log-probs are in float32

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        shape = (self.tokens, self.vocabulary)

        def logits(seed: int) -> np.ndarray:
            """The two models partly agree, and a few tokens have most of the probability."""
            shared, separate = (np.random.default_rng((self.seed, each)) for each in (0, seed))
            values = 3 * shared.standard_normal(shape, np.float32) + separate.standard_normal(shape, np.float32) + seed
            values = self.cap * np.tanh(values / self.cap) if self.cap else values
            values[:, self.vocabulary - self.padding :] = NO_LOGIT
            return values

        return {
            "student": Operand(shape, self.dtype, lambda: logits(1)),
            "teacher": Operand(shape, "float32" if self.is_stored else self.dtype, lambda: logits(2)),
            "dlosses": normal(rng, (self.tokens,), "float32", scale=16),
        }

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        logits = x["student"], x["teacher"]
        totals = divergence.log_totals(device, logits[0]), divergence.log_totals(device, logits[1])
        sums = divergence.sums(device, logits, totals, self.beta)
        divergence.differentiate(device, logits, totals, sums, x["dlosses"], self.beta, self.cap)
        return {"log_totals": totals[0], "sums": sums, "dlogits": x["student"]}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        beta, real = self.beta, self.vocabulary - self.padding
        logits = x["student"][:, :real], x["teacher"][:, :real]
        s, t = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in logits)
        m = beta * t + (1 - beta) * s

        def kl(p: np.ndarray, q: np.ndarray) -> np.ndarray:
            return np.asarray((p * np.log(p / q)).sum(1))

        if beta == 0:
            loss, by_probability = kl(t, s), -t / s
        elif beta == 1:
            loss, by_probability = kl(s, t), np.log(s / t)
        else:
            loss, by_probability = beta * kl(t, m) + (1 - beta) * kl(s, m), (1 - beta) * np.log(s / m)
        dlogits = s * (by_probability - (s * by_probability).sum(1, keepdims=True)) * x["dlosses"][:, None]
        dlogits *= 1 - (logits[0] / self.cap) ** 2 if self.cap else 1
        return {
            "log_totals": np.log(np.exp(logits[0]).sum(1)),
            "sums": np.column_stack([loss, kl(t, s), kl(s, t), -(s * np.log(s)).sum(1), kl(s, m)]),
            "dlogits": np.pad(dlogits, ((0, 0), (0, self.padding))),
        }

    def checkable(self) -> "DivergenceCase":
        return replace(self, tokens=min(self.tokens, 12))


SMALL = [
    DivergenceCase(vocabulary=259, beta=1, tokens=37, dtype="float32"),
    DivergenceCase(vocabulary=9000, beta=0.3, tokens=3, padding=5, cap=8, dtype="float32", seed=1),
    DivergenceCase(vocabulary=4100, beta=0, tokens=2, is_stored=True, seed=2),
    DivergenceCase(vocabulary=1003, beta=1, tokens=9, padding=3, cap=30, dtype="float16", seed=3),
    DivergenceCase(vocabulary=5, beta=0.9, tokens=2, dtype="float32", seed=4),
]
MODELS = [
    DivergenceCase(vocabulary=128_256, beta=1),  # Llama
    DivergenceCase(vocabulary=151_936, beta=0, is_stored=True),  # Qwen3, from stored log-probs
    DivergenceCase(vocabulary=262_144, beta=0.5, cap=30),  # Gemma
]

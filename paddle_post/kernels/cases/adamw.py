"""One step of AdamW, with float32 moments or their 8-bit codes."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post import kernels
from paddle_post.kernels import moment_codes
from paddle_post.kernels.adamw_step import AdamWStep
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device

_STEP = AdamWStep(number=3, learning_rate=0.5, beta1=0.8, beta2=0.95, epsilon=0.1, weight_decay=0.5, grad_scale=0.3)


@dataclass(frozen=True, kw_only=True)
class AdamWCase(KernelCase):
    kernel = "adamw"
    size: int = 1 << 14
    is_8bit: bool = False

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        first = normal(rng, [self.size], "float32", 0.3)
        second = Operand((self.size,), "float32", lambda: rng.uniform(0.01, 1, self.size))
        codes = Operand((self.size,), "int16", lambda: moment_codes.encode(first.values(), second.values()))
        moments = {"codes": codes} if self.is_8bit else {"first": first, "second": second}
        return moments | {
            "master": normal(rng, [self.size], "float32"),
            "grad": normal(rng, [self.size], "float32", outliers=5),
        }

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        moments = {name: x[name] for name in (["codes"] if self.is_8bit else ["first", "second"])}
        weight, master = x["master"], None
        if self.dtype != "float32":
            weight, master = device.empty([self.size], self.dtype), weight
        kernels.adamw.update(device, weight, master, x["grad"], list(moments.values()), _STEP)
        return {"master": x["master"], "weight": weight, **moments}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        step, grad = _STEP, x["grad"] * _STEP.grad_scale
        before = [moment_codes.decode(x["codes"], n) for n in (0, 1)] if self.is_8bit else [x["first"], x["second"]]
        first = step.beta1 * before[0] + (1 - step.beta1) * grad
        second = step.beta2 * before[1] + (1 - step.beta2) * grad**2
        mean, mean_square = first / (1 - step.beta1**step.number), second / (1 - step.beta2**step.number)
        change = step.weight_decay * x["master"] + mean / (np.sqrt(mean_square) + step.epsilon)
        weight = x["master"] - step.learning_rate * change
        codes = moment_codes.encode(first, second, moment_codes.dithers(step.number))
        moments = {"codes": codes} if self.is_8bit else {"first": first, "second": second}
        return {"master": weight, "weight": weight, **moments}

    def error(self, name: str, actual: np.ndarray, expected: np.ndarray) -> float:
        """Rounding may tip a moment to the next code, so one code in a thousand may differ."""
        if name == "codes":
            return float(np.mean(actual != expected)) / 1e-3 * self.tolerance()
        return super().error(name, actual, expected)

    def checkable(self) -> KernelCase:
        return replace(self, size=min(self.size, 1 << 14))


SMALL = [AdamWCase(size=2145, dtype="float32"), AdamWCase(size=4097, is_8bit=True), AdamWCase(size=1, dtype="float16")]
MODELS = [AdamWCase(size=14336 * 4096), AdamWCase(size=14336 * 4096, is_8bit=True)]  # Llama 8B

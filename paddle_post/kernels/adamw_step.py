"""The settings of one AdamW step, which the CPU's kernel and the GPU's read in the same form."""

from dataclasses import dataclass

from paddle_post.kernels.moment_codes import dithers


@dataclass(frozen=True, kw_only=True)
class AdamWStep:
    number: int  # from 1
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    grad_scale: float = 1.0  # clipping, applied as the gradient is read

    def factors(self) -> list[float]:
        """The kernels' arguments, in their order."""
        kept = 1 - self.learning_rate * self.weight_decay
        step_size = self.learning_rate / (1 - self.beta1**self.number)
        root_scale = (1 - self.beta2**self.number) ** -0.5
        factors = (self.grad_scale, 1 - self.beta1, 1 - self.beta2, self.epsilon, kept, step_size, root_scale)
        return [*map(float, factors), *dithers(self.number)]

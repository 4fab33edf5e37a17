"""How far an op's forward and backward passes are from its reference's, on the device in use."""

from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.kernels import checking
from paddle_post.ops import devices
from paddle_post.ops.devices import Precision


def tolerance(precision: Precision) -> float:
    # A GPU may run float32 matmuls in TF32, which has float16's digits.
    return checking.TOLERANCE["float16" if devices.uses_gpu_forms() and not precision.is_mixed else precision.name]


def random_tensor(rng: np.random.Generator, *shape: int, dtype: str = "float32", scale: float = 1.0) -> Tensor:
    """Returns a random tensor that requires a gradient."""
    tensor = paddle.to_tensor(rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)
    tensor.stop_gradient = False
    return tensor


def random_start_rows(rng: np.random.Generator, tokens: int) -> np.ndarray:
    """The start rows of prompts with two replies each, and then padding. The first half shares a system prompt."""
    start_rows = np.arange(1, tokens + 1, dtype=np.int32)
    end = system = tokens // 16
    while end < tokens * 0.7:
        prompt, first, second = end + np.cumsum(rng.integers(1, tokens // 12, 3, endpoint=True))
        start_rows[end:second] = second
        start_rows[prompt:first] = first
        if end < tokens // 2:
            start_rows[:system] = second
        end = second
    return start_rows


def relative_error(actual: Tensor | None, expected: Tensor) -> float:
    """Infinite where `actual` is missing, of another shape or not finite."""
    if actual is None:
        return np.inf
    return checking.relative_error(actual.astype("float64").numpy(), expected.astype("float64").numpy())


def worst_error(
    op: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    passes: int = 1,
    upstream: Tensor | None = None,
) -> float:
    """The largest error of the result and of the gradients summed over `passes`. The reference runs in float64.

    The result's gradient is random, unless the op has been promised that it will be `upstream`.
    """
    wide = [tensor.detach().astype("float64") for tensor in inputs]
    for tensor, copy in zip(inputs, wide, strict=True):
        copy.stop_gradient = tensor.stop_gradient
    rng = np.random.default_rng(0)
    with paddle.enable_grad():
        for _ in range(passes):
            actual, expected = op(*inputs), reference(*wide)
            if actual.shape != expected.shape:
                return np.inf
            given = random_tensor(rng, *actual.shape, dtype=actual.dtype).detach() if upstream is None else upstream
            actual.backward(given)
            expected.backward(given.astype("float64"))
    grads = [
        (_gradient(tensor), copy.grad) for tensor, copy in zip(inputs, wide, strict=True) if not tensor.stop_gradient
    ]
    return max(relative_error(*pair) for pair in [(actual, expected), *grads])


def repeats(op: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether a few passes all give the same result and gradients, bit for bit."""

    def one_pass() -> bytes:
        result = op(*inputs)
        upstream = random_tensor(np.random.default_rng(0), *result.shape, dtype=result.dtype).detach()
        return b"".join(tensor.numpy().tobytes() for tensor in (result, *paddle.grad(result, inputs, upstream)))

    with paddle.enable_grad():
        return len({one_pass() for _ in range(3)}) == 1


def _gradient(tensor: Tensor) -> Tensor | None:
    kept = getattr(tensor, "main_grad", None)
    return tensor.grad if kept is None else kept

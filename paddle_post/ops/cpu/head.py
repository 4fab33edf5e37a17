"""Log-probs of target tokens, a block of the vocabulary at a time, so that [tokens, vocabulary] is never whole."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.kernels.head_blocks import CPU_BLOCK_LOGITS, CPU_KEPT_LOGITS
from paddle_post.ops import reference
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import add_weight_gradient, has_fast, matmul, operand, rounded
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.head import BlockedHead, HeadForm, Softmax
from paddle_post.ops.tensors import from_host


def logits(hidden: Tensor, weight: Tensor, precision: Precision = FLOAT32) -> Tensor:
    """Returns the logits of the whole vocabulary, in float32 and without a gradient."""
    return matmul(operand(hidden, precision), operand(weight, precision), "NT", precision=precision)


def sample_tokens(logits: Tensor, settings: np.ndarray) -> Tensor:
    if not native.serves(logits):
        return reference.sample_tokens(logits, settings)
    drawn = native.empty(logits.shape[0], 2, dtype=paddle.float64)
    native.call("sample_tokens", logits.contiguous(), from_host(settings, "float64"), drawn, *logits.shape)
    return drawn


def form(ids: range, group: Any, precision: Precision, soft_cap: float | None = None) -> HeadForm:
    kept = CPU_KEPT_LOGITS * (2 if has_fast(precision) else 1)  # in bfloat16, twice as many fit
    return _CpuHead(ids, group, precision, soft_cap, CPU_BLOCK_LOGITS, kept)


class _CpuHead(BlockedHead):
    def operand(self, x: Tensor) -> Tensor:
        return operand(x, self.precision)

    def logits(self, hidden: Tensor, block: Tensor) -> Tensor:
        return matmul(hidden, block, "NT", precision=self.precision)

    def add_gradients(
        self, dlogits: Tensor, hidden: Tensor, block: Tensor, dhidden: Tensor, dblock: Tensor | None
    ) -> None:
        matmul(dlogits, block, "NN", dhidden, add=True, precision=self.precision)
        if dblock is not None:
            add_weight_gradient(dblock, dlogits, hidden, self.precision)

    def summed(self, dhidden: Tensor, dtype: paddle.dtype) -> Tensor:
        total = super().summed(dhidden, dtype)
        return total if has_fast(self.precision) else rounded(total, self.precision)

    def fold(self, logits: Tensor, places: Tensor, before: Softmax, has_odds: bool) -> tuple[Softmax, Tensor]:
        if not native.serves(logits):
            return super().fold(logits, places, before, has_odds)
        after, is_low = Softmax(*(native.empty(logits.shape[0]) for _ in before)), has_odds and has_fast(self.precision)
        odds = native.empty(*logits.shape, dtype=paddle.bfloat16) if is_low else logits
        sizes = (*logits.shape, float(self.soft_cap or 0))
        native.call("head_fold", logits, places, *before, *after, odds if has_odds else None, is_low, *sizes)
        return after, odds

    def scaled(self, x: Tensor, factors: Tensor, targets: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if not native.serves(x, also_bfloat16=True):
            return super().scaled(x, factors, targets)
        native.call("head_scale_rows", x, x.dtype == paddle.bfloat16, factors, *(targets or (None, None)), *x.shape)
        return x

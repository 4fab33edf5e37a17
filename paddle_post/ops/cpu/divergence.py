"""The divergence between two heads on our matmul, with one pass over a block's logits in each kernel."""

from typing import Any

import numpy as np
from paddle import Tensor

from paddle_post.kernels.head_blocks import DIVERGENCE_SUMS, divergence_rows
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import add_weight_gradient, matmul, operand
from paddle_post.ops.devices import Precision
from paddle_post.ops.divergence import DivergenceForm, Logits
from paddle_post.ops.tensors import from_host


def form(ids: range, group: Any, precision: Precision) -> DivergenceForm:
    return _CpuDivergence(ids, group, precision)


class _CpuDivergence(DivergenceForm):
    def block_rows(self, vocabulary: int) -> int:
        return divergence_rows(vocabulary, None)

    def product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return matmul(operand(hidden, self.precision), operand(weight, self.precision), "NT", precision=self.precision)

    def multiply_back(self, dlogits: Tensor, student: Logits, dweight: Tensor | None) -> Tensor:
        if dweight is not None:
            add_weight_gradient(dweight, dlogits, operand(student.hidden, self.precision), self.precision)
        return matmul(dlogits, operand(student.weight, self.precision), precision=self.precision)

    def upload(self, values: np.ndarray) -> Tensor:
        return from_host(values)

    def log_totals(self, logits: Tensor) -> Tensor:
        if not native.serves(logits):
            return super().log_totals(logits)
        native.call("divergence_log_totals", logits, totals := native.empty(logits.shape[0]), *logits.shape)
        return totals

    def sums(self, logits: tuple[Tensor, Tensor], log_totals: tuple[Tensor, Tensor], beta: float) -> Tensor:
        if not native.serves(logits[0]):
            return super().sums(logits, log_totals, beta)
        sums = native.empty(logits[0].shape[0], len(DIVERGENCE_SUMS))
        native.call("divergence_sums", *logits, *log_totals, sums, *logits[0].shape, float(beta))
        return sums

    def gradient(
        self,
        logits: tuple[Tensor, Tensor],
        log_totals: tuple[Tensor, Tensor],
        sums: Tensor,
        dlosses: Tensor,
        beta: float,
        cap: float | None,
    ) -> Tensor:
        if not native.serves(logits[0]):
            return super().gradient(logits, log_totals, sums, dlosses, beta, cap)
        numbers = (float(beta), 1 / cap if cap else 0.0)
        native.call("divergence_gradient", *logits, *log_totals, sums, dlosses, *logits[0].shape, *numbers)
        return logits[0]

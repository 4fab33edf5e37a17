"""The divergence between two heads on our matmul, with one pass over a block's logits in each kernel."""

from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_post.kernels.head_blocks import DIVERGENCE_SUMS, divergence_rows
from paddle_post.ops.cpu import native
from paddle_post.ops.cpu.matmul import add_weight_gradient, has_fast, matmul, operand
from paddle_post.ops.cpu.pointwise import typed
from paddle_post.ops.devices import Precision
from paddle_post.ops.divergence import Compared, DivergenceForm, Logits
from paddle_post.ops.tensors import from_host, row_view

_SLICE = 6016  # no power of two, so that rows do not evict one another from the cache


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

    def backward(self, compared: Compared, student: Logits, dweight: Tensor | None) -> Tensor:
        """A slice of the vocabulary at a time, whose gradient is multiplied back while it is in the cache."""
        logits, log_totals, sums, dlosses, beta = compared
        if not native.serves(logits[0]):
            return super().backward(compared, student, dweight)
        (rows, size), dhidden = logits[0].shape, None
        dtype = paddle.bfloat16 if has_fast(self.precision) else paddle.float32
        numbers = (float(beta), 1 / student.cap if student.cap else 0.0)
        for start, stop in pairwise([*range(0, size, _SLICE), size]):
            dlogits = native.empty(rows, stop - start, dtype=dtype)
            inputs = (*logits, *log_totals, sums, dlosses)
            native.call("divergence_gradient", *inputs, *typed(dlogits), rows, size, start, stop, *numbers)
            part = student._replace(weight=row_view(student.weight, start, stop))
            term = self.multiply_back(dlogits, part, None if dweight is None else row_view(dweight, start, stop))
            dhidden = term if dhidden is None else dhidden.add_(term)
        return dhidden

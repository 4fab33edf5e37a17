"""The divergence between two heads: matmuls in the low type, and the softmaxes in float32."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import kernels
from paddle_post.kernels.device import itemsize
from paddle_post.kernels.head_blocks import ROW_MULTIPLE, divergence_rows
from paddle_post.ops.devices import Precision
from paddle_post.ops.divergence import Compared, DivergenceForm, Logits
from paddle_post.ops.gpu import hardware, triton_device


def form(ids: range, group: Any, precision: Precision) -> DivergenceForm:
    return (_FusedDivergence if triton_device.usable("divergence") else _PlainDivergence)(ids, group, precision)


class _PlainDivergence(DivergenceForm):
    """For a card on which the kernels cannot run."""

    def block_rows(self, vocabulary: int) -> int:
        return ROW_MULTIPLE // 2  # plain ops hold several float32 copies of a block

    def product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return paddle.matmul(self._operand(hidden), self._operand(weight), transpose_y=True)

    def multiply_back(self, dlogits: Tensor, student: Logits, dweight: Tensor | None) -> Tensor:
        dlogits = self._operand(dlogits)
        if dweight is not None:
            triton_device.add_product(dweight, dlogits, self._operand(student.hidden))
        return paddle.matmul(dlogits, self._operand(student.weight))

    def upload(self, values: np.ndarray) -> Tensor:
        return hardware.to_device(values)

    def _operand(self, x: Tensor) -> Tensor:
        return x.astype(self.precision.name).contiguous()


class _FusedDivergence(_PlainDivergence):
    def block_rows(self, vocabulary: int) -> int:
        return divergence_rows(vocabulary, itemsize(self.precision.name))

    def log_totals(self, logits: Tensor) -> Tensor:
        return kernels.divergence.log_totals(triton_device.current(), logits)

    def sums(self, logits: tuple[Tensor, Tensor], log_totals: tuple[Tensor, Tensor], beta: float) -> Tensor:
        return kernels.divergence.sums(triton_device.current(), logits, log_totals, beta)

    def gradient(self, compared: Compared, cap: float | None) -> Tensor:
        kernels.divergence.differentiate(triton_device.current(), *compared, cap)
        return compared.logits[0]

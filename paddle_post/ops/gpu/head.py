"""Log-probs of target tokens: matmuls in the low type, and the softmax in float32."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_post import kernels
from paddle_post.ops.devices import FLOAT32, Precision
from paddle_post.ops.gpu import triton_device
from paddle_post.ops.head import BlockedHead, HeadForm, HeadInputs

_PLAIN_BLOCK_LOGITS, _PLAIN_KEPT_LOGITS = 1 << 23, 1 << 26  # which take no more memory than the kernel's block


def logits(hidden: Tensor, weight: Tensor, precision: Precision = FLOAT32) -> Tensor:
    return paddle.matmul(hidden.astype(precision.name), weight.astype(precision.name), transpose_y=True).astype(
        "float32"
    )


def form(ids: range, group: Any, precision: Precision, soft_cap: float | None = None) -> HeadForm:
    if triton_device.usable("head"):
        return _FusedHead(ids, group, precision, soft_cap)
    return _ReferenceHead(ids, group, precision, soft_cap, _PLAIN_BLOCK_LOGITS, _PLAIN_KEPT_LOGITS)


class _FusedHead(HeadForm):
    def forward(self, inputs: HeadInputs, has_backward: bool) -> tuple[Tensor, Tensor, Any]:
        scores, last_block = kernels.head.forward(*self._arguments(inputs))
        return scores.logps, scores.hits, (scores.log_totals, last_block) if has_backward else None

    def backward(self, inputs: HeadInputs, kept: Any, dlogps: Tensor, dweight: Tensor | None) -> Tensor:
        gradients = self._gradients(inputs, dlogps, dweight)
        log_totals, last_block = kept
        kernels.head.backward(*self._arguments(inputs), log_totals, last_block, gradients)
        return gradients.hidden

    def both_passes(self, inputs: HeadInputs, dlogps: Tensor, dweight: Tensor | None) -> tuple[Tensor, Tensor]:
        gradients = self._gradients(inputs, dlogps, dweight)
        return kernels.head.forward(*self._arguments(inputs), gradients)[0].logps, gradients.hidden

    def _arguments(self, inputs: HeadInputs) -> tuple[Any, Any, Tensor, Tensor]:
        hidden, weight = (x.detach().astype(self.precision.name).contiguous() for x in (inputs.hidden, inputs.weight))
        head = kernels.head.Head(
            weight, self.ids, None if self.group is None else self._gathered, soft_cap=self.soft_cap
        )
        return triton_device.current(), head, hidden, inputs.targets

    def _gradients(self, inputs: HeadInputs, dlogps: Tensor, dweight: Tensor | None) -> Any:
        return kernels.head.Gradients(dlogps, paddle.empty(inputs.hidden.shape, self.precision.name), dweight)

    def _gathered(self, local: Tensor) -> Tensor:
        whole = paddle.empty([self.group.nranks * local.shape[0], *local.shape[1:]], local.dtype)
        self.group.process_group.all_gather(local, whole).wait()
        return whole


class _ReferenceHead(BlockedHead):
    """For a card on which the kernels cannot run."""

    def operand(self, x: Tensor) -> Tensor:
        return x.astype(self.precision.name).contiguous()

    def logits(self, hidden: Tensor, block: Tensor) -> Tensor:
        return logits(hidden, block, self.precision)

    def add_gradients(
        self, dlogits: Tensor, hidden: Tensor, block: Tensor, dhidden: Tensor, dblock: Tensor | None
    ) -> None:
        dlogits = self.operand(dlogits)
        dhidden.add_(paddle.matmul(dlogits, block).astype("float32"))
        if dblock is not None:
            triton_device.add_product(dblock, dlogits, hidden)

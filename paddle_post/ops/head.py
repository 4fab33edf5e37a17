"""The head's log-probs under autograd, on any device. Logits are computed only once where the arithmetic allows it.

The gradient of a log-prob is `weight[target] - sum(probability * weight)` times a factor that comes from the loss. A
frozen head can compute the first part in its forward pass. So can a trained head, if the loss gives its factors
beforehand.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.ops.devices import Precision
from paddle_post.ops.gradients import gradient_of
from paddle_post.ops.reference import soft_capped
from paddle_post.ops.tensors import row_view, without_gradients

# a frozen head's factor until the real one is known; at 1, fp16 would lose small probabilities
_STAND_IN_FACTOR = 256.0
_NARROWEST_BLOCK = 256


class HeadInputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


@dataclass(frozen=True)
class HeadForm(ABC):
    """A device's way to compute the head, on this rank's part of the vocabulary.

    Its methods add the weight's gradient to `dweight`, and return this rank's term of the hidden states' gradient.
    """

    ids: range
    group: Any
    precision: Precision
    soft_cap: float | None  # of the logits

    @abstractmethod
    def forward(self, inputs: HeadInputs, has_backward: bool) -> tuple[Tensor, Tensor, Any]:
        """The log-probs, the hits, and what `backward` needs."""

    @abstractmethod
    def backward(self, inputs: HeadInputs, kept: Any, dlogps: Tensor, dweight: Tensor | None) -> Tensor: ...

    @abstractmethod
    def both_passes(self, inputs: HeadInputs, dlogps: Tensor, dweight: Tensor | None) -> tuple[Tensor, Tensor]:
        """The log-probs and the gradient, from logits that are computed once."""

    def logps(self, inputs: HeadInputs, dlogps: Tensor | None) -> Tensor:
        if not paddle.is_grad_enabled() or (inputs.hidden.stop_gradient and inputs.weight.stop_gradient):
            return self.logps_and_hits(inputs)[0]
        if dlogps is None and not inputs.weight.stop_gradient:
            return _TwoPasses.apply(*inputs, self)
        return _OnePass.apply(*inputs, self, dlogps)

    @without_gradients
    def logps_and_hits(self, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
        return self.forward(inputs, has_backward=False)[:2]

    def summed(self, dhidden: Tensor, dtype: paddle.dtype) -> Tensor:
        if self.group is not None:
            dist.all_reduce(dhidden := dhidden.astype("float32"), group=self.group)
        return dhidden.astype(dtype)


class _TwoPasses(PyLayer):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, form: HeadForm) -> Tensor:
        logps, _, ctx.kept = form.forward(HeadInputs(hidden, weight, targets), has_backward=True)
        ctx.form = form
        ctx.save_for_backward(hidden, weight, targets)
        return logps

    @staticmethod
    def backward(ctx: Any, dlogps: Tensor) -> tuple[Tensor | None, ...]:
        inputs, terms = HeadInputs(*ctx.saved_tensor()), []
        dweight = gradient_of(
            inputs.weight, lambda total: terms.append(ctx.form.backward(inputs, ctx.kept, dlogps.contiguous(), total))
        )
        return None if inputs.hidden.stop_gradient else ctx.form.summed(terms[0], inputs.hidden.dtype), dweight, None


class _OnePass(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, form: HeadForm, known: Tensor | None
    ) -> Tensor:
        inputs, results = HeadInputs(hidden, weight, targets), list[Tensor]()
        dlogps = paddle.full(targets.shape, _STAND_IN_FACTOR, "float32") if known is None else known

        def run(dweight: Tensor | None) -> None:
            results.extend(form.both_passes(inputs, dlogps, dweight))

        if weight.stop_gradient:
            run(None)
        dweight = gradient_of(weight, run)
        ctx.form, ctx.dtype, ctx.is_known = form, hidden.dtype, known is not None
        ctx.gradients = [None if hidden.stop_gradient else results[1], dweight]
        return results[0]

    @staticmethod
    def backward(ctx: Any, dlogps: Tensor) -> tuple[Tensor | None, ...]:
        (dhidden, dweight), ctx.gradients = ctx.gradients, None
        if not ctx.is_known:
            dhidden = dhidden.astype(dlogps.dtype) * (dlogps / _STAND_IN_FACTOR).unsqueeze(1)
        return None if dhidden is None else ctx.form.summed(dhidden, ctx.dtype), dweight, *[None] * (1 + ctx.is_known)


@dataclass(frozen=True)
class BlockedHead(HeadForm):
    """Takes a block of the vocabulary at a time, in plain ops. A subclass supplies its device's matmuls."""

    block_logits: int
    kept_logits: int  # from the forward pass for the backward pass, which computes the others again

    @abstractmethod
    def operand(self, x: Tensor) -> Tensor:
        """Returns `x` in the form that the matmuls below read."""

    @abstractmethod
    def logits(self, hidden: Tensor, block: Tensor) -> Tensor: ...

    @abstractmethod
    def add_gradients(
        self, dlogits: Tensor, hidden: Tensor, block: Tensor, dhidden: Tensor, dblock: Tensor | None
    ) -> None: ...

    def forward(self, inputs: HeadInputs, has_backward: bool) -> tuple[Tensor, Tensor, Any]:
        return self._softmax(inputs, self.kept_logits * has_backward)

    def backward(self, inputs: HeadInputs, kept: Any, dlogps: Tensor, dweight: Tensor | None) -> Tensor:
        (log_totals, blocks), hidden = kept, self.operand(inputs.hidden)
        dhidden = paddle.zeros(hidden.shape, log_totals.dtype)
        for start, stop in self._blocks(hidden.shape[0]):
            block = self.operand(row_view(inputs.weight, start, stop))
            logits = blocks.pop(start) if start in blocks else self.capped(self.logits(hidden, block))
            dlogits = self.gradient(logits, inputs.targets, log_totals, dlogps, self.ids[start])
            dblock = None if dweight is None else row_view(dweight, start, stop)
            self.add_gradients(dlogits, hidden, block, dhidden, dblock)
        return dhidden

    def both_passes(self, inputs: HeadInputs, dlogps: Tensor, dweight: Tensor | None) -> tuple[Tensor, Tensor]:
        """Takes few enough tokens at a time to keep all their logits, but enough for an efficient matmul."""
        tokens, size = inputs.hidden.shape[0], inputs.weight.shape[0]
        blocks = -(-tokens // max(self.kept_logits // size, _NARROWEST_BLOCK))
        whole, logps, dhidden = (inputs.hidden.contiguous(), inputs.targets, dlogps), [], []
        for block in range(blocks):
            rows = (tokens * block // blocks, tokens * (block + 1) // blocks)
            hidden, targets, factors = (row_view(x, *rows) for x in whole)
            block_logps, _, kept = self._softmax(part := HeadInputs(hidden, inputs.weight, targets), tokens * size)
            logps.append(block_logps)
            dhidden.append(self.backward(part, kept, factors, dweight))
        return (logps[0], dhidden[0]) if blocks == 1 else (paddle.concat(logps), paddle.concat(dhidden))

    def capped(self, logits: Tensor) -> Tensor:
        """It may overwrite the logits."""
        return soft_capped(logits, self.soft_cap)

    def fold(
        self, logits: Tensor, targets: Tensor, maximum: Tensor, total: Tensor, picked: Tensor, first: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Adds a block to each row's largest logit, sum of exp(logit - largest) and target's logit."""
        top = paddle.maximum(maximum, logits.max(axis=1))
        total = total * paddle.exp(maximum - top) + paddle.exp(logits - top.unsqueeze(1)).sum(axis=1)
        return top, total, picked + (logits * _is_target(logits, targets, first)).sum(axis=1)

    def gradient(self, logits: Tensor, targets: Tensor, log_totals: Tensor, dlogps: Tensor, first: int) -> Tensor:
        """The gradient of the logits before any cap. It may overwrite the logits."""
        errors = _is_target(logits, targets, first) - paddle.exp(logits - log_totals.unsqueeze(1))
        return (errors * (1 - (logits / self.soft_cap).square()) if self.soft_cap else errors) * dlogps.unsqueeze(1)

    def _blocks(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Yields the first and the end row of each block of the weight."""
        rows = max(self.block_logits // tokens // _NARROWEST_BLOCK, 1) * _NARROWEST_BLOCK
        return ((start, min(start + rows, len(self.ids))) for start in range(0, len(self.ids), rows))

    def _softmax(self, inputs: HeadInputs, room: int) -> tuple[Tensor, Tensor, Any]:
        """Returns what `forward` does, keeping blocks of up to `room` logits in all for the backward pass."""
        dtype = paddle.float64 if inputs.hidden.dtype == paddle.float64 else paddle.float32
        maximum, total, picked = (paddle.full(inputs.targets.shape, value, dtype) for value in (-1e30, 0, 0))
        hidden, tokens, blocks = self.operand(inputs.hidden), inputs.hidden.shape[0], {}
        for start, stop in self._blocks(tokens):
            logits = self.capped(self.logits(hidden, self.operand(row_view(inputs.weight, start, stop))))
            maximum, total, picked = self.fold(logits, inputs.targets, maximum, total, picked, self.ids[start])
            if stop * tokens <= room:
                blocks[start] = logits
        if self.group is not None:
            local_maximum, maximum = maximum, maximum.clone()
            dist.all_reduce(maximum, dist.ReduceOp.MAX, self.group)
            dist.all_reduce(
                sums := paddle.stack([total * paddle.exp(local_maximum - maximum), picked]), group=self.group
            )
            total, picked = sums[0], sums[1]
        return picked - maximum - total.log(), (picked >= maximum).astype(dtype), (maximum + total.log(), blocks)


def _is_target(logits: Tensor, targets: Tensor, first: int) -> Tensor:
    ids = paddle.arange(first, first + logits.shape[1], dtype=targets.dtype)
    return (targets.unsqueeze(1) == ids).astype(logits.dtype)

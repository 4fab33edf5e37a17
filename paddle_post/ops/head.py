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


class Softmax(NamedTuple):
    """What the blocks so far add up to, for each token."""

    maximum: Tensor  # the largest logit
    total: Tensor  # of exp(logit - maximum)
    picked: Tensor  # the target's logit, or 0 until its block comes

    def logps(self) -> Tensor:
        return self.picked - self.maximum - self.total.log()

    def share(self, maximum: Tensor) -> Tensor:
        """The probability of a token with this logit."""
        return paddle.exp(maximum - self.maximum) / self.total


class _Odds(NamedTuple):
    """A block's exp(logit - maximum), times the derivative of any cap. A target has 0."""

    values: Tensor
    maximum: Tensor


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
        softmax, blocks = self._softmax(inputs, self.kept_logits * has_backward)
        return softmax.logps(), (softmax.picked >= softmax.maximum).astype(softmax.total.dtype), (softmax, blocks)

    def backward(self, inputs: HeadInputs, kept: Any, dlogps: Tensor, dweight: Tensor | None) -> Tensor:
        (softmax, blocks), hidden = kept, self.operand(inputs.hidden)
        dhidden, of_targets = paddle.zeros(hidden.shape, softmax.total.dtype), self._of_targets(softmax, dlogps)
        for start, stop in self._blocks(hidden.shape[0]):
            block, places = self.operand(row_view(inputs.weight, start, stop)), inputs.targets - self.ids[start]
            odds = blocks.pop(start, None) or self._folded(hidden, block, places, softmax, True)[1]
            dlogits = self.scaled(odds.values, -dlogps * softmax.share(odds.maximum), (places, of_targets))
            dblock = None if dweight is None else row_view(dweight, start, stop)
            self.add_gradients(dlogits, hidden, block, dhidden, dblock)
        return dhidden

    def both_passes(self, inputs: HeadInputs, dlogps: Tensor, dweight: Tensor | None) -> tuple[Tensor, Tensor]:
        """A trained head takes few enough tokens at a time to keep all their logits, but enough for a fast matmul."""
        if dweight is None:
            return self._frozen_passes(inputs, dlogps)
        tokens, size = inputs.hidden.shape[0], inputs.weight.shape[0]
        blocks = -(-tokens // max(self.kept_logits // size, _NARROWEST_BLOCK))
        whole, logps, dhidden = (inputs.hidden.contiguous(), inputs.targets, dlogps), [], []
        for block in range(blocks):
            rows = (tokens * block // blocks, tokens * (block + 1) // blocks)
            hidden, targets, factors = (row_view(x, *rows) for x in whole)
            kept = self._softmax(part := HeadInputs(hidden, inputs.weight, targets), tokens * size)
            logps.append(kept[0].logps())
            dhidden.append(self.backward(part, kept, factors, dweight))
        return (logps[0], dhidden[0]) if blocks == 1 else (paddle.concat(logps), paddle.concat(dhidden))

    def fold(self, logits: Tensor, places: Tensor, before: Softmax, has_odds: bool) -> tuple[Softmax, Tensor]:
        """Adds a block whose targets are at `places`. With `has_odds`, the tensor is `_Odds.values`.

        It may overwrite the logits, which are not yet capped.
        """
        logits = soft_capped(logits, self.soft_cap)
        top, is_target = paddle.maximum(before.maximum, logits.max(axis=1)), _is_target(logits, places)
        odds = paddle.exp(logits - top.unsqueeze(1))
        total = before.total * paddle.exp(before.maximum - top) + odds.sum(axis=1)
        after = Softmax(top, total, before.picked + (logits * is_target).sum(axis=1))
        return after, self._uncapped(odds * (1 - is_target), logits) if has_odds else odds

    def scaled(self, x: Tensor, factors: Tensor, targets: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Each row times its factor. `targets` has a place in each row, which holds 0, and the number that it gets.

        It may overwrite `x`.
        """
        x = x * factors.unsqueeze(1)
        return x if targets is None else x + _is_target(x, targets[0]) * targets[1].unsqueeze(1)

    @without_gradients
    def _frozen_passes(self, inputs: HeadInputs, dlogps: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps no logits. As in FlashAttention, the sum of the weight's rows shrinks as the softmax's total grows."""
        hidden, softmax = self.operand(inputs.hidden), _empty_softmax(inputs)
        dhidden = paddle.zeros(hidden.shape, softmax.total.dtype)
        for start, stop in self._blocks(hidden.shape[0]):
            block, before = self.operand(row_view(inputs.weight, start, stop)), softmax
            softmax, odds = self._folded(hidden, block, inputs.targets - self.ids[start], before, True)
            if start:
                dhidden = self.scaled(dhidden, before.total * softmax.share(before.maximum))
            self.add_gradients(self.scaled(odds.values, -dlogps / softmax.total), hidden, block, dhidden, None)
        whole, places = self._joined(softmax), inputs.targets - self.ids.start
        if self.group is not None:
            dhidden = self.scaled(dhidden, softmax.total * whole.share(softmax.maximum))
        is_held = paddle.logical_and(places >= 0, places < len(self.ids))
        rows = paddle.nn.functional.embedding(places * is_held.astype(places.dtype), inputs.weight)
        of_targets = self._of_targets(whole, dlogps) * is_held.astype(dhidden.dtype)
        return whole.logps(), dhidden.add_(self.scaled(self.operand(rows).astype(dhidden.dtype), of_targets))

    def _of_targets(self, softmax: Softmax, dlogps: Tensor) -> Tensor:
        """The gradient of each target's logit. Its two terms nearly cancel, so they are added before any rounding."""
        return self._uncapped(dlogps * (1 - softmax.share(softmax.picked)), softmax.picked)

    def _uncapped(self, gradient: Tensor, logits: Tensor) -> Tensor:
        return gradient * (1 - (logits / self.soft_cap).square()) if self.soft_cap else gradient

    def _blocks(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Yields the first and the end row of each block of the weight."""
        rows = max(self.block_logits // tokens // _NARROWEST_BLOCK, 1) * _NARROWEST_BLOCK
        return ((start, min(start + rows, len(self.ids))) for start in range(0, len(self.ids), rows))

    def _folded(
        self, hidden: Tensor, block: Tensor, places: Tensor, before: Softmax, has_odds: bool
    ) -> tuple[Softmax, _Odds]:
        after, values = self.fold(self.logits(hidden, block), places, before, has_odds)
        return after, _Odds(values, after.maximum)

    def _softmax(self, inputs: HeadInputs, room: int) -> tuple[Softmax, dict[int, _Odds]]:
        """Keeps blocks of up to `room` logits in all for the backward pass."""
        hidden, tokens, softmax, blocks = (
            self.operand(inputs.hidden),
            inputs.hidden.shape[0],
            _empty_softmax(inputs),
            {},
        )
        for start, stop in self._blocks(tokens):
            block, keeps = self.operand(row_view(inputs.weight, start, stop)), stop * tokens <= room
            softmax, odds = self._folded(hidden, block, inputs.targets - self.ids[start], softmax, keeps)
            if keeps:
                blocks[start] = odds
            del odds  # so that the next block takes its memory, which is in the cache
        return self._joined(softmax), blocks

    def _joined(self, own: Softmax) -> Softmax:
        """Over all ranks' parts of the vocabulary."""
        if self.group is None:
            return own
        dist.all_reduce(maximum := own.maximum.clone(), dist.ReduceOp.MAX, self.group)
        sums = paddle.stack([own.total * paddle.exp(own.maximum - maximum), own.picked])
        dist.all_reduce(sums, group=self.group)
        return Softmax(maximum, sums[0].contiguous(), sums[1].contiguous())


def _empty_softmax(inputs: HeadInputs) -> Softmax:
    dtype = paddle.float64 if inputs.hidden.dtype == paddle.float64 else paddle.float32
    return Softmax(*(paddle.full(inputs.targets.shape, value, dtype) for value in (-1e30, 0, 0)))


def _is_target(logits: Tensor, places: Tensor) -> Tensor:
    return (places.unsqueeze(1) == paddle.arange(logits.shape[1], dtype=places.dtype)).astype(logits.dtype)

"""The divergence of a student's next-token distribution from a teacher's, for one block of tokens at a time.

With the student's probabilities S, the teacher's T, and M = beta T + (1 - beta) S:

    beta        loss                                    its gradient by the student's logits
    0           KL(T || S)                              S - T
    1           KL(S || T)                              S (log S/T - KL(S || T))
    between     beta KL(T || M) + (1 - beta) KL(S || M) (1 - beta) S (log S/M - KL(S || M))

The loss's factor for each token is known beforehand, so a block's logits are computed once, overwritten with their
gradient and multiplied back before the next block is made.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post.kernels.head_blocks import NO_LOGIT
from paddle_post.ops.devices import Precision
from paddle_post.ops.gradients import gradient_of
from paddle_post.ops.tensors import row_view, without_gradients


class Logits(NamedTuple):
    """A model's logits before they are computed: `hidden` times the transpose of this rank's `weight`."""

    hidden: Tensor
    weight: Tensor
    cap: float | None = None  # a logit z becomes cap * tanh(z / cap)

    def rows(self, start: int, stop: int) -> "Logits":
        return self._replace(hidden=row_view(self.hidden, start, stop))


class TopK(NamedTuple):
    """The likeliest tokens of each row. `logps` has one more column, for all the other tokens together."""

    ids: np.ndarray
    logps: np.ndarray

    def rows(self, start: int, stop: int) -> "TopK":
        return TopK(self.ids[start:stop], self.logps[start:stop])


class Divergences(NamedTuple):
    """Each field has one float32 number for each token. Only the loss has a gradient."""

    loss: Tensor
    forward_kl: Tensor
    reverse_kl: Tensor
    entropy: Tensor  # the student's


class Compared(NamedTuple):
    """What a block's gradient follows from. Each pair holds the student's and then the teacher's."""

    logits: tuple[Tensor, Tensor]
    log_totals: tuple[Tensor, Tensor]
    sums: Tensor
    dlosses: Tensor
    beta: float


@dataclass(frozen=True)
class DivergenceForm(ABC):
    """Plain ops on this rank's part of the vocabulary. A subclass supplies its device's matmuls, and its kernels.

    The first rows of each `weight` are the tokens `ids`. Any further rows are padding, and have no probability.
    """

    ids: range
    group: Any
    precision: Precision

    @abstractmethod
    def block_rows(self, vocabulary: int) -> int: ...

    @abstractmethod
    def product(self, hidden: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def multiply_back(self, dlogits: Tensor, student: Logits, dweight: Tensor | None) -> Tensor:
        """Adds the weight's gradient to `dweight`, and returns this rank's term of the hidden states' gradient."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Tensor: ...

    def log_totals(self, logits: Tensor) -> Tensor:
        """The log of each row's sum of exp(logit)."""
        return _log_sum_exp(_widened(logits), axis=1)

    def sums(self, logits: tuple[Tensor, Tensor], log_totals: tuple[Tensor, Tensor], beta: float) -> Tensor:
        """This rank's terms of each row's `DIVERGENCE_SUMS`. Each pair holds the student's and then the teacher's."""
        student, teacher, mixture = _logps(logits, log_totals, beta)

        def kl(first: Tensor, second: Tensor) -> Tensor:
            return (first.exp() * (first - second)).sum(axis=1)

        forward, reverse = kl(teacher, student), kl(student, teacher)
        centre = kl(student, mixture)
        loss = forward if beta == 0 else reverse if beta == 1 else beta * kl(teacher, mixture) + (1 - beta) * centre
        return paddle.stack([loss, forward, reverse, -(student.exp() * student).sum(axis=1), centre], axis=1)

    def backward(self, compared: Compared, student: Logits, dweight: Tensor | None) -> Tensor:
        """As `multiply_back`, from the logits themselves."""
        return self.multiply_back(self.gradient(compared, student.cap), student, dweight)

    def gradient(self, compared: Compared, cap: float | None) -> Tensor:
        """The gradient of the student's logits before their cap. It may overwrite those logits."""
        logits, log_totals, sums, dlosses, beta = compared
        student, teacher, mixture = _logps(logits, log_totals, beta)
        if beta == 0:
            gradient = student.exp() - teacher.exp()
        else:
            gradient = student.exp() * (student - mixture - sums[:, -1:]) * (1 - beta or 1.0)
        if cap:
            gradient = gradient * (1 - (_widened(logits[0]) / cap).square())
        return gradient * dlosses.unsqueeze(1)

    def divergences(self, student: Logits, teacher: Logits | TopK, beta: float, dlosses: Tensor | None) -> Divergences:
        """`dlosses` is a promise that exactly one backward pass will follow, and that the loss's gradient is this."""
        if dlosses is None:
            return _columns(self._in_blocks(student, teacher, beta, None, None)[0])
        results: list[Any] = []

        def run(dweight: Tensor | None) -> None:
            results.extend(self._in_blocks(student, teacher, beta, dlosses, dweight))

        if student.weight.stop_gradient:
            run(None)
        dweight = gradient_of(student.weight, run)
        divergences, dhidden = _columns(results[0]), paddle.concat(results[1])
        known = _Known(divergences.loss, lambda: self._summed(dhidden), dweight)
        return divergences._replace(loss=_KnownGradients.apply(student.hidden, student.weight, known))

    @without_gradients
    def _in_blocks(
        self, student: Logits, teacher: Logits | TopK, beta: float, dlosses: Tensor | None, dweight: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns each row's sums, and with `dlosses` each block's part of the hidden states' gradient."""
        sums, dhidden = [], []
        for start, stop in self._blocks(student):
            block, taught = student.rows(start, stop), teacher.rows(start, stop)
            ours = self._logits(block)
            logits = ours, self._logits(taught) if isinstance(taught, Logits) else self._spread(taught, ours)
            log_totals = self._whole_log_totals(logits[0]), self._whole_log_totals(logits[1])
            sums.append(self._summed(self.sums(logits, log_totals, beta)))
            if dlosses is not None:
                compared = Compared(logits, log_totals, sums[-1], row_view(dlosses, start, stop), beta)
                dhidden.append(self.backward(compared, block, dweight))
                del compared
            del ours, logits  # so that two blocks are never held at once
        return paddle.concat(sums), dhidden

    @without_gradients
    def top_k(self, teacher: Logits, k: int) -> TopK:
        """The same on every rank. `k` is at most the number of tokens in the whole vocabulary."""
        blocks = [self._top_of_block(teacher.rows(*rows), k) for rows in self._blocks(teacher)]
        return TopK(*map(np.concatenate, zip(*blocks, strict=True)))

    def _summed(self, term: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(term := term.astype("float32"), group=self.group)
        return term

    def _blocks(self, logits: Logits) -> Iterator[tuple[int, int]]:
        tokens = logits.hidden.shape[0]
        count = -(-tokens // self.block_rows(logits.weight.shape[0]))
        return pairwise(tokens * block // count for block in range(count + 1))

    def _logits(self, model: Logits) -> Tensor:
        logits = self.product(model.hidden, model.weight)
        if model.cap:
            logits = logits.scale_(1 / model.cap).tanh_().scale_(model.cap)
        if len(self.ids) < logits.shape[1]:
            logits[:, len(self.ids) :] = NO_LOGIT
        return logits

    def _whole_log_totals(self, logits: Tensor) -> Tensor:
        local = self.log_totals(logits)
        return local if self.group is None else _log_sum_exp(self._gathered(local), axis=0)

    def _gathered(self, local: Tensor) -> Tensor:
        """All ranks' tensors, along a new first axis."""
        if self.group is None:
            return local.unsqueeze(0)
        whole = paddle.empty([self.group.nranks * local.shape[0], *local.shape[1:]], local.dtype)
        self.group.process_group.all_gather(local.contiguous(), whole).wait()
        return whole.reshape([self.group.nranks, *local.shape])

    def _top_of_block(self, teacher: Logits, k: int) -> TopK:
        logits = _widened(self._logits(teacher))
        values, places = paddle.topk(logits, min(k, logits.shape[1]), axis=1)
        candidates = (values, (places + self.ids.start).astype("int32"))
        top, ids = (np.concatenate(list(self._gathered(x).numpy()), axis=1) for x in candidates)
        best = np.argsort(-top, axis=1, kind="stable")[:, :k]
        top, ids = (np.take_along_axis(x, best, axis=1) for x in (top, ids))
        log_totals = self._whole_log_totals(logits).numpy()
        # One minus the top tokens' probabilities would round to 0 where the teacher is sure.
        self._put(logits, ids, np.full_like(top, NO_LOGIT))
        return TopK(ids, np.column_stack([top, self._whole_log_totals(logits).numpy()]) - log_totals[:, None])

    def _spread(self, top: TopK, student: Tensor) -> Tensor:
        """The teacher's logits, with its remaining probability divided among the other tokens as the student's is.

        S/T is then the same for all those tokens, so each divergence and its gradient are what they would be if the
        tokens were one.
        """
        logits = student.clone() if student.dtype == _widened_dtype(student) else _widened(student)
        logps = top.logps.astype(np.float64 if logits.dtype == paddle.float64 else np.float32)
        self._put(logits, top.ids, np.full_like(logps[:, :-1], NO_LOGIT))
        logits.add_((self.upload(logps[:, -1].copy()) - self._whole_log_totals(logits)).unsqueeze(1))
        self._put(logits, top.ids, logps[:, :-1])
        return logits

    def _put(self, logits: Tensor, ids: np.ndarray, values: np.ndarray) -> None:
        """Sets each row's logits of those `ids` that this rank holds."""
        is_held = (ids >= self.ids.start) & (ids < self.ids.stop)
        if is_held.any():
            places = np.nonzero(is_held)[0], ids[is_held].astype(np.int64) - self.ids.start
            logits.index_put_([self.upload(np.ascontiguousarray(x)) for x in places], self.upload(values[is_held]))


@dataclass(frozen=True)
class _Known:
    """Not a tuple, since autograd would take a tuple's tensors for inputs."""

    loss: Tensor
    dhidden: Callable[[], Tensor]
    dweight: Tensor | None  # where it has not been added to a `main_grad`


class _KnownGradients(PyLayer):
    """Joins a loss to autograd, with the gradients that were computed along with it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Tensor, known: _Known) -> Tensor:
        ctx.dhidden, ctx.dweight = None if hidden.stop_gradient else known.dhidden, known.dweight
        ctx.dtype = hidden.dtype
        return known.loss.clone()

    @staticmethod
    def backward(ctx: Any, _dlosses: Tensor) -> tuple[Tensor | None, Tensor | None]:
        dhidden, dweight, ctx.dhidden, ctx.dweight = ctx.dhidden, ctx.dweight, None, None
        return dhidden and dhidden().astype(ctx.dtype), dweight


def _columns(sums: Tensor) -> Divergences:
    by_sum = sums.transpose([1, 0]).contiguous()
    return Divergences(*(row_view(by_sum, row, row + 1).reshape([-1]) for row in range(len(Divergences._fields))))


def _widened_dtype(x: Tensor) -> paddle.dtype:
    return paddle.float64 if x.dtype == paddle.float64 else paddle.float32


def _widened(x: Tensor) -> Tensor:
    return x.astype(_widened_dtype(x))


def _log_sum_exp(x: Tensor, axis: int) -> Tensor:
    top = x.max(axis=axis)
    return top + (x - top.unsqueeze(axis)).exp().sum(axis=axis).log()


def _logps(logits: tuple[Tensor, Tensor], log_totals: tuple[Tensor, Tensor], beta: float) -> tuple[Tensor, ...]:
    """The log-probs of the student, of the teacher and of their mixture."""
    student, teacher = (_widened(x) - total.unsqueeze(1) for x, total in zip(logits, log_totals, strict=True))
    if beta in (0, 1):
        return student, teacher, teacher if beta else student
    return student, teacher, paddle.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))

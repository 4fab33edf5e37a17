"""Expert and context parallelism. Both trade rows between all ranks of a group, compute, and trade them back."""

import math
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import ops
from paddle_post.models.context import Attend, AttentionOptions
from paddle_post.models.splits import ExpertParallel, SharedExpert
from paddle_post.ops.tensors import alias


class AllToAll(PyLayer):
    """`sent` and `received` count the rows for, and from, each rank in turn."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _traded(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> Tensor:
        return _traded(drows, *ctx.way_back)


def _traded(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = paddle.empty([sum(received), *rows.shape[1:]], rows.dtype)
    dist.stream.alltoall_single(result, rows.contiguous(), received, sent, group, use_calc_stream=True)
    return result


class _Trip:
    """An all-to-all that runs beside other work. Its first run sends the rows, and its second their gradient."""

    def __init__(self, sent: list[int], received: list[int], group: Any) -> None:
        self._sent, self._received, self._group = sent, received, group

    def start(self, rows: Tensor) -> None:
        rows, result = rows.contiguous(), paddle.empty([sum(self._received), *rows.shape[1:]], rows.dtype)
        task = dist.stream.alltoall_single(result, rows, self._received, self._sent, self._group, sync_op=False)
        self._under_way = (task, rows, result)  # the rows' memory must not be used again before it ends

    def finish(self) -> Tensor:
        task, _, result = self._under_way
        task.wait()
        del self._under_way
        self._sent, self._received = self._received, self._sent
        return result


class _Departure(PyLayer):
    """The other work's input passes through this, and its output through `_Arrival`.

    That puts the work between the start of the trip and its end, in the backward pass too.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, x: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        trip.start(rows)
        return alias(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor]:
        return ctx.trip.finish(), dx


class _Arrival(PyLayer):
    @staticmethod
    def forward(ctx: Any, y: Tensor, trip: _Trip) -> tuple[Tensor, Tensor]:
        ctx.trip = trip
        return trip.finish(), alias(y)

    @staticmethod
    def backward(ctx: Any, drows: Tensor, dy: Tensor) -> Tensor:
        ctx.trip.start(drows)
        return dy


class FleetExpertParallel(ExpertParallel):
    def __init__(self, group: Any) -> None:
        self.group, self.degree, self.rank = group, group.nranks, group.rank

    def through(
        self, mlps: ops.ExpertMLPs, x: Tensor, chosen: Tensor, weights: Tensor, shared: SharedExpert | None
    ) -> Tensor:
        # One local expert always gets a row, so that a rank that is sent no token runs the same ops as any other.
        dispatch = ops.dispatch(chosen, self.degree * mlps.experts, self.rank * mlps.experts)
        counts, ones = dispatch.counts().reshape([self.degree, -1]), [1] * self.degree
        both, rows = paddle.stack([counts, _traded(counts, ones, ones, self.group)]), dispatch.spread(x)
        ours, theirs = both.numpy()  # each [rank, expert]. This is a layer's one wait for the device
        sent, received = ours.sum(axis=1).tolist(), theirs.sum(axis=1).tolist()
        if shared is None:
            rows = AllToAll.apply(rows, sent, received, self.group)
        else:
            trip = _Trip(sent, received, self.group)
            rows, of_shared = _Arrival.apply(shared(_Departure.apply(rows, x, trip)), trip)
        # Rows arrive sorted by rank, and only then by expert.
        experts = np.tile(np.arange(mlps.experts, dtype=np.int32), self.degree).repeat(theirs.ravel())
        results = ops.dispatch(ops.to_device(experts[:, None]), mlps.experts).through(mlps, rows)
        y = dispatch.collect(AllToAll.apply(results, received, sent, self.group), weights)
        return y if shared is None else y + of_shared.astype(y.dtype)


class ContextParallel:
    """The `ContextRanks` of a group. A mixer gets all tokens of a few heads, so any forest works."""

    def __init__(self, group: Any) -> None:
        self.group, self.degree, self.rank = group, group.nranks if group else 1, group.rank if group else 0

    def share(self, tokens: int) -> slice:
        return slice(self.rank * tokens // self.degree, (self.rank + 1) * tokens // self.degree)

    def to_heads(self, x: Tensor) -> Tensor:
        runs = [x.shape[0]] * self.degree
        return AllToAll.apply(_swapped(x).flatten(0, 1), runs, runs, self.group)

    def to_tokens(self, y: Tensor) -> Tensor:
        runs = [y.shape[0] // self.degree] * self.degree
        return _swapped(AllToAll.apply(y, runs, runs, self.group).reshape([self.degree, runs[0], -1]))

    def attending(self, attend: Attend) -> Attend:
        """Wraps attention over the whole pack, so that it takes and returns only this rank's tokens."""

        def over_ranks(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            tokens, heads, _ = q.shape
            local, group = heads // self.degree, heads // k.shape[1]
            if (copies := group // math.gcd(group, local)) > 1:  # so that a rank's queries have whole groups
                k, v = (paddle.concat([x.unsqueeze(2)] * copies, axis=2).flatten(1, 2) for x in (k, v))
            parts = [x.reshape([tokens, self.degree, -1]) for x in (q, k, v)]  # values may be narrower than keys
            whole = self.to_heads(paddle.concat(parts, axis=2))
            traded = zip(whole.split([part.shape[2] for part in parts], axis=1), (q, k, v), strict=True)
            if options.sinks is not None:
                options = options._replace(sinks=options.sinks[self.share(heads)].contiguous())
            mixed = attend(options, *(part.contiguous().reshape([0, -1, x.shape[2]]) for part, x in traded))
            return self.to_tokens(mixed).reshape([tokens, heads, -1])

        return over_ranks if self.group else attend

    def joined(self, values: Tensor, local: slice, total: int) -> Tensor:
        """Joins all ranks' values. This rank's fill the slice `local`, and only those get a gradient here."""
        return _Joined.apply(values, local, total, self.group) if self.group else values


def _swapped(x: Tensor) -> Tensor:
    return x.transpose([1, 0, 2]).contiguous()


class _Joined(PyLayer):
    @staticmethod
    def forward(ctx: Any, values: Tensor, local: slice, total: int, group: Any) -> Tensor:
        # `values` may be padded, and is never empty. The padding goes to a last place, which nothing reads.
        places = np.full(values.shape[0], total, np.int32)
        places[: local.stop - local.start] = range(local.start, local.stop)
        ctx.places = ops.to_device(places)
        whole = paddle.index_add(paddle.zeros([total + 1], values.dtype), ctx.places, 0, values)
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> Tensor:
        return paddle.gather(dwhole, ctx.places)

"""The forward passes that generate replies, on any layout. They need no gradient and no pipeline schedule."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_post import ops
from paddle_post.common.ranks import Ranks
from paddle_post.models.context import Context
from paddle_post.models.decoder import Decoder
from paddle_post.models.heads import LanguageModelHead
from paddle_post.ops.tensors import without_gradients
from paddle_post.parallel.groups import Groups

T = TypeVar("T")


class Decoding:
    """The tensor ranks and stages of a replica make the same calls. Its stages take turns, and all get each result."""

    def __init__(self, chunks: Sequence[Decoder], groups: Groups, ranks: Ranks) -> None:
        self.chunks, self.config, self._groups, self._ranks = chunks, chunks[0].config, groups, ranks

    @property
    def is_on_one_rank(self) -> bool:
        """Whether a pass needs no other rank."""
        return not (self._groups.tensor or self._groups.pipeline or self._groups.expert)

    @property
    def is_first_rank(self) -> bool:
        """Whether this is the rank that does, for its replica, what must be done only once."""
        return self._groups.leads_replica

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on the replica's first rank, and gives the result to all of its ranks."""
        if not (groups := list(filter(None, (self._groups.tensor, self._groups.pipeline)))):
            return work()
        message = pickle.dumps(work()) if self.is_first_rank else b""
        for group in groups:
            size = ops.to_device([len(message) // 4 + 1], "int32")
            dist.broadcast(size, group.ranks[0], group)
            words = ops.to_device(np.frombuffer(message.ljust(4 * int(size.item())), np.int32).copy())
            dist.broadcast(words, group.ranks[0], group)
            message = words.numpy().tobytes()  # unpickling ignores the padding
        return pickle.loads(message)

    def least_of_ranks(self, number: int) -> int:
        """The minimum over the replica's tensor ranks and stages, which must all take the same decisions."""
        for group in filter(None, (self._groups.tensor, self._groups.pipeline)):
            least = ops.to_device([number], "int64")
            dist.all_reduce(least, dist.ReduceOp.MIN, group)
            number = int(least.item())
        return number

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """Returns the final hidden states."""
        self._any_has_work(True)
        return self._through_stages(tokens, context)

    def at_head(self, work: Callable[[LanguageModelHead], Tensor], shape: list[int], dtype: str) -> Tensor:
        last = self._groups.layout.pipeline - 1
        return self._from_stage(last, lambda: work(self.chunks[-1].head), shape, dtype)

    @without_gradients
    def serve_others(self) -> None:
        """Call it when this replica has finished. Others may still send tokens to its experts."""
        token = ops.to_device([0], "int32")
        while self._any_has_work(False):
            self._through_stages(token, Context.idle(token))

    @without_gradients
    def serve_while_waiting(self) -> None:
        """Lets the replicas that need this one's experts take a step, while it has nothing to compute."""
        if self._groups.expert is not None:
            token = ops.to_device([0], "int32")
            self.forward(token, Context.idle(token))

    def _any_has_work(self, has_work: bool) -> bool:
        return self._groups.expert is not None and bool(self._ranks.sum(np.array([float(has_work)]))[0])

    def _through_stages(self, x: Tensor, context: Context) -> Tensor:
        layout, spec = self._groups.layout, self.config.spec
        handed_on = [x.shape[0], sum(spec.carried_widths(layout.tensor, splits_tokens=False))]
        final = [(x if context.outputs is None else context.outputs).shape[0], spec.width]
        for turn, shape in enumerate([*[handed_on] * (layout.pipeline * layout.virtual - 1), final]):
            chunk = self.chunks[turn // layout.pipeline]
            work = partial(Decoder.forward, chunk, x, context)  # skips the override that a pipeline's chunk has
            x = self._from_stage(turn % layout.pipeline, work, shape, "float32")
        return x

    def _from_stage(self, stage: int, work: Callable[[], Tensor], shape: list[int], dtype: str) -> Tensor:
        if (group := self._groups.pipeline) is None:
            return work()
        result = work().astype(dtype).contiguous() if stage == self._groups.stage else paddle.empty(shape, dtype)
        dist.broadcast(result, group.ranks[stage], group)
        return result

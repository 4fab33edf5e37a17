"""Tensor and sequence parallelism, on Fleet's operators."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from paddle_post.models.splits import TensorParallel


class FleetTensorParallel(TensorParallel):
    def __init__(self, group: Any, splits_tokens: bool) -> None:
        """With `splits_tokens`, each rank carries only its share of the tokens between the matmuls."""
        self.group, self.degree, self.rank, self.splits_tokens = group, group.nranks, group.rank, splits_tokens

    def column_input(self, hidden: Tensor) -> Tensor:
        if self.splits_tokens:
            return sequence.AllGatherOp.apply(hidden)
        return mp_ops._c_identity(hidden, group=self.group)

    def row_output(self, partial: Tensor) -> Tensor:
        if self.splits_tokens:
            return sequence.ReduceScatterOp.apply(partial)
        return mp_ops._mp_allreduce(partial, group=self.group)

    def all_tokens(self, hidden: Tensor) -> Tensor:
        return sequence.GatherOp.apply(hidden) if self.splits_tokens else hidden

    def replicated(self, weight: Tensor) -> Tensor:
        # Summed over ranks before it accumulates, the gradient is right under every sharding stage.
        return weight if weight.stop_gradient else mp_ops._c_identity(weight, group=self.group)

    def summed(self, term: Tensor) -> Tensor:
        return mp_ops._c_identity(mp_ops._mp_allreduce(term, group=self.group), group=self.group)

    def all_columns(self, logits: Tensor) -> Tensor:
        parts: list[Tensor] = []
        dist.all_gather(parts, logits, self.group)
        return paddle.concat(parts, axis=1)

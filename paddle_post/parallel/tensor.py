"""The decoder cut by Fleet's tensor- and sequence-parallel layers."""

from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from paddle_post.models.cut import Cut, zeros


class TensorCut(Cut):
    _column, _row = meta_parallel.ColumnParallelLinear, meta_parallel.RowParallelLinear

    def __init__(self, group: Any) -> None:
        self.group, self.degree, self.rank = group, group.nranks, group.rank

    def widening(self, inputs: int, outputs: int) -> nn.Layer:
        return self._column(inputs, outputs, zeros(), has_bias=False, gather_output=False)

    def narrowing(self, inputs: int, outputs: int) -> nn.Layer:
        return self._row(inputs, outputs, zeros(), has_bias=False, input_is_parallel=True)

    def embedding(self, rows: int, width: int) -> nn.Layer:
        return meta_parallel.VocabParallelEmbedding(rows, width, zeros())


class SequenceCut(TensorCut):
    """Between the matmuls, each rank carries only its share of the tokens."""

    _column, _row = sequence.ColumnSequenceParallelLinear, sequence.RowSequenceParallelLinear

    def own_tokens(self, hidden: Tensor) -> Tensor:
        return sequence.ScatterOp.apply(hidden)

    def all_tokens(self, hidden: Tensor) -> Tensor:
        return sequence.GatherOp.apply(hidden)

    def on_own_tokens(self, weight: Tensor) -> Tensor:
        # Summed over ranks before it accumulates, the gradient is right under every sharding stage.
        return mp_ops._c_identity(weight, group=self.group)

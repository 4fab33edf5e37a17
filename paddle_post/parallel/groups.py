"""This rank's place in a layout, and Fleet's process groups along each axis."""

import logging
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from paddle_post.parallel.layout import Layout


@dataclass(frozen=True)
class Groups:
    """A group is None along an axis that has a single rank."""

    layout: Layout
    data: Any = None
    sharding: Any = None
    tensor: Any = None
    tied: Any = None  # a pipeline's first and last stage, where this rank is one of them
    topology: Any = None
    stage: int = 0  # of the pipeline

    @classmethod
    def of(cls, layout: Layout) -> "Groups":
        if layout.ranks == 1:
            return cls(layout)
        hybrid, tied = _start_fleet(layout.data, layout.sharding, layout.tensor, layout.pipeline)
        axes = (
            hybrid.get_data_parallel_group(),
            hybrid.get_sharding_parallel_group(),
            hybrid.get_model_parallel_group(),
        )
        data, sharding, tensor = (group if group.nranks > 1 else None for group in axes)
        for group in filter(None, (data, sharding, tensor, tied)):  # NCCL takes its memory at a group's first use
            dist.all_reduce(paddle.zeros([1]), group=group)
        return cls(layout, data, sharding, tensor, tied, hybrid.topology(), hybrid.get_stage_id())

    @property
    def data_rank(self) -> int:
        return self.data.rank if self.data else 0

    @property
    def tensor_rank(self) -> int:
        return self.tensor.rank if self.tensor else 0

    @property
    def replica(self) -> int:
        return self.data_rank * self.layout.sharding + (self.sharding.rank if self.sharding else 0)

    @property
    def reports_scores(self) -> bool:
        """One rank of each replica does."""
        return self.tensor_rank == 0 and self.stage == self.layout.pipeline - 1


@lru_cache(maxsize=1)  # groups are never freed, so the next model on the same degrees uses these again
def _start_fleet(data: int, sharding: int, tensor: int, pipeline: int) -> tuple[Any, Any]:
    fleet.utils.log_util.set_log_level(logging.ERROR)  # it would warn that the ranks are connected already
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": data,
        "sharding_degree": sharding,
        "mp_degree": tensor,
        "pp_degree": pipeline,
    }
    strategy.pipeline_configs = {
        "accumulate_steps": 2 * pipeline,  # selects the interleaved schedule; each step sets its own
        "enable_partial_send_recv": False,  # silently wrong under sequence parallelism
    }
    topology._HYBRID_PARALLEL_GROUP = None  # or a second run in this process would keep the first one's layout
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # said of every group that this rank is not in
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
        hybrid = fleet.get_hybrid_communicate_group()
        ends = [
            dist.new_group([ranks[0], ranks[-1]]) for ranks in hybrid.topology().get_comm_list("pipe") if pipeline > 1
        ]
    fleet.utils.log_util.set_log_level(logging.WARNING)
    return hybrid, next((group for group in ends if dist.get_rank() in group.ranks), None)

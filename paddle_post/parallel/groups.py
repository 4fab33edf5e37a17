"""This rank's place in a layout, and the process groups along each axis."""

import logging
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.batch_isend_irecv import _coalescing_manager
from paddle.distributed.fleet.base import topology

from paddle_post.parallel.layout import Layout


class Holders(NamedTuple):
    """The ranks that hold the same weights: those that shard their state, and those that hold the same shard."""

    sharding: Any = None
    data: Any = None


@dataclass(frozen=True)
class Groups:
    """A group is None along an axis that has a single rank."""

    layout: Layout
    of_dense: Holders = Holders()  # noqa: RUF009
    of_experts: Holders = Holders()  # noqa: RUF009
    tensor: Any = None
    pipeline: Any = None
    context: Any = None
    expert: Any = None
    tied: Any = None  # a pipeline's first and last stage, where this rank is one of them
    topology: Any = None
    stage: int = 0  # of the pipeline
    replica: int = 0

    @classmethod
    def of(cls, layout: Layout) -> "Groups":
        if layout.ranks == 1:
            return cls(layout)
        degrees = replace(layout, sharding_stage=min(layout.sharding_stage, 1), sequence_parallel=False, virtual=1)
        return replace(_start_fleet(replace(degrees, whole_gradient_layers=0)), layout=layout)

    @property
    def tensor_rank(self) -> int:
        return self.tensor.rank if self.tensor else 0

    @property
    def leads_replica(self) -> bool:
        """Whether this is the first of the ranks that generate the same replies."""
        return self.tensor_rank == 0 and self.stage == 0

    @property
    def reports_scores(self) -> bool:
        """Whether this is the one rank of its replica that reports scores."""
        is_first = self.tensor_rank == 0 and not (self.context and self.context.rank)
        return is_first and self.stage == self.layout.pipeline - 1


@lru_cache(maxsize=1)  # groups are never freed, so the next model on the same degrees uses these again
def _start_fleet(layout: Layout) -> Groups:
    fleet.utils.log_util.set_log_level(logging.ERROR)  # it would warn that the ranks are connected already
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": layout.copies(),
        "sharding_degree": layout.shards(),
        "mp_degree": layout.tensor,
        "pp_degree": layout.pipeline,
    }
    strategy.pipeline_configs = {
        "accumulate_steps": 2 * layout.pipeline,  # selects the interleaved schedule; each step resets it
        "enable_partial_send_recv": False,  # silently wrong under sequence parallelism
    }
    topology._HYBRID_PARALLEL_GROUP = None  # or a second run in this process would keep the first one's layout
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # said of every group that this rank is not in
        fleet.init(is_collective=True, strategy=strategy, log_level=logging.ERROR)
        groups = _groups(layout, fleet.get_hybrid_communicate_group())
    fleet.utils.log_util.set_log_level(logging.WARNING)
    _reserve_buffers(groups)
    return groups


def _reserve_buffers(groups: Groups) -> None:
    """NCCL takes memory for each kind of exchange at its first use, when Paddle's allocator may hold all of it."""
    used = (*groups.of_dense, *groups.of_experts, groups.tensor, groups.context, groups.expert, groups.tied)
    for group in filter(None, (*used, groups.pipeline)):
        dist.all_reduce(paddle.zeros([1]), group=group)  # a small sum goes along a tree, and a gather around a ring
        group.process_group.all_gather(paddle.zeros([1]), paddle.zeros([group.nranks])).wait()
    for group in filter(None, (groups.context, groups.expert)):
        ones, (sent, received) = [1] * group.nranks, (paddle.zeros([group.nranks]) for _ in range(2))
        dist.stream.alltoall_single(received, sent, ones, ones, group, use_calc_stream=True)
    if groups.pipeline:
        _greet_neighbours(groups.pipeline)


def _greet_neighbours(stages: Any) -> None:
    """Opens the pipeline's communicators: single sends (for shapes) and batched sends (for states) have one each."""
    before, after = ((stages.rank + step) % stages.nranks for step in (-1, 1))
    send = partial(dist.send, paddle.zeros([1]), stages.ranks[after], stages)
    receive = partial(dist.recv, paddle.zeros([1]), stages.ranks[before], stages)
    for move in (receive, send) if stages.rank else (send, receive):  # a send may wait for its receiver
        move()
    buffers = {peer: (paddle.zeros([1]), paddle.zeros([1])) for peer in (before, after)}
    with _coalescing_manager(stages, []):
        for peer, (sent, received) in buffers.items():
            stages.process_group.send_on_calc_stream(sent, peer)
            stages.process_group.recv_on_calc_stream(received, peer)


def _groups(layout: Layout, hybrid: Any) -> Groups:
    """Fleet knows the data and sharding ranks. The context groups are carved out of those, and then the experts'."""
    rank, grid = dist.get_rank(), hybrid.topology()
    # [stage and tensor rank, replica, context rank]
    ranks = np.array(grid.get_fused_ranks(["data", "sharding"])).reshape(-1, layout.replicas, layout.context)
    by_expert = ranks.reshape(len(ranks), -1, layout.expert, layout.context)

    def group_of_this_rank(rows: np.ndarray) -> Any:
        """Makes a group of each row, as every rank must, and returns the one that this rank is in."""
        groups = [dist.new_group(row) for row in rows.reshape(-1, rows.shape[-1]).tolist() if len(row) > 1]
        return next((group for group in groups if rank in group.ranks), None)

    axes = (hybrid.get_sharding_parallel_group(), hybrid.get_data_parallel_group(), hybrid.get_model_parallel_group())
    sharding, data, tensor = (group if group.nranks > 1 else None for group in axes)
    of_experts = Holders(sharding, data)
    if layout.expert > 1:
        holders = by_expert.swapaxes(1, 2).reshape(-1, layout.copies(of_experts=True), layout.shards(of_experts=True))
        of_experts = Holders(group_of_this_rank(holders), group_of_this_rank(holders.swapaxes(1, 2)))
    return Groups(
        layout,
        Holders(sharding, data),
        of_experts,
        tensor,
        pipeline=hybrid.get_pipe_parallel_group() if layout.pipeline > 1 else None,
        context=group_of_this_rank(ranks),
        expert=group_of_this_rank(by_expert.swapaxes(2, 3)),
        tied=group_of_this_rank(np.array(grid.get_comm_list("pipe"))[:, [0, -1]]) if layout.pipeline > 1 else None,
        topology=grid,
        stage=hybrid.get_stage_id(),
        replica=int(np.argwhere(ranks == rank)[0, 1]),
    )

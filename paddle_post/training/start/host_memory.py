"""The pinned host memory that `offload_optim` takes, and how much of it a node can give. Never imports Paddle."""

import math
import os

from paddle_post.common import machine
from paddle_post.common.errors import InputError
from paddle_post.models.lora import Lora
from paddle_post.models.parameters import ParameterTable
from paddle_post.models.spec import ModelSpec
from paddle_post.parallel.layout import Layout
from paddle_post.parallel.stages import stages_of

PINNED_FLAG = "FLAGS_fraction_of_cuda_pinned_memory_to_use"
PINNED_SHARE = 0.5  # that flag's default: how much of the node's RAM Paddle lets each process pin

_FOR_THE_REST = 1.02  # packs reach the GPU through pinned memory too, which Paddle takes in large chunks
_GIB = 2**30


def offloaded_bytes(spec: ModelSpec, lora: Lora | None, layout: Layout, each: int = 8) -> list[float]:
    """Returns the bytes of AdamW's moments on one rank of each pipeline stage."""
    table = ParameterTable(lora=lora, tensor_ranks=layout.tensor, expert_ranks=layout.expert)
    return [stage.moment_bytes(layout, each) for stage in stages_of(spec, table, layout)]


def least_node_bytes(offloaded: list[float], ranks_a_node: int, pinned_share: float = PINNED_SHARE) -> float:
    """Returns the RAM that a node needs to hold all its ranks' moments, with each rank within Paddle's limit."""
    return max(_pinned(offloaded) / pinned_share, _on_a_node(offloaded, ranks_a_node))


def check_offload(offloaded: list[float], layout: Layout, pinned_share: float) -> None:
    """Refuse moments that this node cannot pin."""
    ranks, ram = int(os.environ.get("PADDLE_LOCAL_SIZE", "1")), machine.node_bytes()
    pinned, together, usable = _pinned(offloaded), _on_a_node(offloaded, ranks), min(ram, machine.container_bytes())
    remedies = ["offload_optim: false", "optim: adamw_8bit", "lora: true"]
    if together > usable:
        limit = f"That makes {together / _GIB:.1f} GiB on this node, where the job may use {usable / _GIB:.1f} GiB"
        remedies.append("more nodes, with sharding or a pipeline across them")
    elif pinned > pinned_share * ram:
        limit = f"Paddle lets a process pin {pinned_share:.0%} of this node's {ram / _GIB:.1f} GiB"
        remedies.append(f"{PINNED_FLAG}={math.ceil(100 * pinned / ram) / 100:g} in the environment")
        remedies.append("more ranks, with sharding or a higher tensor_parallel_degree or pipeline_parallel_degree")
    else:
        return
    if layout.copies() > 1:
        remedies.insert(0, "sharding across all replicas, such as stage1, which divides the moments among them")
    lines = [f"offload_optim needs {pinned / _GIB:.1f} GiB of pinned host memory a rank. {limit}. Any of these helps:"]
    raise InputError("\n  - ".join(lines + remedies))


def _pinned(offloaded: list[float]) -> float:
    return max(offloaded) * _FOR_THE_REST


def _on_a_node(offloaded: list[float], ranks: int) -> float:
    """The bytes on a node with an even mix of stages. The fullest node has at least that many."""
    return ranks * sum(offloaded) / len(offloaded) * _FOR_THE_REST

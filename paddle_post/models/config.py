"""All that is needed to build any part of a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.utils import recompute

from paddle_post import ops
from paddle_post.common.quantization import Quantization
from paddle_post.models.block_specs import NormSpec, TensorSpec
from paddle_post.models.dropout import Dropout
from paddle_post.models.lora import Lora
from paddle_post.models.parameters import Parameter, ParameterTable
from paddle_post.models.placement import Placement
from paddle_post.models.rope import RopeSpec
from paddle_post.models.spec import ModelSpec
from paddle_post.models.splits import ExpertParallel, TensorParallel


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    spec: ModelSpec
    max_positions: int
    tensor_parallel: TensorParallel = field(default_factory=TensorParallel)
    expert_parallel: ExpertParallel = field(default_factory=ExpertParallel)
    tiled_attention: bool = True
    compact_mask: bool = True
    recompute: str | None = None  # the granularity of recomputation, if it is on
    precision: ops.Precision = ops.FLOAT32
    head_precision: ops.Precision = ops.FLOAT32
    temperature: float = 1.0  # the temperature at which the head computes log-probs
    frozen: bool = False  # nothing trains
    untrained: frozenset[str] = frozenset()  # tensors that stay frozen even in full training
    quantization: Quantization | None = None  # of the layers' projections
    exact_in_bfloat16: frozenset[str] = frozenset()  # tensors that were published in bfloat16
    lora: Lora | None = None
    dropout: Dropout | None = None  # of the adapters' inputs
    _rope_tables: dict[RopeSpec, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def rotation(self, rope: RopeSpec, positions: Tensor) -> ops.Rotation:
        if rope not in self._rope_tables:
            angles, scale = rope.angles(self.max_positions), np.float32(rope.scale)
            self._rope_tables[rope] = paddle.to_tensor(np.cos(angles) * scale), paddle.to_tensor(np.sin(angles) * scale)
        return ops.Rotation(*self._rope_tables[rope], positions, rope.interleaved)

    def recomputed(self, granularity: str, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Call `function`. Where the run recomputes at this granularity, it keeps nothing for the backward pass."""
        if self.recompute == granularity and paddle.is_grad_enabled():
            return recompute(function, *inputs, preserve_rng_state=False)
        return function(*inputs)

    @cached_property
    def table(self) -> ParameterTable:
        return ParameterTable(
            lora=self.lora,
            quantization=self.quantization,
            frozen=self.frozen,
            untrained=self.untrained,
            dtype=self.precision.name,
            embedding_dtype=self.head_precision.name,
            # A CPU's matmul widens them at no cost.
            stay_in_bfloat16=frozenset() if ops.devices.uses_gpu_forms() else self.exact_in_bfloat16,
            tensor_ranks=self.tensor_parallel.degree,
            expert_ranks=self.expert_parallel.degree,
            splits_tokens=self.tensor_parallel.splits_tokens,
        )

    def parameter(self, entry: Parameter, *placements: Placement) -> Tensor:
        """Builds an entry of `table`. It has no memory until `ParameterStore` gives it some."""
        weight = EagerParamBase(list(entry.shape), entry.dtype, trainable=entry.trains)
        weight.hf_placements, weight.is_matrix, weight.is_expert = placements, entry.is_matrix, entry.is_expert
        weight.is_distributed = entry.is_split and self.tensor_parallel.degree > 1
        return weight

    def tensor(self, spec: NormSpec | TensorSpec) -> Tensor:
        """The parameter for a small tensor: all of it, or this rank's share of each of its sections."""
        placements, local_start, start, rest = [], 0, 0, tuple(map(range, spec.shape[1:]))
        for size in spec.split or spec.shape[:1]:
            share = self.tensor_parallel.share(size) if spec.split else range(size)
            local, source = range(local_start, local_start + len(share)), range(start + share.start, start + share.stop)
            placements.append(Placement(spec.name, (local, *rest), (source, *rest)))
            local_start, start = local.stop, start + size
        return self.parameter(self.table.of_tensor(spec), *placements)

"""All that is needed to build any part of a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.utils import recompute

from paddle_post import ops
from paddle_post.common.quantization import Quantization
from paddle_post.models.dropout import Dropout
from paddle_post.models.lora import Lora
from paddle_post.models.placement import Placement
from paddle_post.models.rope import RopeSpec
from paddle_post.models.spec import ModelSpec, TensorSpec
from paddle_post.models.splits import ExpertParallel, TensorParallel


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    spec: ModelSpec
    max_positions: int
    tensor_parallel: TensorParallel = field(default_factory=TensorParallel)
    expert_parallel: ExpertParallel = field(default_factory=ExpertParallel)
    tiled_attention: bool = True
    compact_mask: bool = True
    recompute: str | None = None  # its granularity
    precision: ops.Precision = ops.FLOAT32
    head_precision: ops.Precision = ops.FLOAT32
    temperature: float = 1.0  # at which the head takes log-probs
    frozen: bool = False  # nothing trains
    untrained: frozenset[str] = frozenset()  # tensors that don't train where all others do
    quantization: Quantization | None = None  # of the layers' projections
    exact_in_bfloat16: frozenset[str] = frozenset()  # tensors that were published in it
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

    def trains(self, name: str) -> bool:
        return not self.frozen and name not in self.untrained and (self.lora is None or self.lora.trains(name))

    def parameter(self, shape: list[int], *placements: Placement, is_split: bool = False) -> Tensor:
        """A small one, in float32. It has no memory until `ParameterStore` gives it some."""
        weight = EagerParamBase(shape, "float32", trainable=self.trains(placements[0].name))
        weight.hf_placements, weight.is_matrix, weight.is_expert = placements, False, False
        weight.is_distributed = is_split and self.tensor_parallel.degree > 1
        return weight

    def whole_parameter(self, spec: TensorSpec) -> Tensor:
        whole = tuple(map(range, spec.shape))
        return self.parameter(list(spec.shape), Placement(spec.name, whole, whole))

    def matrix(self, shape: list[int], *placements: Placement, dtype: str) -> Tensor:
        """A large one, which tensor ranks split. Only ops that add to its `main_grad` may read it."""
        trains = self.trains(placements[0].name)
        is_exact = all(placement.name in self.exact_in_bfloat16 for placement in placements)
        if dtype == "float32" and is_exact and not trains and not ops.devices.uses_gpu_forms():
            dtype = "bfloat16"  # which a CPU's matmul widens at no cost
        weight = EagerParamBase(shape, dtype, trainable=trains)
        weight.hf_placements, weight.is_matrix, weight.is_expert = placements, True, False
        weight.is_distributed = self.tensor_parallel.degree > 1
        return weight

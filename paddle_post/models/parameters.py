"""The table of a rank's parameters. The model is built from it and memory is planned from it, without Paddle."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from paddle_post.common.quantization import CODES, SCALES, Quantization
from paddle_post.kernels.device import itemsize
from paddle_post.models.block_specs import LinearSpec, NormSpec, TensorSpec
from paddle_post.models.lora import LORA_A, LORA_B, Lora
from paddle_post.models.spec import ModelSpec


class Parameter(NamedTuple):
    """A parameter on one tensor rank and expert rank, before sharding."""

    shape: tuple[int, ...]
    trains: bool
    dtype: str = "float32"
    is_matrix: bool = False  # only ops that add to its `main_grad` may read it, and every stage of sharding applies
    is_split: bool = False  # over tensor ranks
    is_summed: bool = False  # each tensor rank holds all of it, and they add up its gradient in every pack
    is_expert: bool = False
    has_whole_gradient: bool = False  # its layer is among `whole_gradient_layers`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def weight_bytes(self) -> int:
        return self.size * itemsize(self.dtype)

    @property
    def gradient_bytes(self) -> int:
        return 4 * self.size * self.trains


@dataclass(frozen=True, kw_only=True)
class ParameterTable:
    """Turns each part of a spec into parameters."""

    lora: Lora | None = None
    quantization: Quantization | None = None
    frozen: bool = False
    untrained: frozenset[str] = frozenset()
    dtype: str = "float32"  # of the projections
    embedding_dtype: str = "float32"  # of the embedding and the head
    stay_in_bfloat16: frozenset[str] = frozenset()  # tensors that are not widened to float32 unless they train
    tensor_ranks: int = 1
    expert_ranks: int = 1
    splits_tokens: bool = False

    def trains(self, name: str) -> bool:
        return not self.frozen and name not in self.untrained and (self.lora is None or self.lora.trains(name))

    def quantization_of(self, linear: LinearSpec) -> Quantization | None:
        form, modules = self.quantization, (module for module, _ in linear.modules)
        return form if form and linear.split != "whole" and form.covers(modules) else None

    def adapter_rank(self, linear: LinearSpec) -> int:
        """The summed ranks of the adapters on its modules."""
        adapters = {linear.fused_name} if linear.experts else {module for module, _ in linear.modules}
        return self.lora.rank * len(adapters & self.lora.modules) if self.lora else 0

    def local_sizes(self, linear: LinearSpec) -> tuple[int, int, int]:
        """A rank's inputs, its outputs for each expert, and its number of experts, which is 1 for a dense layer."""
        outputs = linear.outputs // max(linear.experts, 1) // (self.tensor_ranks if linear.split == "column" else 1)
        return linear.local_inputs(self.tensor_ranks), outputs, max(linear.experts // self.expert_ranks, 1)

    def of_linear(self, linear: LinearSpec) -> dict[str, Parameter]:
        """The parameters of a linear layer, by the suffix of their tensors' names."""
        inputs, outputs, experts = self.local_sizes(linear)
        outputs, names = outputs * experts, [f"{module}.weight" for module, _ in linear.modules]

        def small(shape: tuple[int, ...], trains: bool, split_in: str, is_on_residual: bool = False) -> Parameter:
            is_split = linear.split == split_in
            is_summed = self.splits_tokens if is_on_residual or linear.split == "whole" else True
            return Parameter(shape, trains, is_split=is_split, is_summed=is_summed and not is_split)

        if linear.split == "whole":
            found = {"weight": Parameter((outputs, inputs), self.trains(names[0]), is_summed=self.splits_tokens)}
        elif form := self.quantization_of(linear):
            codes = Parameter((outputs, inputs // form.numbers_a_code), False, form.code_dtype, True, True)
            scales = codes._replace(shape=(outputs, inputs // form.numbers_a_scale(inputs)), dtype="float32")
            found = {CODES: codes, SCALES: scales}
        else:
            found = {"weight": self._matrix((outputs, inputs), self.dtype, *names)}
        if linear.bias:
            found["bias"] = small((outputs,), self.trains(f"{linear.modules[0][0]}.bias"), "column", not linear.experts)
        if self.lora and (rank := self.adapter_rank(linear)):
            found[LORA_A] = small((rank * experts, inputs), not self.frozen, "row")
            found[LORA_B] = small((outputs, self.lora.rank), not self.frozen, "column")
            found["diagonal"] = Parameter((outputs, rank // self.lora.rank, 1), False)  # a constant that places each B
        return {suffix: each._replace(is_expert=linear.experts > 0) for suffix, each in found.items()}

    def of_tensor(self, part: NormSpec | TensorSpec) -> Parameter:
        (rows, *rest), trains = part.shape, self.trains(part.name)
        if part.split:
            return Parameter((rows // self.tensor_ranks, *rest), trains, is_split=True)
        is_on_residual = isinstance(part, NormSpec) and not part.heads
        return Parameter(part.shape, trains, is_summed=self.splits_tokens or not is_on_residual)

    def of_vocabulary(self, spec: ModelSpec, name: str) -> Parameter:
        """An embedding or the head. It is padded, so that every tensor rank has equally many rows."""
        rows, columns = spec.table_shape(name)
        return self._matrix((-(-rows // self.tensor_ranks), columns), self.embedding_dtype, name)

    def _matrix(self, shape: tuple[int, int], dtype: str, *names: str) -> Parameter:
        trains = self.trains(names[0])
        if dtype == "float32" and not trains and self.stay_in_bfloat16.issuperset(names):
            dtype = "bfloat16"
        return Parameter(shape, trains, dtype, is_matrix=True, is_split=True)

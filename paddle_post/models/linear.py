"""A linear layer, with its bias and its LoRA adapters. Matrices are [outputs, inputs], as in Hugging Face's files."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.common.quantization import CODES, SCALES
from paddle_post.models.block_specs import LinearSpec
from paddle_post.models.config import DecoderConfig
from paddle_post.models.lora import LORA_A, LORA_B
from paddle_post.models.parameters import Parameter
from paddle_post.models.placement import Placement
from paddle_post.ops.derived import derived, is_keeping_derived


class _Share(NamedTuple):
    """This rank's share of a projection."""

    module: str
    inputs: range
    outputs: range  # among its module's rows
    adapter: str
    adapter_rows: range
    rows: range  # where its outputs lie among the fused layer's


class Linear(nn.Layer):
    """A column linear reads the residual stream. A row linear gives its share of it back, in float32."""

    def __init__(self, config: DecoderConfig, spec: LinearSpec) -> None:
        super().__init__()
        self.is_narrow = False  # whether the reader of its result takes `ops.narrow_dtype`
        self.config, self.split, shares = config, spec.split, _shares(config, spec)
        entries = config.table.of_linear(spec)

        def parameter(suffix: str) -> Tensor:
            """A quantized matrix has fewer columns than inputs, and a bias has none."""
            entry, inputs = entries[suffix], shares[0].inputs
            local = [range(count) for count in entry.shape[1:]]
            first = inputs.start * entry.shape[-1] // len(inputs)
            source = [range(first, first + count) for count in entry.shape[1:]]
            boxes = (Placement(f"{s.module}.{suffix}", (s.rows, *local), (s.outputs, *source)) for s in shares)
            return config.parameter(entry, *boxes)

        if CODES in entries:
            self.codes, self.scales = parameter(CODES), parameter(SCALES)
            self.weight = ops.QuantizedMatrix(self.codes, self.scales)
        else:
            self.weight = parameter("weight")
        self.bias = parameter("bias") if spec.bias else None
        adapted = [share for share in shares if config.lora and share.adapter in config.lora.modules]
        self.adapter = _LoraAdapter(config, spec, adapted, entries) if adapted else None
        self.is_adapted = bool(adapted)

    def forward(self, x: Tensor, positions: Tensor, backward_only: bool = False) -> Tensor:
        """`positions` are the tokens', for dropout. `backward_only` skips the matmul, but gives the right gradients."""
        ranks, is_column = self.config.tensor_parallel, self.split == "column"
        if is_column:
            x = x.astype(self.config.precision.dtype) if x.dtype == paddle.float32 else x
            x = ranks.column_input(x, has_one_reader=not self.is_adapted)
        y = self.product(x, positions, backward_only)
        if self.split == "row":  # its result stays in the matmul's type: the residual add widens it
            y = ranks.row_output(y)
        if self.split == "whole" or (not is_column and self.bias is not None):
            y = y.astype("float32")
        if self.bias is None:
            return y
        return ops.add_bias(y, (self.bias if is_column else ranks.on_residual(self.bias)).astype(y.dtype))

    def product(self, x: Tensor, positions: Tensor | None, backward_only: bool = False) -> Tensor:
        """Multiplies by this rank's weights, without joining the ranks."""
        weight = self.config.tensor_parallel.on_residual(self.weight) if self.split == "whole" else self.weight
        narrow = self.is_narrow and self.bias is None
        if self.adapter is None or not self.is_adapted:
            return ops.linear(x, weight, self.config.precision, None, backward_only, narrow)
        return self.adapter(x, weight, positions, backward_only, narrow)

    def matrices(self) -> ops.ExpertMatrices:
        """For the experts' op, which multiplies by them itself."""
        ranks, bias = self.config.tensor_parallel, self.bias
        if bias is not None and self.split == "row" and ranks.degree > 1:
            bias = ranks.replicated(bias) / ranks.degree  # as the ranks' results are summed
        a, b = self.adapter.factors() if self.adapter and self.is_adapted else (None, None)
        return ops.ExpertMatrices(self.weight, a, b, bias)


def _shares(config: DecoderConfig, spec: LinearSpec) -> list[_Share]:
    share, projections, shares, start = config.tensor_parallel.share, list(spec.projections()), [], 0
    if spec.experts:
        local, each = config.expert_parallel.share(spec.experts), len(projections) // spec.experts
        projections = projections[local.start * each : local.stop * each]
    inputs = share(spec.inputs) if spec.split == "row" else range(spec.inputs)
    for module, rows, adapter_rows, adapter in projections:
        part = share(len(rows)) if spec.split == "column" else range(len(rows))
        within, ours = slice(part.start, part.stop), range(start, start + len(part))
        shares.append(_Share(module, inputs, rows[within], adapter, adapter_rows[within], ours))
        start = ours.stop
    return shares


class _LoraAdapter(nn.Layer):
    """The adapters of fused projections as two matmuls: their As stacked, and their Bs along a diagonal."""

    def __init__(
        self, config: DecoderConfig, spec: LinearSpec, shares: list[_Share], entries: dict[str, Parameter]
    ) -> None:
        super().__init__()
        assert config.lora is not None
        self.config, self.first, self.split = config, shares[0], spec.split
        names, rank = list(dict.fromkeys(share.adapter for share in shares)), range(config.lora.rank)
        experts = config.expert_parallel.share(spec.experts) if spec.experts else range(1)
        inputs, band = self.first.inputs, range(experts.start * len(rank), experts.stop * len(rank))
        a = (
            Placement(
                f"{name}.{LORA_A}", (range(at * len(band), (at + 1) * len(band)), range(len(inputs))), (band, inputs)
            )
            for at, name in enumerate(names)
        )
        b = (Placement(f"{each.adapter}.{LORA_B}", (each.rows, rank), (each.adapter_rows, rank)) for each in shares)
        self.a, self.b = config.parameter(entries[LORA_A], *a), config.parameter(entries[LORA_B], *b)
        diagonal = np.zeros(entries["diagonal"].shape, np.float32)
        for share in shares:
            diagonal[share.rows.start : share.rows.stop, names.index(share.adapter)] = config.lora.scaling
        self.diagonal = (paddle.to_tensor(diagonal),)  # in a tuple, or the layer would take it for state

    def _own_factors(self) -> tuple[Tensor, Tensor]:
        ranks = self.config.tensor_parallel
        shared = ranks.on_residual if self.split == "whole" else ranks.replicated
        return self.a if self.split == "row" else shared(self.a), self.b if self.split == "column" else shared(self.b)

    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B, whose product includes the scaling."""
        a, b = self._own_factors()
        return a, ops.reference.placed(b, self.diagonal[0])

    def forward(
        self, x: Tensor, weight: ops.Weight, positions: Tensor | None, backward_only: bool, narrow: bool
    ) -> Tensor:
        """The adapters' product plus that of the frozen `weight`."""
        config, precision = self.config, self.config.precision
        dropped = config.dropout(x, positions, self.first.module, self.first.inputs) if config.dropout else x
        if dropped is x and not is_keeping_derived():
            a, b = self._own_factors()
            return ops.adapted_linear(x, weight, a, b, precision, None, backward_only, narrow, self.diagonal[0])
        a, b = derived(self, self.factors)
        if dropped is x:
            return ops.adapted_linear(x, weight, a, b, precision, None, backward_only, narrow)
        frozen = ops.linear(x, weight, precision, None, backward_only)
        return frozen + ops.linear(ops.linear(dropped, a, precision), b, precision)

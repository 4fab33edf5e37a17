"""A linear layer, with its bias and its LoRA adapters. Matrices are [outputs, inputs], as in Hugging Face's files."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.common.quantization import CODES, SCALES
from paddle_post.models.config import DecoderConfig
from paddle_post.models.lora import LORA_A, LORA_B
from paddle_post.models.placement import Placement
from paddle_post.models.spec import LinearSpec


class _Projection(NamedTuple):
    """This rank's share of one of Hugging Face's modules."""

    module: str
    inputs: range
    outputs: range
    rows: range  # where its outputs lie among ours

    def placement(self, suffix: str, inputs_a_column: int = 1) -> Placement:
        columns = range(self.inputs.start // inputs_a_column, self.inputs.stop // inputs_a_column)
        return Placement(f"{self.module}.{suffix}", (self.rows, range(len(columns))), (self.outputs, columns))


class Linear(nn.Layer):
    """A column linear reads the residual stream. A row linear gives its share of it back, in float32."""

    def __init__(self, config: DecoderConfig, spec: LinearSpec) -> None:
        super().__init__()
        self.config, self.is_column = config, spec.split == "column"
        projections = _projections(config, spec)
        outputs, inputs = projections[-1].rows.stop, len(projections[0].inputs)

        def matrix(suffix: str, dtype: str, inputs_a_column: int = 1) -> Tensor:
            placements = (projection.placement(suffix, inputs_a_column) for projection in projections)
            return config.matrix([outputs, inputs // inputs_a_column], *placements, dtype=dtype)

        if (form := config.quantization) and form.covers(module for module, _ in spec.modules):
            self.codes = matrix(CODES, form.code_dtype, form.numbers_a_code)
            self.scales = matrix(SCALES, "float32", form.numbers_a_scale(inputs))
            self.weight = ops.QuantizedMatrix(self.codes, self.scales)
        else:
            self.weight = matrix("weight", config.precision.name)
        biases = (Placement(f"{p.module}.bias", (p.rows,), (p.outputs,)) for p in projections)
        self.bias = config.parameter([outputs], *biases, is_split=self.is_column) if spec.bias else None
        adapted = [projection for projection in projections if config.lora and projection.module in config.lora.modules]
        self.adapter = _LoraAdapter(config, adapted, outputs, self.is_column) if adapted else None

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` are those of the tokens, for dropout."""
        precision, ranks = self.config.precision, self.config.tensor_parallel
        if self.is_column:
            x = ranks.column_input(x.astype(precision.dtype))
        y = ops.linear(x, self.weight, precision) if self.adapter is None else self.adapter(x, self.weight, positions)
        if not self.is_column:
            y = ranks.row_output(y).astype("float32")
        if self.bias is None:
            return y
        return y + (self.bias if self.is_column else ranks.on_residual(self.bias)).astype(y.dtype)


def _projections(config: DecoderConfig, spec: LinearSpec) -> list[_Projection]:
    share, projections, start = config.tensor_parallel.share, [], 0
    for module, size in spec.modules:
        inputs, outputs = (
            (range(spec.inputs), share(size)) if spec.split == "column" else (share(spec.inputs), range(size))
        )
        projections.append(_Projection(module, inputs, outputs, range(start, start + len(outputs))))
        start += len(outputs)
    return projections


class _LoraAdapter(nn.Layer):
    """The adapters of fused projections as two matmuls: their As stacked, and their Bs along a diagonal."""

    def __init__(self, config: DecoderConfig, projections: list[_Projection], outputs: int, is_column: bool) -> None:
        super().__init__()
        assert config.lora is not None
        self.config, self.first, self.is_column = config, projections[0], is_column
        columns, rank = range(len(self.first.inputs)), range(config.lora.rank)
        bands = [range(number * len(rank), (number + 1) * len(rank)) for number in range(len(projections))]
        a = (
            Placement(f"{p.module}.{LORA_A}", (band, columns), (rank, p.inputs))
            for p, band in zip(projections, bands, strict=True)
        )
        b = (Placement(f"{p.module}.{LORA_B}", (p.rows, rank), (p.outputs, rank)) for p in projections)
        self.a = config.parameter([bands[-1].stop, len(columns)], *a, is_split=not is_column)
        self.b = config.parameter([outputs, len(rank)], *b, is_split=is_column)
        diagonal = np.zeros((outputs, len(projections), 1), np.float32)
        for number, projection in enumerate(projections):
            diagonal[projection.rows.start : projection.rows.stop, number] = config.lora.scaling
        self.diagonal = (paddle.to_tensor(diagonal),)  # in a tuple, or the layer would take it for state

    def forward(self, x: Tensor, weight: ops.Weight, positions: Tensor) -> Tensor:
        """With the product by the frozen `weight`."""
        config, precision, replicated = self.config, self.config.precision, self.config.tensor_parallel.replicated
        a, b = (replicated(self.a), self.b) if self.is_column else (self.a, replicated(self.b))
        b = (b.unsqueeze(1) * self.diagonal[0]).flatten(1)
        dropped = config.dropout(x, positions, self.first.module, self.first.inputs) if config.dropout else x
        if dropped is x:
            return ops.adapted_linear(x, weight, a, b, precision)
        return ops.linear(x, weight, precision) + ops.linear(ops.linear(dropped, a, precision), b, precision)

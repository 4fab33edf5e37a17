"""A linear layer, with its bias and its LoRA adapters."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.lora import LORA_A, LORA_B
from paddle_post.models.placement import Placement
from paddle_post.models.spec import LinearSpec


class _Projection(NamedTuple):
    """This rank's share of one of Hugging Face's modules."""

    module: str
    inputs: range
    outputs: range
    columns: range  # where its outputs lie among ours


class Linear(nn.Layer):
    """A column linear reads the residual stream. A row linear gives its share of it back, in float32."""

    def __init__(self, config: DecoderConfig, spec: LinearSpec) -> None:
        super().__init__()
        self.config, self.is_column = config, spec.split == "column"
        projections = _projections(config, spec)
        rows, width = range(len(projections[0].inputs)), projections[-1].columns.stop
        weights = (Placement(f"{p.module}.weight", (rows, p.columns), (p.inputs, p.outputs), True) for p in projections)
        biases = (Placement(f"{p.module}.bias", (p.columns,), (p.outputs,)) for p in projections)
        adapted = [projection for projection in projections if config.lora and projection.module in config.lora.modules]
        self.weight = config.matrix([len(rows), width], *weights, frozen_dtype=config.precision.dtype)
        self.bias = config.parameter([width], *biases, is_split=self.is_column) if spec.bias else None
        self.adapter = _LoraAdapter(config, adapted, width, self.is_column) if adapted else None

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` are those of the tokens, for dropout."""
        precision, ranks = self.config.precision, self.config.tensor_parallel
        if self.is_column:
            x = ranks.column_input(x.astype(precision.dtype))
        y = ops.linear(x, self.weight, precision)
        if self.adapter is not None:
            y = y + self.adapter(x, positions)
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
    """The adapters of fused projections as two matmuls: their As side by side, and their Bs along a diagonal."""

    def __init__(self, config: DecoderConfig, projections: list[_Projection], outputs: int, is_column: bool) -> None:
        super().__init__()
        assert config.lora is not None
        self.config, self.first, self.is_column = config, projections[0], is_column
        rows, rank = range(len(self.first.inputs)), range(config.lora.rank)
        bands = [range(number * len(rank), (number + 1) * len(rank)) for number in range(len(projections))]
        a = (
            Placement(f"{p.module}.{LORA_A}", (rows, band), (p.inputs, rank), True)
            for p, band in zip(projections, bands, strict=True)
        )
        b = (Placement(f"{p.module}.{LORA_B}", (rank, p.columns), (rank, p.outputs), True) for p in projections)
        self.a = config.parameter([len(rows), bands[-1].stop], *a, is_split=not is_column)
        self.b = config.parameter([len(rank), outputs], *b, is_split=is_column)
        diagonal = np.zeros((len(projections), 1, outputs), np.float32)
        for number, projection in enumerate(projections):
            diagonal[number, :, projection.columns.start : projection.columns.stop] = config.lora.scaling
        self.diagonal = (paddle.to_tensor(diagonal),)  # in a tuple, or the layer would take it for state

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        config, replicated = self.config, self.config.tensor_parallel.replicated
        a, b = (replicated(self.a), self.b) if self.is_column else (self.a, replicated(self.b))
        if config.dropout:
            x = config.dropout(x, positions, self.first.module, self.first.inputs)
        return ops.linear(ops.linear(x, a, config.precision), (b * self.diagonal[0]).flatten(0, 1), config.precision)

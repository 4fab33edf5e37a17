"""A model as a list of layer descriptions. Tensor shapes, FLOPs, memory and the parallel split all derive from it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

import numpy as np

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE = "score.weight"

Shapes = dict[str, tuple[int, ...]]  # by Hugging Face's names


@dataclass(frozen=True)
class LinearSpec:
    """Projections of one input, which run as one matmul.

    As in Megatron, tensor ranks split a "column" linear's outputs, and the inputs of the "row" linear that follows it.
    """

    split: Literal["column", "row"]
    inputs: int
    modules: tuple[tuple[str, int], ...]  # each projection's name, and its outputs
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.modules)

    def own_inputs(self, tensor_ranks: int) -> int:
        return self.inputs if self.split == "column" else self.inputs // tensor_ranks

    def tensor_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for module, outputs in self.modules:
            shapes[f"{module}.weight"] = (outputs, self.inputs)
            shapes |= {f"{module}.bias": (outputs,)} if self.bias else {}
        return shapes


@dataclass(frozen=True)
class NormSpec:
    name: str
    size: int
    epsilon: float
    heads: int = 0  # that it norms one by one; 0 for a norm of the residual stream

    def tensor_shapes(self) -> Shapes:
        return {self.name: (self.size,)}


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    dim: int
    theta: float
    linear: float | None = None  # the factor
    llama3: tuple[float, ...] | None = None  # the factor, its low and high frequency factors, and the original length
    yarn: tuple[float, float, float] | None = None  # the factor, and the frequencies where its ramp starts and ends
    scale: float = 1.0  # multiplies cos and sin

    def angles(self, positions: int) -> np.ndarray:
        """[positions, dim / 2], rounded to float32 as they were when the model was trained."""
        speeds = self.theta ** -(np.arange(0, self.dim, 2) / self.dim)
        factor, unscaled_share = self.linear or 1, np.zeros_like(speeds)
        if self.llama3:
            factor, low, high, original_length = self.llama3
            turns = original_length * speeds / (2 * math.pi)
            unscaled_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
        elif self.yarn:
            factor, first, last = self.yarn
            unscaled_share = 1 - np.clip((np.arange(len(speeds)) - first) / (last - first or 1e-3), 0, 1)
        speeds = speeds * (unscaled_share + (1 - unscaled_share) / factor)
        return np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32))


@dataclass(frozen=True)
class BlockSpec:
    """One branch of a layer. Its weights are its fields that are linears and norms. `blocks.py` has its arithmetic."""

    def parts(self) -> list[LinearSpec | NormSpec]:
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, LinearSpec | NormSpec)]

    def linears(self) -> list[LinearSpec]:
        return [part for part in self.parts() if isinstance(part, LinearSpec)]

    def split_sizes(self) -> dict[str, int]:
        """What the number of tensor ranks must divide, by its name in a message."""
        return {"feed-forward units": math.gcd(*(linear.inputs for linear in self.linears() if linear.split == "row"))}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    qkv: LinearSpec
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    out: LinearSpec
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int | None = None  # the decoder applies none, so no path may be longer

    def split_sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "key-value heads": self.kv_heads}


@dataclass(frozen=True)
class MLPSpec(BlockSpec):
    gate_up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class LayerSpec:
    attention_norm: NormSpec
    attention: AttentionSpec
    feed_forward_norm: NormSpec
    feed_forward: BlockSpec

    def parts(self) -> list[LinearSpec | NormSpec]:
        return [self.attention_norm, *self.attention.parts(), self.feed_forward_norm, *self.feed_forward.parts()]


class Work(NamedTuple):
    """What a pass goes through."""

    padded_tokens: float = 0
    tokens: float = 0
    predictors: float = 0  # the tokens that go through the whole of the last layer
    edges: float = 0
    attended: float = 0  # pairs of a query and a key that it sees


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    width: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool  # never with a reward head
    reward_head: bool = False

    def with_reward_head(self) -> "ModelSpec":
        return replace(self, reward_head=True, tied=False)

    @property
    def attention(self) -> AttentionSpec:
        """The first layer's. All layers have its heads."""
        return self.layers[0].attention

    @property
    def sliding_window(self) -> int | None:
        return min(filter(None, (layer.attention.window for layer in self.layers)), default=None)

    def linears(self) -> Iterator[LinearSpec]:
        return (part for layer in self.layers for part in layer.parts() if isinstance(part, LinearSpec))

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each linear module of the layers by its whole name, with its outputs and inputs."""
        return {module: (outputs, linear.inputs) for linear in self.linears() for module, outputs in linear.modules}

    def tensor_shapes(self) -> Shapes:
        """Every tensor of the model. A tied head is not one."""
        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.width)}
        for part in (*(part for layer in self.layers for part in layer.parts()), self.final_norm):
            shapes |= part.tensor_shapes()
        if self.reward_head:
            return shapes | {SCORE: (1, self.width)}
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}

    def split_sizes(self) -> list[tuple[str, int]]:
        blocks = (block for layer in self.layers for block in (layer.attention, layer.feed_forward))
        return list(dict.fromkeys(size for block in blocks for size in block.split_sizes().items()))

    def depth_of(self, tensor: str) -> float:
        """From 0 to 1. As in ERNIEKit, the first layer ties with the embedding, and the head stands apart."""
        if layer := re.search(r"layers\.(\d+)\.", tensor):
            return int(layer[1]) / (len(self.layers) + 2)
        return 0.0 if tensor == EMBEDDING else 1.0

    def training_flops(self, work: Work, frozen: bool) -> float:
        """Without recomputation or padding. A frozen weight has no gradient, and adapters are too thin to count."""
        last = self.layers[-1]
        after_last_attention = _weights(last.attention.out, *last.feed_forward.linears())
        products = (
            (_weights(*self.linears()) - after_last_attention) * work.tokens
            + after_last_attention * work.predictors
            + self.width * (1 if self.reward_head else self.vocab_size) * work.edges
        )
        attended_width = sum(layer.attention.out.inputs for layer in self.layers)
        return (4 if frozen else 6) * products + 12 * attended_width * work.attended


def _weights(*linears: LinearSpec) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)

"""What each part of a layer is, without Paddle: its tensors, its cache and its cost."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, NamedTuple

from paddle_post.kernels.activation_spec import SILU, Activation
from paddle_post.models.rope import RopeSpec

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE, LAYER_EMBEDDINGS = "score.weight", "model.embed_tokens_per_layer.weight"
VOCABULARY_TABLES = (EMBEDDING, LAYER_EMBEDDINGS, HEAD)  # the tensors that have a row for each token id

Shapes = dict[str, tuple[int, ...]]  # by Hugging Face's names


@dataclass(frozen=True)
class LinearSpec:
    """Projections of one input, which run as one matmul.

    As in Megatron, tensor ranks split a "column" linear's outputs, and the inputs of the "row" linear that follows it.
    Each of them holds all of a "whole" one.
    """

    split: Literal["column", "row", "whole"]
    inputs: int
    # Each projection's module and outputs. Those that name one module are its rows, in order.
    modules: tuple[tuple[str, int], ...]
    bias: bool = False
    experts: int = 0  # the number of experts, among which the projections divide evenly, in order
    fused_name: str = ""  # the name of all experts' weights as one tensor, which is what an adapter adapts
    # Files may hold all experts under `fused_name`, as [experts, outputs, inputs] or with the last two transposed.
    stored_as: Literal["modules", "stacked", "transposed"] = "modules"
    is_adaptable: bool = True  # false where peft would refuse to load an adapter of it

    @cached_property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.modules)

    def local_inputs(self, tensor_ranks: int) -> int:
        return self.inputs // tensor_ranks if self.split == "row" else self.inputs

    def projections(self) -> Iterator["Projection"]:
        ends: Counter[str] = Counter()
        for module, outputs in self.modules:
            adapter = self.fused_name or module
            rows, adapter_rows = (range(ends[name], ends[name] + outputs) for name in (module, adapter))
            yield Projection(module, rows, adapter_rows, adapter)
            ends.update(dict.fromkeys({module, adapter}, outputs))

    def tensor_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for module, rows, *_ in self.projections():
            shapes[f"{module}.weight"] = (rows.stop, self.inputs)
            shapes |= {f"{module}.bias": (rows.stop,)} if self.bias else {}
        return shapes


class Projection(NamedTuple):
    module: str
    rows: range  # of its module's weight
    adapter_rows: range  # of its adapter's B
    adapter: str


@dataclass(frozen=True)
class NormSpec:
    name: str
    size: int
    epsilon: float
    heads: int = 0  # how many heads it normalizes; 0 for a norm of the residual stream
    across_heads: bool = False  # whether it normalizes all heads together, instead of one by one
    offset: float = 0.0  # is added to its weight

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def split(self) -> tuple[int, ...]:
        return self.shape if self.across_heads else ()


@dataclass(frozen=True)
class TensorSpec:
    """A small tensor of any number of dimensions, which is kept in float32."""

    name: str
    shape: tuple[int, ...]
    alias: str = ""  # its name within transformers, where published files have another
    # The lengths of the sections of its first axis. Tensor ranks divide each one, as they do a column linear's modules.
    # Without sections every rank holds all of it, and must read it through `TensorParallel.replicated`.
    split: tuple[int, ...] = ()
    is_constant: bool = False  # it never trains


Part = LinearSpec | NormSpec | TensorSpec


@dataclass(frozen=True)
class BlockSpec:
    """A block's weights are its fields that are parts or blocks. `blocks.py` or `mixers.py` computes it."""

    def parts(self) -> list[Part]:
        return list(self._parts)

    def linears(self) -> list[LinearSpec]:
        return [part for part in self._parts if isinstance(part, LinearSpec)]

    @cached_property
    def _parts(self) -> list[Part]:
        values = (getattr(self, field.name) for field in fields(self))
        nested = (value.parts() if isinstance(value, BlockSpec) else [value] for value in values)
        return [value for group in nested for value in group if isinstance(value, Part)]

    def split_sizes(self) -> dict[str, int]:
        """What the number of tensor ranks must divide, by its name in a message."""
        units = [linear.inputs for linear in self.linears() if linear.split == "row"]
        return {"feed-forward units": math.gcd(*units)} if units else {}

    def active_weights(self) -> float:
        """The number of weights that a token is multiplied by."""
        return sum(linear.inputs * linear.outputs for linear in self.linears())


class CacheSpec(NamedTuple):
    """What one layer keeps on a tensor rank while decoding: tensors for each token, or a state for each sequence."""

    shapes: tuple[tuple[int, ...], ...]
    window: int | None  # the tokens that are kept: the last so many, or all for None. A state keeps 0
    query_heads: int = 0
    is_latent: bool = False

    @classmethod
    def state(cls, *shapes: tuple[int, ...]) -> "CacheSpec":
        """Float32 tensors that are zero before a sequence's first token. Replies start from their prompt's."""
        return cls(shapes, window=0)

    @property
    def is_state(self) -> bool:
        return self.window == 0

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


class MixerCost(NamedTuple):
    """What a mixer costs between its projections, on one rank."""

    kept: float  # numbers for each token, which the backward pass needs
    traded: float  # numbers for each token, which context ranks exchange
    token_products: float = 0  # multiply-adds for each token
    pair_products: float = 0  # multiply-adds for each token and each ancestor within the cache's window
    pair_heads: int = 0  # heads that compute a weight for each such pair; context ranks divide them
    derived_weights: float = 0  # numbers that decoding computes from the weights and keeps


@dataclass(frozen=True)
class MixerSpec(BlockSpec):
    """The block through which a token reads its ancestors. It has one row linear, which gives its output."""

    @cached_property
    def output(self) -> LinearSpec:
        return next(linear for linear in self.linears() if linear.split == "row")

    def cache(self, tensor_ranks: int) -> CacheSpec:
        raise NotImplementedError

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        raise NotImplementedError

    def split_sizes(self) -> dict[str, int]:
        columns = (size for linear in self.linears() if linear.split == "column" for _, size in linear.modules)
        sections = (size for part in self.parts() if not isinstance(part, LinearSpec) for size in part.split)
        return {"channels": math.gcd(self.output.inputs, *columns, *sections)}


@dataclass(frozen=True)
class NoMixerSpec(MixerSpec):
    """Stands in a layer that has only a feed-forward block. A layer that has only a mixer has an empty `BlockSpec`."""

    @cached_property
    def output(self) -> LinearSpec:
        return LinearSpec("row", 0, ())

    def cache(self, tensor_ranks: int) -> CacheSpec:
        return CacheSpec.state()

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        return MixerCost(kept=0, traded=0)

    def split_sizes(self) -> dict[str, int]:
        return {}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    qkv: LinearSpec
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    out: LinearSpec
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None  # a token sees this many positions, itself included
    scale: float | None = None  # of the scores, where it is not 1 / sqrt(head_dim)
    # (beta, length): a query is multiplied by 1 + beta * log(1 + its position // length)
    position_scale: tuple[float, int] | None = None
    soft_cap: float | None = None  # of the scores
    sinks: TensorSpec | None = None  # one more score in each head's softmax, for a value of zero
    reuses: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    def split_sizes(self) -> dict[str, int]:
        return {"heads": self.heads, "key-value heads": self.kv_heads}

    @property
    def value_dim(self) -> int:
        return self.out.inputs // self.heads

    def cache(self, tensor_ranks: int) -> CacheSpec:
        return CacheSpec(((self.kv_heads // tensor_ranks, self.head_dim),) * 2, self.window, self.heads // tensor_ranks)

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        """It keeps its queries, keys and values. Context ranks repeat key-value heads where those are too few."""
        heads, both_dims = self.heads // tensor_ranks, self.head_dim + self.value_dim
        kv_heads = heads // math.gcd(self.heads // self.kv_heads, heads // context_ranks)
        traded = heads * self.head_dim + kv_heads * both_dims
        kept = traded if self.reuses is None or context_ranks > 1 else heads * self.head_dim
        return MixerCost(kept, traded + heads * self.value_dim, pair_products=heads * both_dims, pair_heads=heads)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """DeepSeek's. `qkv` gives narrow latents, and the part of the keys that is rotated, which all heads share.

    The norms are those of the latents. Without `q_norm` the queries have none, and `q` reads the residual stream.
    """

    q: LinearSpec
    kv: LinearSpec

    def cache(self, tensor_ranks: int) -> CacheSpec:
        """Every rank caches the rotated part as the key, and the whole latent as the value."""
        assert self.rope is not None
        return CacheSpec(((1, self.rope.dim), (1, self.kv.inputs)), self.window, self.heads // tensor_ranks, True)

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        expanders = self.kv.inputs * self.kv.outputs / tensor_ranks
        return super().cost(tensor_ranks, context_ranks)._replace(derived_weights=expanders)


@dataclass(frozen=True)
class MLPSpec(BlockSpec):
    gate_up: LinearSpec
    down: LinearSpec
    activation: Activation = SILU


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    """A router sends each token to `chosen` MLPs, and their outputs are summed by its scores."""

    router: TensorSpec
    router_bias: TensorSpec | None = None
    correction_bias: TensorSpec | None = None  # is added to the scores for the choice alone, and never trains
    experts: MLPSpec
    shared: MLPSpec | None = None
    shared_gate: TensorSpec | None = None
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # the chosen scores are divided by their total, but at least by this; None skips that
    least_total: float | None = 1e-20
    scale: float = 1.0
    groups: int = 1  # groups of experts, of which a token may use only the best `chosen_groups`
    chosen_groups: int = 1

    def __post_init__(self) -> None:
        if self.shared and any(linear.bias for linear in self.shared.linears()):
            raise NotImplementedError("A shared expert adds no biases.")

    def router_parts(self) -> list[NormSpec | TensorSpec]:
        return list(filter(None, (self.router, self.router_bias)))

    @property
    def count(self) -> int:
        return self.experts.down.experts

    def active_weights(self) -> float:
        return super().active_weights() - self.experts.active_weights() * (1 - self.chosen / self.count)


@dataclass(frozen=True, kw_only=True)
class LayerSpec(BlockSpec):
    """Two branches off the residual stream. Each may norm its input, its output or both."""

    mixer_norm: NormSpec | None
    mixer: MixerSpec
    mixer_output_norm: NormSpec | None = None
    feed_forward_norm: NormSpec | None
    feed_forward: BlockSpec
    feed_forward_output_norm: NormSpec | None = None
    branch_scale: float = 1.0

    def active_weights(self) -> float:
        return self.mixer.active_weights() + self.feed_forward.active_weights()


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingsSpec(BlockSpec):
    """A token's input to each layer joins its row of a second table with a projection of its usual embedding."""

    project: LinearSpec
    norm: NormSpec  # of one layer's part of that projection
    extra_rows: int = 0  # of the table, beyond the vocabulary

    @property
    def count(self) -> int:
        return self.project.outputs // self.norm.size

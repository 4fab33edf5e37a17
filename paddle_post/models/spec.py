"""A model as a list of layer descriptions. Tensor shapes, FLOPs, memory and the parallel split all derive from it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from paddle_post.models.block_specs import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDINGS,
    SCORE,
    AttentionSpec,
    ExpertsSpec,
    LayerEmbeddingsSpec,
    LayerSpec,
    LinearSpec,
    MixerCost,
    NormSpec,
    Part,
    Shapes,
    TensorSpec,
)


class Work(NamedTuple):
    """The amount of work in a pass."""

    padded_tokens: float = 0
    tokens: float = 0
    predictors: float = 0  # the tokens that go through the whole of the last layer
    edges: float = 0
    attended: float = 0  # pairs of a query and a key that it sees
    within_window: float = 0  # those of the pairs that a layer with the model's sliding window computes
    predictors_attended: float = 0  # those two again, for the queries of the predictors
    predictors_within_window: float = 0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    width: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool  # never with a reward head
    reward_head: bool = False
    embedding_scale: float = 1.0
    layer_embeddings: LayerEmbeddingsSpec | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    prefix: str = ""  # of the tensors' names in the files, where this is one tower of a larger model
    unused: str = ""  # a regular expression for the start of the names of stored tensors that are ignored

    def with_reward_head(self) -> "ModelSpec":
        return replace(self, reward_head=True, tied=False)

    @property
    def score(self) -> TensorSpec:
        """The weight of a reward head."""
        return TensorSpec(SCORE, (1, self.width))

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def attention(self) -> AttentionSpec:
        """The first attention block, for the formats that describe a model whose layers are all alike."""
        return self.attentions[0]

    @property
    def sliding_window(self) -> int | None:
        return min(filter(None, (attention.window for attention in self.attentions)), default=None)

    @cached_property
    def long_from(self) -> int | None:
        """The length from which a whole sequence takes its rope's long factors."""
        ropes = filter(None, (attention.rope for attention in self.attentions))
        return next((rope.longrope.original_length + 1 for rope in ropes if rope.longrope), None)

    @cached_property
    def sources(self) -> dict[int, int]:
        """For each layer that reuses keys and values, the layer that computes them. Such layers come last."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: m.reuses for index, m in mixers if isinstance(m, AttentionSpec) and m.reuses is not None}

    @cached_property
    def reused(self) -> list[int]:
        return sorted(set(self.sources.values()))

    def cache_holder(self, index: int, chunk: range) -> int:
        """The layer in whose cache layer `index` reads. A pipeline's chunk has a copy of the keys that it reuses."""
        source = self.sources.get(index, index)
        return next(layer for layer in chunk if self.sources.get(layer, layer) == source)

    def carried_widths(self, tensor_ranks: int, splits_tokens: bool) -> list[int]:
        """What a rank hands on for a token: its state, its layers' inputs, and reused keys and values."""
        inputs = [self.layer_embeddings.norm.size] * self.layer_embeddings.count if self.layer_embeddings else []
        caches = (self.layers[layer].mixer.cache(1 if splits_tokens else tensor_ranks) for layer in self.reused)
        return [self.width, *inputs, *(math.prod(shape) for cache in caches for shape in cache.shapes)]

    @cached_property
    def routed(self) -> dict[int, ExpertsSpec]:
        """The blocks with experts, by layer. All have the same number of experts."""
        blocks = enumerate(layer.feed_forward for layer in self.layers)
        return {index: block for index, block in blocks if isinstance(block, ExpertsSpec)}

    @property
    def experts(self) -> int:
        return max((block.count for block in self.routed.values()), default=0)

    def untrained(self, freeze_router: bool) -> frozenset[str]:
        """The tensors that stay frozen even in full training."""
        blocks = self.routed.values()
        parts = [block.correction_bias for block in blocks] + [
            part for block in blocks if freeze_router for part in block.router_parts()
        ]
        parts += [part for part in self.parts() if isinstance(part, TensorSpec) and part.is_constant]
        return frozenset(part.name for part in parts if part)

    def parts(self) -> Iterator[Part]:
        return (part for block in filter(None, (self.layer_embeddings, *self.layers)) for part in block.parts())

    def linears(self) -> Iterator[LinearSpec]:
        return (part for part in self.parts() if isinstance(part, LinearSpec))

    def modules(self) -> list[str]:
        """Each linear module of the layers."""
        return list(dict.fromkeys(module for linear in self.linears() for module, _ in linear.modules))

    def adaptable(self) -> dict[str, LinearSpec]:
        """The modules that may have an adapter, each as a separate linear."""
        return {
            adapter: linear if linear.experts else replace(linear, modules=((module, rows.stop),))
            for linear in self.linears()
            if linear.is_adaptable
            for module, rows, _, adapter in linear.projections()
        }

    def table_shape(self, name: str) -> tuple[int, int]:
        """That of one of the `VOCABULARY_TABLES`."""
        if name == LAYER_EMBEDDINGS and self.layer_embeddings:
            return self.vocab_size + self.layer_embeddings.extra_rows, self.layer_embeddings.project.outputs
        return self.vocab_size, self.width

    @property
    def input_tables(self) -> tuple[str, ...]:
        return (EMBEDDING, LAYER_EMBEDDINGS) if self.layer_embeddings else (EMBEDDING,)

    def tensor_shapes(self) -> Shapes:
        """The shape of every tensor of the model. A tied head has no tensor."""
        shapes: Shapes = {name: self.table_shape(name) for name in self.input_tables}
        for part in (*self.parts(), self.final_norm):
            shapes |= part.tensor_shapes() if isinstance(part, LinearSpec) else {part.name: part.shape}
        if self.reward_head:
            return shapes | {SCORE: self.score.shape}
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}

    @cached_property
    def split_sizes(self) -> list[tuple[str, int]]:
        blocks = (block for layer in self.layers for block in (layer.mixer, layer.feed_forward))
        return list(dict.fromkeys(size for block in blocks for size in block.split_sizes().items()))

    def depth_of(self, tensor: str) -> float:
        """A tensor's depth from 0 to 1. As in ERNIEKit, the first layer ties with the embedding, and the head is 1."""
        if layer := re.search(r"layers\.(\d+)\.", tensor):
            return int(layer[1]) / (len(self.layers) + 2)
        return 1.0 if tensor in (self.final_norm.name, HEAD, SCORE) else 0.0

    @property
    def last_with_keys(self) -> int:
        """The last layer whose mixer keeps anything of a token for later tokens."""
        return len(self.layers) - len(self.sources) - 1

    @property
    def skips_unscored(self) -> bool:
        """Whether only predictors go past the mixer of `last_with_keys`. A router must see every token."""
        return all(layer < self.last_with_keys for layer in self.routed)

    def training_flops(self, work: Work, frozen: bool) -> float:
        """The FLOPs of training on `work`, without recomputation, padding or adapters, which are too thin to count."""
        every_token, predictors_only = self._active_weights
        products = (
            every_token * work.tokens
            + predictors_only * work.predictors
            + self.width * (1 if self.reward_head else self.vocab_size) * work.edges
        )
        mixing = 0.0
        for cost, window, skips in self._mixer_costs:
            pairs = (
                (work.predictors_attended, work.predictors_within_window)
                if skips
                else (work.attended, work.within_window)
            )
            mixing += cost.token_products * work.tokens + cost.pair_products * pairs[bool(window)]
        return (4 if frozen else 6) * products + 6 * mixing

    @cached_property
    def _mixer_costs(self) -> list[tuple[MixerCost, int | None, bool]]:
        return [
            (layer.mixer.cost(1, 1), layer.mixer.cache(1).window, self.skips_unscored and index in self.sources)
            for index, layer in enumerate(self.layers)
        ]

    @cached_property
    def _active_weights(self) -> tuple[float, float]:
        total = sum(block.active_weights() for block in filter(None, (self.layer_embeddings, *self.layers)))
        mixer = self.layers[self.last_with_keys].mixer
        skipped = sum(layer.active_weights() for layer in self.layers[self.last_with_keys :])
        skipped -= mixer.active_weights() - mixer.output.inputs * self.width
        return (total - skipped, skipped) if self.skips_unscored else (total, 0)

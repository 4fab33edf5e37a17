"""The layers that compute the blocks of `gemma4_specs.py`."""

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.kernels.activation_spec import GELU
from paddle_post.models.block_specs import LAYER_EMBEDDINGS, LayerEmbeddingsSpec
from paddle_post.models.blocks import Experts, RMSNorm
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.gemma4_specs import Gemma4AttentionSpec, Gemma4ExpertsSpec, LayerInputSpec
from paddle_post.models.heads import Embedding, vocabulary_table
from paddle_post.models.linear import Linear
from paddle_post.models.mixers import Attention


class EmbeddingForEachLayer(Embedding):
    """Each row of the result is the token's usual embedding, and then its input to each layer."""

    def __init__(self, config: DecoderConfig, spec: LayerEmbeddingsSpec) -> None:
        super().__init__(config)
        self.size, self.table = spec.norm.size, vocabulary_table(config, LAYER_EMBEDDINGS)
        self.project, self.norm = Linear(config, spec.project), RMSNorm(config, spec.norm)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = super().forward(tokens, positions)
        projected = self.project(hidden, self.config.tensor_parallel.local_tokens(positions))
        normed = self.norm((projected * self.config.spec.width**-0.5).reshape([-1, self.size]))
        own = self.rows(self.table, tokens) * self.size**0.5
        return paddle.concat([hidden, (normed.reshape(own.shape) + own) * 0.5**0.5], axis=1)


class LayerInput(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: LayerInputSpec) -> None:
        super().__init__()
        self.config, self.norm = config, RMSNorm(config, spec.norm)
        self.gate, self.out = Linear(config, spec.gate), Linear(config, spec.out)

    def forward(self, hidden: Tensor, positions: Tensor, layer_input: Tensor) -> Tensor:
        """The residual stream with this branch added."""
        precision, positions = self.config.precision, self.config.tensor_parallel.local_tokens(positions)
        both = paddle.concat([self.gate(hidden, positions), layer_input], axis=1).astype(precision.dtype)
        return self.norm.added_to(hidden, self.out(ops.activate(both, precision, GELU), positions))


class Gemma4Attention(Attention):
    def __init__(self, config: DecoderConfig, spec: Gemma4AttentionSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.values_are_keys = spec.values_are_keys
        self.ones = (paddle.ones([spec.head_dim], "float32"),)  # in a tuple, or the layer would take it for state

    def forward(self, hidden: Tensor, context: Context, *reused: Tensor) -> tuple[Tensor, ...]:
        """Takes any keys and values that it reuses. Returns its output, then its own if those are reused."""
        spec, positions = self.spec, context.positions
        assert spec.rope is not None and spec.q_norm is not None
        rotation, heads = self.config.rotation(spec.rope, positions), self.qkv(hidden, positions)
        if reused:
            q, (k, v) = heads.reshape([0, self.heads, -1]), reused
        else:
            if self.values_are_keys:
                heads = paddle.concat([heads, heads[:, self.heads * spec.head_dim :]], axis=1)
            q, k, v = ops.split_qkv(heads, self.heads, self.kv_heads, None)
            k, v = ops.rope(self.k_norm(k), rotation), ops.rms_norm(v, self.ones[0], spec.q_norm.epsilon)
        q = ops.rope(self.q_norm(q), rotation)
        if context.attend is None:
            cache = context.cache[self.cache_index]
            if self.has_cache:
                ops.cache_write(cache.pools[0], cache.pools[1], cache.slots, k, v)
            mixed = self.over_cache(q, positions, cache)
        elif self.has_cache or context.kept is None:
            mixed = self.over_forest(context, q, *self.with_past(context, k, v))
        else:
            mixed = self.over_forest(context, q, *context.kept[self.cache_index])
        output = self.projected_out(mixed, context)
        return (output, k, v) if self.index in self.config.spec.reused else (output,)


class Gemma4Experts(Experts):
    def __init__(self, config: DecoderConfig, spec: Gemma4ExpertsSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.router_norm, self.expert_scales = RMSNorm(config, spec.router_norm), config.tensor(spec.expert_scales)
        self.experts_norm = RMSNorm(config, spec.experts_norm, config.precision.dtype)
        self.shared_norm = RMSNorm(config, spec.shared_norm, config.precision.dtype)
        self.experts_output_norm = RMSNorm(config, spec.experts_output_norm)
        self.shared_output_norm = RMSNorm(config, spec.shared_output_norm, "float32")

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config, ranks = self.config, self.config.tensor_parallel
        assert self.shared is not None
        routed = ranks.column_input(self.router_norm(hidden) * config.spec.width**-0.5)
        chosen, weights = self.router(routed, context.routing)
        scales = ops.take_rows(ranks.replicated(self.expert_scales), chosen.flatten().astype("int32"))
        x, mlps = ranks.column_input(self.experts_norm(hidden)), self.experts.as_experts(self.local_count)
        y = config.expert_parallel.through(mlps, x, chosen, weights * scales.reshape(weights.shape), None)
        shared = self.shared_output_norm(self.shared(self.shared_norm(hidden), context))
        return self.experts_output_norm.added_to(shared, ranks.row_output(y))

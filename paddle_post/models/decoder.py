"""The one forward pass, for training, scoring and generation, written as if for a single device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MixerSpec,
    MLPSpec,
    NoMixerSpec,
)
from paddle_post.models.blocks import MLP, Experts, RMSNorm, optional_norm
from paddle_post.models.carried import Carried
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.gemma4_blocks import EmbeddingForEachLayer, Gemma4Attention, Gemma4Experts, LayerInput
from paddle_post.models.gemma4_specs import Gemma4AttentionSpec, Gemma4ExpertsSpec, Gemma4LayerSpec
from paddle_post.models.heads import Embedding, LanguageModelHead, RewardHead
from paddle_post.models.hybrid_mixers import DeltaNet, GatedAttention, Mamba, ShortConvolution
from paddle_post.models.hybrid_specs import DeltaNetSpec, GatedAttentionSpec, MambaSpec, ShortConvolutionSpec
from paddle_post.models.linear import Linear
from paddle_post.models.mixers import Attention, LatentAttention, Mixer

# The layer that computes each kind of mixer. It is built from the config, its spec and its layer's index.
MIXERS: dict[type[MixerSpec], Callable[..., Mixer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    Gemma4AttentionSpec: Gemma4Attention,
    GatedAttentionSpec: GatedAttention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    ShortConvolutionSpec: ShortConvolution,
    NoMixerSpec: lambda config, _spec, index: Mixer(config, index),
}
# Likewise for each kind of feed-forward block.
BLOCKS: dict[type[BlockSpec], type[nn.Layer]] = {MLPSpec: MLP, ExpertsSpec: Experts, Gemma4ExpertsSpec: Gemma4Experts}


class DecoderLayer(nn.Layer):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.config, self.index, spec = config, index, config.spec.layers[index]
        self.branch_scale = spec.branch_scale
        self.mixer_norm = optional_norm(config, spec.mixer_norm, config.precision.dtype)
        self.mixer = MIXERS[type(spec.mixer)](config, spec.mixer, index)
        self.mixer_output_norm = optional_norm(config, spec.mixer_output_norm, "float32")
        fed_dtype = "float32" if index in config.spec.routed else config.precision.dtype  # a router reads float32
        self.feed_forward_norm = optional_norm(config, spec.feed_forward_norm, fed_dtype)
        block = spec.feed_forward
        self.has_mixer = not isinstance(spec.mixer, NoMixerSpec)
        self.feed_forward = BLOCKS[type(block)](config, block, index) if block.parts() else None
        self.feed_forward_output_norm = optional_norm(config, spec.feed_forward_output_norm, "float32")
        if config.tensor_parallel.degree == 1 and not config.dropout:  # those compute with Paddle's own ops
            if type(self.mixer) is Attention:
                self._narrow(self.mixer_norm, self.mixer.qkv, self.mixer.out, self.mixer_output_norm)
            if type(mlp := self.feed_forward) is MLP:
                self._narrow(self.feed_forward_norm, mlp.gate_up, mlp.down, self.feed_forward_output_norm)

    def _narrow(self, norm: nn.Layer, column: Linear, row: Linear, output_norm: nn.Layer) -> None:
        """Keeps a branch's activations in the matmuls' type on a CPU too, wherever only our own kernels read them."""
        if isinstance(norm, RMSNorm):
            norm.result_dtype = ops.narrow_dtype(self.config.precision)
        column.is_narrow, row.is_narrow = True, self.branch_scale == 1 and not isinstance(output_norm, RMSNorm)

    def forward(self, hidden: Tensor, context: Context, _carried: Carried) -> Tensor:
        return self.config.recomputed("full", self._branches, hidden, context)

    def _mixed(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The outputs' residual stream after the mixer, and the feed-forward block's input."""
        if not self.has_mixer:
            hidden = context.of_outputs(hidden)
            return hidden, self.feed_forward_norm(hidden)
        norm = self.mixer_norm
        hidden, normed = norm.after_adding(hidden, None) if isinstance(norm, RMSNorm) else (hidden, hidden)
        return self._with_branch(hidden, self.config.recomputed("full_attn", self.mixer, normed, context), context)

    def _with_branch(self, hidden: Tensor, mixed: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        hidden, branch = context.of_outputs(hidden), self._scaled(self.mixer_output_norm(mixed))
        if isinstance(self.feed_forward_norm, RMSNorm):
            return self.feed_forward_norm.after_adding(hidden, branch)
        hidden = ops.add_branch(hidden, branch)
        return hidden, hidden

    def _branches(self, hidden: Tensor, context: Context) -> Tensor:
        return self._fed_forward(*self._mixed(hidden, context), context)

    def _fed_forward(self, hidden: Tensor, normed: Tensor, context: Context) -> Tensor:
        if self.feed_forward is None:
            return hidden
        if context.outputs is not None:
            context = replace(context, positions=context.of_outputs(context.positions), outputs=None)
        is_recomputing = self.config.recompute == "full" and paddle.is_grad_enabled()  # the first pass has no autograd
        if is_recomputing and type(self.feed_forward) is MLP and isinstance(self.feed_forward_output_norm, nn.Identity):
            # Recomputation discards what this method returns, so the matmul that only feeds that result is skipped.
            return ops.add_branch(hidden, self._scaled(self.feed_forward(normed, context, backward_only=True)))
        fed = self.feed_forward(normed, context)
        if isinstance(self.feed_forward_output_norm, RMSNorm) and self.branch_scale == 1:
            return self.feed_forward_output_norm.added_to(hidden, fed)
        return ops.add_branch(hidden, self._scaled(self.feed_forward_output_norm(fed)))

    def _scaled(self, branch: Tensor) -> Tensor:
        return branch if self.branch_scale == 1 else ops.scale(branch.astype("float32"), self.branch_scale)


class Gemma4Layer(DecoderLayer):
    """Whatever it reads or gives beside the residual stream is an argument or a result, as recomputation needs."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__(config, index)
        spec = config.spec.layers[index]
        assert isinstance(spec, Gemma4LayerSpec)
        self.layer_input = LayerInput(config, spec.layer_input) if spec.layer_input else None
        self.output_scale = config.tensor(spec.output_scale)

    def forward(self, hidden: Tensor, context: Context, carried: Carried) -> Tensor:
        layer_input, source = None, self.config.spec.sources.get(self.index)
        if self.layer_input:
            whole = context.all_tokens[0] if context.all_tokens else context
            layer_input = whole.of_outputs(carried.layer_inputs[self.index])
        reused = () if source is None else carried.keys_and_values[source]
        hidden, *own = _tuple(self.config.recomputed("full", self._all_branches, hidden, context, layer_input, *reused))
        if own:
            carried.keys_and_values[self.index] = tuple(own)
        return hidden

    def _all_branches(
        self, hidden: Tensor, context: Context, layer_input: Tensor | None, *reused: Tensor
    ) -> tuple[Tensor, ...]:
        mixed, *own = _tuple(self.config.recomputed("full_attn", self.mixer, self.mixer_norm(hidden), context, *reused))
        hidden = self._fed_forward(*self._with_branch(hidden, mixed, context), context)
        if self.layer_input:
            hidden = self.layer_input(hidden, context.of_outputs(context.positions), layer_input)
        return hidden * self.output_scale, *own


def _tuple(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """Paddle's `recompute` unwraps a single result."""
    return (results,) if isinstance(results, Tensor) else results


class Decoder(nn.Layer):
    """The whole model, or a pipeline's chunk of `layers`. The first chunk has the embedding, and the last the head."""

    def __init__(self, config: DecoderConfig, layers: range | None = None) -> None:
        super().__init__()
        self.config, spec = config, config.spec
        layers = layers or range(len(spec.layers))
        self.embedding: Embedding | None = None
        if layers.start == 0:
            by_layer = spec.layer_embeddings
            self.embedding = EmbeddingForEachLayer(config, by_layer) if by_layer else Embedding(config)
        kinds = (Gemma4Layer if isinstance(spec.layers[index], Gemma4LayerSpec) else DecoderLayer for index in layers)
        self.layers = nn.LayerList([kind(config, index) for kind, index in zip(kinds, layers, strict=True)])
        for layer in self.layers:
            layer.mixer.cache_index = spec.cache_holder(layer.index, layers)
        self.is_last = layers.stop == len(spec.layers)
        if self.is_last:
            self.final_norm = RMSNorm(config, spec.final_norm)
            self.head = RewardHead(config) if spec.reward_head else LanguageModelHead(config, self.embedding)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Takes tokens, or an earlier chunk's result. The last chunk returns the outputs' final states for `head`."""
        spec, ranks, every_token = self.config.spec, self.config.tensor_parallel, replace(context, outputs=None)
        carried = Carried(self.config, x if self.embedding is None else self.embedding(x, context.positions))
        # The last layers can skip what no output needs, unless ranks each carry an equal share of the tokens.
        hidden, skips = carried.hidden, context.outputs is not None and spec.skips_unscored and not ranks.splits_tokens
        contexts = {spec.last_with_keys: context} if skips else {}
        if skips and self.layers[-1].index in spec.sources:
            contexts |= dict.fromkeys(spec.sources, only_outputs := context.only_outputs())
            if self.layers[0].index in spec.sources:
                hidden = hidden[: only_outputs.positions.shape[0]].contiguous()
        for layer in self.layers:
            if context.only_fills_cache and spec.skips_unscored and not layer.mixer.has_cache:
                continue
            hidden = layer(hidden, contexts.get(layer.index, every_token), carried)
        if not self.is_last:
            return carried.joined(hidden)
        states = ranks.all_tokens(self.final_norm(hidden))
        return states if skips else context.of_outputs(states)

    def units(self) -> list[nn.Layer]:
        """The parts whose matrices are gathered and reduced together, in the order of a pass."""
        return [*filter(None, [self.embedding]), *self.layers, *([self.head] if self.is_last else [])]

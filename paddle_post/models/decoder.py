"""The one forward pass, for training, scoring and generation, written as if for a single device."""

from collections.abc import Callable
from dataclasses import replace

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.blocks import BLOCKS, MLP, RMSNorm, optional_norm
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.heads import Embedding, LanguageModelHead, RewardHead
from paddle_post.models.hybrid_mixers import DeltaNet, GatedAttention, Mamba, ShortConvolution
from paddle_post.models.hybrid_specs import DeltaNetSpec, GatedAttentionSpec, MambaSpec, ShortConvolutionSpec
from paddle_post.models.mixers import Attention, LatentAttention, Mixer
from paddle_post.models.spec import AttentionSpec, LatentAttentionSpec, MixerSpec, NoMixerSpec

# The layer that computes each kind of mixer. It is built from the config, its spec and its layer's index.
MIXERS: dict[type[MixerSpec], Callable[..., Mixer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedAttentionSpec: GatedAttention,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    ShortConvolutionSpec: ShortConvolution,
    NoMixerSpec: lambda config, _spec, index: Mixer(config, index),
}


class DecoderLayer(nn.Layer):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.config, spec = config, config.spec.layers[index]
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

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        return self.config.recomputed("full", self._branches, hidden, context)

    def _mixed(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The outputs' residual stream after the mixer, and the feed-forward block's input."""
        if not self.has_mixer:
            hidden = context.of_outputs(hidden)
            return hidden, self.feed_forward_norm(hidden)
        mixed = self.config.recomputed("full_attn", self.mixer, self.mixer_norm(hidden), context)
        hidden, branch = context.of_outputs(hidden), self._scaled(self.mixer_output_norm(mixed))
        if isinstance(self.feed_forward_norm, RMSNorm):
            return self.feed_forward_norm.after_adding(hidden, branch)
        hidden = ops.add_branch(hidden, branch)
        return hidden, hidden

    def _branches(self, hidden: Tensor, context: Context) -> Tensor:
        hidden, normed = self._mixed(hidden, context)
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
        return branch if self.branch_scale == 1 else branch.astype("float32") * self.branch_scale


class Decoder(nn.Layer):
    """The whole model, or a pipeline's chunk of `layers`. The first chunk has the embedding, and the last the head."""

    def __init__(self, config: DecoderConfig, layers: range | None = None) -> None:
        super().__init__()
        self.config, spec = config, config.spec
        layers = layers or range(len(spec.layers))
        self.embedding = Embedding(config) if layers.start == 0 else None
        self.layers = nn.LayerList([DecoderLayer(config, index) for index in layers])
        self.is_last = layers.stop == len(spec.layers)
        if self.is_last:
            self.final_norm = RMSNorm(config, spec.final_norm)
            self.head = RewardHead(config) if spec.reward_head else LanguageModelHead(config, self.embedding)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Takes tokens, or an earlier chunk's states. The last chunk returns the outputs' final states for `head`."""
        hidden, ranks = x if self.embedding is None else self.embedding(x), self.config.tensor_parallel
        # The last layer can skip what no output needs, unless ranks each carry an equal share of the tokens.
        skips = self.is_last and self.config.spec.skips_unscored and not ranks.splits_tokens
        every_token = replace(context, outputs=None)
        for layer in self.layers:
            hidden = layer(hidden, context if skips and layer is self.layers[-1] else every_token)
        if not self.is_last:
            return hidden
        states = ranks.all_tokens(self.final_norm(hidden))
        return states if skips else context.of_outputs(states)

    def units(self) -> list[nn.Layer]:
        """The parts whose matrices are gathered and reduced together, in the order of a pass."""
        return [*filter(None, [self.embedding]), *self.layers, *([self.head] if self.is_last else [])]

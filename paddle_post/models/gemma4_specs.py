"""Gemma 4's blocks. `gemma4_blocks.py` computes them."""

from dataclasses import dataclass

from paddle_post.models.block_specs import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    NormSpec,
    TensorSpec,
)


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    """Its values pass through a norm without weights. Where it `reuses` keys and values, `qkv` gives only queries."""

    values_are_keys: bool = False  # one projection gives both, and only their norms and rope differ


@dataclass(frozen=True, kw_only=True)
class Gemma4ExpertsSpec(ExpertsSpec):
    """The router, the experts and the shared MLP each norm the residual stream, and both results are normed again."""

    router_norm: NormSpec
    expert_scales: TensorSpec  # multiply the router's weights
    experts_norm: NormSpec
    experts_output_norm: NormSpec
    shared_norm: NormSpec
    shared_output_norm: NormSpec

    def router_parts(self) -> list[NormSpec | TensorSpec]:
        return [*super().router_parts(), self.router_norm, self.expert_scales]


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(BlockSpec):
    """A third branch, in which the residual stream gates the layer's own embedding of the token."""

    gate: LinearSpec
    out: LinearSpec
    norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    layer_input: LayerInputSpec | None
    output_scale: TensorSpec  # multiplies the residual stream after the layer

    def active_weights(self) -> float:
        return super().active_weights() + (self.layer_input.active_weights() if self.layer_input else 0)

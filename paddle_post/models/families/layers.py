"""Llama's layer and its parts, with the variations that other families make."""

from dataclasses import replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.block_specs import AttentionSpec, BlockSpec, LayerSpec, LinearSpec, MixerSpec, MLPSpec, NormSpec
from paddle_post.models.hf_config import HFConfig

_SCALE_BY_ONE_PLUS_WEIGHT = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def modules(parent: str, **outputs: int) -> tuple[tuple[str, int], ...]:
    return tuple((f"{parent}.{name}", size) for name, size in outputs.items())


def fused(linear: LinearSpec, name: str) -> LinearSpec:
    """Turns a linear's projections into the rows of one module, called `name`."""
    return renamed(linear, *[name] * len(linear.modules))


def renamed(linear: LinearSpec, *names: str) -> LinearSpec:
    """Gives each of a linear's projections another name within its block."""
    pairs = zip(linear.modules, names, strict=True)
    return replace(linear, modules=tuple((f"{old.rpartition('.')[0]}.{name}", size) for (old, size), name in pairs))


def norm(config: HFConfig, name: str) -> NormSpec:
    offset = float(config.values["model_type"] in _SCALE_BY_ONE_PLUS_WEIGHT)
    return NormSpec(f"{name}.weight", config.count("hidden_size"), config.norm_epsilon, offset=offset)


def attention(
    config: HFConfig,
    name: str,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    head_norms: bool = False,
    module: str = "self_attn",
) -> AttentionSpec:
    """Attention that has no `rope` yet. `name` is the layer's name."""
    width, (heads, kv_heads, dim), name = config.count("hidden_size"), config.heads, f"{name}.{module}"
    qkv = modules(name, q_proj=heads * dim, k_proj=kv_heads * dim, v_proj=kv_heads * dim)
    return AttentionSpec(
        qkv=LinearSpec("column", width, qkv, qkv_bias),
        q_norm=replace(norm(config, f"{name}.q_norm"), size=dim, heads=heads) if head_norms else None,
        k_norm=replace(norm(config, f"{name}.k_norm"), size=dim, heads=kv_heads) if head_norms else None,
        out=LinearSpec("row", heads * dim, modules(name, o_proj=width), out_bias),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        rope=None,
    )


def normed_across_heads(mixer: AttentionSpec) -> AttentionSpec:
    norms = (replace(n, size=n.heads * n.size, across_heads=True) for n in (mixer.q_norm, mixer.k_norm) if n)
    return replace(mixer, q_norm=next(norms), k_norm=next(norms))


def mlp(config: HFConfig, name: str, units: int | None = None, bias: bool = False) -> MLPSpec:
    width, units = config.count("hidden_size"), units or config.count("intermediate_size")
    return MLPSpec(
        gate_up=LinearSpec("column", width, modules(name, gate_proj=units, up_proj=units), bias),
        down=LinearSpec("row", units, modules(name, down_proj=width), bias),
    )


def layer(config: HFConfig, name: str, mixer: MixerSpec, feed_forward: BlockSpec | None = None) -> LayerSpec:
    return LayerSpec(
        mixer_norm=norm(config, f"{name}.input_layernorm"),
        mixer=mixer,
        feed_forward_norm=norm(config, f"{name}.post_attention_layernorm"),
        feed_forward=feed_forward or mlp(config, f"{name}.mlp"),
    )


def whole_rope(config: HFConfig, mixer: AttentionSpec, window: int | None = None, **options: Any) -> AttentionSpec:
    """Adds rope to `mixer`, for a family in which the whole head rotates."""
    rope = config.rope(**options)
    if rope.dim != mixer.head_dim:
        raise InputError(
            f"{config.where}: partial_rotary_factor is not supported in this family. Choose another model."
        )
    return replace(mixer, rope=rope, window=window)

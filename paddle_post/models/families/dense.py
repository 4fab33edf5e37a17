"""The dense families. Each is a function from a config, a layer's index and its name to that layer."""

from dataclasses import replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.kernels.activation_spec import GELU
from paddle_post.models.block_specs import AttentionSpec, LayerSpec
from paddle_post.models.families.layers import attention, fused, layer, mlp, norm, normed_across_heads, whole_rope
from paddle_post.models.hf_config import HFConfig


def llama(config: HFConfig, _index: int, name: str, **changes: Any) -> LayerSpec:
    """`changes` replace fields of its attention, for the families that differ from Llama only in those."""
    bias = config.flag("attention_bias")
    mixer = replace(whole_rope(config, attention(config, name, qkv_bias=bias, out_bias=bias)), **changes)
    return layer(config, name, mixer, mlp(config, f"{name}.mlp", bias=config.flag("mlp_bias")))


def mistral(config: HFConfig, index: int, name: str) -> LayerSpec:
    return layer(config, name, whole_rope(config, attention(config, name), config.window(index, by_default=True)))


def ministral3(config: HFConfig, _index: int, name: str) -> LayerSpec:
    """Queries grow with the logarithm of their position, in steps of the original length."""
    beta, length = map(config.rope_setting, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    if type(beta) not in (int, float) or type(length) is not int or length < 1 or config.rope().longrope:
        raise InputError(
            f"{config.where}: rope_parameters must give llama_4_scaling_beta and original_max_position_embeddings "
            "as numbers, and a rope_type other than longrope. Restore the file."
        )
    window = config.count("sliding_window") if "sliding_window" in config.values else None
    return layer(
        config, name, replace(whole_rope(config, attention(config, name), window), position_scale=(beta, length))
    )


def qwen2(config: HFConfig, index: int, name: str) -> LayerSpec:
    return layer(config, name, whole_rope(config, attention(config, name, qkv_bias=True), _qwen_window(config, index)))


def qwen3(config: HFConfig, index: int, name: str) -> LayerSpec:
    bias = config.flag("attention_bias")
    mixer = attention(config, name, qkv_bias=bias, out_bias=bias, head_norms=True)
    return layer(config, name, whole_rope(config, mixer, _qwen_window(config, index)))


def _qwen_window(config: HFConfig, index: int) -> int | None:
    """Qwen's files name a window even when no layer uses it."""
    return (
        config.window(index, index >= config.index("max_window_layers")) if config.flag("use_sliding_window") else None
    )


def ernie(config: HFConfig, _index: int, name: str) -> LayerSpec:
    bias = config.flag("use_bias")
    mixer = whole_rope(config, attention(config, name, qkv_bias=bias, out_bias=bias), interleaved=True)
    return layer(config, name, mixer, mlp(config, f"{name}.mlp", bias=bias))


def granite(config: HFConfig, index: int, name: str) -> LayerSpec:
    plain = llama(config, index, name, scale=config.number("attention_multiplier", 1.0))
    return replace(plain, branch_scale=config.number("residual_multiplier", 1.0))


def smollm3(config: HFConfig, index: int, name: str) -> LayerSpec:
    """Every fourth layer has no positions."""
    has_rope = bool((index + 1) % config.count("no_rope_layer_interval", 4))
    if "no_rope_layers" in config.values:  # despite its name, it lists 1 for a layer with rope
        has_rope = bool(config.numbers("no_rope_layers", config.count("num_hidden_layers"))[index])
    window = config.window(index, by_default=not has_rope and config.flag("use_sliding_window"))
    return llama(config, index, name, window=window, **({} if has_rope else {"rope": None}))


def phi3(config: HFConfig, index: int, name: str) -> LayerSpec:
    mixer, block = attention(config, name), mlp(config, f"{name}.mlp")
    mixer = replace(mixer, qkv=fused(mixer.qkv, "qkv_proj"), rope=config.rope(), window=config.window(index, True))
    return layer(config, name, mixer, replace(block, gate_up=fused(block.gate_up, "gate_up_proj")))


def glm4(config: HFConfig, _index: int, name: str) -> LayerSpec:
    mixer = replace(attention(config, name, qkv_bias=config.flag("attention_bias")), rope=config.rope(interleaved=True))
    block = mlp(config, f"{name}.mlp")
    return replace(
        layer(config, name, mixer, replace(block, gate_up=fused(block.gate_up, "gate_up_proj"))),
        mixer_output_norm=norm(config, f"{name}.post_self_attn_layernorm"),
        feed_forward_output_norm=norm(config, f"{name}.post_mlp_layernorm"),
    )


def gemma3(config: HFConfig, index: int, name: str) -> LayerSpec:
    bias, slides = config.flag("attention_bias"), (index + 1) % config.count("sliding_window_pattern", 6) > 0
    mixer = attention(config, name, qkv_bias=bias, out_bias=bias, head_norms=True)
    mixer = whole_rope(config, mixer, config.window(index, slides), layer_type=config.layer_type(index, slides))
    return gemma_layer(config, name, replace(mixer, scale=config.number("query_pre_attn_scalar") ** -0.5))


def gemma2(config: HFConfig, index: int, name: str) -> LayerSpec:
    bias, scale = config.flag("attention_bias"), config.number("query_pre_attn_scalar") ** -0.5
    mixer = whole_rope(
        config, attention(config, name, qkv_bias=bias, out_bias=bias), config.window(index, index % 2 == 0)
    )
    return gemma_layer(
        config, name, replace(mixer, scale=scale, soft_cap=config.optional_number("attn_logit_softcapping"))
    )


def gemma_ends(config: HFConfig) -> dict[str, Any]:
    cap = config.optional_number("final_logit_softcapping")
    return {"embedding_scale": config.count("hidden_size") ** 0.5, "logit_soft_cap": cap}


def gemma_layer(config: HFConfig, name: str, mixer: AttentionSpec) -> LayerSpec:
    return LayerSpec(
        mixer_norm=norm(config, f"{name}.input_layernorm"),
        mixer=mixer,
        mixer_output_norm=norm(config, f"{name}.post_attention_layernorm"),
        feed_forward_norm=norm(config, f"{name}.pre_feedforward_layernorm"),
        feed_forward=replace(mlp(config, f"{name}.mlp"), activation=GELU),
        feed_forward_output_norm=norm(config, f"{name}.post_feedforward_layernorm"),
    )


def olmo2(config: HFConfig, _index: int, name: str, window: int | None = None, kind: str | None = None) -> LayerSpec:
    """OLMo 2 normalizes each branch's output, and the queries and keys of all heads together."""
    bias = config.flag("attention_bias")
    mixer = attention(config, name, qkv_bias=bias, out_bias=bias, head_norms=True)
    return LayerSpec(
        mixer_norm=None,
        mixer=whole_rope(config, normed_across_heads(mixer), window, layer_type=kind),
        mixer_output_norm=norm(config, f"{name}.post_attention_layernorm"),
        feed_forward_norm=None,
        feed_forward=mlp(config, f"{name}.mlp"),
        feed_forward_output_norm=norm(config, f"{name}.post_feedforward_layernorm"),
    )


def olmo3(config: HFConfig, index: int, name: str) -> LayerSpec:
    slides = (index + 1) % 4 > 0
    return olmo2(config, index, name, config.window(index, slides), config.layer_type(index, slides))

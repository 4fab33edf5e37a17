"""Families in which most layers carry a state and only a few attend: Qwen's with the gated delta net, and LFM2."""

import math
from dataclasses import replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.kernels.scan_layout import ScanHeads
from paddle_post.models.block_specs import (
    AttentionSpec,
    BlockSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
    TensorSpec,
)
from paddle_post.models.families import routed
from paddle_post.models.families.layers import attention, layer, mlp, modules, norm, renamed, whole_rope
from paddle_post.models.hf_config import FULL, LINEAR, HFConfig
from paddle_post.models.hybrid_specs import DeltaNetSpec, GatedAttentionSpec, ShortConvolutionSpec

CONV, MLP, EXPERTS = "conv", "mlp", "moe"  # further layer types
LAYER_TYPES, LFM2_LAYER_TYPES = (LINEAR, FULL), (CONV, FULL)

# transformers' defaults for absent fields, where they are not Llama's.
QWEN3_5 = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN3_NEXT = QWEN3_5 | {"num_key_value_heads": 2, "norm_topk_prob": True}
LFM2 = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}


def layer_type(config: HFConfig, index: int, known: tuple[str, ...], default: str, key: str = "layer_types") -> str:
    if key not in config.values:
        return default
    if len(kinds := config.layer_types(known, key)) != config.count("num_hidden_layers"):
        raise InputError(f"{config.where}: {key} must list a type for each of num_hidden_layers. Restore the file.")
    return kinds[index]


def convolution(config: HFConfig, name: str, sections: list[int], taps_key: str, bias: bool = False) -> dict[str, Any]:
    """The fields of a mixer's spec."""
    if (taps := config.count(taps_key)) < 2:
        raise config.unsupported(taps_key)
    return {
        "conv": TensorSpec(f"{name}.weight", (sum(sections), 1, taps), split=tuple(sections)),
        "conv_bias": TensorSpec(f"{name}.bias", (sum(sections),), split=tuple(sections)) if bias else None,
    }


def by_head(name: str, heads: ScanHeads) -> TensorSpec:
    return TensorSpec(name, (heads.heads,), split=(heads.heads,))


def head_counts(config: HFConfig, key_heads_key: str, heads_key: str) -> tuple[int, int]:
    key_heads, heads = config.count(key_heads_key), config.count(heads_key)
    if heads % key_heads:
        raise InputError(f"{config.where}: {key_heads_key} must divide {heads_key}. Restore the file.")
    return key_heads, heads


def qwen3_5(
    config: HFConfig, index: int, name: str, block: BlockSpec | None = None, interleaved: bool = False
) -> LayerSpec:
    config.require(attn_output_gate=True)
    attends = (index + 1) % config.count("full_attention_interval", 4) == 0
    if layer_type(config, index, LAYER_TYPES, FULL if attends else LINEAR) == FULL:
        return layer(config, name, _gated_attention(config, name), block)
    return layer(config, name, _delta_net(config, f"{name}.linear_attn", interleaved), block)


def qwen3_5_moe(config: HFConfig, index: int, name: str) -> LayerSpec:
    config.require(norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)
    block = routed.experts(config, f"{name}.mlp", "moe_intermediate_size", **routed.qwen_shared_expert(config, name))
    return qwen3_5(config, index, name, block)


def qwen3_next(config: HFConfig, index: int, name: str) -> LayerSpec:
    block = routed.qwen_experts(config, index, name, **routed.qwen_shared_expert(config, name))
    return qwen3_5(config, index, name, block, interleaved=True)


def _gated_attention(config: HFConfig, name: str) -> GatedAttentionSpec:
    bias = config.flag("attention_bias")
    plain = attention(config, name, qkv_bias=bias, out_bias=bias, head_norms=True)
    (q_proj, queries), *others = plain.qkv.modules
    qkv = replace(plain.qkv, modules=((q_proj, 2 * queries), *others))
    return GatedAttentionSpec(**vars(replace(plain, qkv=qkv, rope=config.rope())))


def _delta_net(config: HFConfig, name: str, interleaved: bool) -> DeltaNetSpec:
    if config.values.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.unsupported("output_gate_type")
    counts = head_counts(config, "linear_num_key_heads", "linear_num_value_heads")
    heads = ScanHeads(*counts, config.count("linear_key_head_dim"), config.count("linear_value_head_dim"), True)
    width, values = config.count("hidden_size"), heads.sections[2]
    if interleaved:
        projections = modules(name, in_proj_qkvz=sum(heads.sections) + values, in_proj_ba=2 * heads.heads)
    else:
        qkv = ((f"{name}.in_proj_qkv", size) for size in heads.sections)
        projections = (*qkv, *modules(name, in_proj_z=values, in_proj_b=heads.heads, in_proj_a=heads.heads))
    return DeltaNetSpec(
        project=LinearSpec("column", width, projections),
        **convolution(config, f"{name}.conv1d", heads.sections, "linear_conv_kernel_dim"),
        log_rate=by_head(f"{name}.A_log", heads),
        step_bias=by_head(f"{name}.dt_bias", heads),
        norm=NormSpec(f"{name}.norm.weight", heads.value_dim, config.norm_epsilon, heads.heads),
        out=LinearSpec("row", values, modules(name, out_proj=width)),
        heads=heads,
        is_interleaved=interleaved,
    )


def lfm2(config: HFConfig, index: int, name: str) -> LayerSpec:
    config.require(block_use_swiglu=True, use_pos_enc=True)
    attends = "full_attn_idxs" not in config.values or index in config.numbers("full_attn_idxs")
    attends = layer_type(config, index, LFM2_LAYER_TYPES, FULL if attends else CONV) == FULL
    block = mlp(config, f"{name}.feed_forward", _lfm2_units(config))
    return LayerSpec(
        mixer_norm=norm(config, f"{name}.operator_norm"),
        mixer=_lfm2_attention(config, name) if attends else _short_convolution(config, f"{name}.conv"),
        feed_forward_norm=norm(config, f"{name}.ffn_norm"),
        feed_forward=MLPSpec(renamed(block.gate_up, "w1", "w3"), renamed(block.down, "w2")),
    )


def lfm2_ends(config: HFConfig) -> dict[str, Any]:
    tied = config.flag(config.first_given("tie_embedding", "tie_word_embeddings"))
    return {"final_norm": norm(config, "model.embedding_norm"), "tied": tied}


def _lfm2_units(config: HFConfig) -> int:
    """As in the first Llama, a gated MLP may take two thirds of the stated units, rounded up."""
    units = config.count(config.first_given("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return units
    if "block_ffn_dim_multiplier" not in config.values:
        return 2 * units // 3
    multiple = config.count("block_multiple_of")
    return math.ceil(int(config.number("block_ffn_dim_multiplier") * (2 * units // 3)) / multiple) * multiple


def _lfm2_attention(config: HFConfig, name: str) -> AttentionSpec:
    mixer = whole_rope(config, attention(config, name, head_norms=True))
    q_norm, k_norm = (replace(n, name=n.name.replace("_norm", "_layernorm")) for n in (mixer.q_norm, mixer.k_norm) if n)
    return replace(mixer, q_norm=q_norm, k_norm=k_norm, out=renamed(mixer.out, "out_proj"))


def _short_convolution(config: HFConfig, name: str) -> ShortConvolutionSpec:
    width, bias = config.count("hidden_size"), config.flag("conv_bias")
    return ShortConvolutionSpec(
        project=LinearSpec("column", width, modules(name, in_proj=width) * 3, bias),
        **convolution(config, f"{name}.conv", [width], "conv_L_cache", bias),
        out=LinearSpec("row", width, modules(name, out_proj=width), bias),
    )

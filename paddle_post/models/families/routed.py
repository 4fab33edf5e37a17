"""The families with experts. Tensors have the names of their published checkpoints."""

import math
from dataclasses import replace
from typing import Any, Literal

from paddle_post.common.errors import InputError
from paddle_post.kernels.activation_spec import Activation, clamped_glu
from paddle_post.models.block_specs import (
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
    TensorSpec,
)
from paddle_post.models.families import dense
from paddle_post.models.families.layers import attention, layer, mlp, modules, normed_across_heads, whole_rope
from paddle_post.models.hf_config import HFConfig

_MOST_EXPERTS = 4096
COUNT_KEYS = ("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts")
_USUAL = tuple(f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))


def experts(
    config: HFConfig, name: str, units_key: str, names: tuple[str, ...] = _USUAL, within: str = "", **fields: Any
) -> ExpertsSpec:
    """`names` are an expert's modules, down last. `within` is the block's name in transformers, where that differs."""
    width, units, within = config.count("hidden_size"), config.count(units_key), within or name
    count_key, chosen_key = (
        config.first_given(*COUNT_KEYS),
        config.first_given("moe_k", "top_k_experts", "num_experts_per_tok"),
    )
    count, chosen = config.count(count_key), config.count(chosen_key)
    if not chosen <= count <= _MOST_EXPERTS:
        raise config.unsupported(chosen_key if chosen > count else count_key)
    gate_up, down = (
        tuple((f"{name}.{pattern.format(expert)}", outputs) for expert in range(count) for pattern in part)
        for part, outputs in ((names[:-1], units), (names[-1:], width))
    )
    mlps = MLPSpec(
        gate_up=LinearSpec("column", width, gate_up, experts=count, fused_name=f"{within}.experts.gate_up_proj"),
        down=LinearSpec("row", units, down, experts=count, fused_name=f"{within}.experts.down_proj"),
    )
    router = TensorSpec(f"{name}.gate.weight", (count, width), f"{within}.gate.weight")
    return ExpertsSpec(router=router, experts=mlps, chosen=chosen, **fields)


def stacked_experts(
    config: HFConfig, name: str, units_key: str, activation: Activation, stored_as: Literal["stacked", "transposed"]
) -> ExpertsSpec:
    """For a family whose files hold each projection of all experts as one tensor."""
    block = experts(config, name, units_key, ("experts.gate_up", "experts.gate_up", "experts.down"))
    gate_up, down = (replace(linear, stored_as=stored_as) for linear in block.experts.linears())
    if activation.is_interleaved:  # so tensor ranks split an expert's rows as one projection
        gate_up = replace(gate_up, modules=tuple((module, 2 * units) for module, units in gate_up.modules[::2]))
    return replace(block, experts=MLPSpec(gate_up, down, activation))


def _least_total(config: HFConfig) -> float | None:
    return ExpertsSpec.least_total if config.flag("norm_topk_prob") else None


def mixtral(config: HFConfig, index: int, name: str) -> LayerSpec:
    return replace(dense.mistral(config, index, name), feed_forward=_mixtral_experts(config, name))


def _mixtral_experts(config: HFConfig, name: str) -> ExpertsSpec:
    names = ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2")
    return experts(config, f"{name}.block_sparse_moe", "intermediate_size", names, f"{name}.mlp")


def minimax_m2(config: HFConfig, _index: int, name: str) -> LayerSpec:
    config.require(use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True, scoring_func="sigmoid")
    config.require(shared_intermediate_size=0, router_jitter_noise=0)
    if set(config.numbers("attn_type_list")) - {1}:  # 0 is the linear attention of earlier models
        raise config.unsupported("attn_type_list")
    mixer, block = normed_across_heads(attention(config, name, head_norms=True)), _mixtral_experts(config, name)
    rotated = (
        mixer.head_dim if config.rope_setting("partial_rotary_factor") else config.count("rotary_dim", mixer.head_dim)
    )
    if rotated > mixer.head_dim or rotated % 2:
        raise config.unsupported("rotary_dim")
    bias = "e_score_correction_bias"
    correction = TensorSpec(f"{name}.block_sparse_moe.{bias}", (block.count,), f"{name}.mlp.{bias}")
    block = replace(block, scoring="sigmoid", correction_bias=correction)
    return layer(config, name, replace(mixer, rope=config.rope(dim=rotated)), block)


def gpt_oss(config: HFConfig, index: int, name: str) -> LayerSpec:
    """Its softmax over the chosen experts equals a softmax over all, divided by the chosen ones' total."""
    bias, heads = config.flag("attention_bias"), config.heads[0]
    mixer = whole_rope(
        config, attention(config, name, qkv_bias=bias, out_bias=bias), config.window(index, index % 2 == 0)
    )
    activation = clamped_glu(config.number("swiglu_alpha"), config.number("swiglu_limit"))
    block = stacked_experts(config, f"{name}.mlp", "intermediate_size", activation, "transposed")
    gate_up, down = (replace(linear, bias=True) for linear in block.experts.linears())
    block = replace(
        block,
        router=TensorSpec(f"{name}.mlp.router.weight", block.router.shape),
        router_bias=TensorSpec(f"{name}.mlp.router.bias", (block.count,)),
        experts=MLPSpec(gate_up, down, activation),
    )
    sinks = TensorSpec(f"{name}.self_attn.sinks", (heads,), split=(heads,))
    return layer(config, name, replace(mixer, sinks=sinks), block)


def granite(config: HFConfig, index: int, name: str) -> LayerSpec:
    return replace(dense.granite(config, index, name), feed_forward=granite_experts(config, name))


def granite_experts(config: HFConfig, name: str) -> ExpertsSpec:
    block_name = f"{name}.block_sparse_moe"
    block = experts(config, block_name, "intermediate_size", ("input_linear", "input_linear", "output_linear"))
    router = TensorSpec(f"{block_name}.router.layer.weight", block.router.shape, f"{block_name}.router.weight")
    return replace(block, router=router)


def qwen_experts(config: HFConfig, index: int, name: str, **fields: Any) -> ExpertsSpec | None:
    if index in config.numbers("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1):
        return None
    return experts(config, f"{name}.mlp", "moe_intermediate_size", least_total=_least_total(config), **fields)


def qwen2(config: HFConfig, index: int, name: str) -> LayerSpec:
    slides = index % 2 == 0 and index < config.index("max_window_layers")
    window = config.window(index, slides) if config.flag("use_sliding_window") else None
    mixer = whole_rope(config, attention(config, name, qkv_bias=config.flag("qkv_bias")), window)
    return layer(config, name, mixer, qwen_experts(config, index, name, **qwen_shared_expert(config, name)))


def qwen_shared_expert(config: HFConfig, name: str) -> dict[str, Any]:
    """The fields of an `ExpertsSpec`."""
    return {
        "shared": mlp(config, f"{name}.mlp.shared_expert", config.count("shared_expert_intermediate_size")),
        "shared_gate": TensorSpec(f"{name}.mlp.shared_expert_gate.weight", (1, config.count("hidden_size"))),
    }


def qwen3(config: HFConfig, index: int, name: str) -> LayerSpec:
    bias, window = (
        config.flag("attention_bias"),
        config.window(index, True) if config.flag("use_sliding_window") else None,
    )
    mixer = whole_rope(config, attention(config, name, qkv_bias=bias, out_bias=bias, head_norms=True), window)
    return layer(config, name, mixer, qwen_experts(config, index, name))


def _shared(config: HFConfig, name: str, key: str) -> MLPSpec | None:
    units = config.index(key) * config.count("moe_intermediate_size")
    return mlp(config, f"{name}.mlp.shared_experts", units) if units > 0 else None


def ernie(config: HFConfig, index: int, name: str) -> LayerSpec:
    if config.flag("use_bias"):  # which would give the head one too
        raise config.unsupported("use_bias")
    plain, last = dense.ernie(config, index, name), config.index("moe_layer_end_index", -1)
    is_within = config.index("moe_layer_start_index", 1) <= index and (last == -1 or index <= last)
    if not is_within or (index + 1) % config.count("moe_layer_interval", 1):
        return plain
    shared, least = _shared(config, name, "moe_num_shared_experts"), config.number("moe_norm_min", 1e-12)
    block = experts(config, f"{name}.mlp", "moe_intermediate_size", shared=shared, least_total=least)
    bias_name = "moe_statics.e_score_correction_bias"
    bias = TensorSpec(f"{name}.mlp.{bias_name}", (1, block.count), f"{name}.mlp.gate.{bias_name}")
    return replace(plain, feed_forward=replace(block, correction_bias=bias))


def _deepseek_experts(config: HFConfig, index: int, name: str) -> ExpertsSpec | None:
    return None if index < config.index("first_k_dense_replace") else _grouped_experts(config, name)


def _grouped_experts(config: HFConfig, name: str) -> ExpertsSpec:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    block = experts(config, f"{name}.mlp", "moe_intermediate_size", shared=_shared(config, name, "n_shared_experts"))
    return with_deepseek_router(config, block)


def with_deepseek_router(config: HFConfig, block: ExpertsSpec) -> ExpertsSpec:
    groups, chosen_groups = config.count("n_group", 1), config.count("topk_group", 1)
    each = block.count // groups
    if block.count % groups or chosen_groups > groups or each * chosen_groups < block.chosen or each < min(groups, 2):
        raise InputError(f"{config.where}: n_group and topk_group do not suit the number of experts. Restore the file.")
    return replace(
        block,
        correction_bias=TensorSpec(block.router.name.replace(".weight", ".e_score_correction_bias"), (block.count,)),
        scoring="sigmoid",
        least_total=_least_total(config),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        chosen_groups=chosen_groups,
    )


def glm4(config: HFConfig, index: int, name: str) -> LayerSpec:
    mixer = attention(config, name, qkv_bias=config.flag("attention_bias"), head_norms=config.flag("use_qk_norm"))
    return layer(config, name, replace(mixer, rope=config.rope()), _deepseek_experts(config, index, name))


def deepseek_v3(config: HFConfig, index: int, name: str) -> LayerSpec:
    return layer(config, name, _latent_attention(config, f"{name}.self_attn"), _deepseek_experts(config, index, name))


def glm4_lite(config: HFConfig, index: int, name: str) -> LayerSpec:
    kinds = config.layer_types(("dense", "sparse"), "mlp_layer_types")
    is_sparse = kinds[index] == "sparse" if index < len(kinds) else index > 0
    block = _grouped_experts(config, name) if is_sparse else None
    return layer(config, name, _latent_attention(config, f"{name}.self_attn"), block)


def _latent_attention(config: HFConfig, name: str) -> LatentAttentionSpec:
    width, heads, bias = config.count("hidden_size"), config.count("num_attention_heads"), config.flag("attention_bias")
    unrotated, rotated, value_dim = map(config.count, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank, dim = config.index("q_lora_rank"), config.count("kv_lora_rank"), unrotated + rotated
    if value_dim > dim:
        raise config.unsupported("v_head_dim")
    sharpening = 1.0
    if config.rope_setting("rope_type") != "default" and (weight := config.rope_setting("mscale_all_dim")):
        sharpening += 0.1 * weight * math.log(max(config.rope_setting("factor") or 1, 1))
    latents = {"q_a_proj": q_rank} if q_rank else {}
    return LatentAttentionSpec(
        qkv=LinearSpec("whole", width, modules(name, **latents, kv_a_proj_with_mqa=kv_rank + rotated), bias),
        q_norm=NormSpec(f"{name}.q_a_layernorm.weight", q_rank, 1e-6) if q_rank else None,
        k_norm=NormSpec(f"{name}.kv_a_layernorm.weight", kv_rank, 1e-6),
        q=LinearSpec("column", q_rank or width, ((f"{name}.{'q_b_proj' if q_rank else 'q_proj'}", heads * dim),)),
        kv=LinearSpec("column", kv_rank, modules(name, kv_b_proj=heads * (unrotated + value_dim))),
        out=LinearSpec("row", heads * value_dim, modules(name, o_proj=width), bias),
        heads=heads,
        kv_heads=heads,
        head_dim=dim,
        rope=config.rope(dim=rotated, interleaved=config.flag("rope_interleave")),
        scale=dim**-0.5 * sharpening**2,
    )

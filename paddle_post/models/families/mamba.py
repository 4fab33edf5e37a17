"""The families in which most layers are Mamba 2: Granite 4 and Nemotron-H."""

import math
from dataclasses import replace

from paddle_post.common.errors import InputError
from paddle_post.kernels.activation_spec import SQUARED_RELU
from paddle_post.kernels.scan_layout import ScanHeads
from paddle_post.models.block_specs import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MLPSpec,
    NoMixerSpec,
    NormSpec,
)
from paddle_post.models.families import routed
from paddle_post.models.families.hybrid import EXPERTS, LAYER_TYPES, MLP, by_head, convolution, head_counts, layer_type
from paddle_post.models.families.layers import attention, fused, layer, mlp, modules, norm, renamed, whole_rope
from paddle_post.models.hf_config import FULL, LINEAR, HFConfig
from paddle_post.models.hybrid_specs import MambaSpec

_LETTERS = {"M": LINEAR, "*": FULL, "-": MLP, "E": EXPERTS}
NEMOTRON_LAYER_TYPES = tuple(_LETTERS.values())

# transformers' defaults for absent fields, where they are not Llama's.
GRANITE = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
NEMOTRON = {
    "max_position_embeddings": 4096,
    "hybrid_override_pattern": "ME*-",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "moe_shared_expert_intermediate_size": 7688,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def _mamba(
    config: HFConfig, name: str, heads: ScanHeads, *, taps: str, bias: str, conv_bias: str, limits: str
) -> MambaSpec:
    """The last four arguments are the family's names for those fields."""
    width, values, (least, most) = config.count("hidden_size"), heads.sections[0], _step_limits(config, limits)
    projections = tuple((f"{name}.in_proj", size) for size in (values, *heads.sections, heads.heads))
    return MambaSpec(
        project=LinearSpec("column", width, projections, config.flag(bias)),
        **convolution(config, f"{name}.conv1d", heads.sections, taps, config.flag(conv_bias)),
        log_rate=by_head(f"{name}.A_log", heads),
        step_bias=by_head(f"{name}.dt_bias", heads),
        skip=by_head(f"{name}.D", heads),
        norm=NormSpec(f"{name}.norm.weight", values, config.norm_epsilon, heads.heads, across_heads=True),
        out=LinearSpec("row", values, modules(name, out_proj=width), config.flag(bias)),
        heads=heads,
        least_step=least,
        most_step=most if most < math.inf else None,
    )


def _step_limits(config: HFConfig, key: str) -> tuple[float, float]:
    """transformers 5 writes infinity as an object, since JSON has no number for it."""
    match config.values.get(key, [0, math.inf]):
        case [int() | float() as least, {"__float__": "Infinity"}] if 0 <= least < math.inf:
            return float(least), math.inf
        case [int() | float() as least, int() | float() as most] if 0 <= least < most:
            return float(least), float(most)
    raise InputError(f"{config.where}: {key} must be a lower and a higher number. Restore the file.")


def granite(config: HFConfig, index: int, name: str) -> LayerSpec:
    """Without experts, the shared expert is the whole feed-forward block."""
    config.require(normalization_function="rmsnorm")
    shared = mlp(config, f"{name}.shared_mlp", config.count("shared_intermediate_size"))
    shared = MLPSpec(fused(shared.gate_up, "input_linear"), renamed(shared.down, "output_linear"))
    has_experts = config.index("num_local_experts") > 0
    block = replace(routed.granite_experts(config, name), shared=shared) if has_experts else shared
    kind = layer_type(config, index, LAYER_TYPES, LINEAR, config.first_given("layers_block_type", "layer_types"))
    mixer = _granite_attention(config, name) if kind == FULL else _granite_mamba(config, f"{name}.mamba")
    return replace(layer(config, name, mixer, block), branch_scale=config.number("residual_multiplier", 1.0))


def _granite_attention(config: HFConfig, name: str) -> AttentionSpec:
    if (positions := config.values.get("position_embedding_type", "nope")) not in ("rope", "nope"):
        raise config.unsupported("position_embedding_type")
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1.0)
    mixer = replace(attention(config, name, qkv_bias=bias, out_bias=bias), scale=scale)
    return whole_rope(config, mixer) if positions == "rope" else mixer


def _granite_mamba(config: HFConfig, name: str) -> MambaSpec:
    groups, count = head_counts(config, "mamba_n_groups", "mamba_n_heads")
    dim, left_over = divmod(config.count("mamba_expand") * config.count("hidden_size"), count)
    if left_over or config.values.get("mamba_d_head", "auto") not in ("auto", dim):
        raise InputError(
            f"{config.where}: mamba_n_heads x mamba_d_head must be mamba_expand x hidden_size. Restore the file."
        )
    keys = {"taps": "mamba_d_conv", "bias": "mamba_proj_bias", "conv_bias": "mamba_conv_bias"}
    heads = ScanHeads(groups, count, config.count("mamba_d_state"), dim, False)
    return _mamba(config, name, heads, limits="time_step_limit", **keys)


def nemotron(config: HFConfig, index: int, name: str) -> LayerSpec:
    """A layer has one block, which its files call a mixer whatever it is."""
    config.require(attention_bias=False, mlp_hidden_act="relu2", mamba_hidden_act="silu", tie_word_embeddings=False)
    kind, input_norm, module = nemotron_layer_types(config)[index], norm(config, f"{name}.norm"), f"{name}.mixer"
    if kind in (LINEAR, FULL):
        mixer: MixerSpec = attention(config, name, module="mixer") if kind == FULL else _nemotron_mamba(config, module)
        return LayerSpec(mixer_norm=input_norm, mixer=mixer, feed_forward_norm=None, feed_forward=BlockSpec())
    block = _nemotron_experts(config, module) if kind == EXPERTS else _ungated(config, module, "intermediate_size")
    return LayerSpec(mixer_norm=None, mixer=NoMixerSpec(), feed_forward_norm=input_norm, feed_forward=block)


def nemotron_layer_types(config: HFConfig) -> list[str]:
    """These also count the layers. As in transformers, num_hidden_layers is not read."""
    key = config.first_given("layer_types", "layers_block_type", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        kinds = [_LETTERS.get(letter, "") for letter in str(config.values.get(key))]
    else:
        kinds = config.layer_types(NEMOTRON_LAYER_TYPES, key)
    if not kinds or not all(kinds):
        raise config.unsupported(key)
    return kinds


def _nemotron_mamba(config: HFConfig, name: str) -> MambaSpec:
    """Where a field has two spellings, the older one wins, as in transformers."""
    counts = head_counts(config, config.first_given("mamba_n_groups", "n_groups"), "mamba_num_heads")
    mixer = _mamba(
        config,
        name,
        ScanHeads(*counts, config.count("ssm_state_size"), config.count("mamba_head_dim"), False),
        taps=config.first_given("mamba_d_conv", "conv_kernel"),
        bias="use_bias",
        conv_bias=config.first_given("mamba_conv_bias", "use_conv_bias"),
        limits=config.first_given("mamba_dt_limit", "time_step_limit"),
    )
    return replace(mixer, out=replace(mixer.out, is_adaptable=False))


def _ungated(config: HFConfig, name: str, units_key: str) -> MLPSpec:
    gated = mlp(config, name, config.count(units_key), config.flag("mlp_bias"))
    return MLPSpec(replace(gated.gate_up, modules=gated.gate_up.modules[1:]), gated.down, SQUARED_RELU)


def _nemotron_experts(config: HFConfig, name: str) -> ExpertsSpec:
    config.require(moe_latent_size=None, mlp_bias=False, n_shared_experts=1)
    shared = _ungated(config, f"{name}.shared_experts", "moe_shared_expert_intermediate_size")
    names = ("experts.{}.up_proj", "experts.{}.down_proj")
    block = routed.experts(config, name, "moe_intermediate_size", names, shared=shared)
    up = replace(block.experts.gate_up, fused_name=f"{name}.experts.up_proj")
    return routed.with_deepseek_router(config, replace(block, experts=MLPSpec(up, block.experts.down, SQUARED_RELU)))

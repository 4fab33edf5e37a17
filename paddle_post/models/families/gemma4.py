"""Gemma 4's text model."""

from dataclasses import replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.kernels.activation_spec import GELU
from paddle_post.models.block_specs import LayerEmbeddingsSpec, LayerSpec, LinearSpec, MLPSpec, TensorSpec
from paddle_post.models.families.dense import gemma_ends, gemma_layer
from paddle_post.models.families.layers import mlp, modules, norm, whole_rope
from paddle_post.models.families.routed import stacked_experts
from paddle_post.models.gemma4_specs import Gemma4AttentionSpec, Gemma4ExpertsSpec, Gemma4LayerSpec, LayerInputSpec
from paddle_post.models.hf_config import FULL, SLIDING, HFConfig

_BY_LAYER_TYPE = "by layer type"
DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "per_layer_config": _BY_LAYER_TYPE,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "final_logit_softcapping": None,
    "use_bidirectional_attention": None,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}


def layer(config: HFConfig, index: int, name: str) -> LayerSpec:
    mixer, size, width = _attention(config, index, name), _layer_input_size(config), config.count("hidden_size")
    is_wide = config.flag("use_double_wide_mlp") and mixer.reuses is not None
    dense = replace(mlp(config, f"{name}.mlp", config.count("intermediate_size") * (1 + is_wide)), activation=GELU)
    plain = replace(gemma_layer(config, name, mixer), feed_forward=dense)
    if config.flag("enable_moe_block"):
        plain = replace(plain, feed_forward_norm=None, feed_forward=_experts(config, name, dense))
    layer_input = LayerInputSpec(
        gate=LinearSpec("whole", width, modules(name, per_layer_input_gate=size)),
        out=LinearSpec("whole", size, modules(name, per_layer_projection=width)),
        norm=norm(config, f"{name}.post_per_layer_input_norm"),
    )
    scale = TensorSpec(f"{name}.layer_scalar", (1,), is_constant=True)
    return Gemma4LayerSpec(**vars(plain), layer_input=layer_input if size else None, output_scale=scale)


def ends(config: HFConfig) -> dict[str, Any]:
    """Published checkpoints have unused projections of keys and values in the layers that reuse them."""
    fields, layers = gemma_ends(config), config.count("num_hidden_layers")
    if reusing := "|".join(map(str, range(_first_reusing(config), layers))):
        fields["unused"] = rf"model\.layers\.({reusing})\.self_attn\.(k_proj|v_proj|k_norm)\."
    if size := _layer_input_size(config):
        if (extra_rows := config.count("vocab_size_per_layer_input") - config.count("vocab_size")) < 0:
            raise config.unsupported("vocab_size_per_layer_input")
        outputs = modules("model", per_layer_model_projection=layers * size)
        fields["layer_embeddings"] = LayerEmbeddingsSpec(
            project=LinearSpec("whole", config.count("hidden_size"), outputs),
            norm=replace(norm(config, "model.per_layer_projection_norm"), size=size),
            extra_rows=extra_rows,
        )
    return fields


def _layer_input_size(config: HFConfig) -> int:
    return config.count("hidden_size_per_layer_input") if config.flag("hidden_size_per_layer_input") else 0


def _first_reusing(config: HFConfig) -> int:
    if not 0 <= (reusing := config.index("num_kv_shared_layers")) < (layers := config.count("num_hidden_layers")):
        raise config.unsupported("num_kv_shared_layers")
    return layers - reusing


def _layer_type(config: HFConfig, index: int) -> str:
    """transformers gives the last layer full attention, whatever the config says."""
    return FULL if index == config.count("num_hidden_layers") - 1 else config.layer_type(index, (index + 1) % 6 > 0)


def _heads(config: HFConfig, index: int) -> tuple[int, int, int]:
    """Layers with full attention have wider heads. transformers reads that from two fields, and writes it by layer."""
    by_layer, changes = config.values.get("per_layer_config", {}), dict[str, Any]()
    if by_layer != _BY_LAYER_TYPE:
        is_sound = isinstance(by_layer, dict) and all(
            str(key).isdecimal() and isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"}
            for key, own in by_layer.items()
        )
        if not is_sound:
            raise config.unsupported("per_layer_config")
        changes = next((own for key, own in by_layer.items() if int(key) == index), {})
    elif _layer_type(config, index) == FULL:
        changes = {"head_dim": config.count("global_head_dim")}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config.values:
            changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return HFConfig(config.values | changes, DEFAULTS, config.where).heads


def _attention(config: HFConfig, index: int, name: str) -> Gemma4AttentionSpec:
    if config.values.get("use_bidirectional_attention") not in (None, "vision"):  # which leaves text causal
        raise config.unsupported("use_bidirectional_attention")
    kind, (heads, kv_heads, dim), name = _layer_type(config, index), _heads(config, index), f"{name}.self_attn"
    width, bias = config.count("hidden_size"), config.flag("attention_bias")
    values_are_keys, source = config.flag("attention_k_eq_v") and kind == FULL, None
    projections = {"q_proj": heads * dim}
    if index < (first := _first_reusing(config)):
        projections |= dict.fromkeys(("k_proj",) if values_are_keys else ("k_proj", "v_proj"), kv_heads * dim)
    else:
        source = max((earlier for earlier in range(first) if _layer_type(config, earlier) == kind), default=None)
        if source is None or _heads(config, source) != (heads, kv_heads, dim):
            raise InputError(
                f"{config.where}: by num_kv_shared_layers, layer {index} reuses the keys of an earlier layer of its "
                "type and size, but there is none. Restore the file."
            )
    mixer = Gemma4AttentionSpec(
        qkv=LinearSpec("column", width, modules(name, **projections), bias),
        q_norm=replace(norm(config, f"{name}.q_norm"), size=dim, heads=heads),
        k_norm=replace(norm(config, f"{name}.k_norm"), size=dim, heads=kv_heads) if source is None else None,
        out=LinearSpec("row", heads * dim, modules(name, o_proj=width), bias),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        rope=None,
        scale=1.0,
        reuses=source,
        values_are_keys=values_are_keys,
    )
    rope = whole_rope(config, mixer, layer_type=kind, dim=dim).rope
    return replace(mixer, rope=rope, window=config.count("sliding_window") if kind == SLIDING else None)


def _experts(config: HFConfig, name: str, shared: MLPSpec) -> Gemma4ExpertsSpec:
    block = stacked_experts(config, name, "moe_intermediate_size", GELU, "stacked")
    router = TensorSpec(f"{name}.router.proj.weight", block.router.shape)
    return Gemma4ExpertsSpec(
        **vars(replace(block, router=router, shared=shared)),
        router_norm=replace(norm(config, ""), name=f"{name}.router.scale"),
        expert_scales=TensorSpec(f"{name}.router.per_expert_scale", (block.count,)),
        experts_norm=norm(config, f"{name}.pre_feedforward_layernorm_2"),
        experts_output_norm=norm(config, f"{name}.post_feedforward_layernorm_2"),
        shared_norm=norm(config, f"{name}.pre_feedforward_layernorm"),
        shared_output_norm=norm(config, f"{name}.post_feedforward_layernorm_1"),
    )

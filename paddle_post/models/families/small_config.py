"""A model's config.json at a size that trains in seconds, with every kind of layer that the model has."""

import math
from collections.abc import Iterable
from itertools import cycle, islice
from typing import Any

from paddle_post.models.block_specs import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MixerSpec,
    NoMixerSpec,
)
from paddle_post.models.families import parse_spec
from paddle_post.models.families.hybrid import CONV, EXPERTS, MLP
from paddle_post.models.families.multimodal import text_config
from paddle_post.models.families.routed import COUNT_KEYS
from paddle_post.models.gemma4_specs import Gemma4AttentionSpec
from paddle_post.models.hf_config import FULL, LINEAR, SLIDING
from paddle_post.models.hybrid_specs import LinearAttentionSpec, ShortConvolutionSpec
from paddle_post.models.spec import ModelSpec

WIDTH = 64
_WINDOW, _ORIGINAL_LENGTH = 24, 40  # both between the miniature's short rows and its long ones
# Token ids, and other spellings that would override the sizes.
_LEFT_OUT = (
    "per_layer_config",
    "token_id",
    "layers_block_type",
    "hybrid_override_pattern",
    "full_attn_idxs",
    "block_ff_dim",
)


def small_config(
    raw: dict[str, Any], stages: int = 1, tensor: int = 1, context: int = 1, expert: int = 1
) -> dict[str, Any]:
    """For these parallel degrees: more layers than stages, and a vocabulary that ranks cannot share evenly."""
    spec = parse_spec(raw, "model_name_or_path")
    layer_types = list(map(_layer_type, spec.layers))
    layers = max(stages + 1, len(set(layer_types)) * (2 if spec.sources else 1))

    def in_turn(kinds: Iterable[Any]) -> list[Any]:
        return list(islice(cycle(dict.fromkeys(kinds)), layers))

    sizes = {
        "vocab_size": 259,
        "hidden_size": WIDTH,
        "intermediate_size": 48 * tensor,
        **({"shared_intermediate_size": 48 * tensor} if raw.get("shared_intermediate_size") else {}),
        "num_hidden_layers": layers,
        "sliding_window": spec.sliding_window and _WINDOW,
        "layer_types": in_turn(layer_types),
        "no_rope_layers": in_turn(int(attention.rope is not None) for attention in spec.attentions),
        **({"original_max_position_embeddings": _ORIGINAL_LENGTH} if spec.long_from else {}),
        **(_attention(spec.attention, tensor, context) if spec.attentions else {}),
        **(_experts(spec, layers, tensor, expert) if spec.routed else {}),
    }
    if isinstance(last := spec.layers[-1].mixer, Gemma4AttentionSpec):
        sizes |= {"global_head_dim": last.head_dim, "num_global_key_value_heads": sizes["num_key_value_heads"]}
        sizes |= {"hidden_size_per_layer_input": 8 * bool(spec.layer_embeddings), "vocab_size_per_layer_input": 259}
        sizes["num_kv_shared_layers"] = layers - len(set(layer_types)) if spec.sources else 0
    for layer in spec.layers:
        sizes |= _with_state(layer.mixer, tensor, context)
    return {key: value for key, value in text_config(raw).items() if not key.endswith(_LEFT_OUT)} | sizes


def _layer_type(layer: LayerSpec) -> str:
    match layer.mixer:
        case AttentionSpec(window=window):
            return SLIDING if window else FULL
        case NoMixerSpec():
            return EXPERTS if isinstance(layer.feed_forward, ExpertsSpec) else MLP
    return CONV if isinstance(layer.mixer, ShortConvolutionSpec) else LINEAR


def _with_state(mixer: MixerSpec, tensor: int, context: int) -> dict[str, Any]:
    """Heads keep their size, as attention's do."""
    if isinstance(mixer, ShortConvolutionSpec):
        return {"hidden_size": math.lcm(WIDTH, tensor), "block_auto_adjust_ff_dim": False}
    if not isinstance(mixer, LinearAttentionSpec):
        return {}
    real = mixer.heads
    key_heads = math.gcd(real.key_heads, tensor * context * 2)
    heads = math.lcm(key_heads * min(real.heads // real.key_heads, 2), tensor * context)
    if real.is_delta:
        return {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
    heads = math.lcm(heads, WIDTH // math.gcd(WIDTH, real.value_dim))  # Granite's are a multiple of the width in all
    counts = {"mamba_n_groups": key_heads, "n_groups": key_heads, "mamba_n_heads": heads, "mamba_num_heads": heads}
    return counts | {"mamba_expand": heads * real.value_dim // WIDTH}


def _attention(attention: AttentionSpec, tensor: int, context: int) -> dict[str, Any]:
    """Heads keep their size, which decides the kernel. Context ranks lack key-value heads if the model's do."""
    kv_heads = math.gcd(attention.kv_heads // tensor, context)
    heads = math.lcm(kv_heads * min(attention.heads // attention.kv_heads, 2), context)
    counts = {"num_attention_heads": heads * tensor, "num_key_value_heads": kv_heads * tensor}
    if isinstance(attention, LatentAttentionSpec):
        return counts | {"kv_lora_rank": 16, "q_lora_rank": 24 if attention.q_norm else None}
    return counts | {"head_dim": attention.head_dim}


def _experts(spec: ModelSpec, layers: int, tensor: int, expert: int) -> dict[str, Any]:
    """The sizes of the experts, under every family's names for them."""
    block, dense = next(iter(spec.routed.values())), int(len(spec.routed) < len(spec.layers))
    return {
        **dict.fromkeys(COUNT_KEYS, 4 * expert),
        **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts"), min(block.chosen, 2)),
        "moe_intermediate_size": 16 * tensor,
        **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 16 * tensor),
        "n_group": 2 if block.chosen_groups < block.groups else 1,
        "topk_group": 1,
        **dict.fromkeys(("first_k_dense_replace", "moe_layer_start_index"), dense),
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (layers - dense),
        "mlp_only_layers": [0] * dense,
        **dict.fromkeys(("decoder_sparse_step", "moe_layer_interval"), 1),
        "moe_layer_end_index": -1,
    }

"""Converts config.json between PaddleNLP and Hugging Face, and lists what PaddleNLP supports for each family."""

from dataclasses import dataclass
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.models.families import FAMILIES, biased_modules, context_length
from paddle_post.models.spec import ModelSpec

# When set, these change what the model computes.
_UNSUPPORTED = ("alibi", "rope_scaling_type", "use_long_sequence_strategies")
# These describe a run, a kernel or the files, or are details of the unsupported fields.
_PADDLENLP_ONLY = frozenset(
    """context_parallel_degree dpo_config fuse_attention_ffn fuse_attention_qkv fuse_sequence_parallel_allreduce
    immediate_clear_past_key_value long_sequence_init_args long_sequence_strategy_name long_sequence_strategy_type
    no_recompute_layers offload_recompute_inputs paddlenlp_version pipeline_parallel_degree pp_recompute_interval
    recompute recompute_granularity recompute_use_reentrant refined_recompute rope_scaling_factor sep_parallel_degree
    seq_length sequence_parallel tensor_parallel_degree tensor_parallel_output tensor_parallel_rank use_fast_layer_norm
    use_flash_attention use_flash_attention_for_generation use_fused_dropout_add use_fused_linear
    use_fused_linear_cross_entropy use_fused_rms_norm use_fused_rope use_last_token_for_generation
    virtual_pp_degree""".split()  # noqa: SIM905
)
_HUGGING_FACE_ONLY = (
    "auto_map",
    "rope_parameters",
    "rope_scaling",
    "torch_dtype",
    "transformers_version",
    "transformers.js_config",
)
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class FamilySupport:
    rope_scaling: tuple[str, ...] = ()
    ties_head: bool = True
    fuses: bool = True
    biased: tuple[str, ...] = ()


# By model_type, which is also the first word of PaddleNLP's tensor names.
ABILITIES = {
    "llama": FamilySupport(rope_scaling=("linear", "llama3")),
    "mistral": FamilySupport(ties_head=False, fuses=False),
    "qwen2": FamilySupport(biased=("q_proj", "k_proj", "v_proj")),
}


def config_from_paddlenlp(raw: dict[str, Any], where: str) -> dict[str, Any]:
    """Converts a PaddleNLP config. A Hugging Face config is returned unchanged, so any config may be passed."""
    if raw.get("rope_scaling_type") == "linear" and raw.get("model_type") == "llama" and not raw.get("rope_scaling"):
        scaling = {"rope_type": "linear", "factor": raw.get("rope_scaling_factor", 1.0)}
        raw = raw | {"rope_scaling_type": None, "rope_scaling": scaling}
    for key in _UNSUPPORTED:
        if raw.get(key):
            raise InputError(f"{where}: {key} is {raw[key]!r}, which is not supported. Choose another model.")
    config = {key: value for key, value in raw.items() if key not in _PADDLENLP_ONLY and key not in _UNSUPPORTED}
    if "paddlenlp_version" not in raw:
        return config

    quantization = raw.get("quantization_config")
    if isinstance(quantization, dict) and not any(map(quantization.get, ("weight_quantize_algo", "quant_type"))):
        del config["quantization_config"]
    unread = raw.get("rope_parameters")  # PaddleNLP copies it from a transformers 5 file and ignores it
    if isinstance(unread, dict) and unread.get("rope_theta", raw.get("rope_theta")) != raw.get("rope_theta"):
        raise InputError(
            f"{where}: PaddleNLP ran this model with rope_theta {raw.get('rope_theta')}, but rope_parameters says "
            f"{unread['rope_theta']}. Give both the value that you want."
        )
    if family := FAMILIES.get(str(raw.get("model_type"))):  # a pipeline run names a class that only PaddleNLP has
        config["architectures"] = [f"{family.class_prefix}ForCausalLM"]
    return config


def config_to_paddlenlp(raw: dict[str, Any], model: ModelSpec, where: str) -> dict[str, Any]:
    """Converts a Hugging Face config, and refuses any feature that PaddleNLP would silently ignore."""
    _refuse_inexpressible(model, where)
    rope = model.attention.rope
    assert rope is not None
    config = {key: value for key, value in raw.items() if key not in _HUGGING_FACE_ONLY}
    if (window := model.sliding_window) and window < context_length(raw):
        logger.warning("PaddleNLP applies no sliding_window, so max_position_embeddings is lowered to %d.", window)
        config["max_position_embeddings"] = window
    # Spelled out, since the two libraries' defaults differ.
    config |= {
        "num_key_value_heads": model.attention.kv_heads,
        "rms_norm_eps": model.final_norm.epsilon,
        "rope_theta": rope.theta,
        "tie_word_embeddings": model.tied,
    }
    if rope.llama3:
        config["rope_scaling"] = {
            "rope_type": "llama3",
            **dict(zip(_LLAMA3_KEYS, rope.llama3, strict=True)),
        }
    if rope.linear:
        config |= {"rope_scaling_type": "linear", "rope_scaling_factor": rope.linear}
    return config


def refuse_other_family(model: ModelSpec, where: str) -> None:
    if model.model_type not in ABILITIES or model.prefix:
        kind = f"{'multimodal ' * bool(model.prefix)}model of type {model.model_type}"
        raise InputError(f"{where}: PaddleNLP 3.0.0b4 has no {kind}. Convert it with --to hf.")


def _refuse_inexpressible(model: ModelSpec, where: str) -> None:
    refuse_other_family(model, where)
    abilities, rope = ABILITIES[model.model_type], model.attention.rope
    assert rope is not None
    ropes = {
        "linear": rope.linear,
        "llama3": rope.llama3,
        "yarn": rope.yarn,
        "longrope": rope.longrope,
    }
    lacks = {
        f"head_dim is {model.attention.head_dim}, not hidden_size / num_attention_heads": (
            model.attention.head_dim * model.attention.heads != model.width
        ),
        "tie_word_embeddings is true": model.tied and not abilities.ties_head,
        "attention_bias or mlp_bias is true": biased_modules(model) != list(abilities.biased),
        "this is a reward model": model.reward_head,
        **{f"the rope type is {kind}": used and kind not in abilities.rope_scaling for kind, used in ropes.items()},
    }
    if reason := next(filter(lacks.get, lacks), None):
        raise InputError(
            f"{where}: {reason}, which does not convert to PaddleNLP's {model.model_type}. Convert it with --to hf."
        )

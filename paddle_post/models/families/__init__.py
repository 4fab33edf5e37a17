"""The families of models: from a config.json to a spec."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.block_specs import FINAL_NORM, LAYER_EMBEDDINGS, LayerSpec
from paddle_post.models.families import dense, gemma4, hybrid, mamba, routed
from paddle_post.models.families.layers import norm
from paddle_post.models.families.multimodal import MULTIMODAL, text_config
from paddle_post.models.hf_config import CLASSIFIER, FULL, SLIDING, HFConfig
from paddle_post.models.spec import ModelSpec

_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Family:
    class_prefix: str  # of transformers' classes
    layer: Callable[[HFConfig, int, str], LayerSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent fields, where they are not Llama's
    ends: Callable[[HFConfig], dict[str, Any]] = lambda config: {}  # further or other fields of its `ModelSpec`
    layer_types: tuple[str, ...] = (FULL, SLIDING)  # those that its config may list
    layer_count: Callable[[HFConfig], int] = lambda config: config.count("num_hidden_layers")


def _granite_ends(config: HFConfig) -> dict[str, Any]:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "logit_scale": 1 / config.number("logits_scaling", 1.0),
    }


def _with_prediction_layers(config: HFConfig) -> dict[str, Any]:
    """Checkpoints have layers that predict further tokens after their last, or under the name mtp."""
    later = "|".join(str(config.count("num_hidden_layers") + more) for more in range(8))
    return {"unused": rf"model\.(layers\.({later})\.|mtp)"}


def _with_mtp(config: HFConfig) -> dict[str, Any]:
    """Checkpoints have layers that predict further tokens beside the model."""
    return {"unused": r"mtp\."}


_WINDOW = {"sliding_window": None}  # a family without this field has no windows
_EPSILON = {"rms_norm_eps": 1e-5}
_TIED = {"tie_word_embeddings": True}
_2K, _4K, _32K, _128K = ({"max_position_embeddings": size} for size in (2048, 4096, 32768, 131072))
_QWEN = _32K | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = _128K | {"num_key_value_heads": 8}
_ERNIE = _EPSILON | _TIED | _128K | {"rope_theta": 5e5}
_GEMMA = _TIED | {
    **_128K,
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GLM = _128K | {"partial_rotary_factor": 0.5}
_DEEPSEEK_ROUTER = {"norm_topk_prob": True, "n_shared_experts": 1}
_DEEPSEEK = _DEEPSEEK_ROUTER | {
    **_4K,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "rope_interleave": True,
}
_GLM4_MOE = _GLM | _EPSILON | _DEEPSEEK_ROUTER | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.0}
_GEMMA2 = {key: value for key, value in _GEMMA.items() if not key.startswith("rope")} | {
    "vocab_size": 256000,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_MINISTRAL_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
_MINISTRAL_ROPE |= {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL = _MISTRAL | {"head_dim": 128, "max_position_embeddings": 262144, "rope_parameters": _MINISTRAL_ROPE}
_GPT_OSS = _EPSILON | {
    **_128K,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 1.5e5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_GLM4_LITE = _DEEPSEEK_ROUTER | {
    **_EPSILON,
    "max_position_embeddings": 202752,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "rope_interleave": True,
}
_MINIMAX = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6}

# By model_type.
FAMILIES = {
    "llama": Family("Llama", dense.llama),
    "mistral": Family("Mistral", dense.mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family("Ministral3", dense.ministral3, _EPSILON | _WINDOW | _MINISTRAL),
    "qwen2": Family("Qwen2", dense.qwen2, _QWEN),
    "qwen3": Family("Qwen3", dense.qwen3, _QWEN | {"head_dim": 128}),
    "ernie4_5": Family("Ernie4_5", dense.ernie, _ERNIE | {"num_key_value_heads": 2, "head_dim": 128}),
    "gemma2": Family("Gemma2", dense.gemma2, _GEMMA2, dense.gemma_ends),
    "gemma3_text": Family("Gemma3Text", dense.gemma3, _GEMMA, dense.gemma_ends),
    "gemma4_text": Family("Gemma4", gemma4.layer, gemma4.DEFAULTS, gemma4.ends),
    "granite": Family("Granite", dense.granite, ends=_granite_ends),
    "olmo2": Family("Olmo2", dense.olmo2, _EPSILON),
    "olmo3": Family("Olmo3", dense.olmo3, _EPSILON | {"sliding_window": 4096, "rope_theta": 5e5}),
    "phi3": Family("Phi3", dense.phi3, _EPSILON | _WINDOW | _4K | {"original_max_position_embeddings": 4096}),
    "glm4": Family(
        "Glm4",
        dense.glm4,
        _GLM | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True},
    ),
    "smollm3": Family("SmolLM3", dense.smollm3, _TIED | _WINDOW | _32K | {"num_key_value_heads": 4, "rope_theta": 2e6}),
    "mixtral": Family("Mixtral", routed.mixtral, _EPSILON | _WINDOW | _MISTRAL | {"rope_theta": 1e6}),
    "granitemoe": Family("GraniteMoe", routed.granite, ends=_granite_ends),
    "qwen2_moe": Family("Qwen2Moe", routed.qwen2, _QWEN | {"num_key_value_heads": 16, "qkv_bias": True}),
    "qwen3_moe": Family("Qwen3Moe", routed.qwen3, _QWEN | {"num_key_value_heads": 4}),
    "ernie4_5_moe": Family(
        "Ernie4_5_Moe",
        routed.ernie,
        _ERNIE | {"num_key_value_heads": 4, "moe_num_shared_experts": 2},
        _with_prediction_layers,
    ),
    "glm4_moe": Family("Glm4Moe", routed.glm4, _GLM4_MOE | {"num_key_value_heads": 8}, _with_prediction_layers),
    "glm4_moe_lite": Family("Glm4MoeLite", routed.glm4_lite, _GLM4_LITE, _with_prediction_layers),
    "minimax_m2": Family("MiniMaxM2", routed.minimax_m2, _MINIMAX, _with_prediction_layers),
    "gpt_oss": Family("GptOss", routed.gpt_oss, _GPT_OSS),
    "deepseek_v3": Family("DeepseekV3", routed.deepseek_v3, _DEEPSEEK, _with_prediction_layers),
    "qwen3_5_text": Family("Qwen3_5Text", hybrid.qwen3_5, hybrid.QWEN3_5, _with_mtp, hybrid.LAYER_TYPES),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", hybrid.qwen3_5_moe, hybrid.QWEN3_NEXT, _with_mtp, hybrid.LAYER_TYPES),
    "qwen3_next": Family("Qwen3Next", hybrid.qwen3_next, hybrid.QWEN3_NEXT, _with_mtp, hybrid.LAYER_TYPES),
    "lfm2": Family("Lfm2", hybrid.lfm2, hybrid.LFM2, hybrid.lfm2_ends, hybrid.LFM2_LAYER_TYPES),
    "granitemoehybrid": Family("GraniteMoeHybrid", mamba.granite, mamba.GRANITE, _granite_ends, hybrid.LAYER_TYPES),
    "nemotron_h": Family(
        "NemotronH",
        mamba.nemotron,
        mamba.NEMOTRON,
        lambda config: _with_mtp(config) | {"final_norm": norm(config, "model.norm_f")},
        mamba.NEMOTRON_LAYER_TYPES,
        lambda config: len(mamba.nemotron_layer_types(config)),
    ),
}


def family_config(raw: Mapping[str, Any], where: str) -> HFConfig:
    """The language model's fields, with its family's defaults."""
    text = text_config(raw)
    model_type = text.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *MULTIMODAL])
        raise InputError(f"{where}: model_type {model_type!r} is not supported. Choose a model of type {known}.")
    return HFConfig(text, {**_2K, **FAMILIES[model_type].defaults}, where)


def context_length(raw: Mapping[str, Any]) -> int:
    """The positions that the model was trained for."""
    return family_config(raw, "config.json").count("max_position_embeddings")


def parse_spec(raw: dict[str, Any], where: str) -> ModelSpec:
    """Builds a spec from a config.json in Hugging Face's spelling."""
    config = family_config(raw, where)
    family = FAMILIES[model_type := config.values["model_type"]]
    if "sliding_window" in config.values and "sliding_window" not in family.defaults:
        raise config.unsupported("sliding_window")
    config.layer_types(family.layer_types)
    if (layers := family.layer_count(config)) > _MOST_LAYERS:
        raise InputError(f"{where}: num_hidden_layers is {layers}, which is not supported. Choose another model.")
    spec = ModelSpec(
        model_type=model_type,
        vocab_size=config.count("vocab_size"),
        width=config.count("hidden_size"),
        layers=tuple(family.layer(config, index, f"model.layers.{index}") for index in range(layers)),
        final_norm=norm(config, FINAL_NORM.removesuffix(".weight")),
        tied=config.flag("tie_word_embeddings"),
    )
    spec = replace(spec, **family.ends(config))
    if outer := MULTIMODAL.get(raw["model_type"]):
        spec = replace(spec, prefix=outer.prefix, unused="|".join(filter(None, (outer.towers, spec.unused))))
    return spec.with_reward_head() if config.is_reward_model else spec


def trained_config(spec: ModelSpec, raw: dict[str, Any]) -> dict[str, Any]:
    """`raw`, with what training may have changed: the vocabulary and the head."""
    changes: dict[str, Any] = {"vocab_size": spec.vocab_size} | (
        {} if spec.reward_head else {"tie_word_embeddings": spec.tied}
    )
    if "tie_embedding" in raw and not spec.reward_head:  # LFM2's spelling, which overrides the other
        changes["tie_embedding"] = spec.tied
    if spec.layer_embeddings:
        changes["vocab_size_per_layer_input"] = spec.table_shape(LAYER_EMBEDDINGS)[0]
    if spec.prefix:
        changes["text_config"] = (raw.get("text_config") or {}) | changes
        changes = {key: value for key, value in changes.items() if not key.startswith("vocab_size")}
    if not spec.reward_head:
        return raw | changes
    prefix = (MULTIMODAL[raw["model_type"]] if spec.prefix else FAMILIES[spec.model_type]).class_prefix
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "architectures": [prefix + CLASSIFIER]}
    return {key: value for key, value in raw.items() if key != "num_labels"} | changes | labels


def biased_modules(spec: ModelSpec) -> list[str]:
    """The short names of the first layer's modules that have a bias."""
    linears = replace(spec, layers=spec.layers[:1]).linears()
    return [module.rpartition(".")[2] for linear in linears if linear.bias for module, _ in linear.modules]

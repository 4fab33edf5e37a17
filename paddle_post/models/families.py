"""The families of models: each is a function from its config.json to the description of a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.hf_config import CLASSIFIER, HFConfig
from paddle_post.models.spec import FINAL_NORM, AttentionSpec, LayerSpec, LinearSpec, MLPSpec, ModelSpec, NormSpec

_MOST_LAYERS = 4096


def _llama(config: HFConfig, index: int) -> LayerSpec:
    bias = config.flag("attention_bias")
    return _layer(config, index, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))


def _mistral(config: HFConfig, index: int) -> LayerSpec:
    return _layer(config, index, window=config.window(index, by_default=True))


def _qwen2(config: HFConfig, index: int) -> LayerSpec:
    return _layer(config, index, qkv_bias=True, window=_qwen_window(config, index))


def _qwen3(config: HFConfig, index: int) -> LayerSpec:
    bias = config.flag("attention_bias")
    return _layer(config, index, qkv_bias=bias, out_bias=bias, qk_norm=True, window=_qwen_window(config, index))


def _qwen_window(config: HFConfig, index: int) -> int | None:
    """Qwen's files name a window even when no layer uses it."""
    if type(first := config.values.get("max_window_layers")) is not int:
        raise InputError(f"{config.where}: max_window_layers must be an integer.")
    return config.window(index, by_default=index >= first) if config.flag("use_sliding_window") else None


@dataclass(frozen=True)
class Family:
    class_prefix: str  # of transformers' classes
    layer: Callable[[HFConfig, int], LayerSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent fields, where they are not Llama's


_QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

# By model_type.
FAMILIES = {
    "llama": Family("Llama", _llama),
    "mistral": Family("Mistral", _mistral, {"num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": Family("Qwen2", _qwen2, _QWEN_DEFAULTS),
    "qwen3": Family("Qwen3", _qwen3, _QWEN_DEFAULTS | {"head_dim": 128}),
}


def _layer(
    config: HFConfig,
    index: int,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    window: int | None = None,
) -> LayerSpec:
    """Llama's, with the variations that its relatives have."""
    width, ffn_width, epsilon = config.count("hidden_size"), config.count("intermediate_size"), config.norm_epsilon
    heads, kv_heads, dim = config.heads
    layer = f"model.layers.{index}"

    def modules(block: str, **outputs: int) -> tuple[tuple[str, int], ...]:
        return tuple((f"{layer}.{block}.{name}", size) for name, size in outputs.items())

    qkv = modules("self_attn", q_proj=heads * dim, k_proj=kv_heads * dim, v_proj=kv_heads * dim)
    attention = AttentionSpec(
        qkv=LinearSpec("column", width, qkv, qkv_bias),
        q_norm=NormSpec(f"{layer}.self_attn.q_norm.weight", dim, epsilon, heads) if qk_norm else None,
        k_norm=NormSpec(f"{layer}.self_attn.k_norm.weight", dim, epsilon, kv_heads) if qk_norm else None,
        out=LinearSpec("row", heads * dim, modules("self_attn", o_proj=width), out_bias),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        rope=config.rope,
        window=window,
    )
    mlp = MLPSpec(
        gate_up=LinearSpec("column", width, modules("mlp", gate_proj=ffn_width, up_proj=ffn_width), mlp_bias),
        down=LinearSpec("row", ffn_width, modules("mlp", down_proj=width), mlp_bias),
    )
    return LayerSpec(
        attention_norm=NormSpec(f"{layer}.input_layernorm.weight", width, epsilon),
        attention=attention,
        feed_forward_norm=NormSpec(f"{layer}.post_attention_layernorm.weight", width, epsilon),
        feed_forward=mlp,
    )


def parse_spec(raw: dict[str, Any], where: str) -> ModelSpec:
    """From a config.json in Hugging Face's spelling."""
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{where}: model_type {model_type!r} is not supported. Choose a model of type {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    config = HFConfig(raw, family.defaults, where)
    if "sliding_window" in config.values and "sliding_window" not in family.defaults:
        raise config.unsupported("sliding_window")
    if config.count("num_hidden_layers") > _MOST_LAYERS:
        raise config.unsupported("num_hidden_layers")
    spec = ModelSpec(
        model_type=model_type,
        vocab_size=config.count("vocab_size"),
        width=config.count("hidden_size"),
        layers=tuple(family.layer(config, index) for index in range(config.count("num_hidden_layers"))),
        final_norm=NormSpec(FINAL_NORM, config.count("hidden_size"), config.norm_epsilon),
        tied=config.flag("tie_word_embeddings"),
    )
    return spec.with_reward_head() if config.is_reward_model else spec


def trained_config(spec: ModelSpec, raw: dict[str, Any]) -> dict[str, Any]:
    """`raw`, with what training may have changed: the vocabulary and the head."""
    raw = raw | {"vocab_size": spec.vocab_size}
    if not spec.reward_head:
        return raw | {"tie_word_embeddings": spec.tied}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    raw.pop("num_labels", None)
    return raw | labels | {"architectures": [FAMILIES[spec.model_type].class_prefix + CLASSIFIER]}


def biased_modules(spec: ModelSpec) -> list[str]:
    """Of the first layer, by their short names."""
    linears = replace(spec, layers=spec.layers[:1]).linears()
    return [module.rpartition(".")[2] for linear in linears if linear.bias for module, _ in linear.modules]


def stored_description(spec: ModelSpec, with_defaults: bool = False) -> Any:
    """What digests hash. Stored runs and caches hold those, so for a given model this may never change."""
    if spec.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        return _without_defaults(spec)
    attention, rope = spec.attention, spec.attention.rope
    always = {
        "vocab_size": spec.vocab_size,
        "width": spec.width,
        "layers": len(spec.layers),
        "tied": spec.tied,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "ffn_width": spec.layers[0].feed_forward.linears()[-1].inputs,
        "norm_epsilon": spec.final_norm.epsilon,
        "rope_theta": rope.theta,
        "llama3_rope": rope.llama3,
    }
    with_their_defaults: dict[str, tuple[Any, Any]] = {
        "linear_rope": (rope.linear, None),
        "yarn_rope": (rope.yarn, None),
        "rope_scale": (rope.scale, 1.0),
        "model_type": (spec.model_type, "llama"),
        "biased": (biased_modules(spec), []),
        "qk_norm": (attention.q_norm is not None, False),
        "sliding_window": (spec.sliding_window, None),
        "reward_head": (spec.reward_head, False),
    }
    return always | {
        name: own for name, (own, default) in with_their_defaults.items() if with_defaults or own != default
    }


def _without_defaults(value: Any) -> Any:
    """So that a new field leaves stored digests as they are."""
    if is_dataclass(value):
        own = {each.name: getattr(value, each.name) for each in fields(value)}
        return {
            each.name: _without_defaults(own[each.name]) for each in fields(value) if own[each.name] != each.default
        }
    return list(map(_without_defaults, value)) if isinstance(value, tuple) else value

"""A Hugging Face config.json, read strictly: a field that changes the mathematics works or is refused."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_post.common.errors import InputError
from paddle_post.models.families import FAMILIES, Family

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE = "score.weight"
_CLASSIFIER = "ForSequenceClassification"  # how the name of a reward model's class ends

_ONLY_VALUES = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
}
_BIAS_SWITCHES = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
}
# Every type may carry these. `finetuned` is a note that early YaRN models left.
_ANY_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH, "finetuned")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    tied: bool  # never with a reward head
    rope_theta: float
    llama3_rope: tuple[float, ...] | None
    linear_rope: float | None = None  # the factor
    yarn_rope: tuple[float, float, float] | None = (
        None  # the factor, and the frequencies where its ramp starts and ends
    )
    rope_scale: float = 1.0  # multiplies cos and sin
    model_type: str = "llama"
    biased: tuple[str, ...] = ()  # "q_proj" and the like
    qk_norm: bool = False
    sliding_window: int | None = None  # the decoder applies none, so no path may be longer
    reward_head: bool = False

    @classmethod
    def parse(cls, raw: dict[str, Any], where: str) -> "ModelConfig":
        model_type = raw.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise InputError(
                f"{where}: model_type {model_type!r} is not supported. Choose a model of type {', '.join(FAMILIES)}."
            )
        family = FAMILIES[model_type]
        rope_type, rope = _rope_fields(raw, where)
        given = {**family.defaults, **raw, **rope}
        fields = _Fields({key: value for key, value in given.items() if value is not None}, where)
        for key, only in _ONLY_VALUES.items():
            if fields.values.get(key, only) != only:
                raise fields.unsupported(key)

        width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
        config = cls(
            vocab_size=fields.count("vocab_size"),
            width=width,
            ffn_width=fields.count("intermediate_size"),
            layers=fields.count("num_hidden_layers"),
            heads=heads,
            kv_heads=fields.count("num_key_value_heads", heads),
            head_dim=fields.count("head_dim", width // heads),
            norm_epsilon=fields.number("rms_norm_eps", 1e-6),
            tied=bool(fields.values.get("tie_word_embeddings", False)),
            rope_theta=fields.number("rope_theta", 10000.0),
            llama3_rope=tuple(map(fields.number, _ROPE_KEYS["llama3"])) if rope_type == "llama3" else None,
            linear_rope=fields.number("factor") if rope_type == "linear" else None,
            model_type=model_type,
            biased=_biased(fields, family),
            qk_norm=family.qk_norm,
            sliding_window=_sliding_window(fields, family),
        )
        if heads % config.kv_heads or config.head_dim % 2:
            raise InputError(f"{where}: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        if rope_type == "yarn":
            config = _with_yarn(config, fields)
        return config.with_reward_head() if _is_reward_model(fields) else config

    def with_reward_head(self) -> "ModelConfig":
        return replace(self, reward_head=True, tied=False)

    def described_in(self, raw: dict[str, Any]) -> dict[str, Any]:
        """`raw`, with what training may have changed: the vocabulary and the head."""
        raw = raw | {"vocab_size": self.vocab_size}
        if not self.reward_head:
            return raw | {"tie_word_embeddings": self.tied}
        labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        raw.pop("num_labels", None)
        return raw | labels | {"architectures": [FAMILIES[self.model_type].class_prefix + _CLASSIFIER]}

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each linear module of the layers by its whole name, with its outputs and inputs."""
        shapes = self.tensor_shapes().items()
        return {name.removesuffix(".weight"): (s[0], s[1]) for name, s in shapes if name.endswith("_proj.weight")}

    def depth_of(self, tensor: str) -> float:
        """From 0 to 1. As in ERNIEKit, the first layer ties with the embedding, and the head stands apart."""
        if layer := re.search(r"layers\.(\d+)\.", tensor):
            return int(layer[1]) / (self.layers + 2)
        return 0.0 if tensor == EMBEDDING else 1.0

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, as Hugging Face names and shapes it. A tied head is not one."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        head_norms = {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            **(head_norms if self.qk_norm else {}),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.ffn_width, self.width),
            "mlp.up_proj": (self.ffn_width, self.width),
            "mlp.down_proj": (self.width, self.ffn_width),
        }
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.width)}
        for index in range(self.layers):
            for name, shape in layer.items():
                shapes[f"model.layers.{index}.{name}.weight"] = shape
                if name.rpartition(".")[2] in self.biased:
                    shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
        shapes[FINAL_NORM] = (self.width,)
        if self.reward_head:
            return shapes | {SCORE: (1, self.width)}
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}

    def rope_angles(self, positions: int) -> np.ndarray:
        """[positions, head_dim / 2], rounded to float32 as they were when the model was trained."""
        speeds = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        factor, unscaled_share = self.linear_rope or 1, np.zeros_like(speeds)
        if self.llama3_rope:
            factor, low, high, original_length = self.llama3_rope
            turns = original_length * speeds / (2 * math.pi)
            unscaled_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
        elif self.yarn_rope:
            factor, first, last = self.yarn_rope
            unscaled_share = 1 - np.clip((np.arange(len(speeds)) - first) / (last - first or 1e-3), 0, 1)
        speeds = speeds * (unscaled_share + (1 - unscaled_share) / factor)
        return np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32))


@dataclass(frozen=True)
class _Fields:
    values: dict[str, Any]  # none is null
    where: str

    def count(self, key: str, default: int | None = None) -> int:
        return self._positive(key, default, (int,), "integer")

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, default, (int, float), "number")

    def _positive(self, key: str, default: float | None, types: tuple[type, ...], noun: str) -> Any:
        value: Any = self.values.get(key, default)
        if type(value) not in types or not 0 < value < math.inf:
            raise InputError(f"{self.where}: {key} must be a positive {noun}, not {value!r}.")
        return value

    def unsupported(self, key: str) -> InputError:
        value = self.values[key]
        return InputError(f"{self.where}: {key} is {value!r}, which is not supported. Choose another model.")


def _rope_fields(raw: dict[str, Any], where: str) -> tuple[str, dict[str, Any]]:
    """The type and its settings, from transformers 4's spelling or 5's."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"{where}: rope_scaling and rope_parameters must be objects, not {rope!r}.")
    rope = {key: value for key, value in rope.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise InputError(f"{where}: rope type {kind!r} is not supported; {', '.join(_ROPE_KEYS)} are.")
    if unknown := [key for key in rope if key not in _ROPE_KEYS[kind] + _ANY_ROPE_KEYS]:
        raise InputError(f"{where}: {unknown[0]} is not supported as a setting of {kind} rope. Choose another model.")
    # In the order that transformers prefers them.
    length = raw.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or raw.get("max_position_embeddings")
    return kind, rope | {_ORIGINAL_LENGTH: length}


def _with_yarn(config: ModelConfig, fields: _Fields) -> ModelConfig:
    """YaRN (Peng et al., 2023) keeps the fast frequencies, slows the slow ones, and sharpens attention."""
    length, values = fields.number(_ORIGINAL_LENGTH), fields.values
    factor = fields.number("factor") if "factor" in values else fields.number("max_position_embeddings") / length
    if config.rope_theta <= 1:
        raise fields.unsupported("rope_theta")

    def frequency_with(turns: float) -> float:
        """Which one turns so many times within the original length."""
        return config.head_dim / 2 * math.log(length / (2 * math.pi * turns), config.rope_theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = frequency_with(fields.number("beta_fast", 32)), frequency_with(fields.number("beta_slow", 1))
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    scale = sharpening(1)
    if values.get("mscale") and values.get("mscale_all_dim"):
        scale = sharpening(fields.number("mscale")) / sharpening(fields.number("mscale_all_dim"))
    ramp = (factor, max(first, 0), min(last, config.head_dim - 1))
    return replace(config, yarn_rope=ramp, rope_scale=fields.number("attention_factor", scale))


def _biased(fields: _Fields, family: Family) -> tuple[str, ...]:
    """transformers does not read a switch that the family lacks. Should such weights hold biases, they are refused."""
    switched = (name for key in family.bias_switches if fields.values.get(key) for name in _BIAS_SWITCHES[key])
    return (*family.biased, *switched)


def _sliding_window(fields: _Fields, family: Family) -> int | None:
    kinds = fields.values.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise fields.unsupported("layer_types")
    if "max_window_layers" in family.defaults and type(fields.values.get("max_window_layers")) is not int:
        raise InputError(f"{fields.where}: max_window_layers must be an integer.")
    if "sliding_window" not in fields.values:
        return None
    if "sliding_window" not in family.defaults:
        raise fields.unsupported("sliding_window")
    return fields.count("sliding_window") if family.uses_window(fields.values) else None


def _is_reward_model(fields: _Fields) -> bool:
    classes = fields.values.get("architectures")
    if not isinstance(classes, list) or not any(str(name).endswith(_CLASSIFIER) for name in classes):
        return False
    labels = fields.values.get("id2label")
    count = fields.values.get("num_labels", len(labels) if isinstance(labels, dict) else 2)
    if count != 1:
        raise InputError(
            f"{fields.where}: this classifier has num_labels {count}, and a reward model has 1. "
            "Choose a language model or a reward model."
        )
    return True

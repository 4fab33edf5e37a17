"""A Hugging Face config.json, read strictly: a field that changes the mathematics works or is refused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.spec import RopeSpec

CLASSIFIER = "ForSequenceClassification"  # how the name of a reward model's class ends

_ONLY_VALUES = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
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


class HFConfig:
    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any], where: str) -> None:
        self.where, (self._rope_type, rope) = where, _rope_fields(raw, where)
        self.values = {key: value for key, value in {**defaults, **raw, **rope}.items() if value is not None}
        for key, only in _ONLY_VALUES.items():
            if self.values.get(key, only) != only:
                raise self.unsupported(key)
        if "quantization_config" in self.values and not four_bit_type(raw):
            raise InputError(
                f"{where}: of quantized checkpoints, only bitsandbytes' 4-bit ones are read, and quantization_config "
                "names another form. Give the unquantized model, and set weight_quantize_algo."
            )
        kinds = self.values.get("layer_types", [])
        if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise self.unsupported("layer_types")

    @property
    def norm_epsilon(self) -> float:
        return self.number("rms_norm_eps", 1e-6)

    @cached_property
    def heads(self) -> tuple[int, int, int]:
        """Those of the queries, those of the keys and values, and their size."""
        heads = self.count("num_attention_heads")
        kv_heads, dim = (
            self.count("num_key_value_heads", heads),
            self.count("head_dim", self.count("hidden_size") // heads),
        )
        if heads % kv_heads or dim % 2:
            raise InputError(
                f"{self.where}: num_key_value_heads must divide num_attention_heads, and head_dim be even."
            )
        return heads, kv_heads, dim

    @cached_property
    def rope(self) -> RopeSpec:
        kind = self._rope_type
        rope = RopeSpec(
            dim=self.heads[2],
            theta=self.number("rope_theta", 10000.0),
            linear=self.number("factor") if kind == "linear" else None,
            llama3=tuple(map(self.number, _ROPE_KEYS["llama3"])) if kind == "llama3" else None,
        )
        return _with_yarn(rope, self) if kind == "yarn" else rope

    def window(self, layer: int, by_default: bool) -> int | None:
        """`by_default` says whether the layer has one where layer_types does not."""
        kinds = self.values.get("layer_types", [])
        slides = kinds[layer] == "sliding_attention" if layer < len(kinds) else by_default
        return self.count("sliding_window") if slides and "sliding_window" in self.values else None

    @property
    def is_reward_model(self) -> bool:
        classes = self.values.get("architectures")
        if not isinstance(classes, list) or not any(str(name).endswith(CLASSIFIER) for name in classes):
            return False
        labels = self.values.get("id2label")
        count = self.values.get("num_labels", len(labels) if isinstance(labels, dict) else 2)
        if count != 1:
            raise InputError(
                f"{self.where}: this classifier has num_labels {count}, and a reward model has 1. "
                "Choose a language model or a reward model."
            )
        return True

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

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


def four_bit_type(raw: Mapping[str, Any]) -> str | None:
    """Of a checkpoint that bitsandbytes has quantized: nf4 or fp4."""
    form = raw.get("quantization_config")
    if (
        isinstance(form, dict)
        and form.get("quant_method", "bitsandbytes") == "bitsandbytes"
        and form.get("load_in_4bit")
    ):
        return str(form.get("bnb_4bit_quant_type", "fp4"))
    return None


def _rope_fields(raw: Mapping[str, Any], where: str) -> tuple[str, dict[str, Any]]:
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


def _with_yarn(rope: RopeSpec, config: HFConfig) -> RopeSpec:
    """YaRN (Peng et al., 2023) keeps the fast frequencies, slows the slow ones, and sharpens attention."""
    length, values = config.number(_ORIGINAL_LENGTH), config.values
    factor = config.number("factor") if "factor" in values else config.number("max_position_embeddings") / length
    if rope.theta <= 1:
        raise config.unsupported("rope_theta")

    def frequency_with(turns: float) -> float:
        """Which one turns so many times within the original length."""
        return rope.dim / 2 * math.log(length / (2 * math.pi * turns), rope.theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = frequency_with(config.number("beta_fast", 32)), frequency_with(config.number("beta_slow", 1))
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    scale = sharpening(1)
    if values.get("mscale") and values.get("mscale_all_dim"):
        scale = sharpening(config.number("mscale")) / sharpening(config.number("mscale_all_dim"))
    ramp = (factor, max(first, 0), min(last, rope.dim - 1))
    return replace(rope, yarn=ramp, scale=config.number("attention_factor", scale))

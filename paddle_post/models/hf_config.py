"""A Hugging Face config.json, read strictly: a field that changes the mathematics works or is refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from paddle_post.common.errors import InputError
from paddle_post.models.rope import LongRope, RopeSpec

CLASSIFIER = "ForSequenceClassification"  # how the name of a reward model's class ends

_ONLY_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
}
_THETA = 10000.0
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "short_factor", "long_factor", "attention_factor"),
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_EARLIER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}
# Every type may carry these. `finetuned` is a note that early YaRN models left.
_ANY_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH, "finetuned")
_HAS_TWO_ROPES = ("gemma3_text", "olmo3")  # one for each layer type
# These divide the frequencies among an image's three axes. A token of text has the same position on all three.
_FAMILY_ROPE_KEYS = dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), ("mrope_section", "mrope_interleaved"))
_FAMILY_ROPE_KEYS["ministral3"] = ("llama_4_scaling_beta", "max_position_embeddings")
_EPSILON_KEYS = ("norm_eps", "layer_norm_epsilon")  # a family with a default for one has it in place of rms_norm_eps
# For these fields a null means absent. For others, such as sliding_window, null has a meaning.
_NULL_IS_ABSENT = ("rope_parameters", "rope_theta", "rope_local_base_freq", "rms_norm_eps", "max_position_embeddings")


class HFConfig:
    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any], where: str) -> None:
        self.where, self._given, self._ropes = where, {**defaults, **_stated(raw)}, dict[tuple[Any, ...], RopeSpec]()
        self.values = {key: value for key, value in self._given.items() if value is not None}
        self._activation = {"hidden_act": defaults.get("hidden_act", "silu")}  # a family's blocks compute its default
        self._epsilon_key = next((key for key in _EPSILON_KEYS if key in defaults), "rms_norm_eps")
        # A family reads the fields for which it has a default.
        self.require(**{key: only for key, only in _ONLY_VALUES.items() if key not in defaults} | self._activation)
        self._defaults = defaults
        if "quantization_config" in self.values and not (four_bit_type(raw) or scaled_float_type(raw)):
            raise unread_quantization(where, "quantization_config names another form")

    def require(self, **only: Any) -> None:
        """Refuses any of these fields that is given with another value."""
        for key, value in only.items():
            if self.values.get(key, value) != value:
                raise self.unsupported(key)

    @property
    def norm_epsilon(self) -> float:
        return self.number(self._epsilon_key, 1e-6)

    @cached_property
    def heads(self) -> tuple[int, int, int]:
        """The number of query heads, the number of key-value heads, and the size of a head."""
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

    def rope(self, layer_type: str | None = None, dim: int | None = None, interleaved: bool = False) -> RopeSpec:
        """`layer_type` is for a family with a rope for each type. At most `dim` numbers rotate, by default a head."""
        if (key := (layer_type, dim, interleaved)) not in self._ropes:
            fields = _rope_fields(self._given, layer_type, self.where)
            rope_config = HFConfig(self._given | fields, self._defaults, self.where)
            self._ropes[key] = replace(_rope(rope_config, dim or self.heads[2]), interleaved=interleaved)
        return self._ropes[key]

    def rope_setting(self, key: str) -> Any:
        return (self._given | _rope_fields(self._given, None, self.where)).get(key)

    def rope_in_both_spellings(self) -> dict[str, Any]:
        """The fields with which transformers 4 and 5 both read the ropes as we do."""
        if self.values["model_type"] == "gemma4_text":  # which has only the later spelling
            return {}
        has_two = self.values["model_type"] in _HAS_TWO_ROPES
        rope = self._rope_parameters(FULL if has_two else None)
        fields: dict[str, Any] = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if not self.values.get("rope_parameters"):
            return fields
        local = self._rope_parameters(SLIDING) if has_two else {}
        fields["rope_parameters"] = {FULL: rope, SLIDING: local} if has_two else rope
        if "rope_local_base_freq" in self.values and has_two:
            fields["rope_local_base_freq"] = local["rope_theta"]
        if (kind := rope["rope_type"]) == "default":
            return fields
        scaling = {key: value for key, value in rope.items() if key not in fields} | {"type": kind}
        if self.values["model_type"] == "phi3" and kind == "longrope":  # transformers 4 allows it no further key
            fields[_ORIGINAL_LENGTH] = scaling.pop(_ORIGINAL_LENGTH)
            del scaling["rope_type"]
        return fields | {"rope_scaling": scaling}

    def _rope_parameters(self, layer_type: str | None) -> dict[str, Any]:
        rope = {"rope_theta": self.number("rope_theta", _THETA)} | _rope_fields(self._given, layer_type, self.where)
        is_idle = rope["rope_type"] in ("default", "linear")
        return {key: value for key, value in rope.items() if not (is_idle and key == _ORIGINAL_LENGTH)}

    def layer_types(self, known: Sequence[str], key: str = "layer_types") -> list[str]:
        """The list under `key`, in today's spelling. It is empty where the config has none."""
        if not isinstance(given := self.values.get(key, []), list):
            raise self.unsupported(key)
        kinds = [_EARLIER_LAYER_TYPES.get(kind, kind) for kind in map(str, given)]
        if any(kind not in known for kind in kinds):
            raise self.unsupported(key)
        return kinds

    def layer_type(self, layer: int, slides_by_default: bool) -> str:
        kinds = self.layer_types((FULL, SLIDING))
        return kinds[layer] if layer < len(kinds) else SLIDING if slides_by_default else FULL

    def window(self, layer: int, by_default: bool) -> int | None:
        """`by_default` says whether the layer has one where layer_types does not."""
        slides = self.layer_type(layer, by_default) == SLIDING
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

    def index(self, key: str, default: int = 0) -> int:
        """An integer that may be zero or negative."""
        if type(value := self.values.get(key, default)) is not int:
            raise InputError(f"{self.where}: {key} must be an integer, not {value!r}.")
        return value

    def numbers(self, key: str, count: int | None = None) -> tuple[Any, ...]:
        """Reads a list of numbers, of any length unless `count` is given. An absent list is empty."""
        values = self.values.get(key, [])
        is_sound = isinstance(values, list) and all(isinstance(value, int | float) for value in values)
        if not is_sound or count not in (None, len(values)):
            raise InputError(f"{self.where}: {key} must be a list of {f'{count} ' if count else ''}numbers.")
        return tuple(values)

    def optional_number(self, key: str) -> float | None:
        return float(self.number(key)) if key in self.values else None

    def first_given(self, *keys: str) -> str:
        """Returns the first of a field's spellings that the config uses, or else the last."""
        return next((key for key in keys if key in self.values), keys[-1])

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


def unread_quantization(where: object, evidence: str) -> InputError:
    return InputError(
        f"{where}: of quantized checkpoints, only FP8, MXFP4 and bitsandbytes' 4-bit ones are read, and {evidence}. "
        "Give the unquantized model, and set weight_quantize_algo."
    )


def scaled_float_type(raw: Mapping[str, Any]) -> str | None:
    """Returns "fp8" or "mxfp4" for a checkpoint that is published in small floats with a scale for each block."""
    form = raw.get("quantization_config")
    method = form.get("quant_method") if isinstance(form, dict) else None
    return method if method in ("fp8", "mxfp4") else None


def four_bit_type(raw: Mapping[str, Any]) -> str | None:
    """Returns "nf4" or "fp4" for a checkpoint that bitsandbytes has quantized to 4 bits."""
    form = raw.get("quantization_config")
    if (
        isinstance(form, dict)
        and form.get("quant_method", "bitsandbytes") == "bitsandbytes"
        and form.get("load_in_4bit")
    ):
        return str(form.get("bnb_4bit_quant_type", "fp4"))
    return None


def _stated(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a file gives. A theta in rope_parameters also serves every rope that states none."""
    stated = {key: value for key, value in raw.items() if value is not None or key not in _NULL_IS_ABSENT}
    rope = raw.get("rope_parameters")
    theta = rope.get("rope_theta") if isinstance(rope, dict) else None
    return stated if theta is None else {"rope_theta": theta} | stated


def _rope_fields(raw: Mapping[str, Any], layer_type: str | None, where: str) -> dict[str, Any]:
    """The type and its settings, from transformers 4's spelling or 5's."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if layer_type and isinstance(rope, dict):
        rope = _rope_of_layer_type(raw, rope, layer_type)
    if not isinstance(rope, dict):
        raise InputError(f"{where}: rope_scaling and rope_parameters must be objects, not {rope!r}.")
    rope = {key: value for key, value in rope.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if raw.get("model_type") == "phi3" and kind in ("su", "yarn"):  # its earlier names
        kind = "longrope"
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise InputError(f"{where}: rope type {kind!r} is not supported; {', '.join(_ROPE_KEYS)} are.")
    known = (*_ROPE_KEYS[kind], *_ANY_ROPE_KEYS, *_FAMILY_ROPE_KEYS.get(raw["model_type"], ()))
    if unknown := [key for key in rope if key not in known]:
        raise InputError(f"{where}: {unknown[0]} is not supported as a setting of {kind} rope. Choose another model.")
    # In the order that transformers prefers them.
    length = raw.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or raw.get("max_position_embeddings")
    return rope | {_ORIGINAL_LENGTH: length, "rope_type": kind}


def _rope_of_layer_type(raw: Mapping[str, Any], rope: dict[str, Any], layer_type: str) -> Any:
    """Settings that name no layer type are those of full attention. They are laid over any that do name it."""
    tables = (rope, raw.get("rope_parameters"))
    by_type = next((table for table in tables if isinstance(table, dict) and table.keys() & {FULL, SLIDING}), {})
    if not isinstance(of_type := by_type.get(layer_type) or {}, dict):
        return of_type
    of_type = {key: value for key, value in of_type.items() if value is not None}
    if layer_type == SLIDING:
        return {"rope_theta": raw.get("rope_local_base_freq")} | of_type
    if rope is by_type:
        return of_type
    return of_type | rope | {"rope_type": rope.get("rope_type") or rope.get("type") or of_type.get("rope_type")}


def _rope(config: HFConfig, most: int) -> RopeSpec:
    kind, dim = config.values["rope_type"], int(most * config.number("partial_rotary_factor", 1))
    if kind == "proportional" and dim <= most:  # the whole head is paired, and the slowest pairs stand still
        theta = config.number("rope_theta", _THETA)
        return RopeSpec(dim=most, theta=theta, linear=config.number("factor", 1), turning=dim // 2)
    if dim % 2 or not 0 < dim <= most:
        raise config.unsupported("partial_rotary_factor" if "partial_rotary_factor" in config.values else "rope_type")
    rope = RopeSpec(
        dim=dim,
        theta=config.number("rope_theta", _THETA),
        linear=config.number("factor") if kind == "linear" else None,
        llama3=tuple(map(config.number, _ROPE_KEYS["llama3"])) if kind == "llama3" else None,
    )
    return _with_yarn(rope, config) if kind == "yarn" else _with_longrope(rope, config) if kind == "longrope" else rope


def _with_longrope(rope: RopeSpec, config: HFConfig) -> RopeSpec:
    length = config.count(_ORIGINAL_LENGTH)
    short, long = (config.numbers(key, rope.dim // 2) for key in ("short_factor", "long_factor"))
    if length < 2 or not min(short + long) > 0:
        raise InputError(f"{config.where}: longrope needs positive factors, and an original length above 1.")
    factor = config.number("factor", config.number("max_position_embeddings", length) / length)
    scale = config.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), length)))
    return replace(rope, longrope=LongRope(short, long, length), scale=scale)


def _with_yarn(rope: RopeSpec, config: HFConfig) -> RopeSpec:
    """YaRN (Peng et al., 2023) keeps the fast frequencies, slows the slow ones, and sharpens attention."""
    length, values = config.number(_ORIGINAL_LENGTH), config.values
    factor = config.number("factor") if "factor" in values else config.number("max_position_embeddings") / length
    if rope.theta <= 1:
        raise config.unsupported("rope_theta")

    def frequency_with(turns: float) -> float:
        """The index of the frequency that turns so many times within the original length."""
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

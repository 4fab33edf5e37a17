"""A Hugging Face config.json, read strictly: a field that changes the mathematics works or is refused."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_post.common.errors import InputError

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"

_MODEL_TYPES = ("llama",)
_ONLY_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "sliding_window": None,
}
_LLAMA3_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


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
    tied: bool
    rope_theta: float
    llama3_rope: tuple[float, ...] | None

    @classmethod
    def parse(cls, raw: dict[str, Any], where: str) -> "ModelConfig":
        if raw.get("model_type") not in _MODEL_TYPES:
            raise InputError(
                f"{where}: model_type {raw.get('model_type')!r} is not supported. "
                f"Choose a model of type {', '.join(_MODEL_TYPES)}."
            )
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise InputError(f"{where}: rope_scaling and rope_parameters must be objects, not {rope!r}.")
        fields = {key: value for key, value in (raw | rope).items() if value is not None}
        for key, only in _ONLY_VALUES.items():
            if fields.get(key, only) != only:
                raise InputError(f"{where}: {key} is {fields[key]!r}, which is not supported. Choose another model.")
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type not in ("default", "llama3"):
            raise InputError(f"{where}: rope type {rope_type!r} is not supported; default and llama3 are.")

        def positive(key: str, default: float | None = None, whole: bool = True) -> Any:
            value: Any = fields.get(key, default)
            if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
                raise InputError(
                    f"{where}: {key} must be a positive {'integer' if whole else 'number'}, not {value!r}."
                )
            return value

        width, heads = positive("hidden_size"), positive("num_attention_heads")
        llama3 = tuple(positive(key, whole=False) for key in _LLAMA3_ROPE_KEYS) if rope_type == "llama3" else None
        config = cls(
            vocab_size=positive("vocab_size"),
            width=width,
            ffn_width=positive("intermediate_size"),
            layers=positive("num_hidden_layers"),
            heads=heads,
            kv_heads=positive("num_key_value_heads", heads),
            head_dim=positive("head_dim", width // heads),
            norm_epsilon=positive("rms_norm_eps", 1e-6, whole=False),
            tied=bool(fields.get("tie_word_embeddings", False)),
            rope_theta=positive("rope_theta", 10000.0, whole=False),
            llama3_rope=llama3,
        )
        if heads % config.kv_heads or config.head_dim % 2:
            raise InputError(f"{where}: num_key_value_heads must divide num_attention_heads, and head_dim be even.")
        return config

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, as Hugging Face names and shapes it. A tied head is not one."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.ffn_width, self.width),
            "mlp.up_proj": (self.ffn_width, self.width),
            "mlp.down_proj": (self.width, self.ffn_width),
        }
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.width)}
        for index in range(self.layers):
            shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes[FINAL_NORM] = (self.width,)
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}

    def rope_angles(self, positions: int) -> np.ndarray:
        """[positions, head_dim / 2], rounded to float32 as they were when the model was trained."""
        speeds = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if self.llama3_rope:
            factor, low, high, original_length = self.llama3_rope
            turns = original_length * speeds / (2 * math.pi)
            unscaled_share = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
            speeds = speeds * (unscaled_share + (1 - unscaled_share) / factor)
        return np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32))

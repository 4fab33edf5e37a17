"""Models whose language model is one of several towers. It trains, and the others are saved as they came."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The two ways in which files name a language model's tensors. transformers' modules are always named in the second.
BEFORE_MODEL, INSIDE_MODEL = "language_model.", "model.language_model."
_OUTER_FIELDS = (
    "architectures",
    "id2label",
    "num_labels",
    "tie_word_embeddings",
    "quantization_config",
    "eos_token_id",
)
_LLAVA_TOWERS = r"(model\.)?(vision_tower|multi_modal_projector)\."


@dataclass(frozen=True)
class Multimodal:
    class_prefix: str  # of transformers' classes
    text_type: str  # the family of its text_config
    prefix: str
    towers: str  # a regular expression for the start of the names of the other towers' tensors
    tied: bool = True  # where the config does not say
    has_any_text_type: bool = False  # its text_config may name another family


# By model_type.
MULTIMODAL = {
    "gemma3": Multimodal("Gemma3", "gemma3_text", BEFORE_MODEL, _LLAVA_TOWERS),
    "gemma4": Multimodal(
        "Gemma4", "gemma4_text", INSIDE_MODEL, r"model\.((vision|audio)_tower|embed_(vision|audio))\."
    ),
    "mistral3": Multimodal("Mistral3", "mistral", BEFORE_MODEL, _LLAVA_TOWERS, has_any_text_type=True),
    "qwen3_5": Multimodal("Qwen3_5", "qwen3_5_text", INSIDE_MODEL, r"model\.visual\.", tied=False),
    "qwen3_5_moe": Multimodal("Qwen3_5Moe", "qwen3_5_moe_text", INSIDE_MODEL, r"model\.visual\.", tied=False),
}


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's part of a config.json, which is all of it unless the model has other towers."""
    if not isinstance(model_type := raw.get("model_type"), str) or model_type not in MULTIMODAL:
        return dict(raw)
    outer, text = MULTIMODAL[model_type], raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
    text_type = (text.get("model_type") if outer.has_any_text_type else None) or outer.text_type
    stated = {key: raw[key] for key in _OUTER_FIELDS if raw.get(key) is not None}
    return {"tie_word_embeddings": outer.tied} | text | stated | {"model_type": text_type}

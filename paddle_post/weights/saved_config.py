"""The config.json of a model that we save, which transformers 4 and 5 and the servers must all read alike."""

from typing import Any

from paddle_post.models.families import family_config
from paddle_post.models.families.multimodal import MULTIMODAL

# FastDeploy refuses a config with both `dtype` and `torch_dtype`, and may take `dtype` alone for Paddle's layout.
# `auto_map` names Python files, which we neither run nor copy. transformers has a class for every family.
_LEFT_OUT = ("dtype", "torch_dtype", "auto_map")
_TOWERS = ("text_config", "vision_config", "audio_config")


def saved_config(raw: dict[str, Any], dtype: str, pad_token_id: int | None = None) -> dict[str, Any]:
    """`pad_token_id` is a reward model's. transformers reads it from the language model's part of the config."""
    padding = {} if pad_token_id is None else {"pad_token_id": pad_token_id}
    config = _with_dtype(raw, dtype) | padding
    if raw["model_type"] not in MULTIMODAL:
        return config | _in_older_spelling(raw)
    given = {"text_config": dict[str, Any]()} | {key: raw[key] for key in _TOWERS if isinstance(raw.get(key), dict)}
    towers = {key: _with_dtype(tower, dtype) for key, tower in given.items()}
    towers["text_config"] |= _in_older_spelling(raw) | padding
    return config | towers


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _LEFT_OUT} | {"torch_dtype": dtype}


def _in_older_spelling(raw: dict[str, Any]) -> dict[str, Any]:
    """The fields that transformers 5 renamed, under their old names. Older readers would silently use defaults."""
    config = family_config(raw, "config.json")
    fields = config.rope_in_both_spellings()
    if raw["model_type"] == "qwen3_moe" and "num_local_experts" in config.values:
        fields["num_experts"] = config.values["num_local_experts"]
    return fields

"""Checks an adapter's config, and reads its per-module ranks and alphas."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_post.common.errors import InputError

ONLY_MERGED = ("use_dora", "rank_pattern", "alpha_pattern")  # adapters with these can be merged, but not trained
# With any of these set, the adapted weight is one that we cannot compute.
_VARIANTS = (
    *("pissa", "loraga", "lora_use_mixer", "use_mora", "do_qat", "enable_lora_list", "trainable_bias"),
    *("use_qalora", "layer_replication", "alora_invocation_tokens"),
    *("lora_bias", "trainable_token_indices", "use_bdlora", "arrow_config", "kasa_config"),
)
# Peft's other values of init_lora_weights also change the base model.
_ONLY_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
MERGE_ELSEWHERE = "Merge the adapter in the library that made it, and give the merged model."


def check_config(raw: dict[str, Any], path: Path) -> None:
    refused = [key for key in _VARIANTS if raw.get(key)]
    refused += [key for key, allowed in _ONLY_VALUES.items() if raw.get(key, allowed[0]) not in allowed]
    if refused:
        raise InputError(
            f"{path}: {refused[0]} is {raw[refused[0]]!r}, and only LoRA, rsLoRA and DoRA are read. {MERGE_ELSEWHERE}"
        )
    if not isinstance(raw.get("target_parameters") or [], list):
        raise InputError(f"{path}: target_parameters must be a list of names. Restore the file.")
    for key, pattern_key, types in (("r", "rank_pattern", (int,)), ("lora_alpha", "alpha_pattern", (int, float))):
        patterns = raw.get(pattern_key) or {}
        if not isinstance(patterns, dict):
            raise InputError(f"{path}: {pattern_key} must be a table of modules, not {patterns!r}. Restore the file.")
        for text in patterns:
            try:
                re.compile(f"({text})")
            except re.error as error:
                raise InputError(f"{path}: {text!r} in {pattern_key} is not a regular expression ({error}).") from None
        values = {key: raw.get(key), **{f"{text} in {pattern_key}": value for text, value in patterns.items()}}
        for name, value in values.items():
            if type(value) not in types or not 0 < (value or 0) < math.inf:
                raise InputError(f"{path}: {name} must be a positive number, not {value!r}. Restore the file.")


def for_module(raw: dict[str, Any], key: str, names: Sequence[str], default: Any) -> Any:
    """As in peft, the first expression that matches the end of one of a module's names, from a dot on, decides."""
    patterns = raw.get(key) or {}
    matches = (own for text, own in patterns.items() for name in names if re.fullmatch(rf"(.*\.)?({text})", name))
    return next(matches, default)

"""Fields whose feature is not built yet. Delete a row when its feature works."""

from collections.abc import Iterator
from typing import Any

from paddle_post.arguments.keys import shown
from paddle_post.arguments.settings import Settings

# Each key with the values that work today.
WORKING_VALUES: dict[str, tuple[Any, ...]] = {
    "bf16": (False,),
    "fp16": (False,),
    "dpo_loss_type": ("sigmoid",),
}


def refusal(key: str, value: Any, working_value: Any) -> str:
    return f"{key}: {shown(value)} is not supported yet. Remove it, or set it to {shown(working_value)}."


def unbuilt_faults(settings: Settings) -> Iterator[tuple[str, str]]:
    values = settings.as_dict()
    for key, working in WORKING_VALUES.items():
        if key in values and values[key] not in working:
            yield key, refusal(key, values[key], working[0])

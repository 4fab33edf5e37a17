"""Translates the device, and what Accelerate, FSDP and DeepSpeed are told to shard."""

from pathlib import Path
from typing import Any

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.common.errors import InputError
from paddle_post.common.files import read_json_object

_PROFILES = {
    **dict.fromkeys(("single_gpu", "multi_gpu"), ""),
    **{f"zero{stage}": f"stage{stage}" for stage in (1, 2, 3)},
    **dict.fromkeys(("fsdp1", "fsdp2"), "stage3"),
}
# In DeepSpeed's file these must agree with the trainer's settings, and they are filled in where they are `auto`.
_COPIED = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_TUNING = ("bf16", "fp16", "steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer")


def translate_sharding(config: ForeignConfig) -> None:
    if (entry := config.take("use_cpu")) and entry.value:
        config.decide(entry, "device", "cpu")
    if (entry := config.take("accelerate_config")) and entry.value in _PROFILES:
        config.decide(entry, "sharding", _PROFILES[entry.value])
    elif entry:
        config.refuse(entry, f"Give one of {', '.join(_PROFILES)}, or set sharding to the file's ZeRO stage.")
    if (entry := config.take("fsdp")) and entry.value:
        strategy = str(entry.value)
        config.decide(entry, "sharding", "" if "no_shard" in strategy else f"stage{2 if 'grad_op' in strategy else 3}")
    if (entry := config.take("deepspeed")) and entry.value:
        try:
            _deepspeed(
                config, entry, read_json_object(Path(entry.value)) if isinstance(entry.value, str) else entry.value
            )
        except InputError as error:
            config.faults.append(f"{entry.source}: deepspeed: {error}")


def _deepspeed(config: ForeignConfig, entry: Entry, sections: dict[str, Any]) -> None:
    zero = sections.get("zero_optimization", {})
    others = [key for key in sections if key not in ("zero_optimization", *_COPIED, *_TUNING)]
    if others or not isinstance(zero, dict) or zero.get("stage", 0) not in (0, 1, 2, 3):
        what = ", ".join(others) or "a zero_optimization whose stage is not 0 to 3"
        config.refuse(entry, f"It has {what}. Remove that, or remove deepspeed and set sharding.")
        return
    config.decide(entry, "sharding", f"stage{zero['stage']}" if zero.get("stage") else "")
    offload = zero.get("offload_optimizer")
    if isinstance(offload, dict) and offload.get("device") in ("cpu", "nvme"):
        config.decide(entry, "offload_optim", True)
    config.notes.append("Of the DeepSpeed config, only the ZeRO stage and offload_optimizer are read.")

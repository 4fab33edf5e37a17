"""Translates what a step holds and how long an example may be. TRL counts replies where we count prompts."""

import math
from dataclasses import replace

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.values import is_null
from paddle_post.common.ranks import launched_ranks

_PER_DEVICE, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_MAX_LENGTH = 1024
_WITHOUT_A_LIMIT = 16384  # a pack needs a size, so a longer example stops the run and asks for a larger one


def translate_batches(config: ForeignConfig) -> None:
    processes = config.take("num_processes")
    samples = TASKS[config.task].samples_replies
    generation = [config.take(key) for key in ("generation_batch_size", "steps_per_generation") if samples]
    if config.value("global_batch_size"):
        config.idle |= {entry.key: "global_batch_size sets the step" for entry in (processes, *generation) if entry}
        return
    config.default(_PER_DEVICE, 8)
    if not samples:
        config.default("zero_padding", False)
    per_device, accumulation = config.value(_PER_DEVICE), config.value(_ACCUMULATION)
    group = config.value("num_generations") if samples else 1
    split = math.prod(max(config.value(f"{axis}_parallel_degree"), 1) for axis in ("tensor", "pipeline", "context"))
    replicas = max(launched_ranks() // split, 1)
    devices = processes.value if processes else replicas
    if processes and devices < 1:
        config.faults.append(f"{processes.source}: {processes.key} must be at least 1.")
    if min(per_device, accumulation, group, devices) < 1:  # validation reports the others
        return
    total, by = per_device * accumulation * devices, config.entries[_PER_DEVICE]
    product = f"{_PER_DEVICE} {per_device} x {_ACCUMULATION} {accumulation} x {_counted(devices, 'device')}"

    for entry, whole_step in zip(generation, (total, accumulation), strict=False):
        if entry and entry.value != whole_step:
            config.refuse(entry, f"A step trains on all that was sampled for it. Remove it, or set it to {whole_step}.")
    if total % group:
        config.faults.append(
            f"{by.source}: a step has {total} replies ({product}), which are not whole groups of num_generations "
            f"{group}. Set num_processes to the devices that the config is for, or global_batch_size to the prompts."
        )
    elif not samples and config.value("zero_padding"):
        config.notes.append(f"A step has {_counted(total, 'pack')}: {product}.")
        if processes and accumulation * devices % replicas:
            config.refuse(processes, f"Its packs do not divide among {replicas} ranks. Remove it.")
        elif processes:
            config.entries[_ACCUMULATION] = replace(processes, value=accumulation * devices // replicas)
    else:
        held = f"{_counted(total // group, 'prompt')} with {total} replies" if samples else _counted(total, "example")
        config.notes.append(f"A step has {held}: {product}.")
        if processes or per_device * accumulation % group:
            _set_step(config, by, "global_batch_size", total // group)
        elif group > 1:
            _set_step(config, by, _PER_DEVICE, per_device * accumulation // group)


def _set_step(config: ForeignConfig, by: Entry, key: str, prompts: int) -> None:
    for replaced in (_PER_DEVICE, _ACCUMULATION, "zero_padding"):
        config.entries.pop(replaced, None)
    config.entries[key] = replace(by, value=prompts)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def translate_lengths(config: ForeignConfig) -> None:
    if TASKS[config.task].samples_replies:
        _prompt_length(config)
    else:
        _conversation_length(config)


def _prompt_length(config: ForeignConfig) -> None:
    is_limited = "max_prompt_len" in config.entries or "max_seq_len" in config.entries
    config.default("long_samples", "truncate" if is_limited else "error")
    if "max_seq_len" in config.entries:
        return
    config.default("max_prompt_len", _WITHOUT_A_LIMIT)
    needed = config.value("max_prompt_len") + config.value("max_completion_length")
    if needed > KEYS[config.task]["max_seq_len"].default:
        config.default("max_seq_len", needed)


def _conversation_length(config: ForeignConfig) -> None:
    """Their limit is on a prompt with one reply. A reward model drops what is longer, and the others cut its end."""
    given, ours = config.entries.get("max_length"), config.entries.get("max_seq_len")
    replies = 2 if TASKS[config.task].examples == "ranked" else 1
    if given and is_null(given.value):
        del config.entries["max_length"]
        config.default("max_seq_len", _WITHOUT_A_LIMIT)
        config.default("long_samples", "error")
        return
    if config.task != "rm":
        config.default("long_samples", "truncate")
    if ours and (not given or ours.layer > given.layer):
        config.drop("max_length", "max_seq_len sets the limit")
    elif entry := config.take("max_length", _MAX_LENGTH):
        config.decide(entry, "max_conversation_len", entry.value)
        limit = max(config.value("max_conversation_len") or 1, 1)
        config.entries.setdefault("max_seq_len", replace(entry, value=replies * limit))
        if config.value("long_samples") == "truncate":
            prompt = config.entries.setdefault("max_prompt_len", replace(entry, value=limit))
            if config.value("max_prompt_len") > limit:
                config.entries["max_prompt_len"] = replace(prompt, value=limit)

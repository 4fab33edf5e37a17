"""Translates a config of TRL to our keys, with a rule for each difference in meaning or default."""

from dataclasses import replace

from paddle_post.arguments.command_line import COMMAND_LINE
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddlenlp_keys import is_off, refusal
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.trl.batches import translate_batches, translate_lengths
from paddle_post.arguments.trl.datasets import translate_datasets
from paddle_post.arguments.trl.keys import NO_EFFECT, OFF_VALUES, REPLACEMENTS, TRL_KEYS
from paddle_post.arguments.trl.model import translate_model
from paddle_post.arguments.trl.objectives import translate_objective
from paddle_post.arguments.trl.sharding import translate_sharding
from paddle_post.arguments.values import CONVERTERS, is_null, shown

_ADAMW = ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_QUANTIZED_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


def translate_trl(config: ForeignConfig) -> None:
    """Rewrites `config.entries` so that it has only keys that any config may have."""
    _hints_and_missing_features(config)
    translate_model(config)
    translate_sharding(config)
    translate_batches(config)
    translate_lengths(config)
    _order(config)
    _optimizer(config)
    _schedule(config)
    _evaluation(config)
    translate_datasets(config)
    translate_objective(config)
    _environment(config)
    for key, value in config.program.defaults.items():
        config.default(key, value)
    for key in [key for key in config.entries if key in TRL_KEYS and key not in KEYS[config.task]]:
        entry = config.entries.pop(key)
        config.faults.append(f"{entry.source}: {entry.key} belongs to another of TRL's trainers. Remove it.")


def _hints_and_missing_features(config: ForeignConfig) -> None:
    for key in list(config.entries):
        if key in NO_EFFECT:
            config.drop(key, NO_EFFECT[key])
        elif key in OFF_VALUES:
            entry = config.entries.pop(key)
            if entry.value != {} and not is_off(key, entry.value, OFF_VALUES):
                config.faults.append(f"{entry.source}: {refusal(key, entry.value, OFF_VALUES, REPLACEMENTS)}")


def _order(config: ForeignConfig) -> None:
    strategy, shuffles = config.take("train_sampling_strategy"), config.take("shuffle_dataset")
    if shuffles and (shuffles.value or TASKS[config.task].samples_replies):
        config.decide(shuffles, "shuffle", shuffles.value)
    elif strategy and TASKS[config.task].samples_replies:
        config.idle[strategy.key] = "shuffle_dataset decides the order of the prompts"
    elif strategy:
        config.decide(strategy, "shuffle", strategy.value == "random")
    elif config.task == "kto":
        config.default("shuffle", False)


def _optimizer(config: ForeignConfig) -> None:
    if (entry := config.entries.pop("optim", None)) and entry.value in _QUANTIZED_ADAMW:
        config.entries["optim"] = replace(entry, value="adamw_8bit")
    elif entry and entry.value not in _ADAMW:
        config.refuse(entry, "The optimizer is always AdamW. Remove it.")
    if (entry := config.entries.get("max_grad_norm")) and is_null(entry.value):
        config.entries["max_grad_norm"] = replace(entry, value=0)


def _schedule(config: ForeignConfig) -> None:
    if config.task == "rm":
        config.default("learning_rate", 1e-4)
    if config.value("max_steps") < 0:
        config.default("num_train_epochs", 3)
    if (warmup := config.entries.get("warmup_steps")) and 0 < (_number(warmup.value) or 0) < 1:
        config.decide(config.entries.pop("warmup_steps"), "warmup_ratio", warmup.value)

    kind, entry = config.entries.get("lr_scheduler_type"), config.take("lr_scheduler_kwargs")
    options = {name: _number(value) for name, value in ((entry and entry.value) or {}).items() if value is not None}
    if options.get("num_cycles") == 0.5:
        del options["num_cycles"]
    if kind and kind.value == "cosine_with_min_lr":
        config.entries["lr_scheduler_type"] = replace(kind, value="cosine")
        floors = [name for name in ("min_lr", "min_lr_rate") if options.get(name) is not None]
        if entry and len(floors) == 1:
            scale = config.value("learning_rate") if floors == ["min_lr_rate"] else 1
            config.decide(entry, "min_lr", scale * (options.pop(floors[0]) or 0))
        elif "min_lr" not in config.entries:
            options.clear()
            config.faults.append(f"{kind.source}: {kind.value} needs min_lr or min_lr_rate in lr_scheduler_kwargs.")
    elif entry and kind and kind.layer > entry.layer:
        options.clear()
        config.idle[entry.key] = f"lr_scheduler_type is {shown(kind.value)}"
    if entry and options:
        config.refuse(entry, "Only cosine_with_min_lr takes arguments, which are min_lr or min_lr_rate.")


def _number(value: object) -> float | None:
    try:
        return float(CONVERTERS[float](value))
    except (ValueError, OverflowError):
        return None


def _evaluation(config: ForeignConfig) -> None:
    if (entry := config.entries.get("do_train")) and entry.source != COMMAND_LINE and not config.value("do_train"):
        config.drop("do_train", "TRL's scripts train whatever it says; the flag `--do_train false` only evaluates")
    if config.value("do_eval"):
        config.default("evaluation_strategy", "no")


def _environment(config: ForeignConfig) -> None:
    if entry := config.take("env"):
        variables = {name: str(value) for name, value in (entry.value or {}).items()}
        if any("=" in name or "\0" in name + value for name, value in variables.items()):
            config.faults.append(f"{entry.source}: env must hold the names and values of environment variables.")
        config.environment |= variables
    for key in ("wandb_project", "wandb_entity", "wandb_run_group"):
        if entry := config.take(key):
            config.environment[key.upper()] = entry.value
    if config.environment:
        config.notes.append(f"The config sets the environment variables {', '.join(config.environment)}.")

"""Types, ranges and contradictions: all that can be checked without opening a file."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from paddle_post.arguments.distillation_checks import DISTILLATION_RANGES, distillation_contradictions
from paddle_post.arguments.groups import RSLORA_PLUS, TRACKERS, DataArgument, ModelArgument
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.objective_checks import OBJECTIVE_RANGES, objective_contradictions
from paddle_post.arguments.online_checks import ONLINE_RANGES, online_contradictions
from paddle_post.arguments.settings import Settings
from paddle_post.arguments.sources import check_sources
from paddle_post.arguments.tasks import TASKS
from paddle_post.arguments.tool_checks import TOOL_RANGES, tool_contradictions
from paddle_post.arguments.values import SOURCES, shown
from paddle_post.common.errors import InputError

# What each key must be when it is not null.
_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "at least 1",
        lambda value: value >= 1,
        """max_seq_len max_prompt_len buffer_size global_batch_size per_device_train_batch_size
        gradient_accumulation_steps save_total_limit virtual_pp_degree max_conversation_len
        keep_checkpoint_steps lora_rank scale_loss early_stopping_patience num_samples_each_epoch
        eval_reply_length""",
    ),
    (
        "a whole number of at least 1, or a share above 0 and below 1",
        lambda value: value > 0 and (value < 1 or value % 1 == 0),
        "eval_steps logging_steps save_steps max_rows",
    ),
    (
        "a share of at least 0 and below 1, or a whole number of at least 2",
        lambda value: 0 <= value < 1 or (value >= 2 and value % 1 == 0),
        "dev_fraction",
    ),
    (
        "at least 0",
        lambda value: value >= 0,
        """learning_rate min_lr warmup_steps weight_decay max_grad_norm early_stopping_threshold router_aux_loss_coef
        eval_replies whole_gradient_layers""",
    ),
    ("above 0", lambda value: value > 0, "adam_epsilon save_minutes weight lora_alpha lora_plus_scale"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "layerwise_lr_decay_bound"),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "warmup_ratio"),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "adam_beta1 adam_beta2 lora_dropout"),
    ("from 0 to 4294967295", lambda value: 0 <= value < 2**32, "seed"),
    (
        "at least 1, or -1 to leave it unset",
        lambda value: value >= 1 or value == -1,
        """max_steps tensor_parallel_degree pipeline_parallel_degree sharding_parallel_degree context_parallel_degree
        expert_parallel_degree""",
    ),
    ("stage1, stage2, stage3 or empty", lambda value: value in ("", "stage1", "stage2", "stage3"), "sharding"),
    (
        f"all, none, or any of {', '.join(TRACKERS)}",
        lambda value: value in (["all"], ["none"]) or set(value) <= set(TRACKERS),
        "report_to",
    ),
    ("text in UTF-8", lambda value: bool(value.strip()) and not re.search("[\ud800-\udfff]", value), "system_prompt"),
    ("a path", lambda value: bool(value.strip()), "output_dir"),
    (
        "a table whose values are system, user, assistant or tool",
        lambda value: set(value.values()) <= {"system", "user", "assistant", "tool"},
        "role_names",
    ),
    (
        "a table whose values are first, second or tie",
        lambda value: set(value.values()) <= {"first", "second", "tie"},
        "winner_names",
    ),
    (
        "a table of variables other than messages and add_generation_prompt",
        lambda value: not {"messages", "add_generation_prompt"} & value.keys(),
        "chat_template_kwargs",
    ),
    (
        "a path whose ~ names a home folder",
        lambda value: not os.path.expanduser(str(value)).startswith("~"),
        """model_name_or_path tokenizer_name_or_path train_dataset_path dev_dataset_path cache_dir output_dir
        resume_from_checkpoint dataset_name_or_path chat_template path lora_path ref_model_name_or_path logging_dir
        teacher_model_name_or_path""",
    ),
    *OBJECTIVE_RANGES,
    *ONLINE_RANGES,
    *DISTILLATION_RANGES,
    *TOOL_RANGES,
]

_MINUS_ONE_MEANS_ONE = tuple(f"{axis}_parallel_degree" for axis in ("tensor", "pipeline", "context", "expert"))


def validate(settings: Settings) -> Settings:
    """A copy with every value in its field's type, or one `InputError` that lists every fault."""
    checked, faults = check(settings, sources={})
    raise_faults(faults)
    return checked


def check(settings: Settings, sources: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The converted settings, and an error message for each fault that starts with its key's place in `sources`."""
    groups = TASKS[settings.task].groups
    for group, group_class in groups.items():
        given = getattr(settings, group)
        if not isinstance(given, group_class):
            raise InputError(
                f"The {group} arguments must be a {group_class.__name__}, not a {type(given).__name__}. "
                f"The order is {', '.join(groups)}."
            )
    checked, faults = _convert(settings)
    # An invalid value has been replaced by its default, which could show a contradiction that the user never wrote.
    faulty = {name for name, _ in faults}
    faults += [(names[0], fault) for names, fault in _contradictions(checked) if faulty.isdisjoint(names)]
    return checked, [f"{sources[key]}: {fault}" if key in sources else fault for key, fault in faults]


def raise_faults(faults: Sequence[str]) -> None:
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        raise InputError("\n  ".join([f"{len(faults)} problems in the settings:", *faults]))


def _convert(settings: Settings) -> tuple[Settings, list[tuple[str, str]]]:
    task = settings.task
    values: dict[str, dict[str, Any]] = {group: {} for group in TASKS[task].groups}
    faults = []
    for name, key in KEYS[task].items():
        try:
            value = key.convert(getattr(getattr(settings, key.group), name))
            _check_range(name, value)
            if SOURCES in key.kinds and value:
                value = check_sources(name, value, task, _check_range)
        except ValueError as error:
            faults.append((name, f"{name} {error}"))
            value = key.default
        values[key.group][name] = 1 if name in _MINUS_ONE_MEANS_ONE and value == -1 else value
    return Settings(**{group: replace(getattr(settings, group), **values[group]) for group in values}), faults


def _check_range(name: str, value: Any) -> None:
    for expected, holds, names in _RANGES:
        if value is not None and name in names.split() and not holds(value):
            raise ValueError(f"must be {expected}, not {shown(value)}.")


def _contradictions(settings: Settings) -> Iterator[tuple[list[str], str]]:
    """Yields each contradiction with the keys that it depends on, the likeliest cause first."""
    model, data, training = settings.model, settings.data, settings.training
    if not model.model_name_or_path.strip():
        yield (
            ["model_name_or_path"],
            "model_name_or_path is required. Set it to a model folder or hub name, in a config file or as a flag.",
        )
    yield from _lora_contradictions(model)
    yield from _data_contradictions(data, settings.evaluates)
    yield from objective_contradictions(settings)
    yield from online_contradictions(settings)
    yield from distillation_contradictions(settings)
    yield from tool_contradictions(settings)
    if training.max_steps < 0 and training.num_train_epochs <= 0:
        yield ["num_train_epochs", "max_steps"], "num_train_epochs must be above 0, unless max_steps is set."
    # People often lower only max_seq_len, so the default max_prompt_len never counts as a contradiction.
    prompt_len_is_set = data.max_prompt_len not in (DataArgument.max_prompt_len, data.max_conversation_len)
    if data.long_samples == "truncate" and prompt_len_is_set and data.max_prompt_len >= data.max_seq_len:
        yield (
            ["max_prompt_len", "max_seq_len"],
            f"max_prompt_len ({data.max_prompt_len}) leaves no room for replies in max_seq_len ({data.max_seq_len}). "
            "Lower the first or raise the second.",
        )
    if training.lr_scheduler_type in ("linear", "cosine") and training.min_lr > training.learning_rate:
        yield (
            ["min_lr", "learning_rate", "lr_scheduler_type"],
            f"min_lr ({training.min_lr}) is above learning_rate ({training.learning_rate}). Lower min_lr.",
        )
    if training.bf16 and training.fp16:
        yield ["fp16", "bf16"], "bf16 and fp16 are both true. Choose one."
    if not training.do_train and not settings.evaluates:
        yield (
            ["do_train", "do_eval", "eval_on_start", "evaluation_strategy"],
            "do_train is false and evaluation is off, which leaves nothing to do. Set do_eval or do_train.",
        )
    if not training.do_train and (data.benchmark or data.autotuner_benchmark):
        yield ["do_train"], "do_train is false, but benchmark and autotuner_benchmark time training. Set do_train."
    if training.early_stopping_patience and training.do_train and settings.evaluation_strategy == "no":
        yield (
            ["early_stopping_patience", "evaluation_strategy", "eval_steps", "do_eval"],
            "early_stopping_patience counts evaluations, and there are none during training. Set evaluation_strategy.",
        )
    if training.ignore_load_lr_and_optim and not isinstance(training.resume_from_checkpoint, str):
        yield (
            ["ignore_load_lr_and_optim", "resume_from_checkpoint"],
            "ignore_load_lr_and_optim needs a checkpoint to take weights from. Set resume_from_checkpoint to its path.",
        )


def _lora_contradictions(model: ModelArgument) -> Iterator[tuple[list[str], str]]:
    if model.lora_path and not model.lora:
        yield ["lora_path", "lora"], "lora_path is set, but lora is false. Set lora, or merge the adapter first."
    if model.weight_quantize_algo not in (None, "unquantized") and not model.lora:
        yield (
            ["weight_quantize_algo", "lora"],
            "Quantized weights cannot train. Set lora, or remove weight_quantize_algo.",
        )
    for name in ("lora_alpha", "lora_plus_scale"):
        if model.lora and model.rslora_plus and getattr(model, name) not in (getattr(ModelArgument, name), RSLORA_PLUS):
            yield [name, "rslora_plus"], f"rslora_plus fixes {name} at 4. To choose it, use rslora instead."


def _data_contradictions(data: DataArgument, evaluates: bool) -> Iterator[tuple[list[str], str]]:
    def given(*names: str) -> list[str]:
        return [name for name in names if getattr(data, name) not in (getattr(DataArgument, name), "")]

    train = given("train_dataset_path", "train_datasets", "dataset_name_or_path")
    if len(train) > 1:
        yield train, f"{train[0]} and {train[1]} both name the training data. Keep one, or set the other to ''."
    if not train and not data.train_dataset_path.strip():
        yield ["train_dataset_path", "train_datasets"], "train_dataset_path is empty. Give the training data."
    if data.mix_strategy == "concat" and any("weight" in source for source in data.train_datasets or ()):
        yield ["mix_strategy", "train_datasets"], "mix_strategy concat takes every example once. Remove the weights."
    dev = given("dev_dataset_path", "dev_datasets", "dev_fraction")
    if len(dev) > 1 and "dev_dataset_path" in dev:
        yield dev, f"dev_dataset_path and {dev[1]} both name the dev set. List every dev set under dev_datasets."
    if evaluates and not (dev or data.dataset_name_or_path or data.dev_dataset_path.strip()):
        yield ["dev_dataset_path"], "dev_dataset_path is empty, but evaluation is on. Give the held-out file."
    for source in [vars(data), *(data.train_datasets or ()), *(data.dev_datasets or ())]:
        options = vars(data) | source
        named = {role.strip().lower() for role in options["role_names"] or ()}
        if both := [role for role in options["ignored_roles"] or () if role.strip().lower() in named]:
            yield ["ignored_roles", "role_names"], f"ignored_roles and role_names both have {both[0]!r}. Keep one."
            return
        if options.get("train_on_inputs") and options.get("last_turn_only"):
            yield (
                ["train_on_inputs", "last_turn_only"],
                "train_on_inputs scores every turn, and last_turn_only just one. Choose one.",
            )
            return

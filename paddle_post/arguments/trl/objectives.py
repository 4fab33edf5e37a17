"""Translates the keys and defaults that define each of TRL's losses, and the names and settings of rewards."""

from dataclasses import replace

from paddle_post.arguments.command_line import COMMAND_LINE
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.loss_types import loss_names
from paddle_post.arguments.objective_options import DPOOptions
from paddle_post.arguments.trl.keys import REWARD_ARGUMENTS

_SMOOTHED = {"robust", "exo_pair", "aot", "aot_unpaired"}  # the losses in which TRL reads label_smoothing
_RUN_CODE = ("code", "binary_code", "ioi_code", "cf_code")


def translate_objective(config: ForeignConfig) -> None:
    if config.task in ("dpo", "kto", "grpo"):
        _reference(config)
    if config.task == "sft":
        _scored_tokens(config)
    elif config.task == "dpo":
        _smoothing(config)
    elif config.task == "rm":
        config.default("score_l2_reg", 0)
    elif config.task == "grpo":
        _reward_names(config)
        _reward_arguments(config)


def _scored_tokens(config: ForeignConfig) -> None:
    """TRL scores all of a row of messages, and only the completion of a row that has a prompt."""
    assistant, completion = config.take("assistant_only_loss"), config.take("completion_only_loss")
    if assistant and assistant.value:
        config.decide(assistant, "train_on_inputs", False)
    elif completion and not completion.value:
        config.decide(completion, "train_on_inputs", True)
    elif not config.value("last_turn_only"):
        config.default("train_on_inputs", "messages")
    if (entry := config.entries.get("system_prompt")) and entry.source != COMMAND_LINE:
        config.drop("system_prompt", "open-r1's SFT only benchmarks with it; the flag --system_prompt trains with it")


def _smoothing(config: ForeignConfig) -> None:
    entry = config.entries.get("dpo_label_smoothing")
    if not entry or entry.key != "label_smoothing" or not config.value("dpo_label_smoothing"):
        return
    names = set(loss_names(DPOOptions(dpo_loss_type=config.value("dpo_loss_type"))))
    if "sigmoid" in names and names & _SMOOTHED:
        config.refuse(entry, "TRL smooths only some losses of this mix. Write dpo_label_smoothing to smooth them all.")
    elif "sigmoid" in names:
        config.drop("dpo_label_smoothing", "TRL's sigmoid loss ignores it; write dpo_label_smoothing to apply it")


def _reference(config: ForeignConfig) -> None:
    syncs = config.take("sync_ref_model")
    if not syncs or not syncs.value:
        for key in ("ref_model_mixup_alpha", "ref_model_sync_steps"):
            config.drop(key, "sync_ref_model is false")
        return
    alpha, steps = config.take("ref_model_mixup_alpha", 0.6), config.take("ref_model_sync_steps", 512)
    if config.task == "grpo":
        config.refuse(syncs, "The reference of sampled replies never changes. Remove it.")
    elif alpha and alpha.value != 1:
        config.refuse(syncs, "The policy is copied whole into the reference. Set ref_model_mixup_alpha to 1.")
    elif steps:
        config.decide(syncs, "ref_model_update_steps", steps.value)


def _reward_names(config: ForeignConfig) -> None:
    model, entry = config.take("reward_model_name_or_path"), config.entries.get("reward_funcs")
    names = config.value("reward_funcs") or []
    if entry and (missing := [name for name in names if name in _RUN_CODE]):
        config.refuse(replace(entry, value=missing), "Give a function that runs the code, as file.py:function.")
    if entry and entry.source != COMMAND_LINE and not config.value("reward_length"):
        names = ["len_reward" if name == "length" else name for name in names]  # open-r1's `length` is not ours
    if (by := entry or model) and (names or model):
        config.entries["reward_funcs"] = replace(by, value=[model.value, *names] if model else names)
    elif "field_human" in config.entries and config.entries["field_human"].key == "dataset_prompt_column":
        config.default("reward_funcs", ["accuracy", "format", "tag_count"])  # only open-r1 has that key


def _reward_arguments(config: ForeignConfig) -> None:
    for key, (reward, name) in REWARD_ARGUMENTS.items():
        if reward not in (config.value("reward_funcs") or ()):
            config.drop(key, f"reward_funcs lacks {reward}")
        elif entry := config.take(key):
            given = config.value("reward_kwargs") or {}
            if isinstance(others := given.get(reward, {}), dict):
                config.entries["reward_kwargs"] = replace(entry, value=given | {reward: {name: entry.value} | others})

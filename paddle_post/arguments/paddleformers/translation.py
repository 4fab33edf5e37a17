"""Translates a PaddleFormers or ERNIEKit config to our keys, with a rule for each difference in meaning or default."""

import math
from dataclasses import replace
from pathlib import Path

from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.paddleformers.config import ERNIEKIT, PADDLEFORMERS
from paddle_post.arguments.paddleformers.datasets import translate_datasets
from paddle_post.arguments.paddleformers.keys import BALANCING_DEFAULTS, DPO_KEYS, NO_EFFECT, OFF_VALUES, REPLACEMENTS
from paddle_post.arguments.paddlenlp_keys import is_off, refusal
from paddle_post.arguments.values import is_null
from paddle_post.common.paddlenlp_hub import ERNIE_FOR_PADDLE

_SPELLINGS = {"random_shuffle": "shuffle", "use_attn_mask_startend_row_indices": "use_attn_mask_start_row_indices"}
_PRECISIONS = ("bf16", "fp16", "float32")
_QUANTIZED = {"nf4": "nf4", "wint8": "weight_only_int8"}
_RSLORA_ALPHA = 4
_LOGGING_STEPS = 500
_TEMPLATES = {"qwen3_nothink": "chatml", "llama3": "llama3", "empty": "plain"}
# Their names for rewritten versions of a model family's template.
_FAMILY_TEMPLATES = "qwen qwen3 ernie ernie_nothink glm4_moe glm_moe_dsa deepseek3 deepseek_v32 kimi_k2 gpt gemma phi4"


def translate(config: ForeignConfig) -> None:
    """Rewrites `config.entries` so that it has only keys that any config may have."""
    _hints_and_missing_features(config)
    _other_spellings(config)
    _model_release(config)
    _tuning(config)
    _lora_alpha(config)
    _context_ranks(config)
    _expert_ranks(config)
    _precision(config)
    _lora_targets(config)
    _batch_size(config)
    _attention(config)
    _recompute(config)
    _template(config)
    _intervals(config)
    _minimum_rate(config)
    translate_datasets(config)
    for key, value in config.program.defaults.items():
        config.default(key, value)
    _attention_dropout(config)
    if config.task == "dpo":
        _preference_loss(config)


def _hints_and_missing_features(config: ForeignConfig) -> None:
    for key in list(config.entries):
        if key in NO_EFFECT:
            config.drop(key, NO_EFFECT[key])
        elif config.task == "sft" and key in DPO_KEYS.split():
            config.drop(key, "the stage is SFT")
        elif key in OFF_VALUES:
            entry = config.entries.pop(key)
            if not is_off(key, entry.value, OFF_VALUES):
                config.faults.append(f"{entry.source}: {refusal(key, entry.value, OFF_VALUES, REPLACEMENTS)}")
            elif key in BALANCING_DEFAULTS and not is_off(key, entry.value, {key: (0.0,)}):
                config.idle[key] = "only router_aux_loss_coef adds a loss that balances experts"


def _other_spellings(config: ForeignConfig) -> None:
    for theirs, ours in _SPELLINGS.items():
        if entry := config.take(theirs):
            config.decide(entry, ours, entry.value)
    if (entry := config.entries.get("optim")) and entry.value == "adamw_custom":  # the same arithmetic as adamw
        del config.entries["optim"]
    config.drop("dpo_benchmark" if config.task == "sft" else "sft_benchmark", f"the stage is {config.task.upper()}")
    for theirs, ours in (("tensorwise_offload_optimizer", "offload_optim"), (f"{config.task}_benchmark", "benchmark")):
        if (entry := config.take(theirs)) and entry.value:
            config.decide(entry, ours, True)
    if entry := config.take("save_checkpoint_format"):
        config.decide(entry, "unified_checkpoint", entry.value != "sharding_io")


def _model_release(config: ForeignConfig) -> None:
    """Baidu publishes each ERNIE 4.5 twice, and we read the release that has Hugging Face's layout."""
    name = config.value("model_name_or_path")
    if ERNIE_FOR_PADDLE.fullmatch(str(name)) and not Path(name).exists():
        twin = name.removesuffix("Paddle") + "PT"
        config.entries["model_name_or_path"] = replace(config.entries["model_name_or_path"], value=twin)
        config.warnings.append(f"{twin} is used for {name}: it is that model in the layout that is read here.")


def _context_ranks(config: ForeignConfig) -> None:
    """Their context ranks are a subset of the sharding ranks, whereas ours multiply them."""
    if not (entry := config.take("context_parallel_size")):
        return
    config.decide(entry, "context_parallel_degree", entry.value)
    context, sharding = config.value("context_parallel_degree"), config.value("sharding_parallel_degree")
    if context > 1 and sharding > 1 and sharding % context:
        config.faults.append(f"{entry.source}: {entry.key} must divide the sharding ranks, which are {sharding}.")
    elif context > 1 and sharding > 1:
        given = config.entries["sharding_parallel_degree"]
        config.entries["sharding_parallel_degree"] = replace(given, value=sharding // context)


def _expert_ranks(config: ForeignConfig) -> None:
    """Their expert ranks include the tensor and context ranks.

    Here those split each expert, so they are divided out.
    """
    entry = config.take("expert_model_parallel_size")
    if entry and entry.value > 1:
        config.entries.pop("use_expert_parallel", None)
        within = max(config.value("tensor_parallel_degree"), 1) * max(config.value("context_parallel_degree"), 1)
        config.decide(entry, "expert_parallel_degree", entry.value // math.gcd(entry.value, within))
    elif entry:
        config.decide(entry, "expert_parallel_degree", entry.value)
    config.drop("use_expert_parallel", "expert_model_parallel_size alone says among how many ranks experts are divided")


def _tuning(config: ForeignConfig) -> None:
    if config.entries.keys() & {"stage", "fine_tuning"}:
        if entry := config.take("fine_tuning", "lora"):
            config.decide(entry, "lora", entry.value == "lora")
    elif "lora" not in config.entries:
        config.warnings.append(
            "With neither stage nor fine_tuning, all weights are trained, as by the scripts that came before "
            f"{config.program.name}'s train command. That command would train LoRA: set fine_tuning to choose."
        )


def _lora_alpha(config: ForeignConfig) -> None:
    if config.value("lora_alpha") == -1:
        del config.entries["lora_alpha"]
    if not config.value("lora") or config.value("lora_path") or config.value("rslora_plus"):
        return
    usual = _RSLORA_ALPHA if config.value("rslora") else 2 * config.value("lora_rank")
    if config.value("rslora"):
        config.default("lora_alpha", usual)
    if config.program is PADDLEFORMERS and config.value("lora_alpha") not in (None, usual):
        config.warnings.append(f"lora_alpha is used here, though PaddleFormers 1.2 ignores it and uses {usual}.")


def _lora_targets(config: ForeignConfig) -> None:
    """Their LoRA adapts the experts too."""
    if config.value("lora") and not config.value("lora_path"):
        config.default("lora_target_modules", ["all-linear"])


def _precision(config: ForeignConfig) -> None:
    entry = config.take("compute_type", "bf16")
    if entry is None:
        return
    kind = entry.value.lower()
    if kind not in (*_PRECISIONS, *_QUANTIZED):
        config.refuse(entry, f"Use one of {', '.join((*_PRECISIONS, *_QUANTIZED))}.")
        return
    if kind in _QUANTIZED:
        config.decide(entry, "weight_quantize_algo", _QUANTIZED[kind])
        kind = "bf16"
    later = [key for key in ("bf16", "fp16") if config.value(key) and config.entries[key].layer > entry.layer]
    for key in ("bf16", "fp16"):
        config.decide(entry, key, key == (later[0] if later else kind))


def _batch_size(config: ForeignConfig) -> None:
    counts = ("batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
    layers = [config.entries[key].layer for key in counts if key in config.entries]
    total = config.entries.get("global_batch_size")
    if total and (config.value("global_batch_size") == -1 or max(layers, default=-1) >= total.layer):
        config.drop("global_batch_size", f"{config.program.name} works it out from the batch size and the ranks")
    if entry := config.take("batch_size"):
        config.decide(entry, "per_device_train_batch_size", entry.value)


def _attention(config: ForeignConfig) -> None:
    for key in ("attn_impl", "_attn_implementation"):
        if entry := config.take(key):
            config.decide(entry, "use_flash_attention", entry.value != "eager")


def _attention_dropout(config: ForeignConfig) -> None:
    entry = config.take("attention_probs_dropout_prob")
    if entry and entry.value and config.program is ERNIEKIT and not config.value("use_flash_attention"):
        config.refuse(entry, "Remove it, or set it to 0.")
    elif entry and entry.value:
        config.idle[entry.key] = f"attention has no dropout here, as it has none in {config.program.name}'s kernels"


def _recompute(config: ForeignConfig) -> None:
    """In PaddleFormers 1, giving a granularity turns recomputation on. Earlier, and in ERNIEKit, `recompute` does."""
    entry = config.entries.get("recompute_granularity")
    if entry and is_null(entry.value):
        del config.entries["recompute_granularity"]
    elif entry and config.program is PADDLEFORMERS:
        config.entries.setdefault("recompute", replace(entry, value=True))


def _template(config: ForeignConfig) -> None:
    backend, entry = config.take("template_backend"), config.take("template")
    if entry is None:
        return
    if config.value("chat_template"):
        config.idle["template"] = "chat_template names the template"
    elif backend and backend.value == "jinja":
        config.idle["template"] = "template_backend jinja takes the model's template"
    elif entry.value in _TEMPLATES:
        config.entries["chat_template"] = replace(entry, value=_TEMPLATES[entry.value])
    elif entry.value in _FAMILY_TEMPLATES.split():
        config.warnings.append(
            f"template {entry.value} is taken to be the model's template. For a model of another family, give "
            "chat_template a Jinja file."
        )
    else:
        config.refuse(entry, "Remove it to use the model's template, or give chat_template a Jinja file.")


def _intervals(config: ForeignConfig) -> None:
    strategy = config.value("evaluation_strategy")
    if config.value("do_eval") or strategy in ("steps", "epoch"):
        config.default("do_train", False)  # with neither, there would be no job at all
        if strategy != "epoch" and config.value("do_train"):
            logs = config.value("logging_steps") if "logging_steps" in config.entries else _LOGGING_STEPS
            config.default("eval_steps", logs)
    steps, epochs = config.value("max_steps"), config.value("num_train_epochs")
    # With max_steps, their epoch is a share of the steps, whatever the data's size.
    for key, interval in (("evaluation_strategy", "eval_steps"), ("save_strategy", "save_steps")):
        if steps > 0 and epochs > 0 and config.value(key) == "epoch":
            entry = config.entries[key]
            config.decide(entry, interval, max(int(steps / max(epochs, 1)), 1))
            config.entries[key] = replace(entry, value="steps")


def _minimum_rate(config: ForeignConfig) -> None:
    if config.value("min_lr") and config.value("lr_scheduler_type") == "linear":
        config.drop("min_lr", f"{config.program.name}'s linear schedule ends at 0")


def _preference_loss(config: ForeignConfig) -> None:
    loss = str(config.value("dpo_loss_type")).lower()
    if loss == "orpo" and config.value("sft_loss_ratio") not in (0, 1):
        config.drop("sft_loss_ratio", "orpo fixes it at 1; loss_type or leaves it free")
    if loss == "or" and not config.value("sft_loss_ratio"):
        config.refuse(config.entries["dpo_loss_type"], "Ours has a likelihood term: set sft_loss_ratio, or use orpo.")
    if loss == "dpop" and config.program is ERNIEKIT:
        config.refuse(config.entries["dpo_loss_type"], "ERNIEKit adds its penalty outside the sigmoid, and we inside.")
    if config.value("lora") and config.value("ref_model_update_steps") > 0:
        config.drop("ref_model_update_steps", f"{config.program.name} never updates the reference of a LoRA run")
    if config.program is ERNIEKIT:
        config.warnings.append("A reply's end token is scored here, though ERNIEKit's DPO leaves it out by default.")

"""Translates the keys of TRL's `ModelConfig`: the precision, LoRA and quantization, and the chat template."""

from dataclasses import replace

from paddle_post.arguments.config_files import Entry
from paddle_post.arguments.foreign_config import ForeignConfig
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.trl.keys import NO_EFFECT, OLDER_NAMES

_WITHOUT_DROPOUT = ("dpo", "kto", "rm")  # their trainers turn all dropout off by default, the adapter's too
_HALF_TYPES = {"bfloat16": "bf16", "float16": "fp16"}


def translate_model(config: ForeignConfig) -> None:
    _loading_arguments(config)
    _teacher(config)
    _lora(config)
    _quantization(config)
    _precision(config)
    _template(config)


def _arguments_of(config: ForeignConfig, key: str, names: tuple[str, ...]) -> dict[str, Entry]:
    """Returns the arguments of `from_pretrained` that are in `names`, and accounts for the others."""
    entry, found = config.take(key), {}
    if entry is None:
        return {}
    for spelling, value in (entry.value or {}).items():
        name, argument = OLDER_NAMES.get(spelling, spelling), replace(entry, key=f"{key}.{spelling}", value=value)
        if name in names:
            found[name] = argument
        elif name in NO_EFFECT or name == "device_map":
            config.idle[argument.key] = NO_EFFECT.get(name, "the launcher gives each rank its device")
        elif value is not None:
            config.refuse(argument, "Remove it.")
    return found


def _loading_arguments(config: ForeignConfig) -> None:
    for name, entry in _arguments_of(config, "model_init_kwargs", ("dtype", "revision")).items():
        key = "model_revision" if name == "revision" else name
        if key not in config.entries or config.entries[key].layer <= entry.layer:
            config.entries[key] = entry
    # Recipes spell out this default, which must not stand in the way of a local model.
    if config.value("model_revision") == "main":
        del config.entries["model_revision"]


def _teacher(config: ForeignConfig) -> None:
    key = "teacher_model_name_or_path"
    if key not in KEYS[config.task]:
        return
    arguments = _arguments_of(config, "teacher_model_init_kwargs", ("dtype", "revision"))
    if "dtype" in arguments:
        config.idle[arguments["dtype"].key] = "the teacher computes in the student's precision"
    given = config.take("teacher_model_revision")
    if (revision := arguments.get("revision", given)) and revision.value not in (None, "main") and config.value(key):
        config.entries[key] = replace(config.entries[key], value=f"{config.value(key)}@{revision.value}")


def _lora(config: ForeignConfig) -> None:
    disables, parameters = config.take("disable_dropout"), config.take("lora_target_parameters")
    if not config.value("lora"):
        config.idle |= {entry.key: "LoRA is off, and nothing else has dropout" for entry in [disables] if entry}
        config.idle |= {entry.key: "LoRA is off" for entry in [parameters] if entry}
        return
    if parameters and parameters.value:
        targets = [*(config.value("lora_target_modules") or ()), *parameters.value]
        config.entries["lora_target_modules"] = replace(parameters, value=targets)
    if not config.value("lora_path"):
        config.default("lora_rank", 16)
        config.default("lora_alpha", 32)
        config.default("lora_target_modules", ["q_proj", "v_proj"])
    if not (disables.value if disables else config.task in _WITHOUT_DROPOUT):
        config.default("lora_dropout", 0.05)
    elif config.value("lora_dropout"):
        config.drop("lora_dropout", f"disable_dropout is true{'' if disables else ', as it is by default in TRL'}")


def _quantization(config: ForeignConfig) -> None:
    four, eight, kind = map(config.take, ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type"))
    if four and four.value and eight and eight.value:
        config.faults.append(f"{eight.source}: load_in_4bit and load_in_8bit are both true. Choose one.")
    elif four and four.value and kind and kind.value != "nf4":
        config.refuse(kind, "Set it to nf4.")
    elif four and four.value:
        config.decide(four, "weight_quantize_algo", "nf4")
    elif eight and eight.value:
        config.decide(eight, "weight_quantize_algo", "weight_only_int8")


def _precision(config: ForeignConfig) -> None:
    """Their `dtype` is that of the weights. It is the type that they compute in without mixed precision, and save."""
    if not config.value("fp16"):
        config.default("bf16", True)
    if not (dtype := config.take("dtype")):
        return
    if dtype.value in _HALF_TYPES and not config.value("bf16") and not config.value("fp16"):
        config.decide(dtype, _HALF_TYPES[dtype.value], True)
    if not config.value("lora"):
        config.entries.setdefault("save_dtype", dtype)


def _template(config: ForeignConfig) -> None:
    if (entry := config.take("chat_template_path")) and entry.value.endswith((".jinja", ".j2")):
        config.decide(entry, "chat_template", entry.value)
    elif entry:
        config.refuse(entry, "Give a .jinja file, and add the tokens that it needs with add_special_tokens.")

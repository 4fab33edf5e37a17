"""A job in miniature: its layout, batch keys, loss and precision, on a small random model and made-up rows."""

import json
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paddle_post.arguments import TASKS, Settings
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.tool_options import ToolOptions
from paddle_post.common.files import write_json
from paddle_post.models.families import parse_spec
from paddle_post.models.families.small_config import small_config
from paddle_post.parallel.layout import Layout
from paddle_post.weights.file_form import file_form
from paddle_post.weights.starting_weights import random_weights
from paddle_post.weights.tensor_files import TensorWriter

STEPS, SAVED_STEP = 4, 2
LEARNING_RATE = 1e-3

_PACK_TOKENS = 96
_DEV_ROWS = 70  # more than one process evaluates at once
_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# The other keys of these two groups name files, or say how to read them.
_DATA_KEYS = ("greedy_intokens", "buffer_size", "zero_padding", "max_replies")
_MODEL_KEYS = """use_flash_attention use_attn_mask_start_row_indices recompute_granularity virtual_pp_degree
    sequence_parallel fp32_embeddings_and_head lora lora_dropout rslora rslora_plus lora_plus_scale
    lora_target_modules lora_modules_to_save weight_quantize_algo teacher_quantize_algo"""
_SHORT_RUN: dict[str, Any] = {
    "do_train": True,
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "min_lr": 0.0,
    "warmup_steps": 0,
    "warmup_ratio": 0.0,
    "adam_epsilon": 1e-5,  # a smaller one turns the rounding of a gradient near zero into a whole step
    "scale_loss": 128.0,  # too low to overflow, which one layout might and another not
    "do_eval": True,
    "evaluation_strategy": "steps",
    "eval_steps": SAVED_STEP,
    "logging_steps": 1,
    "report_to": None,
    "push_to_hub": False,
    "hub_model_id": None,
    "hub_private_repo": None,
    "save_strategy": "steps",
    "save_dtype": "float32",
    "save_steps": SAVED_STEP,
    "save_total_limit": None,
    "save_minutes": None,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "early_stopping_patience": None,
    "resume_from_checkpoint": None,
    "ignore_load_lr_and_optim": False,
}
_FEW_REPLIES = {"eval_replies": 3, "eval_reply_length": 4}
_ONLINE_RUN = {
    "rollout_func": f"{__file__}:made_up_replies",
    "max_completion_length": 4,
    "mask_truncated_completions": False,
    "num_generations_eval": 1,
}


def miniature_settings(settings: Settings, folder: Path) -> Settings:
    """Returns the settings of the job whose files `write_miniature` puts in `folder`."""
    model = _keeping(settings.model, _MODEL_KEYS.split(), model_name_or_path=str(folder / "model"))
    for key in ("ref_model_name_or_path", "teacher_model_name_or_path"):
        if getattr(settings.model, key, None):
            setattr(model, key, str(folder / "reference"))
    paths = {f"{split}_dataset_path": str(folder / f"{split}.jsonl") for split in ("train", "dev")}
    data = _keeping(settings.data, _DATA_KEYS, max_seq_len=_PACK_TOKENS, shuffle=False, **paths)
    follows: dict[str, Any] = {"ref_model_update_steps": SAVED_STEP} if settings.reference_update_steps else {}
    if getattr(settings.training, "reward_funcs", None) or settings.task_row.trains_on_rewards:
        # The job's reward functions would need the columns of its rows.
        follows |= vars(RewardOptions(reward_funcs=["length"]))
    if isinstance(settings.training, ToolOptions):  # a random model calls no tool
        follows |= vars(ToolOptions())
    if settings.training.eval_replies or settings.training.eval_reply_length or "reward_funcs" in follows:
        follows |= _FEW_REPLIES if settings.training.eval_replies != 0 else {}
    if settings.task_row.samples_replies:
        follows |= _ONLINE_RUN
        follows["num_generations"] = min(settings.sampling.num_generations, 8)
    return Settings(model, data, replace(settings.training, **_SHORT_RUN | follows))


def made_up_replies(prompts: Sequence[Any], run: Any) -> dict[str, Any]:
    """Stands in for sampled replies, which rounding would make differ between layouts."""
    rngs = [random.Random(f"{prompt} {number}") for prompt in prompts for number in range(run.args.num_generations)]
    replies = [rng.choices(range(256), k=rng.randint(1, 4)) for rng in rngs]
    return {"completion_ids": replies, "logprobs": None}


def _keeping(group: Any, keys: Sequence[str], **others: Any) -> Any:
    return type(group)(**{key: value for key, value in vars(group).items() if key in keys}, **others)


def write_miniature(
    settings: Settings, model_config: dict[str, Any], layout: Layout, folder: Path, long_shares: Sequence[float]
) -> None:
    """Writes the miniature's models and data.

    `long_shares` gives, for each step of an epoch, the share of rows that fill a pack alone. The last step is short.
    """
    small = small_config(model_config, layout.pipeline * layout.virtual, layout.tensor, layout.context, layout.expert)
    for seed, name in enumerate(("model", "reference")):
        _write_model(folder / name, small, seed)
    training, rng = settings.training, random.Random(settings.training.seed)
    packs = training.per_device_train_batch_size * training.gradient_accumulation_steps * layout.replicas
    size = training.global_batch_size or packs
    shares = [share for share in long_shares[:-1] for _ in range(size)] + [long_shares[-1]] * -(-size // 3)
    for split, split_shares in (("train", shares), ("dev", [0.1] * _DEV_ROWS)):
        rows = (_row(rng, settings.task, rng.random() < share) for share in split_shares)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_model(folder: Path, raw: dict[str, Any], seed: int) -> None:
    folder.mkdir()
    write_json(folder / "config.json", raw)
    spec = parse_spec(raw, str(folder))
    writer = TensorWriter(folder / "model.safetensors", spec.tensor_shapes(), form=file_form(spec, {}, {}))
    for name, tensor in random_weights(spec, seed).items():
        writer.write(name, tensor.read())

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END, "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": _END, "pad_token": "<pad>", "chat_template": _TEMPLATE})


def _row(rng: random.Random, task: str, is_long: bool) -> dict[str, Any]:
    def text(shortest: int, longest: int) -> str:
        return "".join(rng.choices("abcdefgh", k=rng.randint(shortest, longest)))

    prompt, reply = text(48, 56) if is_long else text(2, 6), text(2, 10)
    if TASKS[task].examples == "ranked":
        return {"prompt": prompt, "chosen": reply, "rejected": "x" + text(1, 9)}
    return {"prompt": prompt, "completion": reply} | (
        {"label": rng.random() < 0.6} if TASKS[task].examples == "labelled" else {}
    )

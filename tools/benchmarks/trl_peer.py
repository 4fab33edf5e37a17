"""The peer: TRL's trainers, without gradient checkpointing and padding to 128 tokens, which would slow them."""

import json
import runpy
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from paddle_post.common import machine

_TRAINERS = {"dpo": "DPO", "sft": "SFT", "rm": "Reward", "grpo": "GRPO", "distill": "Distillation"}
_PAGES_A_REPLY = 5  # of 256 tokens, with its prompt. Left to itself, the paged cache takes half the free memory.


def classes(task: str) -> tuple[Any, Any]:
    """The config's and the trainer's, which TRL imports only now."""
    return getattr(trl, f"{_TRAINERS[task]}Config"), getattr(trl, f"{_TRAINERS[task]}Trainer")


def make_trainer(
    task: str,
    model: str,
    rows: str,
    output: str,
    batch: int,
    keys: dict[str, Any],
    precision: str,
    variant: dict[str, Any],
) -> Any:
    """The job that our `keys` describe."""
    torch.set_num_threads(machine.thread_count())
    options, parts = dict(variant), {}
    if options.pop("keeps_freed_memory"):  # as our jobs do. In some virtual machines, page faults take half of its time
        machine.keep_freed_memory()
        machine.use_huge_pages()
    loading = {"dtype": getattr(torch, options.pop("weights"))}
    if experts := options.pop("experts_implementation", None):
        loading["experts_implementation"] = experts
    if task == "grpo":
        batch *= keys["num_generations"]
        options |= {key: keys[key] for key in ("num_generations", "max_completion_length")}
        options["transformers_continuous_batching_config"] = {
            "num_blocks": _PAGES_A_REPLY * batch,
            "max_batch_tokens": 1024,
        }
        options["max_tool_calling_iterations"] = keys.get("max_tool_calling_iterations")
        for key in keys.keys() & {"reward_funcs", "tools"}:
            functions = (name.rsplit(":", 1) for name in keys[key])
            parts[key] = [runpy.run_path(file)[function] for file, function in functions]
    elif task == "distill":
        options["max_completion_length"] = keys["max_completion_length"]
        parts["teacher_model"] = AutoModelForCausalLM.from_pretrained(keys["teacher_model_name_or_path"], **loading)
    else:
        options["max_length"] = None
    if keys.get("lora"):  # the reference is then the model with its adapter turned off
        rank = keys["lora_rank"]
        parts["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=keys["lora_target_modules"])

    # An adapter is float32. Where no weight is, autocast only adds casts, and it breaks continuous batching.
    autocasts = precision == "bfloat16" and (variant["weights"] == "float32" or "peft_config" in parts)
    micro_batch = min(options.pop("micro_batch"), batch)
    config_class, trainer_class = classes(task)
    config = config_class(
        output_dir=output,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=-(-batch // micro_batch),
        num_train_epochs=1,
        learning_rate=1e-6,
        bf16=autocasts,
        use_cpu=True,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
        **options,
    )
    kind, head = (AutoModelForSequenceClassification, {"num_labels": 1}) if task == "rm" else (AutoModelForCausalLM, {})
    return trainer_class(
        model=kind.from_pretrained(model, **loading, **head),
        args=config,
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(rows).read_bytes().splitlines()]),
        processing_class=PreTrainedTokenizerFast.from_pretrained(model),
        **parts,
    )


def train(**job: Any) -> dict[str, Any]:
    trainer = make_trainer(**job)
    trainer.train()
    trainer.save_model()
    return {"rows": len(trainer.train_dataset), "steps": [line for line in trainer.state.log_history if "loss" in line]}

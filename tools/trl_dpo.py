"""The benchmark's peer: TRL's DPOTrainer in float32, without gradient checkpointing, which would slow it."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"model": str, "rows": Path, "output": Path, "batch": int, "micro_batch": int}.items():
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    config = DPOConfig(
        output_dir=str(args.output),
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch // args.micro_batch,
        num_train_epochs=1,
        learning_rate=1e-6,
        max_length=None,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32) for _ in range(2))
    trainer = DPOTrainer(
        model=policy,
        ref_model=reference,
        args=config,
        train_dataset=Dataset.from_list([json.loads(line) for line in args.rows.read_bytes().splitlines()]),
        processing_class=PreTrainedTokenizerFast.from_pretrained(args.model),
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    (args.output / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()

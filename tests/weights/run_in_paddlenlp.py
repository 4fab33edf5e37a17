"""Run by the interpreter that has PaddleNLP: does the job on each line of its input, and answers when it is done."""

import json
import sys

import numpy as np
import paddle
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import AutoModelForCausalLM


def save_logits(folder, ids, output, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if adapter:
        model = LoRAModel.from_pretrained(model, adapter)
    model.eval()
    result = model(input_ids=paddle.to_tensor(ids))
    np.save(output, (result[0] if isinstance(result, tuple) else result).numpy())


def train(folder, ids, output, unified=True, resume=None, adapter=None):
    """Four steps on one row, saved after the second and the last."""
    arguments = TrainingArguments(
        output_dir=output,
        device="cpu",
        max_steps=4,
        save_steps=2,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        unified_checkpoint=unified,
        report_to=[],
        disable_tqdm=True,
    )
    rows = [{"input_ids": np.array(ids[0][:-1]), "labels": np.array(ids[0][1:])}] * 8
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if adapter:
        model = LoRAModel.from_pretrained(model, adapter)
        model.mark_only_lora_as_trainable()
    Trainer(model=model, args=arguments, train_dataset=rows).train(resume_from_checkpoint=resume)


if __name__ == "__main__":
    for job in map(json.loads, sys.stdin):
        {"logits": save_logits, "train": train}[job.pop("do")](**job)
        print("\njob done", flush=True)

"""Online jobs on the tiny model. One in ten of its tokens ends a reply, so that replies differ in length."""

import json
import shutil
from functools import cache

from paddle_post.arguments import load_settings
from paddle_post.training.launch import train
from tests.online import functions
from tests.tiny import read_lines, write_rows

ENDS = [functions.END, *range(3, 250, 10)]
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Tell me about number {number}."}],
        "kind": ("free", "brief")[number % 3 > 0],
    }
    for number in range(12)
]


def function(name):
    return f"{functions.__file__}:{name}"


@cache
def ending_often(model):
    folder = shutil.copytree(model, model.with_name(f"{model.name}-ending-often"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    return folder


def config(tiny, output, **changes):
    own = {
        "model_name_or_path": ending_often(tiny.model()),
        "train_dataset_path": write_rows(output.with_name("prompts.jsonl"), ROWS),
        "dev_dataset_path": write_rows(output.with_name("dev_prompts.jsonl"), ROWS[:5]),
        "reward_funcs": [function("mixed")],
        "num_generations": 4,
        "max_completion_length": 10,
        "max_seq_len": 80,  # so that a step has several packs, and some groups are split
        "global_batch_size": 3,
        "num_train_epochs": None,
        "max_steps": 4,
        "log_completions": True,
        "shuffle": False,
    }
    return tiny.config(output, **own | changes)


def run_job(tiny, output, task="grpo", callbacks=(), **changes):
    train(load_settings([str(config(tiny, output, **changes))], task), callbacks)
    return output


def rollouts(output, step=None):
    return [line for line in read_lines(output / "rollouts.jsonl") if step in (None, line["step"])]


def sampled_ids(output):
    return [(line["step"], line["row"], line["completion_ids"]) for line in rollouts(output)]

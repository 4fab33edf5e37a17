import shutil

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from paddle_post.cli import main
from tests.oracles import reply_tokens, sequence_logp
from tests.tiny import read_lines
from tests.weights.helpers import save_random_model

_SIZES = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 52, "num_attention_heads": 4}


def family_model(tiny, folder, model_type, **fields):
    """With the tiny Llama's tokenizer."""
    save_random_model(folder, model_type, **(_SIZES | {"num_key_value_heads": 2} | fields))
    for path in tiny.model().glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def sft(tiny, output, **changes):
    """Steps of four chats, in the file's order."""
    values = {"train_dataset_path": tiny.chats_path, "global_batch_size": 4, "max_steps": 3, "shuffle": False}
    return tiny.train(output, "sft", **(values | {"lr_scheduler_type": "constant", "num_train_epochs": None} | changes))


def sft_loss(tiny, model, step):
    """What `sft` minimises at a step, by transformers."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    turns = [
        reply_tokens(tokenizer, chat[: index + 1])
        for chat in tiny.chats[4 * step - 4 : 4 * step]
        for index, turn in enumerate(chat)
        if turn["role"] == "assistant"
    ]
    return -sum(sequence_logp(model, *turn) for turn in turns) / sum(len(reply) for _, reply in turns)


def scores(tiny, output, task="dpo", key="logps", **changes):
    """Of the dev pairs, by the `score` command."""
    config = tiny.config(output, train_dataset_path=tiny.dev_path, **changes)
    assert main(["score", task, str(config), "--output", str(output.with_suffix(".jsonl"))]) == 0
    return np.array([line[key] for line in read_lines(output.with_suffix(".jsonl"))])


def dev_conversations(tiny):
    return [row["prompt"] + row[side] for row in tiny.dev_rows for side in ("chosen", "rejected")]


def peer_scores(tiny, model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    with torch.no_grad():
        logps = [sequence_logp(model, *reply_tokens(tokenizer, chat)) for chat in dev_conversations(tiny)]
    return np.reshape(logps, (-1, 2))

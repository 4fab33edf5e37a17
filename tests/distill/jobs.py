"""Distillation jobs on the tiny model, with a wider and deeper teacher."""

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from paddle_post.arguments import load_settings
from paddle_post.training.launch import train
from tests.online import jobs as online
from tests.oracles import reply_tokens
from tests.tiny import metrics

TEACHER = {"seed": 1, "hidden_size": 48, "num_hidden_layers": 3, "tie_word_embeddings": False}
LAST_TURNS = {"distill_on": "data", "last_turn_only": True}


def config(tiny, output, **changes):
    """With `distill_on` data the rows are conversations, and otherwise prompts."""
    keys = {"teacher_model_name_or_path": tiny.model(**TEACHER), "reward_funcs": None, "num_generations": None}
    if changes.get("distill_on") == "data":
        keys |= {"train_dataset_path": tiny.chats_path, "dev_dataset_path": tiny.chats_path, "max_seq_len": 200}
        keys |= {"max_completion_length": None, "log_completions": None, "global_batch_size": 5}
    return online.config(tiny, output, **keys | changes)


def run_job(tiny, output, callbacks=(), **changes):
    train(load_settings([str(config(tiny, output, **changes))], "distill"), callbacks)
    return output


def divergences(student, teacher, prompt, reply, top_k=None, temperature=1.0):
    """KL(teacher || student) and KL(student || teacher) at each token of the reply, by transformers, in float64."""
    with torch.no_grad():
        logits = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for model in (student, teacher)]
    shared = min(each.shape[1] for each in logits)
    s, t = ((each[:, :shared].double() / temperature).softmax(1) for each in logits)
    if top_k:
        tops = [each.gather(1, t.topk(top_k).indices) for each in (s, t)]
        s, t = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops)
    return torch.stack([(t * (t / s).log()).sum(1), (s * (s / t).log()).sum(1)], 1)


def assert_first_step(tiny, output, student, teacher, **options):
    """For a run on the last turns of the data."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    by_reply = [divergences(student, teacher, *reply_tokens(tokenizer, chat), **options) for chat in tiny.chats[:5]]
    found = [metrics(output, key)[1] for key in ("kl/forward", "kl/reverse")]
    assert found == pytest.approx(torch.cat(by_reply).mean(0).tolist(), rel=1e-4) and min(found) > 1e-4

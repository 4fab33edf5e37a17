"""A tiny model that calls tools, and jobs on it.

Each of its calls and thoughts is a single token. Its embedding and head decide which kind of token follows which, and
its random layers choose among those.
"""

import json
from functools import cache

import torch
from tokenizers import AddedToken, Tokenizer
from transformers import LlamaForCausalLM

from paddle_post.arguments import load_settings
from paddle_post.training.launch import train
from tests.data.helpers import real_template
from tests.episodes import user_code
from tests.online import jobs
from tests.tiny import write_model, write_rows

END = 258
CALLS = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 3}), ("divide", {"a": 1, "b": 0}), ("fly", {})]
THOUGHTS = ["<think>\nHm.\n</think>\n\n", "<think>\n\n</think>\n\n"]  # Qwen3's template drops the empty one later
ROWS = [{"prompt": [{"role": "user", "content": f"Count to {number}."}], "goal": number} for number in range(12)]


def code(name):
    return f"{user_code.__file__}:{name}"


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@cache
def calling_model(tiny, template="qwen2_5"):
    texts = [*(call_text(*call) for call in CALLS), *THOUGHTS]
    folder = write_model(tiny.folder / f"calling-{template}", vocab_size=259 + len(texts), tie_word_embeddings=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": real_template(template)}))

    ids, letters = list(map(tokenizer.token_to_id, texts)), tokenizer.encode("xy").ids
    calls, thoughts = ids[: len(CALLS)], ids[len(CALLS) :]
    follows = [
        (tokenizer.encode("\n").ids, thoughts if template == "qwen3" else calls + letters),
        (thoughts, calls + letters),
        (calls, [END]),
        (letters, [*letters, END]),
    ]
    model = LlamaForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.norm.weight.fill_(1)
        for feature, (tokens, successors) in enumerate(follows):
            model.model.embed_tokens.weight[tokens, feature] = 4
            model.lm_head.weight[:, feature] = 0
            model.lm_head.weight[successors, feature] = 5
    model.save_pretrained(folder)
    return folder


def config(tiny, output, template="qwen2_5", **changes):
    own = {
        "model_name_or_path": calling_model(tiny, template),
        "train_dataset_path": write_rows(output.with_name("goals.jsonl"), ROWS),
        "dev_dataset_path": write_rows(output.with_name("dev_goals.jsonl"), ROWS[:3]),
        "tools": [code("add"), code("divide")],
        "reward_funcs": [code("uses_tools")],
        "max_completion_length": 200,
        "max_seq_len": 1800,
        "max_steps": 3,
    }
    return jobs.config(tiny, output, **own | changes)


def run_job(tiny, output, task="grpo", **changes):
    train(load_settings([str(config(tiny, output, **changes))], task))
    return output


def turns_of(line):
    """Each turn of a line of rollouts.jsonl, as its context and its sampled ids."""
    trunk = (line["prompt_ids"] + line["completion_ids"], [0] * len(line["prompt_ids"]) + line["tool_mask"])
    for ids, mask in [trunk, *((branch["ids"], branch["tool_mask"]) for branch in line.get("branches", ()))]:
        edges = [place for place, pair in enumerate(zip([0, *mask], [*mask, 0], strict=True)) if pair[0] != pair[1]]
        yield from ((ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))

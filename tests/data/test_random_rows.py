"""Whatever a row holds, it ends as an example or as a counted drop."""

import random

import pytest

from paddle_post.common.errors import InputError
from paddle_post.data.formats.registry import FORMATS
from paddle_post.data.tokens.length import example_length
from tests.data.helpers import chat, real_template
from tests.data.test_conversations import CHAT, RENDERED
from tests.data.test_custom_tokens import CALLING, TOOLS
from tests.data.test_preferences import SUMMARY, TREE, flattened, webgpt_side

SEEDS = [
    {"messages": CALLING, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}, "label": True},
    {"messages": CHAT, "reasoning": "on", "metadata": {"tools": TOOLS}, "label": [1, 0]},
    {
        "conversations": [
            {"from": "human", "value": [{"type": "text", "text": "q"}]},
            {"from": "gpt", "value": "a", "weight": 1},
        ]
    },
    {"conversation": [{"system": "S", "input": "q", "output": "a"}]},
    {"instruction": "q", "input": "x", "output": "a", "history": [["q", "a"]], "reasoning_content": "hm"},
    {"input": RENDERED, "output": "a", "system_prompt": "S"},
    {"src": ["q", "r"], "tgt": ["a"], "response": ["b", "c", "d"], "sort": [1, 0, 1], "context": {"system": "S"}},
    {"text": "words"},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1]},
    {"prompt": chat("q"), "chosen": CALLING, "rejected": chat("q", "c"), "score_chosen": 2, "score_rejected": 1},
    {"chosen": "a b", "rejected": "a c"},
    {
        "prompt": "q" * 30,
        "responses": [{"text": "a" * 20, "score": 1}, {"text": "b" * 20, "score": 2}, {"text": "c", "score": 2}],
    },
    {"instruction": "q", "completions": [{"response": text, "fine-grained_score": len(text)} for text in ("a", "bb")]},
    {"prompt": "\n\nHuman: q\n\nAssistant: ", "answers": [{"answer": "a", "rank": 1}, {"answer": "b", "rank": 2}]},
    [webgpt_side("a", 1), webgpt_side("b", -1)],
    {"history": "q", "human_ref_A": "a", "human_ref_B": "b", "labels": 1},
    {"prompt": "q<extra_id_1>Assistant\na<extra_id_1>User\nr", "response": "a", "helpfulness": 1},
    {"prompt": "q", "response_1": "a", "response_2": "b", "preference_strength": 1, "split": "train"},
    {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "model_b"},
    {"prompt": ["q"], "response_a": ["a"], "response_b": ["b"], "winner_model_a": 1, "winner_model_b": 0},
    {"query": "q", "history": [["q", "a"]], "response": "a", "rejected_response": "b"},
    {"input": {"messages": chat("q"), "tools": TOOLS}, "preferred_output": "a", "non_preferred_output": "b"},
    {"messages": [*chat("q"), {"role": "function", "content": {"name": "f", "arguments": {"a": None}}, "loss": 1}]},
    {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [1]}]}, *chat("q", "a")]},
    SUMMARY,
    {"prompt": TREE},
    *flattened(TREE),
]
VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    10**400,
    "",
    " ",
    "<|im_end|>",
    "[1",
    "{}",
    "[[]]",
    "user",
    "tool",
    [],
    {},
    [[]],
    [{}],
    chat("a"),
]


def mutated(value, rng):
    if rng.random() < 0.04:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {key: mutated(item, rng) for key, item in value.items() if rng.random() > 0.02}
    return [mutated(item, rng) for item in value if rng.random() > 0.02] if isinstance(value, list) else value


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
@pytest.mark.slow
def test_mutated_rows_of_every_format(run, chatml, make_tokenizer, task):
    rng, tokenizers, used = random.Random(0), [chatml, make_tokenizer(real_template("qwen3"))], 0
    for name in ["auto"] * 20 + [format.name for format in FORMATS]:
        rows = [mutated(row, rng) for row in SEEDS * 3]
        rng.shuffle(rows)
        settings = {"max_seq_len": rng.choice([60, 4096]), "long_samples": rng.choice(["drop", "truncate"])}
        if task == "sft":
            settings[rng.choice(["train_on_inputs", "last_turn_only", "shuffle"])] = True
        try:
            prepared = run(rows, rng.choice(tokenizers), task=task, dataset_format=name, skip_invalid=True, **settings)
        except InputError as error:
            assert "no usable row" in str(error)
            continue
        used += len(prepared)
        assert prepared.report["rows_used"] + len(list(prepared.skipped_rows())) == len(rows)
        for example in prepared:
            assert (len(example.replies) > 1) == (task == "dpo")
            assert example_length(example.replies) <= settings["max_seq_len"]
            assert all(path.scored.any() and not path.scored[0] for reply in example.replies for path in reply)
    assert used > 200

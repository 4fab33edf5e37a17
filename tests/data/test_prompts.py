"""Prompts to be answered, as `grpo`, `online_dpo` and `sample` read them."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.data.example import PromptRow
from paddle_post.data.store import batches
from tests.data.helpers import PAIR, chat, oracle, text_of

QUESTION = "Name a colour."
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
FRAME = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
FRAME_TOKENS = 19
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def prompts(load, write):
    def prompts(content, name="rows.jsonl", **keys):
        keys = {"chat_template": write("template.jinja", TEMPLATE), "max_completion_length": 10} | keys
        return load("grpo", train_dataset_path=write(name, content), **keys)

    return prompts


def texts(datasets):
    return [text_of(datasets.tokenizer, datasets.train[i].replies[0][0]) for i in range(len(datasets.train))]


@pytest.mark.parametrize("name", ["qwen3", "llama3", "qwen2_5"])
def test_ids_are_those_of_transformers(run, shipped, name):
    tokenizer, folder = shipped(name)
    messages = chat("One?", "1", "Two?", system="Count.")
    (example,) = run([{"messages": [*messages, {"role": "assistant", "content": "2"}]}], tokenizer, task="grpo")
    ((path,),) = example.replies
    expected = oracle(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert path.input_ids.tolist() == expected
    assert not path.scored.any()
    assert example.prompt == PromptRow(messages, {}, "2")


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"prompt": QUESTION}, {}, (QUESTION, {}, None)),
        (QUESTION, {}, (QUESTION, {}, None)),
        ({"Question": QUESTION, "Answer": "So.\n#### 4"}, {}, (QUESTION, {"Answer": "So.\n#### 4"}, "So.\n#### 4")),
        ({"problem": QUESTION, "solution": "s", "answer": 0}, {}, (QUESTION, {"solution": "s", "answer": 0}, "0")),
        (
            {"prompt": chat(QUESTION), "id": None, "target": [1]},
            {},
            (chat(QUESTION), {"id": None, "target": [1]}, "[1]"),
        ),
        (PAIR, {}, (QUESTION, {"chosen": "Blue.", "rejected": "Seven."}, "Blue.")),
        ({"prompt": QUESTION, "completion": "Seven.", "label": False}, {}, (QUESTION, {"label": False}, None)),
        ({"instruction": QUESTION, "output": "Red."}, {}, (QUESTION, {"output": "Red."}, "Red.")),
        ({"instruction": QUESTION, "completions": []}, {}, (QUESTION, {}, None)),
        ({"src": QUESTION}, {}, (QUESTION, {}, None)),
        ({"prompt": f"\n\nHuman: {QUESTION}\n\nAssistant:"}, {}, (chat(QUESTION), {}, None)),
        (
            {"Q": QUESTION, "answer": "no", "gold": {"text": "yes"}},
            {"field_human": "q", "field_answer": "gold.text"},
            (QUESTION, {"answer": "no", "gold": {"text": "yes"}}, "yes"),
        ),
        ({"prompt": "Name a color."}, {"replacements": [["color", "colour"]]}, (QUESTION, {}, None)),
    ],
)
def test_a_row_gives_its_prompt_columns_and_answer(prompts, row, keys, expected):
    datasets = prompts([row], **keys)
    assert texts(datasets) == [FRAME.format(QUESTION)]
    assert datasets.train[0].prompt == PromptRow(*expected, answer_field=keys.get("field_answer"))
    assert datasets.train.report["unused_fields"] == []


def test_what_a_text_prompt_leaves_out_is_kept_beside_it(prompts):
    (example,) = prompts([{"prompt": QUESTION, "system": "Be brief.", "tools": TOOLS}]).train
    assert example.prompt.prompt == QUESTION
    assert example.prompt.request == {"prompt": chat(QUESTION, system="Be brief."), "tools": TOOLS}


def test_containers_give_the_same_examples(prompts, write):
    rows = [{"Question": "One?", "Answer": "1.10"}, {"Question": "Two?", "Answer": "2"}]
    expected = prompts(rows).train.fingerprint
    assert prompts("Sums\nQuestion;Answer\nOne?;1.10\n;\nTwo?;2\n", "rows.csv").train.fingerprint == expected
    assert prompts(rows, "rows.txt").train.fingerprint == expected
    assert prompts([rows[0], rows[1] | {"Answer": "3"}]).train.fingerprint != expected
    assert prompts('{"prompt": "a", "answer": 1.10}').train[0].prompt.answer == "1.10"
    lines = prompts("\ufeffprompt\r\n\r\n [1, 2] then?\r\n", "lines.TXT")
    assert texts(lines) == [FRAME.format("prompt"), FRAME.format(" [1, 2] then?")]

    table = {"prompt": ["a"], "answer": [decimal.Decimal("1.50")], "day": [datetime.date(2024, 3, 9)]}
    pq.write_table(pa.table(table), "table")
    with open("table", "rb") as file:
        (example,) = prompts(file.read(), "rows.parquet").train
    assert example.prompt == PromptRow("a", {"answer": "1.50", "day": "2024-03-09"}, "1.50")


def test_rows_of_one_prompt_are_one_example(prompts):
    rated = [{"prompt": p, "response": r, "helpfulness": h} for p, r, h in ["ax1", "by1", "az2"]]
    train = prompts(rated).train
    assert [(one.row, one.prompt.prompt, one.prompt.answer) for one in train] == [(1, "a", "z"), (2, "b", "y")]
    assert train.report["rows_used"] == 3


def test_a_long_prompt_follows_long_samples(prompts, log):
    rows = [{"prompt": "12345"}, {"prompt": "123456"}, {"messages": chat("old", "reply", "new")}]
    for limits in ({"max_seq_len": FRAME_TOKENS + 15}, {"max_prompt_len": FRAME_TOKENS + 5}):
        dropped = prompts(rows, **limits)
        assert texts(dropped) == [FRAME.format("12345")]
        assert dropped.train.report["dropped"] == {"too_long": 2}
        assert f"A prompt may have {FRAME_TOKENS + 5}" in log.text
        cut = prompts(rows, long_samples="truncate", **limits)
        assert texts(cut) == [FRAME.format(text) for text in ("12345", "23456", "new")]
        assert cut.train.report["truncated"] == 2
        with pytest.raises(InputError, match=f"line 2: the prompt has {FRAME_TOKENS + 6} tokens"):
            prompts(rows, long_samples="error", **limits)
    advised = dropped.train.report["lengths"]["p95"]
    assert len(prompts(rows, max_seq_len=advised).train) == 3
    assert len(prompts(rows, max_seq_len=advised, max_completion_length=11).train) == 2


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "a"}, {}, "line 2: the row has no prompt"),
        ({"messages": chat(" ")}, {}, "line 2: the prompt is empty"),
        ({"prompt": "b"}, {"field_answer": "gold"}, "line 2: 'gold', which field_answer names, is not among"),
        ({"question": "b", "context": "c"}, {}, "line 2: the prompt would lack the field 'context'"),
    ],
)
def test_a_bad_row_is_named_or_counted(prompts, row, keys, message):
    rows = [{"prompt": "a", "gold": "1"}, row]
    with pytest.raises(InputError, match=message):
        prompts(rows, **keys)
    assert sum(prompts(rows, skip_invalid=True, **keys).train.report["dropped"].values()) == 1


def test_rewards_see_the_start_of_a_reply_in_the_prompt(prompts):
    datasets = prompts([{"prompt": chat(QUESTION, "Let me")}])
    assert datasets.train[0].prompt == PromptRow(chat(QUESTION, "Let me"), {}, None)
    assert texts(datasets) == [FRAME.format(QUESTION) + "Let me"]


def test_mixtures_and_held_out_prompts_keep_their_rows(load, write, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_UNITS", 7)
    sources = [
        {
            "path": write(f"{key}.jsonl", [{"prompt": f"é{key}{n}", key: f"{key}{n}"} for n in range(20)]),
            "field_answer": key,
        }
        for key in "ab"
    ]
    datasets = load("grpo", train_datasets=sources, dev_fraction=0.25, do_eval=True)
    train, dev = ([split[i].prompt for i in range(len(split))] for split in (datasets.train, datasets.dev[""]))
    assert len(dev) == 10
    assert sorted(row.answer for row in train + dev) == sorted(f"{key}{n}" for key in "ab" for n in range(20))
    assert all(row.prompt == f"é{row.answer}" for row in train + dev)


def test_commands(configure, write, capsys):
    configure("grpo", train_dataset_path=write("rows.jsonl", [{"question": QUESTION, "answer": "Red"}]))
    assert main(["preprocess", "grpo", "config.json"]) == 0
    with open("output/data_report.json") as file:
        assert json.load(file)["train"]["rows_used"] == 1
    for _ in range(2):  # it replaces its own file
        assert main(["inspect", "grpo", "config.json", "--json", "seen.jsonl"]) == 0
    assert "--- answer: 'Red'; other columns: 'answer'" in capsys.readouterr().out
    with open("seen.jsonl") as file:
        assert json.load(file)["answer"] == "Red"
    assert main(["score", "grpo", "config.json", "--output", "scores.jsonl"]) == 2
    assert "paddle-post sample" in capsys.readouterr().err

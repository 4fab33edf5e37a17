"""The settings that TRL's configs are translated to, and the messages about a file that is read more than once."""

import datetime
import json
import logging
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.data import load_datasets
from paddle_post.training.launch import train
from tests.tiny import make_rows, metrics, read_lines, write_rows
from tests.trl_users.published import published, write_config

QUESTION, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger.name)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(task, config):
        own = ["--model_name_or_path", str(tiny.model()), "--cache_dir", "cache", "--output_dir", "out"]
        return load_settings([write_config(Path("config.yaml"), config), *own], task)

    return settings


@pytest.fixture
def datasets(settings):
    def datasets(task, rows, **config):
        write_rows(Path("rows.jsonl"), rows)
        found = settings(task, config if "dataset_mixture" in config else {"dataset_name": "rows.jsonl"} | config)
        return load_datasets(found, datetime.date.today(), train=True, dev=found.evaluates)

    return datasets


def scored_texts(data):
    paths = (data.train[index].replies[0][0] for index in range(len(data.train)))
    return [data.tokenizer.vocabulary.decode(path.input_ids[path.scored].tolist()) for path in paths]


def test_sft_scores_all_of_a_conversation_and_only_the_completion_of_a_prompt(datasets, log):
    rows = [{"messages": [QUESTION, ANSWER]}, {"prompt": [QUESTION], "completion": [ANSWER]}]
    whole = "user\nHi<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>\n"
    assert scored_texts(datasets("sft", rows)) == [whole, "Yes<|im_end|>"]
    assert scored_texts(datasets("sft", [{"text": "A film", "label": 0}])) == [" film<|im_end|>"]
    assert "no effect" not in log.text


def test_a_reward_model_drops_a_pair_only_if_one_side_is_too_long(datasets, log):
    rows = [{"prompt": "Hi", "chosen": "a" * length, "rejected": "b" * length} for length in (20, 21)]
    report = datasets("rm", rows, max_length=43).train.report
    assert (report["rows_used"], report["dropped"], report["lengths"]["min"]) == (1, {"too_long": 1}, 43)
    assert "longer than max_conversation_len" in log.text


def test_a_mixture_takes_shares_and_columns_and_holds_out_a_count(datasets):
    rows = [{"messages": [QUESTION | {"content": str(n)}, ANSWER], "system": "Unwanted"} for n in range(41)]
    source = {"id": "rows.jsonl", "columns": ["messages"], "weight": 0.5}
    data = datasets("sft", rows, dataset_mixture={"datasets": [source], "test_split_size": 5}, eval_strategy="epoch")
    assert (len(data.train), len(data.dev[""])) == (15, 5)
    assert not any("Unwanted" in text for text in scored_texts(data))
    with pytest.raises(InputError, match="holds out 1,000 examples, and there are only 20"):
        datasets("sft", rows, dataset_mixture={"datasets": [source], "test_split_size": 1000})


def test_a_template_as_text_and_an_end_token_give_the_ids_of_transformers(datasets, tmp_path):
    template, chat = published("sft", "zephyr")["chat_template"], [QUESTION, ANSWER] * 2
    data = datasets("sft", [{"messages": chat}], chat_template=template, eos_token="<pad>")
    (tmp_path / "saved").mkdir()
    data.tokenizer.save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.eos_token, saved.chat_template) == ("<pad>", template)
    assert data.train[0].replies[0][0].input_ids.tolist() == saved.apply_chat_template(chat, return_dict=False)
    with pytest.raises(InputError, match="eos_token: '<end>' is not a token"):
        datasets("sft", [{"messages": chat}], eos_token="<end>")


def test_a_recipe_of_open_r1_trains_one_prompt_a_step_and_its_args_repeat_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("trl_recipe.yaml"), "recipe.yaml")
    write_rows(Path("problem_column.jsonl"), [{"problem": f"What is {n} + 5?", "solution": f"{n + 5}"} for n in (7, 9)])
    flags = f"--model_name_or_path {tiny.model()} --output_dir out --cache_dir cache --log_completions"
    flags += " --max_prompt_length 72"  # here each byte is a token
    first = load_settings(["recipe.yaml", *flags.split(), "--save_steps", "0.5", "--logging_steps", "0.3"], "grpo")
    train(first)
    assert [line["step"] for line in read_lines(Path("out/rollouts.jsonl"))] == sorted([*range(1, 7)] * 4)
    assert list(metrics(Path("out"), "rewards/accuracy/mean")) == [2, 4, 6]
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-6"]
    assert load_settings(["out/args.json"], "grpo") == first


def test_each_reading_of_one_path_has_a_label(settings, log):
    Path("data").mkdir()
    for split, seed in (("train", 0), ("test", 1)):
        write_rows(Path(f"data/{split}.jsonl"), make_rows(2, seed))
    config = {"dataset_name": "data", "do_eval": True, "max_steps": 1, "reward_funcs": ["format"]}
    train(settings("dpo", config | {"eval_reply_length": 2}))
    titles = [message.partition(": using")[0] for message in dict.fromkeys(log.messages) if ": using" in message]
    assert titles == ["data", "data (test, dev set)", "data (test, read again as prompts, for reward_funcs)"]


def test_a_row_of_a_sample_that_has_no_reply_left_makes_no_field_unused(datasets):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    line = {"prompt": [QUESTION], "tools": tools, "sampled": {"version": 2}}
    replies = {"responses": ["a", "b"], "scores": [1, 0], "details": [{}, {}]}
    report = datasets("dpo", [line | replies, line | dict.fromkeys(replies, ())], max_length=2000).train.report
    assert report["rows_used"] == 1 and "tools" not in json.dumps(report["unused_fields"])


def test_a_config_of_distillation_trains_its_batch(settings, tiny, log):
    write_rows(Path("rows.jsonl"), [{"prompt": [QUESTION | {"content": str(n)}]} for n in range(4)])
    config = {"dataset_name": "rows.jsonl", "teacher_model_name_or_path": str(tiny.model(seed=1)), "beta": 0.5}
    config |= {"per_device_train_batch_size": 2, "max_completion_length": 3, "num_train_epochs": 1, "logging_steps": 1}
    train(settings("distill", config | {"bf16": False}))
    assert metrics(Path("out"), "examples") == {1: 2, 2: 2} and min(metrics(Path("out")).values()) > 0
    assert not [record.message for record in log.records if record.levelno >= logging.WARNING]

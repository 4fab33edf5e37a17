"""The keys of each task, and settings that are lists and tables."""

import json
from pathlib import Path

import pytest

from paddle_post import DPOTrainingArguments, SFTDataArgument, SFTModelArgument, SFTTrainingArguments
from paddle_post.arguments import Settings, load_settings, report_hints, settings_help, validate
from paddle_post.common.errors import InputError
from paddle_post.common.files import write_json

MIXTURE = """
model_name_or_path: m
chat_template_kwargs: {enable_thinking: False, effort: low, budget: 8, version: "8"}
add_tokens: "[PAD], <think>"
train_datasets:
  - &first
    path: data/a.jsonl
    weight: 1e-1
    format: alpaca
    filter: {used: true, category: [math, code]}
    replacements:
      - {"<think>": "<t>"}
      - ["</think>", ""]
  - {<<: *first, split: math, max_rows: 1e3, last_turn_only: yes}
dev_datasets: {easy: easy.csv}
"""


def test_each_task_has_its_own_keys_and_defaults(load, refused):
    sft = load_settings(["--model_name_or_path", "m", "--zero_padding", "false"], "sft")
    assert (sft.task, sft.training.learning_rate, sft.data.zero_padding) == ("sft", 2e-5, False)
    assert (load().task, load().training.learning_rate) == ("dpo", 1e-6)
    assert "a key of sft and distill, not of dpo" in refused("--train_on_inputs")
    for key in ("dpo_beta", "beta", "simpo_gamma"):
        with pytest.raises(InputError, match=f"unknown key '{key}'. It is a key of dpo"):
            load_settings(["--model_name_or_path", "m", f"--{key}", "1"], "sft")
    assert ["--dpo_beta" in settings_help(task) for task in ("dpo", "sft")] == [True, False]


def test_groups_of_two_tasks_are_refused():
    with pytest.raises(InputError, match="must be a SFTTrainingArguments, not a DPOTrainingArguments"):
        validate(Settings(SFTModelArgument(), SFTDataArgument(), DPOTrainingArguments()))


def test_nested_settings_are_typed_and_load_back_from_args_json(write):
    settings = load_settings([write("a.yaml", MIXTURE)], "sft")
    first = {"path": "data/a.jsonl", "weight": 0.1, "dataset_format": "alpaca"} | {
        "row_filter": {"used": ["true"], "category": ["math", "code"]},
        "replacements": [["<think>", "<t>"], ["</think>", ""]],
    }
    second = first | {"dataset_split": "math", "max_rows": 1000, "last_turn_only": True}
    assert settings.data.train_datasets == [first | {"name": "a"}, second | {"name": "a_math"}]
    assert settings.data.dev_datasets == [{"name": "easy", "path": "easy.csv"}]
    assert settings.model.add_tokens == ["[PAD]", "<think>"]
    assert settings.model.chat_template_kwargs == {
        "enable_thinking": False,
        "effort": "low",
        "budget": 8,
        "version": "8",
    }
    write_json(Path("args.json"), settings.as_dict())
    assert load_settings(["args.json"], "sft") == settings == validate(settings)


def test_sources_from_python_may_be_paths():
    data = SFTDataArgument(train_datasets=[Path("a.jsonl"), {"path": Path("b/a.jsonl")}])
    checked = validate(Settings(SFTModelArgument(model_name_or_path="m"), data, SFTTrainingArguments()))
    assert checked.data.train_datasets == [{"path": "a.jsonl", "name": "a"}, {"path": "b/a.jsonl", "name": "a_2"}]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"train_datasets": [{"path": "a", "wieght": 1}]}, "source 1: unknown key 'wieght'.* is weight"),
        ({"train_datasets": ["a", {"weight": 1}]}, "source 2: it has no path"),
        ({"train_datasets": [{"path": "a", "weight": 0}]}, "weight must be above 0"),
        ({"train_datasets": [{"path": "a", "weight": 1}, "b"]}, "only some sources"),
        ({"train_datasets": [{"path": "a", "name": "x"}] * 2}, "two sources named x"),
        ({"dev_datasets": [{"path": "a", "weight": 1}]}, "takes no weight"),
        ({"train_datasets": ["a"], "train_dataset_path": "b"}, "both name the training data"),
        ({"dev_fraction": 0.1, "dev_dataset_path": "b"}, "both name the dev set"),
        ({"dev_fraction": 1}, "below 1"),
        ({"train_on_inputs": True, "train_datasets": [{"path": "a", "last_turn_only": True}]}, "Choose one"),
        ({"role_names": {"Ann": "person"}}, "system, user, assistant or tool"),
        ({"replacements": [["", "x"]]}, "a list of pairs"),
    ],
)
def test_faults_in_data_settings_are_named(write, keys, expected):
    with pytest.raises(InputError, match=f"a.json: .*{expected}"):
        load_settings([write("a.json", json.dumps({"model_name_or_path": "m", **keys}))], "sft")


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_a_repeated_nested_key_is_an_error(write, refused, name):
    assert "x is repeated" in refused(write(name, '{"replacements": {"x": "a", "x": "b"}}'))


def test_fp32_embeddings_are_noted_in_a_run_that_is_all_fp32(load, messages):
    report_hints(load("--fp32_embeddings_and_head"))
    assert messages == ["fp32_embeddings_and_head has no effect: the run is all fp32."]

"""How a config of TRL's is recognised, and the keys whose meaning differs from that of ours."""

import json
import logging
import os
import random
from contextlib import suppress

import pytest

from paddle_post.arguments import load_settings, report_hints
from paddle_post.arguments.trl.keys import SHARED, SPELLINGS, TRL, TRL_TASKS
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger


@pytest.fixture
def read(write):
    def read(task, keys, *flags, data="dataset_name: some/data,"):
        file = write("config.yaml", f"{{model_name_or_path: some/model, {data} {keys}}}")
        return load_settings([file, *flags], task)

    return read


def subset(settings, expected):
    return {key: value for key, value in settings.as_dict().items() if key in expected}


@pytest.mark.parametrize(
    ("task", "keys", "expected"),
    [
        ("sft", "", {"train_on_inputs": "messages", "zero_padding": False, "max_seq_len": 1024}),
        ("sft", "assistant_only_loss: true, packing: true", {"train_on_inputs": False, "zero_padding": True}),
        ("sft", "completion_only_loss: false", {"train_on_inputs": True}),
        ("sft", "max_length: null", {"max_conversation_len": None, "long_samples": "error"}),
        ("sft", "max_seq_length: 64, dataset_text_field: body", {"max_conversation_len": 64, "field_text": "body"}),
        ("sft", "system_prompt: Hi", {"system_prompt": None}),
        ("sft", "warmup_steps: 0.1", {"warmup_steps": 0, "warmup_ratio": 0.1}),
        ("sft", "fp16: true", {"fp16": True, "bf16": False}),
        ("sft", "bf16: false, model_init_kwargs: {torch_dtype: float16}", {"fp16": True, "save_dtype": "float16"}),
        ("sft", "do_train: false, do_eval: true, eval_steps: 3", {"do_train": True, "evaluation_strategy": "no"}),
        ("sft", "eval_strategy: epoch", {"dev_dataset_split": "test"}),
        (
            "sft",
            "use_peft: true, load_in_8bit: true",
            {"lora_dropout": 0.05, "weight_quantize_algo": "weight_only_int8"},
        ),
        ("sft", "accelerate_config: zero2, use_cpu: true", {"sharding": "stage2", "device": "cpu"}),
        (
            "sft",
            "deepspeed: {zero_optimization: {stage: 3, offload_optimizer: {device: cpu}}, train_batch_size: auto}",
            {"sharding": "stage3", "offload_optim": True},
        ),
        ("sft", "packing: true, num_processes: 4", {"gradient_accumulation_steps": 4, "global_batch_size": None}),
        ("dpo", "max_length: 100", {"max_conversation_len": 100, "max_seq_len": 200, "long_samples": "truncate"}),
        ("dpo", "label_smoothing: 0.1", {"dpo_label_smoothing": 0}),
        ("dpo", "label_smoothing: 0.1, loss_type: robust", {"dpo_label_smoothing": 0.1}),
        ("dpo", "sync_ref_model: true, ref_model_mixup_alpha: 1", {"ref_model_update_steps": 512}),
        ("dpo", "use_peft: true, disable_dropout: false", {"lora_dropout": 0.05}),
        ("rm", "", {"long_samples": "drop", "learning_rate": 1e-4}),
        ("grpo", "per_device_train_batch_size: 16", {"per_device_train_batch_size": 2, "global_batch_size": None}),
        ("grpo", "max_completion_length: 8192, max_prompt_length: 512", {"max_seq_len": 8704}),
        ("grpo", "reward_model_name_or_path: a/b, reward_funcs: [length]", {"reward_funcs": ["a/b", "len_reward"]}),
        ("grpo", "reward_funcs: [cosine], cosine_max_len: 50", {"reward_kwargs": {"cosine": {"max_len": 50}}}),
        (
            "distill",
            "teacher_model_name_or_path: a/b, teacher_model_revision: v2",
            {"teacher_model_name_or_path": "a/b@v2", "per_device_train_batch_size": 8},
        ),
    ],
)
def test_a_key_means_what_it_means_there(read, messages, task, keys, expected):
    assert subset(read(task, keys), expected) == expected


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "rm", "grpo"])
@pytest.mark.parametrize("keys", ["", "max_steps: 3, global_batch_size: 4, use_peft: true", "num_processes: 2"])
def test_no_default_of_trl_is_reported_as_a_key_without_effect(read, messages, task, keys):
    report_hints(read(task, keys))
    assert not [message for message in messages if "no effect" in message]


def test_the_log_says_how_the_config_was_read(read, messages, caplog):
    caplog.set_level(logging.INFO, logger.name)
    read("grpo", "num_generations: 4, use_vllm: true")
    assert "This is a config of TRL, whose defaults give bf16 true, per_device_train_batch_size 8" in messages[0]
    assert messages[1].startswith("A step has 2 prompts with 8 replies: per_device_train_batch_size 8 x")
    assert messages[2] == "use_vllm has no effect: the model that trains also samples."


def test_the_ranks_count_as_its_devices(read, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")
    assert read("grpo", "per_device_train_batch_size: 2").training.global_batch_size == 2
    assert read("grpo", "per_device_train_batch_size: 2, tensor_parallel_degree: 2").training.global_batch_size == 1


def test_every_fault_comes_in_one_round(read):
    keys = """use_dora: true, optim: adafactor, lr_scheduler_type: inverse_sqrt, loss_type: sapo,
        steps_per_generation: 9, reward_funcs: [code], per_device_train_batch_size: 3, dataset_train_split: 'train[:5]',
        assistant_only_loss: true, model_init_kwargs: {rope_theta: 1}, deepspeed: none.json, lora_r: x,
        lerning_rate: 1"""
    with pytest.raises(InputError) as error:
        read("grpo", keys)
    faults = str(error.value).splitlines()[1:]
    named = """use_dora optim lr_scheduler_type loss_type steps_per_generation reward_funcs per_device_train_batch_size
        dataset_train_split assistant_only_loss rope_theta deepspeed lora_r lerning_rate""".split()  # noqa: SIM905
    assert len(faults) == len(named) and all(any(key in fault for fault in faults) for key in named)


def test_our_config_with_the_spellings_that_it_always_could_have_keeps_its_meaning(read):
    keys = "max_length: 512, beta: 0.2, loss_type: ipo, packing: true, lora_alpha: 8, per_device_train_batch_size: 2"
    expected = {"max_seq_len": 512, "max_conversation_len": None, "bf16": False, "num_train_epochs": 1}
    assert subset(read("dpo", keys, data=""), expected) == expected
    assert read("grpo", "per_device_train_batch_size: 8", data="").training.per_device_train_batch_size == 8


@pytest.mark.parametrize(("keys", "flags"), [("use_peft: true", ()), ("", ("--use_peft", "--lora_r", "4"))])
def test_a_stray_key_of_trl_does_not_make_our_config_one_of_its(read, keys, flags):
    with pytest.raises(InputError, match=r"unknown key 'use_peft'\. The nearest known key is lora\."):
        read("sft", keys, *flags, data="train_dataset_path: a.jsonl,")


def test_flags_override_in_either_spelling(read):
    keys = "dataset_config: all, max_length: 64, torch_dtype: bfloat16, gradient_checkpointing: true, lora_r: 4"
    flags = "--train_dataset_path a.jsonl --max_seq_len 99 --bf16 false --recompute false --use_peft --lora_rank 2"
    expected = {"train_dataset_path": "a.jsonl", "dataset_subset": None, "max_seq_len": 99, "bf16": False}
    expected |= {"max_conversation_len": None, "recompute": False, "lora": True, "lora_rank": 2}
    assert subset(read("sft", keys, *flags.split()), expected) == expected


def test_a_command_line_of_trl():
    argv = "--model_name_or_path a/b --dataset_name c/d --use_peft --lora_target_modules q_proj k_proj --lora_r 4"
    expected = {"lora_target_modules": ["q_proj", "k_proj"], "lora_alpha": 32, "num_train_epochs": 3}
    assert subset(load_settings([*argv.split(), "--no_remove_unused_columns"], "dpo"), expected) == expected


def test_the_environment_is_set_only_by_a_valid_config(read, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(InputError):
        read("sft", "env: {A: 1}, seed: x")
    assert not os.environ
    read("sft", "env: {A: 1}, wandb_project: mine")
    assert os.environ == {"A": "1", "WANDB_PROJECT": "mine"}


@pytest.mark.parametrize(
    ("data", "sources", "expected"),
    [
        (
            "datasets: [{path: a/b, name: x, fraction: 0.75}, {path: json, data_files: c.jsonl, fraction: 0.25}], "
            "test_split_size: 0.1",
            [{"path": "a/b", "dataset_subset": "x", "weight": 0.75}, {"path": "c.jsonl", "weight": 0.25}],
            {"mix_strategy": "interleave_under", "dev_fraction": 0.1},
        ),
        (
            "dataset_mixture: {datasets: [{id: a/b, split: s, columns: [text], weight: 0.5}], test_split_size: 20}",
            [{"path": "a/b", "dataset_split": "s", "kept_fields": ["text"], "max_rows": 0.5}],
            {"mix_strategy": "concat", "dev_fraction": 20},
        ),
        (
            "dataset_mixer: {a/b: 0.5}, dataset_splits: [train_x, test_x], do_eval: true",
            [{"path": "a/b", "dataset_split": "train_x", "max_rows": 0.5}],
            {"dev_datasets": [{"path": "a/b", "dataset_split": "test_x", "name": "b_test_x"}]},
        ),
    ],
)
def test_mixtures(read, data, sources, expected):
    settings = read("sft", "", data=data)
    assert [{k: v for k, v in source.items() if k != "name"} for source in settings.data.train_datasets] == sources
    assert subset(settings, expected) == expected


@pytest.mark.parametrize(
    "data",
    [
        *("datasets: [{path: [1], data_files: 3}]", "datasets: [{name: x}]", "datasets: [{path: a, type: b}]"),
        *("dataset_mixture: {datasets: 3}", "dataset_mixture: {datasets: [{id: a, weight: 2}]}"),
        *("dataset_mixer: {a: x}", "dataset_mixer: {a: 0}", "datasets: [a/b], eval_strategy: steps"),
        "datasets: [{path: json, data_files: {test: a.jsonl}}]",
    ],
)
def test_a_bad_mixture_is_refused_by_name(read, data):
    with pytest.raises(InputError, match=data.partition(":")[0]):
        read("sft", "", data=data)


def test_random_keys_and_values_give_settings_or_an_error(write, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    rng, loaded = random.Random(0), 0
    keys = [*TRL.keys, *TRL.keys, *SPELLINGS, *sorted(SHARED)]
    values = [
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        0.5,
        1e30,
        "",
        "x",
        "auto",
        "none",
        "cosine_with_min_lr",
        [],
        ["x"],
        [[1]],
    ]
    values += [{}, {"x": None}, {"min_lr": "x"}, {"dtype": 1}, {"revision": []}, [{"path": "a", "columns": 3}]]
    for _ in range(600):
        config = {"model_name_or_path": "a/b", "dataset_name": "c/d", "use_peft": True}
        config |= {key: rng.choice(values) for key in rng.sample(keys, rng.randint(1, 3))}
        with suppress(InputError):
            loaded += bool(load_settings([write("config.json", json.dumps(config))], rng.choice(TRL_TASKS)))
    assert 50 < loaded < 550

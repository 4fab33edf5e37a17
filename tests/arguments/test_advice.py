"""The hint that an unknown key gets."""

import re

import pytest


def hint(message):
    named = re.search(r"nearest (?:known key|key of a source) is (\w+)", message)
    return named and named.group(1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("cutoff_len", "max_seq_len"),
        ("pref_loss", "dpo_loss_type"),
        ("pref_ftx", "sft_loss_ratio"),
        ("max_samples", "max_rows"),
        ("val_size", "dev_fraction"),
        ("micro_batch_size", "per_device_train_batch_size"),
        ("lora_model_dir", "lora_path"),
    ],
)
def test_another_trainers_key_gets_ours(refused, theirs, ours):
    assert hint(refused(f"--{theirs}", "1")) == ours


def test_packing_is_a_spelling_of_zero_padding(load):
    assert [load("--packing", value).data.zero_padding for value in ("true", "false")] == [True, False]


@pytest.mark.parametrize("key", ["adam_beta3", "min_length", "relora", "max_new_tokens", "x"])
def test_a_key_that_only_looks_like_one_of_ours_gets_no_hint(refused, key):
    message = refused(f"--{key}", "1")
    assert hint(message) is None and "Remove it" in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("max_setps", "max_steps"),
        ("LearningRate", "learning_rate"),
        ("warmup_step", "warmup_steps"),
        ("rank_lora", "lora_rank"),
        ("grad_accum_steps", "gradient_accumulation_steps"),
    ],
)
def test_a_slip_gets_the_key(refused, typed, meant):
    assert hint(refused(f"--{typed}", "1")) == meant


def test_a_key_for_another_task_is_not_given_as_this_ones(refused):
    assert "train_on_inputs, a key of sft and distill, not of dpo" in refused("--train_on_prompt")


def test_the_keys_of_a_source(refused):
    assert hint(refused("--train_datasets", '[{"path": "a", "max_samples": 1}]')) == "max_rows"
    assert hint(refused("--train_datasets", '[{"path": "a", "shards": 1}]')) is None


def test_every_name_in_the_tables_is_unknown_here_and_leads_to_a_key():
    from paddle_post.arguments.keys import KEYS
    from paddle_post.arguments.other_trainers import NO_KEY, OUR_KEY
    from paddle_post.arguments.paddlenlp_keys import known_keys
    from paddle_post.arguments.trl.keys import TRL_KEYS

    known = {key for task in KEYS for key in known_keys(task)}
    assert {name for name, _ in OUR_KEY.values()} <= known
    assert not {*known, *TRL_KEYS} & {*OUR_KEY, *NO_KEY}

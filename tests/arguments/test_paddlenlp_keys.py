import json

import pytest

from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddlenlp_keys import ALIASES, NO_EFFECT, OFF_VALUES


@pytest.mark.parametrize(
    ("theirs", "ours", "value"),
    [
        ("beta", "dpo_beta", 0.3),
        ("label_smoothing", "dpo_label_smoothing", 0.2),
        ("flash_mask", "use_attn_mask_start_row_indices", True),
        ("greedy_zero_padding", "greedy_intokens", False),
        ("max_length", "max_seq_len", 99),
        ("src_length", "max_prompt_len", 9),
        ("eval_dataset_path", "dev_dataset_path", "held_out.jsonl"),
    ],
)
def test_other_spellings_set_our_fields(write, load, theirs, ours, value):
    assert load(write("a.json", json.dumps({theirs: value}))).as_dict()[ours] == value


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("beta", "dpo_beta"),
        ("tensor_model_parallel_size", "tensor_parallel_degree"),
        ("pipeline_model_parallel_size", "pipeline_parallel_degree"),
    ],
)
def test_a_refusal_names_both_spellings(refused, theirs, ours):
    assert f"(as {theirs}): {ours} must be" in refused(f"--{theirs}", "0")


def test_a_file_may_give_both_spellings_only_with_one_value(write, load, refused):
    assert load(write("same.json", '{"beta": "2e-1", "dpo_beta": 0.2}')).training.dpo_beta == 0.2
    assert "beta (0.3) and dpo_beta (0.2)" in refused(write("differ.json", '{"beta": 0.3, "dpo_beta": 0.2}'))


def test_hints_are_reported_once_and_change_nothing(write, load, messages):
    config = write("a.json", '{"lazy": false, "dataloader_num_workers": 4, "fp16_opt_level": "O2"}')
    assert load(config, config, "--lazy") == load()
    assert [line.partition(":")[0] for line in messages] == [
        "lazy, dataloader_num_workers have no effect",
        "fp16_opt_level has no effect",
    ]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("pissa", False, True),
        ("eval_with_do_generation", "False", "True"),
        ("offset_alpha", 0, 0.1),
        ("sep_parallel_degree", 1, True),
        ("skip_data_intervals", [], [[1, 2]]),
        ("sep_parallel_degree", -1, 2),
    ],
)
def test_a_feature_we_lack_is_accepted_only_when_off(write, load, refused, key, off, on):
    assert load(write("off.json", json.dumps({key: off}))) == load()
    assert f"{key}: {json.dumps(on)} is not supported" in refused(write("on.json", json.dumps({key: on})))


def test_flags_can_turn_off_what_a_file_asks_for(write, load):
    config = write("a.yaml", "bf16: true\nlora: true\ntensor_parallel_degree: 8\nbeta: 0.5\n")
    settings = load(config, "--bf16", "false", "--lora", "false", "--tensor_model_parallel_size", "1")
    assert settings == load("--dpo_beta", "0.5")


def test_each_key_stands_in_one_table():
    """A key that gains a field must leave the table that refuses or ignores it."""
    names = [*KEYS["dpo"], *ALIASES["dpo"], *NO_EFFECT, *OFF_VALUES]
    assert [name for name in names if names.count(name) > 1] == []
    assert all(set(ALIASES[task].values()) <= set(KEYS[task]) for task in KEYS)

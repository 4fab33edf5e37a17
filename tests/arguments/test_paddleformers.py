"""What a key of PaddleFormers or ERNIEKit means, and what its absence does."""

import json
import random

import pytest

from paddle_post.arguments import load_settings, validate
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.paddleformers.keys import NO_EFFECT, OFF_VALUES, THEIR_KEYS, TRANSLATED
from paddle_post.common.errors import InputError
from tests.arguments.test_random_input import VALUES

KIT = "batch_size: 1, max_steps: 9"
TWO = "train_dataset_path: 'a.jsonl, b.jsonl', train_dataset_type: 'erniekit,messages'"
WEIGHTED = [{"path": "a.jsonl", "weight": 0.8, "name": "a"}, {"path": "b.jsonl", "weight": 0.2, "name": "b"}]
UNWEIGHTED = [{"path": "a.jsonl", "name": "a"}, {"path": "b.jsonl", "name": "b"}]


@pytest.fixture
def theirs(write):
    def theirs(keys, flags="", task="dpo"):
        config = write("x.yaml", f"{{stage: {task.upper()}, model_name_or_path: m, {keys}}}")
        return load_settings([config, *flags.split()], task).as_dict()

    return theirs


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {"lora": True, "bf16": True, "learning_rate": 5e-5, "zero_padding": False, "mix_strategy": "concat"}),
        ("", {"per_device_train_batch_size": 8, "recompute": False, "normalize_logps": False, "do_train": True}),
        (KIT, {"lora": True, "zero_padding": True, "normalize_logps": True, "num_samples_each_epoch": 6_000_000}),
        ("fine_tuning: Full, lora: true", {"lora": False}),
        ("lora: false", {"lora": True}),
        ("lora_alpha: -1", {"lora_alpha": None}),
        ("rslora: true, lora_rank: 32", {"lora_alpha": 4}),
        ("compute_type: fp16, bf16: true", {"bf16": False, "fp16": True}),
        ("compute_type: wint8", {"bf16": True, "weight_quantize_algo": "weight_only_int8"}),
        ("compute_type: nf4", {"bf16": True, "weight_quantize_algo": "nf4"}),
        ("compute_type: float32", {"bf16": False, "fp16": False}),
        ("fp16: true", {"bf16": True, "fp16": False}),
        ("batch_size: 3, per_device_train_batch_size: 5", {"per_device_train_batch_size": 3}),
        ("global_batch_size: 64, gradient_accumulation_steps: 2", {"global_batch_size": None}),
        ("recompute_granularity: core_attn", {"recompute": True, "recompute_granularity": "core_attn"}),
        (f"{KIT}, recompute_granularity: full", {"recompute": False}),
        ("recompute_granularity: null", {"recompute": False}),
        ("_attn_implementation: eager", {"use_flash_attention": False}),
        ("template: qwen3_nothink", {"chat_template": "chatml"}),
        ("template: llama3, template_backend: jinja", {"chat_template": None}),
        ("random_shuffle: false, tensorwise_offload_optimizer: true", {"shuffle": False, "offload_optim": True}),
        ("do_eval: true", {"do_train": False}),
        ("do_eval: true, do_train: true", {"eval_steps": 500}),
        ("max_steps: 90, num_train_epochs: 3, save_strategy: epoch", {"save_strategy": "steps", "save_steps": 30}),
        ("min_lr: 1e-6", {"min_lr": 0}),
        ("", {"lora_target_modules": ["all-linear"], "router_aux_loss_coef": 0}),
        ("use_expert_parallel: true, expert_model_parallel_size: 8", {"expert_parallel_degree": 8}),
        ("expert_model_parallel_size: 8, tensor_model_parallel_size: 2", {"expert_parallel_degree": 4}),
        ("expert_model_parallel_size: 2, context_parallel_size: 4", {"expert_parallel_degree": 1}),
        ("expert_model_parallel_size: -1, use_expert_parallel: true", {"expert_parallel_degree": 1}),
        (
            "context_parallel_size: 2, sharding_parallel_size: 8",
            {"context_parallel_degree": 2, "sharding_parallel_degree": 4},
        ),
        ("loss_type: orpo, sft_loss_ratio: 0.5", {"sft_loss_ratio": 0}),
        ("ref_model_update_steps: 5", {"ref_model_update_steps": -1}),
        (f"{TWO}, train_dataset_prob: '0.8,0.2'", {"train_datasets": UNWEIGHTED, "mix_strategy": "concat"}),
        (f"{TWO}, train_dataset_prob: '0.8,0.2', {KIT}", {"train_datasets": WEIGHTED, "mix_strategy": "random"}),
        (f"{TWO}, train_dataset_prob: [0.8, 0.2], mix_strategy: interleave_over", {"train_datasets": WEIGHTED}),
        (f"{TWO}, train_dataset_prob: '0,1'", {"train_datasets": None, "train_dataset_path": "b.jsonl"}),
        ("eval_dataset_path: 'a.jsonl,b.jsonl', eval_dataset_prob: '1,3'", {"dev_datasets": UNWEIGHTED}),
    ],
)
def test_the_job_is_the_one_that_they_would_run(theirs, keys, expected):
    values = theirs(keys)
    assert {key: values[key] for key in expected} == expected


def test_a_flag_or_an_override_has_the_last_word(theirs):
    values = theirs("fine_tuning: LoRA, batch_size: 2, max_steps: 3", "--lora false fp16=true global_batch_size=6")
    assert [values[key] for key in ("lora", "bf16", "fp16", "global_batch_size")] == [False, False, True, 6]
    values = theirs("lora: true", "fine_tuning=full report_to=[wandb,visualdl] --output_dir lr=1")
    assert [values[key] for key in ("lora", "report_to", "output_dir")] == [False, ["wandb", "visualdl"], "lr=1"]


def test_a_stage_flag_names_the_task_of_our_own_config_and_changes_nothing_else(write, load, refused):
    ours = write("ours.yaml", "seed: 1\ntrain_dataset_path: a,b.jsonl\n")
    assert load(ours, "--stage", "DPO") == load(ours)
    assert "PaddleFormers or ERNIEKit" in refused(ours, "--fine_tuning", "lora")


def test_the_log_gives_the_defaults_and_every_key_that_is_passed_over(theirs, messages):
    theirs(
        "lora: false, fuse_rope: true, beta: 0.3, lora_alpha: 64, attn_impl: flashmask, aux_loss_alpha: 1e-4",
        task="sft",
    )
    log = "\n".join(messages)
    assert 'config of PaddleFormers, whose defaults give fine_tuning "lora", compute_type "bf16"' in log
    assert (
        all(f"{key} has no effect" in log for key in ("lora", "fuse_rope", "beta", "aux_loss_alpha"))
        and "uses 16" in log
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("compute_type: wint4/8", "compute_type: "),
        ("context_parallel_size: 2, sharding_parallel_size: 3", "context_parallel_size must divide the sharding"),
        ("moe_aux_loss_lambda: 0.01", "moe_aux_loss_lambda: .*router_aux_loss_coef"),
        ("fine_tuning: freeze", "fine_tuning must be lora or full"),
        ("hidden_dropout_prob: 0.1", "hidden_dropout_prob: "),
        (f"{KIT}, attention_probs_dropout_prob: 0.1, use_flash_attention: false", "attention_probs_dropout_prob: "),
        ("optim: muon", "optim must be adamw or adamw_8bit"),
        ("template: kimi_k25", "template: "),
        ("truncation_strategy: left", "truncation_strategy: "),
        ("loss_type: or", "loss_type: "),
        ("train_dataset_path: 'a.jsonl#100'", "train_dataset_path: "),
        ("train_dataset_type: other", "train_dataset_type: "),
        (f"{TWO}, train_dataset_prob: '1.0'", "train_dataset_prob lists 1 and train_dataset_path 2"),
        ("mix_strategy: random", "mix_strategy random would make an epoch of 6,000,000"),
        ("mix_stratgy: random", "unknown key 'mix_stratgy'. The nearest known key is mix_strategy"),
    ],
)
def test_what_cannot_mean_the_same_is_refused_by_name(theirs, keys, expected):
    with pytest.raises(InputError, match=f"^x.yaml:1: {expected}"):
        theirs(keys)


def test_other_stages_are_refused(refused):
    assert 'stage: "VL-SFT" is not supported' in refused("--stage", "VL-SFT")


def test_each_key_stands_in_one_table():
    names = [*KEYS["dpo"], *TRANSLATED, *NO_EFFECT, *OFF_VALUES]
    assert len(set(names)) == len(names)


def test_random_values_give_valid_settings_or_an_input_error(write):
    rng, loaded = random.Random(0), 0
    pools = [list(TRANSLATED), list(KEYS["dpo"]), THEIR_KEYS, ["train_dataset_path", "eval_dataset_path", "max_steps"]]
    for _ in range(300):
        keys = {rng.choice(rng.choice(pools)): rng.choice([*VALUES, "a,b", "1,0", ","]) for _ in range(2)}
        try:
            settings = load_settings([write("x.json", json.dumps({"stage": "dpo", "model_name_or_path": "m"} | keys))])
        except InputError:
            continue
        loaded += 1
        assert validate(settings) == settings, keys
    assert loaded > 20

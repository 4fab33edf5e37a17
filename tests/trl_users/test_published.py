"""Published configs resolve to the job that TRL's parser makes of them, and train as its scripts do."""

import gc
import json
import shutil
from dataclasses import MISSING, fields
from functools import partial

import pytest
import torch
import transformers
import trl
from trl.trainer import base_trainer as trl_base

from paddle_post.arguments import load_settings
from paddle_post.arguments.intervals import in_steps
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.loss_types import loss_names
from paddle_post.arguments.paddlenlp_keys import known_keys
from paddle_post.arguments.trl.keys import SHARED, TRL_KEYS, TRL_TASKS
from paddle_post.common.errors import InputError
from paddle_post.training.launch import train
from paddle_post.training.optimizer import learning_rate
from tests.online import jobs
from tests.tiny import TEMPLATE, assert_close_weights, make_rows, metrics, read_lines, weights, write_rows
from tests.trl_users.published import CONFIGS, parsed_by_trl, published, script, write_config

SAME_NAMES = """num_train_epochs max_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 seed
    logging_steps save_strategy save_total_limit output_dir push_to_hub num_generations max_completion_length
    temperature top_p top_k num_iterations epsilon scale_rewards desirable_weight undesirable_weight"""
STEPS = 200
MINIMAL = {"model_name_or_path": "some/model", "dataset_name": "some/data"}
DISTILLATION = MINIMAL | {"teacher_model_name_or_path": "some/teacher", "use_peft": True}


@pytest.mark.parametrize(
    ("name", "config"), [*CONFIGS.items(), ("distill defaults", DISTILLATION)], ids=[*CONFIGS, "distill"]
)
def test_a_config_resolves_to_the_job_of_trl(name, config, tmp_path):
    task = name.split()[0]
    settings = load_settings(["--config", write_config(tmp_path / "config.yaml", config)], task)
    ours, training = settings.as_dict(), settings.training
    _, args, model, _ = parsed_by_trl(task, config, tmp_path)

    shared = [key for key in SAME_NAMES.split() if key in ours and hasattr(args, key)]
    assert {key: ours[key] for key in shared} == {key: getattr(args, key) for key in shared}
    assert training.recompute == bool(args.activation_checkpointing or args.gradient_checkpointing)
    assert settings.evaluation_strategy == args.eval_strategy
    state = transformers.TrainerState()
    state.compute_steps(args, STEPS)
    assert in_steps(training.save_steps, STEPS) == state.save_steps

    lora = trl.get_peft_config(model)
    assert ours["lora"] == bool(lora) and ours["weight_quantize_algo"] == ("nf4" if model.load_in_4bit else None)
    if lora:
        dropout = 0 if getattr(args, "disable_dropout", False) else lora.lora_dropout
        assert (ours["lora_rank"], ours["lora_alpha"], ours["lora_dropout"]) == (lora.r, lora.lora_alpha, dropout)
        assert set(ours["lora_target_modules"]) == (lora.target_modules or {"q_proj", "v_proj"})

    devices = config.get("num_processes") or config.get("nproc_per_node") or 1
    replies = args.per_device_train_batch_size * args.gradient_accumulation_steps * devices
    step = training.global_batch_size or training.per_device_train_batch_size * training.gradient_accumulation_steps
    assert step * ours.get("num_generations", 1) == replies
    assert settings.counts_packs == getattr(args, "packing", False)
    assert ours["max_conversation_len"] == getattr(args, "max_length", None)
    assert ours["shuffle"] == (args.train_sampling_strategy == "random")

    optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate)
    schedule = transformers.get_scheduler(
        args.lr_scheduler_type, optimizer, args.get_warmup_steps(STEPS), STEPS, args.lr_scheduler_kwargs
    )
    rates = [args.learning_rate * schedule.lr_lambdas[0](done) for done in range(STEPS)]
    assert [learning_rate(training, done + 1, STEPS) for done in range(STEPS)] == pytest.approx(rates, abs=1e-15)

    assert ours.get(f"{task}_beta") == getattr(args, "beta", None)
    if task == "dpo":
        assert loss_names(training) == args.loss_type
    elif task in ("kto", "grpo"):
        assert ours[f"{task}_loss_type"] == args.loss_type
    elif task == "rm":
        assert ours["score_l2_reg"] == ours["center_rewards_coefficient"] == 0

    (tmp_path / "args.json").write_text(json.dumps(ours))
    assert load_settings([str(tmp_path / "args.json")], task) == settings


def trl_fields(task):
    return {
        field.name: field
        for group in script(task).make_parser().dataclass_types
        for field in fields(group)
        if field.init
    }


@pytest.mark.parametrize("task", TRL_TASKS)
def test_every_field_of_trl_is_accounted_for_and_its_default_is_ours(task, tmp_path):
    theirs = trl_fields(task)
    assert not theirs.keys() - {*known_keys(task), *TRL_KEYS}
    assert not theirs.keys() & set(known_keys(task)) - SHARED

    base = DISTILLATION if task == "distill" else MINIMAL | {"use_peft": True}
    defaults = {name: one.default_factory() if one.default is MISSING else one.default for name, one in theirs.items()}
    spelt_out, omitted = (
        load_settings([write_config(tmp_path / "config.yaml", json.loads(json.dumps(config)))], task).as_dict()
        for config in (defaults | base, base)
    )
    differences = {key: (omitted[key], spelt_out[key]) for key in omitted if omitted[key] != spelt_out[key]}
    same_job = {
        "evaluation_strategy": (None, "no"),
        "dev_dataset_split": (None, "test"),
        "dpo_loss_type": ("sigmoid", ["sigmoid"]),
        "vllm_importance_sampling_mode": ("token_truncate", "sequence_mask"),  # only rollout_func reads it
    }
    assert differences == {key: pair for key, pair in same_job.items() if key in omitted}


@pytest.mark.parametrize("task", TRL_TASKS)
def test_no_switch_or_number_of_trl_is_silently_ignored(task, tmp_path, monkeypatch):
    idle = set()
    monkeypatch.setattr("paddle_post.arguments.loading.report_no_effect", idle.update)
    base = DISTILLATION if task == "distill" else MINIMAL | {"use_peft": True}
    base |= {"per_device_train_batch_size": 72} if task == "grpo" else {}

    def load(**changes):
        (tmp_path / "config.json").write_text(json.dumps(base | changes))
        return load_settings([str(tmp_path / "config.json")], task)

    unchanged, ignored = load(), []
    for name, field in trl_fields(task).items():
        if name in base or name in KEYS[task] or not isinstance(default := field.default, int | float):
            continue
        try:
            if load(**{name: not default if isinstance(default, bool) else default + 1}) == unchanged:
                ignored += [name] * (name not in idle)
        except InputError as error:
            assert name in str(error)
    # The sampler shuffles anyway.
    assert ignored == (["shuffle_dataset"] if task == "sft" else [])


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """Its template writes nothing after the end token, which only TRL would score in a preference."""
    folder = shutil.copytree(jobs.ending_often(tiny.model()), tmp_path_factory.mktemp("trl") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    return folder


@pytest.fixture
def same_as_the_script(model, tmp_path, monkeypatch):
    """Both programs get the config with the same flags, which make the job small and take the rows in order."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(trl_base, "send_telemetry", lambda *_, **__: None)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    lines, log = [], transformers.Trainer.log
    monkeypatch.setattr(
        transformers.Trainer, "log", lambda self, line, *rest: [lines.append(line), log(self, line, *rest)]
    )

    def check(task, config, rows, flags):
        (tmp_path / "data").mkdir()
        write_rows(tmp_path / "data" / "train.jsonl", rows)
        local = ("dataset_config", "dataset_num_proc", "model_revision")
        config = {key: value for key, value in config.items() if key not in local}
        argv = f"""--model_name_or_path {model} --dataset_name {tmp_path / "data"} --max_steps 4 --learning_rate 1e-3
            --adam_epsilon 1e-5 --logging_steps 1 --dtype float32 --bf16 false --attn_implementation sdpa
            --use_liger_kernel false --push_to_hub false --report_to none --disable_tqdm true {flags}""".split()
        ours, theirs = tmp_path / "ours", tmp_path / "theirs"
        own = ["--output_dir", str(ours), "--cache_dir", str(tmp_path / "cache")]
        train(load_settings([write_config(tmp_path / "config.yaml", config), *argv, *own], task))
        script(task).main(*parsed_by_trl(task, config, tmp_path, *argv, "--output_dir", theirs))

        for key in ("loss", "grad_norm", "learning_rate"):
            expected = [line[key] for line in lines if key in line]
            assert len(expected) == 4 and any(expected)
            assert list(metrics(ours, key).values()) == pytest.approx(expected, rel=2e-4, abs=2e-6), key
        assert_close_weights(weights(ours), weights(theirs), weights(model))
        return ours

    return check


def truncated(output):
    return json.loads((output / "data_report.json").read_text())["train"]["truncated"]


def test_the_losses_of_an_sft_recipe(same_as_the_script):
    rows = [{"messages": row["prompt"] + row["chosen"]} for row in make_rows(24, 0)]
    flags = "--train_sampling_strategy sequential --max_length 70"
    assert 0 < truncated(same_as_the_script("sft", published("sft", "OlympicCoder"), rows, flags)) < len(rows)


def test_the_losses_of_a_dpo_recipe(same_as_the_script):
    rows = [row | {"prompt": row["prompt"][-1:]} for row in make_rows(8, 0)]
    flags = "--train_sampling_strategy sequential --max_length 52 --padding_free false"
    assert 0 < truncated(same_as_the_script("dpo", published("dpo", "apo.yaml"), rows, flags)) < len(rows)


def test_the_losses_of_a_grpo_recipe(same_as_the_script, tmp_path, monkeypatch):
    def replay(prompts, trainer):
        lines = read_lines(tmp_path / "ours" / "rollouts.jsonl")
        lines = [line for line in lines if line["step"] == trainer.state.global_step + 1]
        assert len(lines) == len(prompts) == 16
        return {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids")} | {"logprobs": None}

    monkeypatch.setattr(trl, "GRPOTrainer", partial(trl.GRPOTrainer, rollout_func=replay))
    flags = """--shuffle_dataset false --use_vllm false --max_completion_length 10 --num_generations 8
        --per_device_train_batch_size 4 --reward_funcs tests.online.functions.evenness think_format_reward
        --reward_weights 1 0.5"""
    same_as_the_script("grpo", published("grpo", "DeepSeek"), jobs.ROWS, flags)

"""PaddleFormers' and ERNIEKit's example configs are the jobs that they describe, under every command."""

import json

import pytest

from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.files import write_json
from paddle_post.models.families import parse_spec
from paddle_post.parallel.layout import choose_layout
from paddle_post.planning import infer_task
from tests.models.families import folder_of
from tests.models.published import PUBLISHED
from tests.paddlenlp_users.published import CONFIGS, write_job
from tests.tiny import assert_identical_run, metrics, weights

# LoRA's rank, recompute, a replica's step, the mixture, the learning rate, and tensor x pipeline ranks.
JOBS = {
    "formers sft lora": (8, True, "4 examples", "concat", 1e-4, (1, 1)),
    "formers sft full_map": (None, True, "1 examples", "concat", 1e-5, (1, 1)),
    "formers sft full_tp_pp": (None, True, "4 packs", "concat", 1e-5, (2, 2)),
    "formers sft lora_tp_pp_ep": (8, True, "4 packs", "concat", 1e-4, (2, 2)),
    "formers dpo full": (None, True, "4 examples", "concat", 1e-6, (1, 1)),
    "formers dpo lora": (8, True, "4 examples", "concat", 1e-5, (1, 1)),
    "formers dpo lora_tp_pp": (8, True, "4 packs", "concat", 1e-5, (2, 2)),
    "formers dpo full_function_call": (None, True, "4 examples", "concat", 1e-6, (1, 1)),
    "kit sft 8k": (None, False, "8 packs", "random", 1e-5, (1, 1)),
    "kit sft lora_8k": (32, False, "8 packs", "concat", 1e-4, (1, 1)),
    "kit sft 21B": (None, True, "8 packs", "concat", 1e-5, (2, 1)),
    "kit dpo 8k": (None, False, "36 packs", "random", 5e-7, (1, 1)),
    "kit dpo lora_8k": (32, False, "36 packs", "random", 5e-7, (1, 1)),
}


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """Runs a command on job.yaml with the tiny model, where no GPU is visible."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    local = ["job.yaml", f"model_name_or_path={tiny.model()}", "output_dir=out", "cache_dir=cache"]
    return lambda name, more="": main([*name.split(), *local, *more.split()])


@pytest.mark.parametrize("name", JOBS)
def test_it_resolves_to_its_job_and_args_json_repeats_that(name, tmp_path):
    argv = [str(write_job(tmp_path, CONFIGS[name]))]
    task = name.split()[1]
    assert infer_task(argv) == task
    settings = load_settings(argv, task)
    model, data, training = settings.model, settings.data, settings.training
    size = training.per_device_train_batch_size * training.gradient_accumulation_steps
    assert JOBS[name] == (
        model.lora_rank if model.lora else None,
        training.recompute,
        f"{size} {'packs' if data.zero_padding else 'examples'}",
        data.mix_strategy,
        training.learning_rate,
        (training.tensor_parallel_degree, training.pipeline_parallel_degree),
    )
    assert (
        training.bf16 and model.use_flash_attention and training.unified_checkpoint and not training.global_batch_size
    )
    assert getattr(training, "normalize_logps", False) == name.startswith("kit dpo")
    write_json(tmp_path / "args.json", settings.as_dict())
    assert load_settings([str(tmp_path / "args.json")], task) == settings


def test_their_expert_ranks_fit_the_eight_gpus_that_they_are_meant_for(tmp_path):
    settings = load_settings([str(write_job(tmp_path, CONFIGS["formers sft lora_tp_pp_ep"]))], "sft")
    layout = choose_layout(settings, parse_spec(PUBLISHED["Qwen3-30B-A3B"], ""), 8)
    assert (layout.tensor * layout.expert, layout.pipeline, layout.copies(of_experts=True)) == (4, 2, 1)


def test_ernie_for_paddle_becomes_the_release_that_we_read(tmp_path):
    settings = load_settings([str(write_job(tmp_path, CONFIGS["kit sft 21B"]))], "sft")
    assert settings.model.model_name_or_path == "baidu/ERNIE-4.5-21B-A3B-PT"


def test_their_lora_adapts_the_experts(tiny, command, tmp_path):
    write_job(tmp_path, CONFIGS["kit sft 21B"] | {"fine_tuning": "LoRA", "tensor_parallel_degree": 1})
    model = folder_of("ernie4_5_moe", tiny)
    assert main(["train", "job.yaml", f"model_name_or_path={model}", "cache_dir=cache"]) == 0
    assert any(".experts." in name for name in weights(tmp_path / "output"))


@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("formers sft lora", [4, 4, 2]),
        ("formers sft full_map", [1] * 10),
        ("formers dpo lora", [4, 4, 2]),
        ("kit sft lora_8k", [10]),
    ],
)
def test_it_trains_for_an_epoch(name, examples, command, tmp_path):
    write_job(tmp_path, CONFIGS[name])
    assert command("train") == 0
    assert list(metrics(tmp_path / "out", "examples").values()) == examples and metrics(tmp_path / "out", "eval_loss")
    assert {"lora_" in tensor for tensor in weights(tmp_path / "out")} == {"lora" in name}


def test_random_draws_fill_every_step_and_train_repeats_a_run_from_its_args(command, tmp_path):
    write_job(tmp_path, CONFIGS["kit dpo lora_8k"])
    assert command("train", "max_steps=2 warmup_steps=0 packing=false") == 0
    assert list(metrics(tmp_path / "out", "examples").values()) == [36, 36]  # of 10 rows
    assert main(["train", "out/args.json", "output_dir=again"]) == 0
    assert_identical_run(tmp_path / "again", tmp_path / "out")


def test_the_other_commands_read_the_same_job(command, tmp_path, capsys):
    write_job(tmp_path, CONFIGS["formers dpo full"])
    assert command("plan", "--gpus 2 --memory 80") == 0
    assert "Task dpo" in (plan := capsys.readouterr().out) and "in bf16" in plan
    assert command("preprocess dpo") == command("inspect dpo") == 0
    assert json.loads((tmp_path / "out" / "data_report.json").read_text())["train"]["rows_used"] == 10
    for other in ("sft", "kto", "inspect sft", "preprocess rm"):
        assert command(other) == 2
        assert "stage is DPO, but the command is for" in capsys.readouterr().err
    assert command("dpo") == 0
    assert list(metrics(tmp_path / "out", "examples").values()) == [4, 4, 2]

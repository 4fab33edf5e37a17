import gc
import json
import re
import shlex
import shutil
import sys

import numpy as np
import paddle
import pytest

from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.quantization import NF4_LEVELS
from paddle_post.ops import reference
from paddle_post.packing import StepPlan
from paddle_post.parallel.layout import choose_layout
from paddle_post.planning import GIB, Cluster, Planner, infer_task
from paddle_post.training.start.job import batching_for
from tests.evaluation.commands import command
from tests.forests import forest_of
from tests.models.families import build, save
from tests.models.published import PUBLISHED
from tests.planning.on_ranks import allocated
from tests.shared_data import ROOT
from tests.tiny import metrics, run, write_rows

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64}
PARAMETERS, IN_LAYERS, IN_ADAPTER = 8_030_261_248, 6_979_321_856, 20_971_520  # as published; peft's for rank 8


def weightless(tiny, folder, sizes):
    for path in tiny.model().glob("tokenizer*"):
        shutil.copy(path, folder)
    (folder / "config.json").write_text(json.dumps(sizes))
    return folder


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    model = weightless(tiny, tmp_path_factory.mktemp("8b"), LLAMA_8B)
    return str(tiny.config(model / "run", model_name_or_path=model, bf16=True, max_seq_len=512, global_batch_size=16))


def estimate(config, ranks, *flags):
    return Planner(load_settings([config, *flags]), Cluster(ranks, 80 * GIB)).estimate({})


def start_counting():
    gc.collect()
    paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    return allocated()


def whole_run(config, cluster, *flags, task="dpo"):
    planner = Planner(load_settings([str(config), *flags], task), cluster)
    return planner.whole_run(planner.estimate({}))


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("", (6, 4, 8)),
        ("--bf16 false", (4, 4, 8)),
        ("--sharding stage1", (2.5, 4, 1)),
        ("--sharding stage2", (2.5, 0.5, 1)),
        ("--sharding stage3", (0.75, 0.5, 1)),
        ("--tensor_parallel_degree 4 --sharding stage1", (1, 1, 1)),
        ("--offload_optim", (6, 4, 0)),
        ("--optim adamw_8bit", (6, 4, 2)),
        ("--device cpu --emulate_precision", (4, 4, 8)),
    ],
)
def test_bytes_a_parameter(config, flags, shares):
    np.testing.assert_allclose(np.array(estimate(config, 8, *flags.split()).memory[:3]) / PARAMETERS, shares, rtol=2e-3)


@pytest.mark.parametrize(
    ("flags", "in_layers", "in_tables"),
    [
        ("", 2, 2),
        ("--bf16 false", 4, 4),
        ("--bf16 false --device cpu", 2, 2),  # as it was published
        ("--fp32_embeddings_and_head", 2, 4),
        ("--weight_quantize_algo nf4", 0.5625, 2),
        ("--weight_quantize_algo weight_only_int8", 1, 2),
    ],
)
def test_bytes_a_frozen_parameter(config, flags, in_layers, in_tables):
    memory = estimate(config, 1, "--lora", *flags.split()).memory
    frozen = in_layers * IN_LAYERS + in_tables * (PARAMETERS - IN_LAYERS)
    assert memory[:3] == (pytest.approx(frozen + 4 * IN_ADAPTER, rel=2e-3), 4 * IN_ADAPTER, 8 * IN_ADAPTER)


@pytest.mark.parametrize(("name", "sizes", "card"), [("8b_12gb", LLAMA_8B, 12e9), ("70b_80gb", LLAMA_70B, 80e9)])
def test_the_qlora_configs_fit_their_cards_with_full_packs(tiny, tmp_path, name, sizes, card):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "chosen": "a" * 2020, "rejected": "b" * 2020}])
    paths = {"model_name_or_path": weightless(tiny, tmp_path, sizes), "train_dataset_path": rows, "cache_dir": tmp_path}
    flags = [f"--{key}={value}" for key, value in paths.items()]
    planned = estimate(str(ROOT / "configs" / f"qlora_{name}.json"), 1, *flags)
    assert planned.largest_pack == 4096 and 0.7 * card < planned.memory.total < card


@pytest.mark.parametrize(
    ("name", "sizes", "length", "planned_gib"),
    [
        ("dpo_ernie_21b_a3b", PUBLISHED["ERNIE-4.5-21B-A3B-PT"], 8192, 57),
        ("dpo_qwen3_30b_a3b", PUBLISHED["Qwen3-30B-A3B"], 8192, 48),
        ("dpo_qwen3_5_35b_a3b", PUBLISHED["Qwen3.5-35B-A3B"], 8192, 55),
        ("dpo_gpt_oss_20b", PUBLISHED["gpt-oss-20b"], 8192, 57),
        ("sft_8b_128k", LLAMA_8B | {"max_position_embeddings": 131072}, 131072, 50),
    ],
)
def test_the_configs_for_experts_and_a_long_context_fit_one_node(tiny, tmp_path, name, sizes, length, planned_gib):
    """With full packs, on cards of 80 GB. The figures are those of docs/parallelism.md."""
    task, half = name[:3], length // 2 - 50
    pair = {"prompt": "?", "chosen": "a" * half, "rejected": "b" * half}
    rows = write_rows(tmp_path / "rows.jsonl", [pair if task == "dpo" else {"prompt": "?", "completion": "ab" * half}])
    paths = {"model_name_or_path": weightless(tiny, tmp_path, sizes), "train_dataset_path": rows, "cache_dir": tmp_path}
    flags = [str(ROOT / "configs" / f"{name}_one_node.json"), *(f"--{key}={value}" for key, value in paths.items())]
    planned = Planner(load_settings(flags, task), Cluster(8, 80e9)).estimate({})
    assert planned.largest_pack == length and planned.memory.total < 80e9
    assert round(planned.memory.total / GIB) == planned_gib


def test_experts_are_divided_and_a_long_pack_gets_context_ranks(tiny, tmp_path, capsys):
    def listed(sizes, length, *flags):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "a" * (length - 100)}] * 8)
        paths = ["--model_name_or_path", weightless(tiny, tmp_path, sizes), "--train_dataset_path", rows]
        job = ["--task", "sft", "--bf16", "--max_seq_len", length, "--cache_dir", tmp_path, *paths]
        return command(capsys, "plan", *job, "--gpus", 4, "--memory", 80, "--all", *flags)[0]

    sizes = PUBLISHED["granite-3.1-1b-a400m-instruct"] | {"num_hidden_layers": 2}
    short, long = listed(sizes, 512), listed(sizes, 8192)
    assert "--expert_parallel_degree 4" in short and "--context_parallel_degree" not in short
    assert "--context_parallel_degree 2 --expert_parallel_degree 2" in long


def test_plain_ops_widen_a_quantized_matrix_in_little_more_than_its_own_room(monkeypatch):
    rng, at_once = np.random.default_rng(0), 1 << 14
    codes, scales = rng.integers(256, size=(1000, 128), dtype=np.uint8), rng.random((1000, 4), np.float32)
    matrix = reference.QuantizedMatrix(paddle.to_tensor(codes), paddle.to_tensor(scales))
    monkeypatch.setattr(reference, "WIDENED_AT_ONCE", at_once)
    before = start_counting()
    widened = reference.widened(matrix, "float16")
    assert allocated("peak") - before < 2 * 1000 * 256 + 6.5 * at_once
    levels = NF4_LEVELS[np.stack([codes >> 4, codes & 15], axis=-1)].reshape(1000, 256)
    np.testing.assert_allclose(widened.numpy(), levels * scales.repeat(64, axis=1), rtol=1e-3, atol=1e-7)


def test_bubble_traffic_and_sharing_follow_the_real_packs(config):
    planner = Planner(load_settings([config, "--pipeline_parallel_degree", "4", "--max_steps", "1"]), Cluster(4, GIB))
    piped = planner.estimate({})
    packs = StepPlan(planner.data, batching_for(planner.settings, planner.spec, piped.layout, "gpu")).packs(1)
    forests = [forest_of([planner.data[index] for index in pack.examples], multiple=256) for pack in packs]
    replies = [reply for pack in packs for index in pack.examples for reply in planner.data[index].replies]
    apart = sum(np.flatnonzero(path.scored)[-1] for (path,) in replies)
    length = max(len(forest.tokens) for forest in forests)
    assert piped.shared == pytest.approx(1 - sum(forest.real_tokens for forest in forests) / apart)
    assert piped.bubble == pytest.approx(3 / (len(packs) + 3)) and piped.largest_pack == length
    assert piped.traffic == (0, 0, 2 * len(packs) * length * 4096 * 4, 0, 0, 0)
    assert estimate(config, 2).traffic == (0, 0, 0, 4 * PARAMETERS, 0, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"recompute": True, "lora": True, "weight_quantize_algo": "nf4"},
        {"lora": True, "lora_dropout": 0.1},
        {"bf16": True, "emulate_precision": True},
        {"bf16": True, "lora": True},
        {"use_flash_attention": False},
    ],
)
def test_planned_tensors_are_those_that_paddle_allocates(tiny, tmp_path, changes):
    """By Paddle's own count, which unlike resident memory is the same in every run."""
    model = tiny.model(hidden_size=128, intermediate_size=384, num_hidden_layers=8)
    settings = {"model_name_or_path": model, "device": "cpu", "max_steps": 2, "max_seq_len": 300} | changes
    planned = estimate(str(tiny.config(tmp_path / "run", **settings)), 1).memory
    before = start_counting()
    tiny.train(tmp_path / "run", **settings)
    assert 0.9 < (planned.total - planned.overhead) / (allocated("peak") - before) < 1.15


OWN_SIZES = {
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 3, "hidden_size_per_layer_input": 24},
    "qwen3_5_text": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "lfm2": {},
    "nemotron_h": {"mamba_head_dim": 32, "layer_types": ["mamba", "mlp", "mamba", "attention", "moe", "mamba"]},
}


@pytest.mark.parametrize(
    "name",
    ["gemma3_text", "olmo3", "phi3", "granitemoe", "qwen2_moe", "deepseek_v3", "gpt_oss", "gemma4_moe", *OWN_SIZES],
)
@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"lora": True, "lora_target_modules": ["all-linear"]}, marks=pytest.mark.thorough)],
    ids=["full", "lora"],
)
def test_planned_tensors_of_other_families(tiny, tmp_path, name, changes):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6, "layer_types": None}
    sizes |= {"rope_parameters": None} if name == "phi3" else OWN_SIZES.get(name, {})
    model = save(build(name, **sizes), tiny, tmp_path / "model")
    settings = {"model_name_or_path": model, "device": "cpu", "max_steps": 2, "global_batch_size": 3} | changes
    planned = estimate(str(tiny.config(tmp_path / "run", **settings)), 1).memory
    before = start_counting()
    tiny.train(tmp_path / "run", **settings)
    assert 0.85 < (planned.total - planned.overhead) / (allocated("peak") - before) < 1.15


@pytest.mark.parametrize("flags", [[], ["--global_batch_size", "null", "--sharding", "stage2"]])
def test_each_listed_layout_fits_and_its_flags_give_it(config, capsys, flags):
    assert main(["plan", config, *flags, "--gpus", "16", "--memory", "13", "--all"]) == 0
    output = capsys.readouterr().out
    listed = re.findall(r"^ ?\d+\. (\D.*)\n +(--.*)", re.split(r"\n\n", output)[2], re.MULTILINE)
    memories = [float(line.split()[1]) for line in output.split("\n\n")[1].splitlines()[2:]]
    assert len(listed) == len(memories) > 10 and max(memories) <= 13 and "--offload_optim true" in output
    model = Planner(load_settings([config]), Cluster(16, GIB)).spec
    for name, changes in listed:
        assert str(choose_layout(load_settings([config, *flags, *changes.split()]), model, 16)) == name


def test_a_note_says_that_lora_sft_may_train_the_head(config, capsys):
    for flags, is_noted in [([], True), (["--lora_modules_to_save", "lm_head"], False)]:
        out, _ = command(capsys, "plan", config, "--task", "sft", "--lora", "--gpus", 1, "--memory", 80, *flags)
        assert ("The head is taken to be frozen" in out) == is_noted


def test_flash_attention_comes_before_another_parallel_degree(config, capsys):
    def first_layout():
        main(["plan", config, "--lora", "--use_flash_attention", "false", "--gpus", "2", "--memory", "21"])
        return re.search(r"^1\. \D.*\n +(.*)", capsys.readouterr().out, re.MULTILINE)[1]

    assert estimate(config, 2, "--lora", "--use_flash_attention", "false").memory.total > 21 * GIB
    assert first_layout().removesuffix(" --sharding stage1") == "--use_flash_attention true"


def test_a_gpu_job_in_float32_is_timed_and_advised_as_such(config, capsys):
    words = ["plan", config, "--bf16", "false", "--gpus", "8", "--save_steps", "1", "--max_steps", "9"]
    assert main([*words, "--memory", "80"]) == 0
    printed = capsys.readouterr().out
    assert "a peak of 67 TFLOP/s" in printed and re.search(r"9 checkpoints .*--save_total_limit", printed)
    assert main([*words, "--memory", "4"]) == 1
    assert re.search(r"Try --bf16 true, .*more ranks", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "remedy"), [("--memory 12", "--weight_quantize_algo nf4"), ("--memory 20 --bf16 false", "--bf16 true")]
)
def test_coarser_numbers_are_offered_where_nothing_else_fits(config, capsys, flags, remedy):
    words = ["plan", config, "--lora", "--gpus", "1", *flags.split()]
    assert main(words) == 1
    offered = re.search(r"a rank: (.*)\. Or try", capsys.readouterr().err)[1]
    assert offered.startswith(remedy) and main([*words, *offered.split()]) == 0
    assert "(as given)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "idle"), [("--global_batch_size 8", None), ("--global_batch_size 6", 2), ("--global_batch_size null", 4)]
)
def test_ranks_without_an_example_are_warned_of(config, capsys, flags, idle):
    """The 19 rows fill four packs."""
    main(["plan", config, "--lora", "--gpus", "8", "--memory", "80", "--all", "--max_seq_len", "600", *flags.split()])
    output = capsys.readouterr().out
    assert output.count("Warning") == 2 * bool(idle)
    assert not idle or f"Warning: {idle} of the 8 ranks would have no example" in output


@pytest.mark.parametrize(
    "changes",
    [
        {"save_steps": 2, "keep_checkpoint_steps": 3, "num_train_epochs": 2.2, "save_dtype": "bfloat16"},
        {"save_strategy": "epoch", "global_batch_size": None, "max_seq_len": 600, "lora": True, "lora_rank": 64},
    ],
)
def test_the_launch_command_runs_the_planned_steps_and_fills_the_planned_disk(tiny, tmp_path, capsys, changes):
    output = tmp_path / "my run"
    config = tiny.config(output, device="cpu", model_name_or_path=tiny.model(hidden_size=128), **changes)
    assert main(["plan", str(config), "--ranks", "1", "--memory", "4"]) == 0
    printed = capsys.readouterr().out
    program, *words = shlex.split(printed.partition("Launch it:\n")[2].splitlines()[0])
    assert program == "paddle-post" and main(words) == 0
    assert int(re.search(r"Steps +(?:about )?(\d+)", printed)[1]) == max(metrics(output))
    disk = whole_run(config, Cluster(1, GIB)).disk
    assert disk.checkpoints == len(list(output.glob("checkpoint-*"))) > 1
    assert disk.total == pytest.approx(sum(path.stat().st_size for path in output.rglob("*.safetensors")), rel=0.01)


def test_several_nodes_get_the_launchers_flags(config, capsys):
    main(["plan", config, "--gpus", "12", "--memory", "80"])
    launcher = "python -m paddle.distributed.launch --nnodes 2 --master HOST:8090 --gpus 0,1,2,3,4,5"
    assert f"\n  {launcher} paddle-post dpo {config} " in capsys.readouterr().out


def test_hours_are_the_arithmetic_at_the_stated_rate(tiny, config, tmp_path):
    """Six FLOPs a weight and token, and two more for the reference, which scores a reply once."""
    rows = [{"prompt": str(number), "chosen": "a" * 240, "rejected": "b" * 240} for number in range(8)]
    flags = ["--train_dataset_path", str(write_rows(tmp_path / "rows.jsonl", rows)), "--global_batch_size", "4"]
    cluster, one_pass = Cluster(1, GIB, peak_flops=100e12, utilisation=0.5), 2 * 7.5e9 * 8 * 512 / 50e12
    runs = [whole_run(config, cluster, *flags, *more) for more in ([], ["--dpo_loss_type", "simpo"], ["--lora"])]
    assert [run.steps for run in runs] == [4] * 3
    assert [run.seconds / one_pass for run in runs] == pytest.approx([2 * 3 + 1, 2 * 3, 2 * 2 + 1], rel=0.03)


def test_host_memory_holds_offloaded_moments_and_a_background_save(config):
    def node_memory(ranks, flags):
        return whole_run(config, Cluster(ranks, GIB), *flags.split()).node_memory / PARAMETERS

    assert node_memory(1, "--offload_optim") == pytest.approx(2 * 8, rel=0.03), "a process may pin half the RAM"
    plain = node_memory(16, "--sharding stage1")
    assert node_memory(16, "--sharding stage1 --offload_optim") - plain == pytest.approx(8 / 2, rel=0.03)
    assert node_memory(16, "--sharding stage1 --unified_checkpoint_config async_save") - plain == pytest.approx(12 / 2)


def test_when_nothing_fits_the_command_fails_and_it_needs_no_paddle(config):
    code = "import sys; sys.modules['paddle'] = None; from paddle_post.cli import main; sys.exit(main())"
    result = run(sys.executable, "-c", code, "plan", config, "--gpus=3", "--memory=8", "--tensor_parallel_degree=2")
    assert result.returncode == 1 and "--lora true" in result.stderr, result.stderr
    assert "can't run there: tensor_parallel_degree 2" in result.stdout and "These come closest" in result.stdout


@pytest.mark.parametrize(
    "flags", ["--gpus 0 --memory 1", "--gpus 1 --memory nan", "--gpus 1", "--gpus 1 --memory 1 --utilisation 40"]
)
def test_bad_sizes_are_refused(config, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", config, *flags.split()])


def test_the_task_follows_from_keys_and_then_from_names(tmp_path):
    for name in ("args.json", "my_rm.json"):
        (tmp_path / name).write_text('{"seed": 1}')
    plain, named = str(tmp_path / "args.json"), str(tmp_path / "my_rm.json")
    assert [infer_task(argv) for argv in ([plain], [named], [named, "--kto_beta", "1"])] == ["dpo", "rm", "kto"]
    assert infer_task(["--configs", "defaults_sft", "--seed", "1"]) == "sft"

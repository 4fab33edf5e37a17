import gc
import json
import re
import shutil
import sys

import numpy as np
import paddle
import pytest

from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.packing import StepPlan
from paddle_post.parallel.layout import choose_layout
from paddle_post.planning import GIB, Cluster, Planner, infer_task
from paddle_post.training.job import batching_for
from tests.forests import forest_of
from tests.tiny import run

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PARAMETERS, IN_LAYERS, IN_ADAPTER = 8_030_261_248, 6_979_321_856, 20_971_520  # as published; peft's for rank 8


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    """Of a model that has no weights."""
    model = tmp_path_factory.mktemp("8b")
    for path in tiny.model().glob("tokenizer*"):
        shutil.copy(path, model)
    (model / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(tiny.config(model / "run", model_name_or_path=model, bf16=True, max_seq_len=512, global_batch_size=16))


def estimate(config, ranks, *flags):
    return Planner(load_settings([config, *flags]), Cluster(ranks, 80 * GIB)).estimate({})


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("", (4, 4, 8)),
        ("--sharding stage1", (4, 4, 1)),
        ("--sharding stage2", (4, 0.5, 1)),
        ("--sharding stage3", (0.5, 0.5, 1)),
        ("--tensor_parallel_degree 4 --sharding stage1", (1, 1, 1)),
        ("--offload_optim", (4, 4, 0)),
    ],
)
def test_bytes_a_parameter(config, flags, shares):
    np.testing.assert_allclose(np.array(estimate(config, 8, *flags.split()).memory[:3]) / PARAMETERS, shares, rtol=1e-3)


def test_frozen_matrices_are_low_on_a_gpu_only(config):
    on_gpu, on_cpu = (estimate(config, 1, "--lora", "--device", device).memory for device in ("gpu", "cpu"))
    assert on_cpu[:3] == (4 * (PARAMETERS + IN_ADAPTER), 4 * IN_ADAPTER, 8 * IN_ADAPTER)
    assert on_cpu.weights - on_gpu.weights == 2 * IN_LAYERS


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
    assert piped.traffic == (0, 0, 2 * len(packs) * length * 4096 * 4, 0)
    assert estimate(config, 2).traffic == (0, 0, 0, 4 * PARAMETERS)


@pytest.mark.parametrize("changes", [{}, {"recompute": True}, {"lora": True}, {"use_flash_attention": False}])
def test_planned_tensors_are_those_that_paddle_allocates(tiny, tmp_path, changes):
    """By Paddle's own count, which unlike resident memory is the same in every run."""
    model = tiny.model(hidden_size=128, intermediate_size=384, num_hidden_layers=8)
    settings = {"model_name_or_path": model, "device": "cpu", "max_steps": 2, "max_seq_len": 300} | changes
    planned = estimate(str(tiny.config(tmp_path / "run", **settings)), 1).memory
    gc.collect()
    before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
    paddle.base.core.host_memory_stat_reset_peak_value("Allocated", 0)
    tiny.train(tmp_path / "run", **settings)
    peak = paddle.base.core.host_memory_stat_peak_value("Allocated", 0) - before
    assert 0.9 < (planned.total - planned.other) / peak < 1.15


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


def test_when_nothing_fits_the_command_fails_and_it_needs_no_paddle(config):
    code = "import sys; sys.modules['paddle'] = None; from paddle_post.cli import main; sys.exit(main())"
    result = run(sys.executable, "-c", code, "plan", config, "--gpus=3", "--memory=8", "--tensor_parallel_degree=2")
    assert result.returncode == 1 and "--lora true" in result.stderr, result.stderr
    assert "can't run there: tensor_parallel_degree 2" in result.stdout and "These come closest" in result.stdout


@pytest.mark.parametrize("flags", ["--gpus 0 --memory 1", "--gpus 1 --memory nan", "--gpus 1"])
def test_bad_sizes_are_refused(config, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", config, *flags.split()])


def test_the_task_follows_from_keys_and_then_from_names(tmp_path):
    for name in ("args.json", "my_rm.json"):
        (tmp_path / name).write_text('{"seed": 1}')
    plain, named = str(tmp_path / "args.json"), str(tmp_path / "my_rm.json")
    assert [infer_task(argv) for argv in ([plain], [named], [named, "--kto_beta", "1"])] == ["dpo", "rm", "kto"]
    assert infer_task(["--configs", "defaults_sft", "--seed", "1"]) == "sft"

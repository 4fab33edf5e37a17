"""The trainer's GPU branch on stand-ins, with real 16-bit tensors, against its CPU branch in float32."""

import json
import re
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_post.training.trainer import Trainer
from tests.gpu.stand_ins import Gpu, short_start
from tests.launching import launch_cases
from tests.shared_data import ROOT
from tests.tiers import in_tier
from tests.tiny import assert_identical_run, assert_same_run, metrics, read_lines, weights, write_rows

STEPS = {"max_steps": 2, "global_batch_size": 4, "max_seq_len": 256}  # several packs a step
LORA = {"lora": True, "lora_dropout": 0.1, "lora_modules_to_save": ["norm"], "learning_rate": 5e-3}
BF16 = {"bf16": True}
RUNS = {
    "dpo": ("dpo", {}, BF16),
    "sft-recompute": ("sft", {"recompute": True}, {"fp16": True, "scale_loss": 1024}),
    "kto-lora": ("kto", LORA | {"weight_quantize_algo": "nf4"}, BF16),
    "rm": ("rm", {}, BF16),
    "aot-square": ("dpo", {"dpo_loss_type": "aot", "use_flash_attention": False}, {"fp16": True, "scale_loss": 64}),
}
LAYOUTS = {
    "data": ("dpo", {"offload_optim": True}),
    "stage1": ("dpo", {"sharding": "stage1"}),
    "stage2": ("dpo", {"sharding": "stage2"}),
    "stage3": ("kto-lora", {"sharding": "stage3"}),
    "tensor": ("dpo", {"tensor_parallel_degree": 2}),
    "sequence": ("kto-lora", {"tensor_parallel_degree": 2, "sequence_parallel": True}),
    "pipeline": ("dpo", {"pipeline_parallel_degree": 2}),
}
LAYOUTS = in_tier(LAYOUTS, thorough=["stage1", "tensor"])
ON_EVERY_RANK = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from paddle_post.common.runtime import start_paddle
start_paddle("cpu")
from tests.gpu.on_ranks import prepare
prepare({{folder!r}})
"""


def with_head_norms(llama, folder):
    """As a Qwen3."""
    shutil.copytree(llama, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3", "architectures": None}))
    rng = np.random.default_rng(0)
    names = [f"model.layers.{layer}.self_attn.{side}_norm.weight" for layer in range(2) for side in "qk"]
    norms = {name: rng.uniform(0.7, 1.3, 8).astype(np.float32) for name in names}
    save_file(load_file(folder / "model.safetensors") | norms, folder / "model.safetensors")
    return folder


@contextmanager
def on_gpu():
    """The stand-in gains `step_waits`: for each step, where the host waited."""
    learn, device = Trainer.train_step, Gpu()
    device.step_waits = []

    def watched(trainer, step):
        device.waits.clear()
        learn(trainer, step)
        device.step_waits.append(list(device.waits))

    with device.installed(), short_start(), patch.object(Trainer, "train_step", watched):
        yield device


class Runs:
    def __init__(self, tiny, folder):
        self.tiny, self.folder, self.devices = tiny, folder, {}
        self.model = with_head_norms(tiny.model(attention_bias=True, intermediate_size=64), folder / "model")
        self.dev_chats = write_rows(folder / "dev.jsonl", [{"messages": chat} for chat in tiny.chats[:2]])
        for name, (task, _, precision) in RUNS.items():
            tiny.train(folder / f"{name}-cpu", task, **self.settings(name))
            with on_gpu() as self.devices[name]:
                tiny.train(folder / name, task, **self.settings(name), **precision)

    def settings(self, name):
        task, changes, _ = RUNS[name]
        data = (
            {"train_dataset_path": self.tiny.chats_path, "dev_dataset_path": self.dev_chats, "do_eval": True}
            if task == "sft"
            else {}
        )
        return {"model_name_or_path": self.model} | STEPS | data | changes

    def assert_near(self, actual, expected):
        """Within 16 bits' rounding, which a lost gradient, a wrong mask or a missing update is far outside."""
        for key, limit in (("loss", 0.02), ("grad_norm", 0.05), ("eval_loss", 0.02)):
            assert metrics(expected, key) or (key == "eval_loss" and "sft" not in expected.name)
            assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=limit), key
        ours, theirs, start = weights(actual), weights(expected), weights(self.model)
        assert theirs and ours.keys() == theirs.keys()
        for name in theirs:
            origin = start.get(name.removeprefix("base_model.model."), 0)
            assert np.linalg.norm(ours[name] - theirs[name]) < 0.35 * np.linalg.norm(theirs[name] - origin), name


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    return Runs(tiny, tmp_path_factory.mktemp("gpu"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_in_16_bits_follows_the_one_in_float32(runs, name):
    runs.assert_near(runs.folder / name, runs.folder / f"{name}-cpu")


def test_a_run_in_float32_is_the_cpus(runs, tmp_path):
    with on_gpu() as device:
        runs.tiny.train(tmp_path / "run", **runs.settings("dpo"))
    assert_same_run(tmp_path / "run", runs.folder / "dpo-cpu", runs.model, without=["eval_loss"])
    assert device.calls["norm_forward"] and not device.calls["flashmask_attention"]


def test_the_fused_kernels_run_on_few_shapes(runs):
    device = runs.devices["dpo"]
    fused = {"norm_forward", "fused_rotary_position_embedding", "fused_linear_param_grad_add", "swiglu"}
    assert set(device.calls) >= fused | {"flashmask_attention", "adamw", "squared_l2_norm", "upload"}
    assert device.pack_lengths == {256}


@pytest.mark.parametrize(
    ("name", "passes"), [("dpo", 1), ("sft-recompute", 1), ("rm", 1), ("kto-lora", 2), ("aot-square", 2)]
)
def test_the_host_waits_only_after_a_pass_over_all_packs_and_for_the_norm(runs, name, passes):
    """KTO and AOT need the step's scores before its backward pass. The first step also makes rope's tables."""
    assert runs.devices[name].step_waits[1:] == [["engine.py"] * passes + ["optimizer.py"]]


def test_deterministic_leaves_no_sum_to_chance(runs, tmp_path):
    """Ranked replies share their prompt's last state and their first tokens, and each is in several pairs."""
    replies = ["yes red", "yes blue", "yes cat", "yes", "no", "tea"]
    rows = [{"prompt": word, "replies": replies, "scores": [6, 5, 4, 3, 2, 1]} for word in ("sun", "rain")]
    data = {"train_dataset_path": write_rows(tmp_path / "lists.jsonl", rows), "field_human": "prompt"}
    settings = runs.settings("dpo") | BF16 | data | {"field_replies": ["replies"], "field_score": "scores"}
    with on_gpu() as usual:
        runs.tiny.train(tmp_path / "usual", **settings)
    with on_gpu() as device:
        runs.tiny.train(tmp_path / "run", **settings, full_determinism=True)
        assert device.flags == usual.flags, "the flags are put back"
    assert usual.races == {"flashmask.py", "linear.py", "pack_pass.py", "reference.py"} and not device.races
    runs.assert_near(tmp_path / "run", tmp_path / "usual")


def test_offloaded_moments_give_the_same_run_and_resume(runs, tmp_path):
    settings = runs.settings("dpo") | BF16 | {"offload_optim": True, "save_steps": 1}
    with on_gpu() as device:
        whole = runs.tiny.train(tmp_path / "whole", **settings)
        resumed = runs.tiny.train(tmp_path / "resumed", **settings, resume_from_checkpoint=whole / "checkpoint-1")
    assert device.calls["download"] == 2 * device.calls["adamw"] > 0
    assert device.step_waits[0] == runs.devices["dpo"].step_waits[0]
    assert_identical_run(whole, runs.folder / "dpo")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def layouts(runs):
    cases = [
        (RUNS[name][0], runs.tiny.config(runs.folder / layout, **runs.settings(name), **RUNS[name][2], **changes))
        for layout, (name, changes) in LAYOUTS.items()
    ]
    return dict(zip(LAYOUTS, launch_cases(2, cases, ON_EVERY_RANK.format(folder=str(runs.folder))), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_on_two_ranks(runs, layouts, layout):
    alone = runs.folder / f"{LAYOUTS[layout][0]}-cpu"
    runs.assert_near(layouts[layout], alone)
    assert metrics(layouts[layout], "grad_norm") != pytest.approx(metrics(alone, "grad_norm"), rel=1e-4), "float32"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_wait_no_more_than_one_process_does(runs, layouts, layout):
    """From the end of the first step to the end of the second, so with the loop around it."""
    _, second = (line["waits"] for line in read_lines(runs.folder / "events.jsonl") if line["run"] == layout)
    passes = ["pipeline.py"] if layout == "pipeline" else ["engine.py"] * (1 + (LAYOUTS[layout][0] == "kto-lora"))
    assert second == [*passes, "optimizer.py"]


def test_what_hosts_tell_each_other_never_touches_the_gpu(runs, layouts):
    """Each run's save, which sends blocks from rank to rank, is among the waits before the next run's first step."""
    waits = {file for line in read_lines(runs.folder / "events.jsonl") for file in line["waits"]}
    assert "shard.py" in waits and "fleet_ranks.py" not in waits


@pytest.mark.parametrize("layout", [name for name in ("data", "stage1", "stage2") if name in LAYOUTS])
def test_gradients_leave_while_the_backward_pass_runs(runs, layouts, layout):
    steps = [line["events"] for line in read_lines(runs.folder / "events.jsonl") if line["run"] == layout]
    assert len(steps) == 2
    for events in steps:
        assert re.search("s.*w", events), events
        assert layout == "stage2" or "s" not in events[: events.rindex("f")], "only the last pack's are sent"

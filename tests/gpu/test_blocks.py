"""Experts, latents, windows and the other families' blocks on the stand-in GPU, against the CPU."""

import numpy as np
import pytest

from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampling import Sampling
from tests.gpu.test_trainer import ON_EVERY_RANK, on_gpu
from tests.launching import launch_cases
from tests.models.families import DPO, folder_of
from tests.tiny import metrics, weights

pytestmark = pytest.mark.thorough

RUN = DPO | {"max_seq_len": 256}
BALANCED, LORA = {"router_aux_loss_coef": 0.1}, {"lora": True, "lora_target_modules": ["all-linear"]}
# Between them they have every kind of block, router and rope.
JOBS = {"qwen2_moe": BALANCED, "deepseek_v3": LORA, "gemma3_text": {}, "phi3": {}, "olmo3": {}, "ernie4_5_moe": {}}
LAYOUTS = {"experts": {"expert_parallel_degree": 2}, "context": {"context_parallel_degree": 2}}


def keys(tiny, name):
    return RUN | JOBS[name] | {"model_name_or_path": folder_of(name, tiny)}


@pytest.fixture(scope="module")
def on_cpu(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    return {name: tiny.train(folder / name, **keys(tiny, name)) for name in JOBS}


def assert_near(actual, expected, limit):
    for key in ("loss", "grad_norm"):
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=limit), key


@pytest.mark.parametrize("name", JOBS)
def test_a_run_in_float32_is_the_cpus(tiny, on_cpu, tmp_path, name):
    with on_gpu() as device:
        output = tiny.train(tmp_path / "run", **keys(tiny, name), deterministic=True)
    assert_near(output, on_cpu[name], 1e-4)
    for key, values in weights(on_cpu[name]).items():
        np.testing.assert_allclose(weights(output)[key], values, atol=1e-6, err_msg=key)
    assert device.calls["fused_rotary_position_embedding"] and not device.races


@pytest.mark.parametrize(("name", "routed_layers"), [("qwen2_moe", 2), ("deepseek_v3", 2), ("gemma3_text", 0)])
def test_bf16_takes_the_kernels_and_no_layer_waits(tiny, on_cpu, tmp_path, name, routed_layers):
    with on_gpu() as device:
        output = tiny.train(tmp_path / "run", **keys(tiny, name) | {"max_seq_len": 1024}, bf16=True)
    assert_near(output, on_cpu[name], 0.1)  # rounding also changes a few tokens' experts
    assert bool(device.calls["flashmask_attention"]) == (name != "deepseek_v3"), "its values are narrower than its keys"
    assert bool(device.calls["attention_backward"]) == (name != "qwen2_moe")
    assert bool(device.calls["grouped_glu"]) == bool(routed_layers)
    assert set(device.step_waits[1]) == {"engine.py", "optimizer.py"}


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3_text"])
def test_greedy_replies_are_the_cpus(tiny, name):
    def replies():
        model = LanguageModel(str(folder_of(name, tiny)), InferenceOptions(dtype="float32"))
        greedy = {"max_new_tokens": 6, "stop_ids": frozenset(), "sampling": Sampling(temperature=0)}
        prompts = [Prompt(ids=np.arange(length, dtype=np.int32), **greedy) for length in (18, 40)]
        return {number: own.ids for found in model.complete(prompts) for number, own in found.items()}

    expected = replies()
    with on_gpu() as device:
        assert replies() == expected and device.calls["norm_forward"]


def test_experts_and_context_on_two_ranks(tiny, on_cpu, tmp_path):
    run = keys(tiny, "qwen2_moe") | {"bf16": True}
    cases = [("dpo", tiny.config(tmp_path / name, **run, **layout)) for name, layout in LAYOUTS.items()]
    for output in launch_cases(2, cases, ON_EVERY_RANK.format(folder=str(tmp_path))):
        assert_near(output, on_cpu["qwen2_moe"], 0.1)

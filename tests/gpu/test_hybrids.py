"""Models with linear attention on the stand-in GPU, against the CPU."""

import numpy as np
import pytest

from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.models.kernel_cases import ModelCases
from paddle_post.ops.gpu import triton_device
from tests.evaluation.test_cache import prompts_of, replies
from tests.gpu.stand_ins import Gpu
from tests.gpu.test_trainer import on_gpu
from tests.models.families import DPO, build, save
from tests.tiny import metrics, weights, write_rows

# One layer with state, of few heads, since the interpreter takes a while over each head of each chunk.
MODELS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 2,
        "mamba_d_head": 32,
        "num_local_experts": 0,
    },
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save(build(request.param, num_hidden_layers=2, **MODELS[request.param]), tiny, folder)
    return folder


def test_a_step_is_the_cpus(tiny, tmp_path, folder):
    rows = write_rows(tmp_path / "pair.jsonl", [{"prompt": "a red cat " * 6, "chosen": "sat down", "rejected": "ran"}])
    keys = DPO | {"model_name_or_path": folder, "train_dataset_path": rows, "max_steps": 1, "global_batch_size": 1}
    keys |= {"max_seq_len": 256, "use_flash_attention": False}
    expected = tiny.train(tmp_path / "cpu", **keys)
    with on_gpu() as gpu:
        actual = tiny.train(tmp_path / "gpu", **keys, deterministic=True)
    assert metrics(actual, "grad_norm") == pytest.approx(metrics(expected, "grad_norm"), rel=1e-4)
    for key, values in weights(expected).items():
        np.testing.assert_allclose(weights(actual)[key], values, atol=1e-6, err_msg=key)
    assert gpu.calls["scan_state_gradients"] == 2, "one for the replies, and one for their prompt"
    assert gpu.calls["conv_input_gradients"] == gpu.calls["gated_norm_backward"] == 1 and not gpu.races


@pytest.mark.parametrize("is_sound", [True, False])
def test_replies_are_the_cpus_and_a_kernel_that_fails_its_check_is_not_used(folder, is_sound):
    prompts = prompts_of([5], 2, 5, temperature=0.7)
    expected = replies(folder, prompts)
    with Gpu().installed() as gpu:
        if not is_sound:
            config = LanguageModel(str(folder), InferenceOptions(dtype="float32")).prefiller.model.config
            triton_device.failed.update(case.kernel for case in ModelCases(config, 1, 1, samples=True).all())
        actual = replies(folder, prompts, dtype="float32")
    assert [reply.ids for reply in actual] == [reply.ids for reply in expected]
    assert [reply.entropy for reply in actual] == pytest.approx([reply.entropy for reply in expected], rel=1e-4)
    used = ("conv_forward", "conv_step", "scan_states", "scan_step", "gated_norm_forward", "replay")
    assert [bool(gpu.calls[name]) for name in used] == [is_sound] * len(used)

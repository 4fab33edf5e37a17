"""Sinks, soft caps, reused keys and experts with biases on the stand-in GPU, against the CPU."""

import numpy as np
import pytest

from tests.evaluation.test_cache import prompts_of, replies
from tests.gpu.stand_ins import Gpu
from tests.gpu.test_trainer import on_gpu
from tests.models.families import DPO, build, save
from tests.models.helpers import sft
from tests.tiny import metrics, weights, write_rows

pytestmark = pytest.mark.thorough

_FEW = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "gpt_oss": _FEW,
    "gemma2": _FEW,
    "gemma4_text": _FEW | {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2},
    "gemma4_moe": _FEW | {"num_global_key_value_heads": 1},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tiny, tmp_path_factory):
    return save(build(request.param, **MODELS[request.param]), tiny, tmp_path_factory.mktemp("family"))


def test_a_step_is_the_cpus(tiny, tmp_path, folder):
    """The prompt fills a block of tokens that has no scored token."""
    rows = write_rows(tmp_path / "pair.jsonl", [{"prompt": "a red cat " * 26, "chosen": "sat down", "rejected": "ran"}])
    keys = DPO | {"model_name_or_path": folder, "train_dataset_path": rows, "max_steps": 1, "global_batch_size": 1}
    expected = tiny.train(tmp_path / "cpu", **keys, max_seq_len=384)
    with on_gpu() as gpu:
        actual = tiny.train(tmp_path / "gpu", **keys, max_seq_len=384, deterministic=True)
    assert metrics(actual, "grad_norm") == pytest.approx(metrics(expected, "grad_norm"), rel=1e-4)
    for key, values in weights(expected).items():
        np.testing.assert_allclose(weights(actual)[key], values, atol=1e-5, err_msg=key)
    assert gpu.calls["attention_forward"] and not gpu.races


@pytest.mark.parametrize("changes", [{}, {"lora": True, "lora_target_modules": ["all-linear"], "recompute": True}])
def test_a_step_in_bfloat16_is_near_it(tiny, tmp_path, folder, changes):
    rows = write_rows(tmp_path / "chat.jsonl", [{"prompt": "a red cat", "completion": "sat down"}])
    keys = changes | {"model_name_or_path": folder, "train_dataset_path": rows, "max_steps": 1, "max_seq_len": 128}
    expected = sft(tiny, tmp_path / "cpu", **keys)
    with on_gpu():
        actual = sft(tiny, tmp_path / "gpu", **keys, bf16=True)
    for name in ("loss", "grad_norm"):
        assert metrics(actual, name) == pytest.approx(metrics(expected, name), rel=0.05)


def test_replies_are_the_cpus(folder):
    prompts = prompts_of([5], 2, 5, temperature=0.7)
    expected = replies(folder, prompts)
    with Gpu().installed() as gpu:
        actual = replies(folder, prompts, dtype="float32")
    assert [reply.ids for reply in actual] == [reply.ids for reply in expected]
    assert [reply.entropy for reply in actual] == pytest.approx([reply.entropy for reply in expected], rel=1e-4)
    assert gpu.calls["_attend_to_pages"] and gpu.calls["replay"]

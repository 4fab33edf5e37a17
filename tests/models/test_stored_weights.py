"""A separate reference model, and what checkpoints hold under mixed precision."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paddle_post.common.errors import InputError
from tests.models.helpers import family_model, peer_scores, sft
from tests.tiny import metrics, weights
from tests.weights.helpers import assert_same, load


def test_the_reference_may_be_of_another_family_but_not_vocabulary(tiny, tmp_path):
    reference = family_model(tiny, tmp_path / "reference", "qwen3", head_dim=4, vocab_size=300)
    settings = {"ref_model_name_or_path": reference, "train_dataset_path": tiny.dev_path, "max_steps": 1}
    output = tiny.train(tmp_path / "out", **settings)
    ratios = peer_scores(tiny, load(tiny.model())) - peer_scores(tiny, load(reference))
    assert metrics(output, "rewards/chosen")[1] == pytest.approx(0.1 * ratios[:, 0].mean(), abs=1e-4)

    tokenizer = json.loads((reference / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (reference / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="another vocabulary"):
        tiny.train(tmp_path / "refused", **settings)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(("key", "dtype", "lora"), [("bf16", torch.bfloat16, False), ("fp16", torch.float16, True)])
def test_master_weights_are_saved_once_or_removed(key, dtype, lora, tiny, tmp_path):
    def run(name, words, **more):
        settings = {key: True, "lora": lora, "emulate_precision": True, "save_steps": 1, "max_steps": 2}
        return sft(tiny, tmp_path / name, unified_checkpoint_config=words, **settings, **more)

    def stored(output):
        (path,) = (output / "checkpoint-1").glob("*model*.safetensors")
        return load_file(path)

    kept, removed = run("kept", "skip_save_model_weight"), run("removed", "remove_master_weight")
    assert_same(weights(removed), weights(kept))
    for name, master in stored(kept).items():
        assert master.dtype == torch.float32 and stored(removed)[name].dtype == dtype
        assert torch.equal(stored(removed)[name], master.to(dtype))

    resumed = run("resumed", "master_weight_compatible", resume_from_checkpoint=removed / "checkpoint-1")
    assert list(metrics(resumed)) == [2]
    for name, values in weights(kept).items():
        np.testing.assert_allclose(weights(resumed)[name], values, rtol=2**-8, atol=5e-4)
    with pytest.raises(InputError, match="would save no weights"):
        run("neither", "skip_save_model_weight remove_master_weight")

"""layerwise_lr_decay_bound. Adam's first step is the rate times a term that the rate does not change."""

import numpy as np
import pytest

from tests.tiny import weights

SHARES = {"embed_tokens": 0.2, "layers.0.": 0.2, "layers.1.": 0.4, "model.norm": 1.0, "lm_head": 1.0}


@pytest.mark.parametrize("lora", [False, True])
def test_each_tensor_moves_by_its_depths_share(tiny, tmp_path, lora):
    model = tiny.model(tie_word_embeddings=False)
    keys = {"model_name_or_path": model, "max_steps": 1, "lora": lora, "learning_rate": 1e-2}
    even = weights(tiny.train(tmp_path / "even", **keys))
    layered = weights(tiny.train(tmp_path / "layered", **keys, layerwise_lr_decay_bound=0.2))
    start = {name: 0 for name in even if "lora_B" in name} if lora else weights(model)
    assert len(start) >= 14
    for name, before in start.items():
        (share,) = (share for part, share in SHARES.items() if part in name)
        np.testing.assert_allclose(layered[name] - before, share * (even[name] - before), atol=1e-6, err_msg=name)
        assert np.abs(even[name] - before).max() > 1e-3

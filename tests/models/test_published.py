"""Real models' configs: whole, without weights, and at the size to which `doctor` shrinks them."""

import copy
import json
import math
from itertools import compress

import numpy as np
import paddle
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.models.families import parse_spec
from paddle_post.models.families.small_config import small_config
from tests.models.families import randomised, save
from tests.models.published import BILLIONS, PUBLISHED
from tests.weights.helpers import logits


def config_of(raw):
    return AutoConfig.for_model(**copy.deepcopy(raw), pad_token_id=None, bos_token_id=None, eos_token_id=None)


def kinds(spec):
    blocks = {type(block) for layer in spec.layers for block in (layer.mixer, layer.feed_forward)}
    attending = (layer for layer in spec.layers if layer.mixer in spec.attentions)
    return blocks | {(type(own.feed_forward), bool(own.mixer.window), bool(own.mixer.rope)) for own in attending}


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_has_the_published_size_and_transformers_layers(name):
    spec, config = parse_spec(PUBLISHED[name], name), config_of(PUBLISHED[name]).get_text_config()
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(config)
    count = sum(map(math.prod, spec.tensor_shapes().values()))
    assert count == sum(tensor.numel() for tensor in set(peer.state_dict(keep_vars=True).values()))
    assert count / 1e9 == pytest.approx(BILLIONS[name], abs=10 ** -len(str(BILLIONS[name]).partition(".")[2]))

    types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(spec.layers)
    attends = [kind in ("full_attention", "sliding_attention") for kind in types]
    assert [layer.mixer in spec.attentions for layer in spec.layers] == attends
    windows = [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in types]
    assert [mixer.window for mixer in spec.attentions] == list(compress(windows, attends))
    has_rope = any("rotary" in name for name, _ in peer.named_modules())
    turning = getattr(config, "no_rope_layers", [has_rope] * len(spec.attentions))
    assert [mixer.rope is not None for mixer in spec.attentions] == turning


@pytest.mark.parametrize("name", PUBLISHED)
def test_its_miniature_has_its_kinds_of_layer_and_transformers_logits(tiny, tmp_path, name):
    raw = small_config(PUBLISHED[name])
    assert kinds(parse_spec(raw, name)) == kinds(parse_spec(PUBLISHED[name], name))
    if raw["model_type"] == "phi3":  # where transformers has no head_dim
        raw["hidden_size"] = raw["num_attention_heads"] * raw["head_dim"]
    peer = randomised(config_of(raw))
    save(peer, tiny, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(raw))  # in the publisher's spelling
    ours, ids = LanguageModel(str(tmp_path), InferenceOptions()).prefiller, np.arange(50, dtype=np.int32)
    (pack,) = ours.packs([ours.marked(ids)])
    with paddle.no_grad():
        found = ours.decoder.head.logits(pack.states).numpy()
    # Gemma 4 does not scale its attention scores, so torch's own float32 can be 3e-4 from its float64.
    np.testing.assert_allclose(found, logits(peer, [ids.tolist()])[0], atol=1e-3 if "gemma-4" in name else 1e-4)

"""Each family and rope type against transformers, and the configs that are refused."""

import json

import numpy as np
import paddle
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest, value_digest
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.requests import Prompt
from paddle_post.inference.sampling import Sampling
from paddle_post.models.families import FAMILIES as SUPPORTED
from paddle_post.models.families import parse_spec
from tests.evaluation.commands import command
from tests.models.families import DPO, FAMILIES, YARN, assert_same_update, folder_of, train_by_torch
from tests.models.helpers import sft
from tests.tiers import in_tier
from tests.tiny import metrics
from tests.weights.helpers import assert_same, convert, load, logits, shards

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:Model with `tie_word")

SIZES = {"vocab_size": 9, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 32}
# What PaddleNLP lacks for those of its own types. It has none of the others.
LACKS = {"biased_llama": "attention_bias", "yarn": "yarn", "linear": None, "qwen2": None, "mistral": None}
# Between them they have fused, latent, stacked and reused projections, and those of each mixer.
ADAPTED = "qwen3 phi3 gemma4_text qwen2_moe granitemoe deepseek_v3 gpt_oss qwen3_next lfm2 nemotron_h".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


def test_every_family_has_a_case():
    assert {model_type for model_type, _ in FAMILIES.values()} >= SUPPORTED.keys()


def test_logits_and_greedy_replies_are_transformers(tiny, name):
    """Prompts share a start, one comes twice, and replies run past the window and past longrope's original length."""
    folder, ids = folder_of(name, tiny), np.random.default_rng(0).integers(0, 256, 100, dtype=np.int32)
    ours, peer = LanguageModel(str(folder), InferenceOptions(batch_size=3)), load(folder)
    for length in (50, 100):
        (pack,) = ours.prefiller.packs([ours.prefiller.marked(ids[:length])])
        with paddle.no_grad():
            found = ours.prefiller.decoder.head.logits(pack.states).numpy()
        np.testing.assert_allclose(found, logits(peer, [ids[:length].tolist()])[0], atol=3e-5)

    starts = [ids[:55], np.r_[ids[:18], ids[70:72]], ids[:55], ids[:70]]
    greedy = {"max_new_tokens": 9, "stop_ids": frozenset(), "sampling": Sampling(temperature=0)}
    replies = {
        n: own.ids for found in ours.complete([Prompt(ids=x, **greedy) for x in starts]) for n, own in found.items()
    }
    for number, start in enumerate(starts):
        whole = peer.generate(torch.tensor(start[None]).long(), max_new_tokens=9, do_sample=False, eos_token_id=None)
        assert replies[number] == whole[0, len(start) :].tolist()


def assert_same_steps(output, logged):
    ours = list(zip(metrics(output).values(), metrics(output, "grad_norm").values(), strict=True))
    np.testing.assert_allclose(ours, logged, rtol=1e-4)


def test_it_trains_as_a_plain_torch_loop_does_and_loads_back(tiny, name, tmp_path):
    folder = folder_of(name, tiny)
    output, peer = tiny.train(tmp_path / "out", model_name_or_path=folder, **DPO), load(folder)
    assert_same_steps(output, train_by_torch(tiny, peer))
    assert_same_update(load(output).state_dict(), peer.state_dict(), load(folder).state_dict())
    assert shards(output).keys() == shards(folder).keys()


@pytest.mark.parametrize("name", in_tier(list(FAMILIES), plain=ADAPTED))
def test_its_adapter_trains_as_pefts_does_and_merges(tiny, name, tmp_path, capsys):
    folder, lora = folder_of(name, tiny), {"lora": True, "lora_rank": 2, "lora_target_modules": ["all-linear"]}
    start = tiny.train(
        tmp_path / "start", model_name_or_path=folder, **DPO | lora | {"learning_rate": 0, "max_steps": 1}
    )
    output = tiny.train(tmp_path / "out", model_name_or_path=folder, **DPO | lora)
    peer = PeftModel.from_pretrained(load(folder), start, is_trainable=True)
    before = {key: weight.clone() for key, weight in peer.state_dict().items()}
    assert_same_steps(output, train_by_torch(tiny, peer))
    assert_same_update(PeftModel.from_pretrained(load(folder), output).state_dict(), peer.state_dict(), before)

    command(capsys, "merge-lora", output, tmp_path / "merged")
    merged = peer.merge_and_unload().state_dict()
    assert_same_update(load(tmp_path / "merged").state_dict(), merged, load(folder).state_dict())


def test_it_comes_back_from_convert(tiny, name, tmp_path):
    folder, lacks = folder_of(name, tiny), LACKS.get(name, "has no (multimodal )?model of type")
    if lacks:
        with pytest.raises(InputError, match=lacks):
            convert(folder, tmp_path / "away", "paddlenlp")
    away = convert(folder, tmp_path / "away", "hf" if lacks else "paddlenlp", "--max_shard_size", "30KB")
    back = convert(away, tmp_path / "back", "hf")
    assert_same(shards(back), shards(folder))
    # The tensors are equal, but torch's rounding depends on where they lie in their files.
    np.testing.assert_allclose(logits(load(back)), logits(load(folder)), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"beta_fast": 4, "beta_slow": 0.5, "truncate": False},
        {"attention_factor": 1.7},
        {"mscale": 1.0, "mscale_all_dim": 0.6},
        {"factor": None},
        {"original_max_position_embeddings": 4},
    ],
    ids=str,
)
def test_yarns_settings_are_read_as_transformers_reads_them(changes):
    fields = SIZES | {"head_dim": 64, "max_position_embeddings": 192, "rope_parameters": YARN | changes}
    config = parse_spec({"model_type": "llama", **fields}, "")
    speeds, scale = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model("llama", **fields))
    np.testing.assert_allclose(config.attention.rope.angles(2)[1], speeds, rtol=1e-6)
    assert config.attention.rope.scale == pytest.approx(scale)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": None}),
        ("qwen2", {"sliding_window": 16, "max_window_layers": 0}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
    ids=str,
)
def test_absent_fields_and_windows_are_read_as_transformers_reads_them(model_type, fields):
    ours = parse_spec({"model_type": model_type, **SIZES, **fields}, "")
    theirs = AutoConfig.for_model(
        model_type, **SIZES, **{k: v for k, v in fields.items() if k != "num_key_value_heads"}
    )
    slides = model_type == "mistral" or "sliding_attention" in theirs.layer_types
    assert ours.sliding_window == (theirs.sliding_window if slides else None)
    assert ours.attention.kv_heads == (32 if "num_key_value_heads" in fields else theirs.num_key_value_heads)
    assert ours.attention.head_dim == getattr(theirs, "head_dim", 8)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma"}, "gemma.*llama.*mistral.*qwen2.*qwen3"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1, 3]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (
            {"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}},
            "short_factor must be a list of 4",
        ),
        ({"model_type": "ernie4_5_moe", "use_bias": True}, "use_bias"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, "scoring_func"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "num_labels 2"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_other_mathematics_is_refused(change, named):
    with pytest.raises(InputError, match=named):
        parse_spec({"model_type": "llama", **SIZES, **change}, "config.json")


def test_a_llama_keeps_the_digest_that_older_checkpoints_record(tiny, tmp_path):
    sizes = {"vocab_size": 259, "width": 32, "ffn_width": 52, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 8}
    config = sizes | {"norm_epsilon": 1e-6, "tied": True, "rope_theta": 10000.0, "llama3_rope": None}
    run = json.loads((sft(tiny, tmp_path / "out", max_steps=1) / "run.json").read_text())["run"]
    assert run["steps"]["model"] == value_digest([config, [file_digest(tiny.model() / "model.safetensors")]])

"""Each family and rope type against transformers, and the configs that are refused."""

import json

import numpy as np
import paddle
import pytest
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest, value_digest
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.models.blocks import Context
from paddle_post.models.config import DecoderConfig
from paddle_post.models.families import parse_spec
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.layout import Layout
from paddle_post.weights.model_folder import open_model
from tests.models.helpers import dev_conversations, family_model, peer_scores, scores, sft, sft_loss
from tests.weights.helpers import assert_same, convert, load, logits, shards

YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 64}
# Each with its fields, and what PaddleNLP lacks for it.
CASES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, None),
    "qwen3": ("qwen3", {"head_dim": 16, "rms_norm_eps": 0.01}, "no model of type qwen3"),
    "mistral": ("mistral", {"sliding_window": 300}, None),
    "biased_llama": ("llama", {"attention_bias": True, "mlp_bias": True}, "attention_bias"),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}}, None),
    "yarn": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 256}, "yarn"),
}
SIZES = {"vocab_size": 9, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 32}


@pytest.fixture(scope="module", params=CASES)
def case(request, tiny, tmp_path_factory):
    model_type, fields, lacks = CASES[request.param]
    return family_model(tiny, tmp_path_factory.mktemp(request.param), model_type, **fields), lacks


def our_logits(folder, ids):
    model = open_model(folder)
    engine = Engine(DecoderConfig(spec=model.spec, max_positions=len(ids)), Layout(), ONE_PROCESS)
    engine.parameters.load(model.tensors)

    def attend(_, q, k, v):
        k, v = (np.repeat(x.numpy(), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        odds = np.tril(np.exp(np.einsum("ihd,jhd->hij", q.numpy(), k, dtype=np.float64) / q.shape[2] ** 0.5))
        return paddle.to_tensor(np.einsum("hij,jhd->ihd", odds / odds.sum(-1, keepdims=True), v).astype(np.float32))

    with paddle.no_grad():
        tokens, positions = (paddle.to_tensor(np.array(values, np.int32)) for values in (ids, range(len(ids))))
        return engine.model.head.logits(engine.model(tokens, Context(positions, attend))).numpy()


def test_logits_are_transformers(case):
    ids = np.random.default_rng(0).integers(0, 259, 100).tolist()
    np.testing.assert_allclose(our_logits(case[0], ids), logits(load(case[0]), [ids])[0], atol=2e-5)


def test_gradients_are_transformers(case, tiny, tmp_path):
    """With no momentum and no clipping, Adam's first moment is the gradient."""
    settings = {"max_steps": 1, "save_steps": 1, "adam_beta1": 0.0, "max_grad_norm": 0.0}
    output = sft(tiny, tmp_path / "out", model_name_or_path=case[0], **settings)
    model, moments = load(case[0]), shards(output / "checkpoint-1", "optimizer")
    sft_loss(tiny, model, 1).backward()
    for name, weight in model.named_parameters():
        error = np.linalg.norm(moments[f"{name}/moment1"] - weight.grad.numpy())
        assert error <= 1e-4 * np.linalg.norm(weight.grad), name
    assert type(load(output)) is type(model)


def test_it_comes_back_from_convert(case, tmp_path):
    folder, lacks = case
    if lacks:
        with pytest.raises(InputError, match=lacks):
            convert(folder, tmp_path / "away", "paddlenlp")
    away = convert(folder, tmp_path / "away", "hf" if lacks else "paddlenlp", "--max_shard_size", "30KB")
    back = convert(away, tmp_path / "back", "hf")
    assert_same(shards(back), shards(folder))
    np.testing.assert_array_equal(logits(load(back)), logits(load(folder)))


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
        ({"model_type": "gemma"}, "gemma.*llama, mistral, qwen2, qwen3"),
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
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "num_labels 2"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_other_mathematics_is_refused(change, named):
    with pytest.raises(InputError, match=named):
        parse_spec({"model_type": "llama", **SIZES, **change}, "config.json")


def test_the_window_bounds_a_conversation_and_not_its_pack(tiny, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    longest = max(map(len, tokenizer.apply_chat_template(dev_conversations(tiny), return_dict=True)["input_ids"]))
    wide = family_model(tiny, tmp_path / "wide", "mistral", sliding_window=longest)
    found = scores(tiny, tmp_path / "scores", model_name_or_path=wide)
    np.testing.assert_allclose(found, peer_scores(tiny, load(wide)), rtol=1e-5)
    with pytest.raises(InputError, match="KTO may join"):
        tiny.train(tmp_path / "out", "kto", model_name_or_path=wide, train_dataset_path=tiny.dev_path)

    narrow = family_model(tiny, tmp_path / "narrow", "mistral", sliding_window=longest - 1)
    with pytest.raises(InputError, match=f"of {longest} tokens.*max_seq_len to {longest - 1}"):
        tiny.train(tmp_path / "out", model_name_or_path=narrow, train_dataset_path=tiny.dev_path)
    assert not (tmp_path / "out").exists()


def test_a_llama_keeps_the_digest_that_older_checkpoints_record(tiny, tmp_path):
    sizes = {"vocab_size": 259, "width": 32, "ffn_width": 52, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 8}
    config = sizes | {"norm_epsilon": 1e-6, "tied": True, "rope_theta": 10000.0, "llama3_rope": None}
    run = json.loads((sft(tiny, tmp_path / "out", max_steps=1) / "run.json").read_text())["run"]
    assert run["steps"]["model"] == value_digest([config, [file_digest(tiny.model() / "model.safetensors")]])

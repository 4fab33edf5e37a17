"""What is particular to the families with state. `test_families.py` tests them as it does every family."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.modeling_layers import GenericForSequenceClassification

from paddle_post.common.errors import InputError
from paddle_post.models.families import parse_spec
from paddle_post.models.families.multimodal import text_config
from tests.models.families import DPO, assert_same_update, build, folder_of, save
from tests.models.helpers import dev_conversations, peer_scores, scores
from tests.models.published import PUBLISHED
from tests.oracles import sequence_logp
from tests.tiny import metrics, weights, write_rows
from tests.weights.helpers import load

_DENSE_GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
# These differ from the cases of `FAMILIES`, so that the other value of each field is tested too.
VARIANTS = {
    "qwen3_5_text": {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2},
    "qwen3_5_moe_text": {"layer_types": None, "full_attention_interval": 3},
    "qwen3_next": {"linear_num_value_heads": 6},
    "lfm2": {"conv_bias": False, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "granitemoehybrid": _DENSE_GRANITE | {"mamba_n_groups": 2, "mamba_conv_bias": False, "time_step_limit": (1.1, 1.4)},
    "nemotron_h": {"layers_block_type": None, "hybrid_override_pattern": "-MM*--M", "use_bias": True, "mlp_bias": True},
}


def forked_texts():
    """A byte is a token, and a chunk has 64. Each text leaves an earlier one after so many tokens."""
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh", k=150))]
    # At a chunk's edge, one and two tokens later, inside a chunk, at the edge of a branch's chunk, and deeper still.
    for mark, (source, shared) in enumerate(
        [(0, 64), (0, 65), (0, 67), (0, 100), (1, 128), (5, 129), (6, 140), (0, 2)]
    ):
        texts.append(texts[source][:shared] + str(mark) + "".join(rng.choices("abcdefgh", k=150 - shared)))
    return texts


@pytest.mark.parametrize("name", VARIANTS)
def test_a_forest_with_every_kind_of_fork_has_the_gradient_of_its_separate_paths(tiny, tmp_path, name):
    peer, texts = build(name, use_cache=False, **VARIANTS[name]), forked_texts()
    folder, start = save(peer, tiny, tmp_path / "model"), deepcopy(peer.state_dict())
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": text[:1], "completion": text[1:]} for text in texts])
    keys = {"train_dataset_path": rows, "chat_template": "plain", "max_seq_len": 1024, "global_batch_size": len(texts)}
    output = tiny.train(tmp_path / "out", "sft", model_name_or_path=folder, **DPO | keys | {"max_steps": 1})

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    paths = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    loss = -sum(sequence_logp(peer, ids[:1], ids[1:]) for ids in paths) / sum(len(ids) - 1 for ids in paths)
    loss.backward()
    torch.optim.AdamW(peer.parameters(), lr=0.1, eps=1.0, weight_decay=0.0).step()
    assert metrics(output)[1] == pytest.approx(loss.item(), rel=1e-6)
    assert_same_update(load(output).state_dict(), peer.state_dict(), start)


@pytest.mark.parametrize(
    ("name", "adapted"),
    [
        ("qwen3_5_text", {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"}),
        ("lfm2", {"in_proj", "out_proj", "w1", "w2", "w3"}),
        ("nemotron_h", {"in_proj", "up_proj", "down_proj"}),
    ],
)
def test_the_default_adapter_covers_the_mixers_and_peft_loads_it(tiny, tmp_path, name, adapted):
    """peft refuses an adapter of Nemotron's out_proj."""
    folder, saved = folder_of(name, tiny), ["embeddings", "norm_f"] if name == "nemotron_h" else None
    output = tiny.train(tmp_path / "out", model_name_or_path=folder, lora=True, lora_modules_to_save=saved, **DPO)
    found = {key.split(".")[-3] for key in weights(output) if "lora_B" in key}
    assert found - {"q_proj", "k_proj", "v_proj", "o_proj"} - {"gate_proj", "up_proj", "down_proj"} <= adapted <= found
    ours = scores(tiny, tmp_path / "scores", model_name_or_path=output)
    np.testing.assert_allclose(ours, peer_scores(tiny, PeftModel.from_pretrained(load(folder), output)), rtol=1e-5)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "nemotron_h", "gemma4_text", "gpt_oss"])
def test_transformers_gives_a_reward_models_scores(tiny, tmp_path, name):
    output = tiny.train(tmp_path / "out", "rm", model_name_or_path=folder_of(name, tiny), max_steps=1)
    config = AutoConfig.from_pretrained(output)
    kind = config.architectures[0]
    if not (classifier := getattr(transformers, kind, None)):  # as docs/reward_models.md has it
        family = getattr(transformers, kind.replace("ForSequenceClassification", "PreTrainedModel"))
        classifier = type(kind, (GenericForSequenceClassification, family), {})
    peer, tokenizer = classifier.from_pretrained(output, config=config), PreTrainedTokenizerFast.from_pretrained(output)
    batch = tokenizer.apply_chat_template(dev_conversations(tiny), padding=True, return_dict=True, return_tensors="pt")
    with torch.no_grad():
        expected = peer(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits.view(-1, 2)
    ours = scores(tiny, tmp_path / "scores", "rm", "rewards", model_name_or_path=output)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("LFM2-1.2B", {"tie_embedding": False, "intermediate_size": 64, "block_ffn_dim_multiplier": 1.3}),
        ("granite-4.0-h-tiny", {"layers_block_type": ["attention", "mamba"] * 20, "mamba_d_head": "auto"}),
        ("NVIDIA-Nemotron-3-Nano-4B", {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_conv_bias": False}),
        ("NVIDIA-Nemotron-3-Nano-4B", {"layers_block_type": ["mamba", "mlp"], "mamba_dt_limit": [0.1, 2.0]}),
    ],
    ids=str,
)
def test_other_spellings_are_read_as_transformers_reads_them(name, fields):
    raw = PUBLISHED[name] | fields
    assert parse_spec(raw, "") == parse_spec(AutoConfig.for_model(**deepcopy(raw)).to_dict(), "")
    assert parse_spec(raw, "") != parse_spec(PUBLISHED[name], "")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Qwen3.5-0.8B", "attn_output_gate", False),
        ("Qwen3.5-0.8B", "output_gate_type", "sigmoid"),
        ("Qwen3.5-0.8B", "layer_types", ["linear_attention"]),
        ("Qwen3.5-0.8B", "layer_types", ["sliding_attention"] * 24),
        ("Qwen3.5-0.8B", "linear_num_key_heads", 5),
        ("Qwen3.5-0.8B", "linear_conv_kernel_dim", 1),
        ("Qwen3.5-35B-A3B", "norm_topk_prob", False),
        ("LFM2-1.2B", "block_use_swiglu", False),
        ("granite-4.0-h-tiny", "position_embedding_type", "alibi"),
        ("granite-4.0-h-tiny", "mamba_d_head", 32),
        ("granite-4.0-h-tiny", "time_step_limit", [1.0]),
        ("NVIDIA-Nemotron-3-Nano-4B", "hybrid_override_pattern", "M?"),
        ("NVIDIA-Nemotron-3-Nano-4B", "mlp_hidden_act", "gelu"),
        ("NVIDIA-Nemotron-3-Nano-4B", "sliding_window", 128),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B", "moe_latent_size", 1024),
    ],
    ids=lambda value: str(value)[:30],
)
def test_other_mathematics_is_refused_by_name(name, key, value):
    with pytest.raises(InputError, match=key):
        parse_spec(text_config(PUBLISHED[name]) | {key: value}, "config.json")

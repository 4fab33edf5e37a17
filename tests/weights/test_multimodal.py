"""The language model of a multimodal checkpoint trains, and transformers loads the result with the same class."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from paddle_post.common.errors import InputError
from paddle_post.models.families import parse_spec
from tests.evaluation.commands import command
from tests.models.families import DPO, assert_same_update, build, save, train_by_torch
from tests.models.helpers import scores
from tests.models.test_reward_model import padded_rewards
from tests.shared_data import ROOT
from tests.tiny import metrics
from tests.weights.helpers import convert

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings", "ignore:Model with `tie_word")

_QWEN = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32, "patch_size": 2}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
# By model_type: the case of its language model, and its other fields.
CASES = {
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN | {"num_position_embeddings": 4}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN | {"num_position_embeddings": 4}}),
    "gemma4": ("gemma4_text", {"vision_config": _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4}}),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"model_type": "pixtral"}, "image_token_index": 300}),
}
PROCESSOR = {"preprocessor_config.json": '{"size": 4}', "video_preprocessor_config.json": '{"fps": 2}'}
MTP = "mtp.layers.0.mlp.up_proj.weight"


def load(folder):
    model, info = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def stored(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


@cache
def folder_of(model_type, tiny):
    text = build(CASES[model_type][0], pad_token_id=255)  # Gemma 4 needs one, and no text has this
    fields = {"text_config": text.config.to_dict(), "tie_word_embeddings": text.config.tie_word_embeddings}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **fields, **CASES[model_type][1]))
    model.model.language_model.load_state_dict(text.model.state_dict())
    folder = save(model, tiny, tiny.folder / f"multimodal-{model_type}")
    if model_type.startswith("qwen"):
        extra = {MTP: torch.randn(4, 4).bfloat16()}
        save_file(stored(folder) | extra, folder / "model.safetensors", {"format": "pt"})
    for name, content in PROCESSOR.items():
        (folder / name).write_text(content)
    return folder


def assert_rest_is_as_it_came(output, base):
    before, after = stored(base), stored(output)
    assert after.keys() == before.keys()
    rest = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert rest and all(after[name].dtype == before[name].dtype and after[name].equal(before[name]) for name in rest)
    assert {name: (output / name).read_text() for name in PROCESSOR} == PROCESSOR
    given, saved = (json.loads((folder / "config.json").read_text()) for folder in (base, output))
    outer = [key for key, value in given.items() if not isinstance(value, dict) and key != "dtype"]
    assert [saved[key] for key in outer] == [given[key] for key in outer]
    assert saved.keys() - given.keys() == {"torch_dtype"}


@pytest.mark.parametrize("model_type", CASES)
def test_the_language_model_trains_and_the_rest_is_saved_as_it_came(tiny, tmp_path, model_type):
    base = folder_of(model_type, tiny)
    output, peer = tiny.train(tmp_path / "out", model_name_or_path=base, **DPO, save_steps=1), load(base)
    losses = [loss for loss, _ in train_by_torch(tiny, peer)]
    np.testing.assert_allclose(list(metrics(output).values()), losses, rtol=1e-4)
    assert_same_update(load(output).state_dict(), peer.state_dict(), load(base).state_dict())
    converted = convert(output / "checkpoint-1", tmp_path / "converted", "hf", "--max_shard_size", "30KB")
    for folder in (output, output / "checkpoint-1", converted):
        assert_rest_is_as_it_came(folder, base)


@pytest.mark.parametrize("model_type", CASES)
def test_its_adapter_loads_in_peft_and_merges(tiny, tmp_path, capsys, model_type):
    base, lora = folder_of(model_type, tiny), {"lora": True, "lora_rank": 2, "lora_target_modules": ["all-linear"]}
    output = tiny.train(tmp_path / "out", model_name_or_path=base, **DPO | lora)
    command(capsys, "merge-lora", output, tmp_path / "merged")
    theirs, start = PeftModel.from_pretrained(load(base), output).merge_and_unload(), load(base).state_dict()
    assert any(not weight.equal(start[name]) for name, weight in theirs.state_dict().items())
    assert_same_update(load(tmp_path / "merged").state_dict(), theirs.state_dict(), start)
    assert_rest_is_as_it_came(tmp_path / "merged", base)


def test_an_adapters_config_may_name_the_language_models_modules_in_full(tiny, tmp_path, capsys):
    base, inside = folder_of("gemma4", tiny), "model.language_model."
    query = f"{inside}layers.0.self_attn.q_proj"
    names = {"target_modules": [query], "alpha_pattern": {query: 40}, "modules_to_save": [f"{inside}embed_tokens"]}
    peer, ids = get_peft_model(load(base), LoraConfig(r=2, **names)), torch.tensor([[1, 17, 90, 33]])
    for weight in peer.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    peer.save_pretrained(tmp_path / "adapter")
    command(capsys, "merge-lora", tmp_path / "adapter", tmp_path / "merged")
    torch.testing.assert_close(load(tmp_path / "merged")(ids).logits, peer.eval()(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", CASES)
def test_a_config_that_does_not_say_ties_the_head_as_transformers_does(tiny, model_type):
    raw = json.loads((folder_of(model_type, tiny) / "config.json").read_text())
    del raw["tie_word_embeddings"], raw["text_config"]["tie_word_embeddings"]
    assert parse_spec(raw, "").tied == AutoConfig.for_model(**raw).tie_word_embeddings


def test_paddlenlp_is_given_no_multimodal_model_even_of_a_family_that_it_has(tmp_path):
    text = build("mistral", tie_word_embeddings=False).config.to_dict()
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    with pytest.raises(InputError, match="has no multimodal model"):
        convert(tmp_path / "model", tmp_path / "converted", "paddlenlp")


def test_experts_that_are_stacked_as_in_the_published_files_are_read(tiny, tmp_path):
    base = load(folder_of("qwen3_5_moe", tiny))
    stacked = save(base, tiny, tmp_path / "stacked", save_original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stored(stacked)
    back = load(convert(stacked, tmp_path / "converted", "hf")).state_dict()
    assert all(weight.equal(back[name]) for name, weight in base.state_dict().items())


@pytest.mark.parametrize("model_type", CASES)
def test_a_reward_model_loads_as_the_manual_says(tiny, tmp_path, model_type):
    output = tiny.train(tmp_path / "rm", "rm", model_name_or_path=folder_of(model_type, tiny), max_steps=1)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "reward_models.md").read_text(), re.DOTALL)
    exec(blocks[-1].replace("output/rm", str(output)), variables := {"__name__": __name__})
    ours = scores(tiny, tmp_path / "scores", "rm", "rewards", model_name_or_path=output)
    assert ours.std() > 1e-2
    np.testing.assert_allclose(padded_rewards(tiny, variables["model"], output), ours, atol=1e-5)

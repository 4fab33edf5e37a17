"""What a config.json leaves out or sets to null, and checkpoints in forms that are not read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from paddle_post.common.errors import InputError
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.models import families
from paddle_post.models.families import FAMILIES, parse_spec
from tests.evaluation.commands import command
from tests.models.families import folder_of

# The sizes, which we require.
REQUIRED = """model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    moe_intermediate_size shared_expert_intermediate_size num_experts num_local_experts n_routed_experts moe_num_experts
    num_experts_per_tok moe_k kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"""
SIZES = {"vocab_size": 9, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 6, "num_attention_heads": 32}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_default_is_that_of_transformers_config_class(model_type):
    whole = AutoConfig.for_model(model_type, **SIZES).to_dict()
    bare = {key: whole[key] for key in REQUIRED.split() if key in whole}
    assert parse_spec(bare, "") == parse_spec(whole, "")
    assert families.context_length(bare) == whole["max_position_embeddings"]
    nulls = dict.fromkeys(("rope_theta", "rope_scaling", "rope_local_base_freq", "rms_norm_eps"))
    assert parse_spec(bare | nulls, "") == parse_spec(whole, "")


@pytest.mark.parametrize("theta", [5e5, 700.0])
def test_olmo_3s_windowed_layers_take_the_theta_of_rope_parameters(theta):
    olmo = SIZES | {"model_type": "olmo3"}
    newer = {"rope_scaling": None, "rope_theta": None, "rope_parameters": YARN | {"rope_theta": theta}}
    spec = parse_spec(olmo | newer, "")
    assert {layer.mixer.rope.theta for layer in spec.layers} == {theta}
    assert spec == parse_spec(olmo | {"rope_scaling": YARN, "rope_theta": theta}, "")


def test_a_rope_scaling_that_a_user_adds_keeps_the_theta_of_rope_parameters():
    fields = {"model_type": "qwen2", "num_key_value_heads": 8, "rope_parameters": {"rope_theta": 1e6}}
    rope = parse_spec(SIZES | fields | {"rope_scaling": YARN}, "").attention.rope
    assert rope.theta == 1e6 and rope.yarn


def test_gemma_3_without_a_stated_context_has_that_of_transformers(tiny, tmp_path):
    folder = shutil.copytree(folder_of("gemma3", tiny), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["max_position_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))
    assert LanguageModel(str(folder), InferenceOptions()).max_length == 131072


@pytest.mark.parametrize("cause", ["hf_quant_config.json", "F8_E4M3"])
def test_weights_in_fp8_that_the_config_does_not_describe_are_refused(tiny, tmp_path, capsys, cause):
    folder = shutil.copytree(tiny.model(), tmp_path / "model")
    tensors, module = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"].to(torch.float8_e4m3fn)
    save_file(tensors | {f"{module}.weight_scale": torch.ones(())}, folder / "model.safetensors")
    if cause.endswith(".json"):
        (folder / cause).write_text('{"quantization": {"quant_algo": "FP8"}}')
    _, err = command(capsys, "generate", folder, "--prompt", "Hi", status=2)
    assert cause in err and "Give the unquantized model" in err and "download it again" not in err.lower()


def test_a_tokenizer_in_tiktokens_format_gets_the_way_to_convert_it(tiny, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    with pytest.raises(InputError, match=r"convert_tiktoken_to_fast.*tokenizer_name_or_path"):
        tiny.train(tmp_path / "out", model_name_or_path=folder)

"""`convert --to vllm`. vLLM is not installed, so its form is checked against the weights that peft merges."""

import json
import re

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from paddle_post.cli import main
from tests.models.families import folder_of
from tests.tiny import weights

LORA = {"lora": True, "lora_rank": 2, "lora_alpha": 6, "max_steps": 1, "global_batch_size": 2, "learning_rate": 0.03}


def converted(tiny, tmp_path, family, targets, status=0, **changes):
    settings = LORA | {"model_name_or_path": folder_of(family, tiny), "lora_target_modules": targets} | changes
    adapter = tiny.train(tmp_path / "adapter", "sft", train_dataset_path=tiny.chats_path, **settings)
    assert main(["convert", str(adapter / "checkpoint-1"), str(tmp_path / "vllm"), "--to", "vllm"]) == status
    return adapter, tmp_path / "vllm"


@pytest.mark.parametrize(
    ("family", "targets", "expert"),
    [
        ("qwen3_moe", ["experts", "q_proj"], r"mlp\.experts\.\d\.(gate|up|down)_proj"),
        ("mixtral", ["down_proj", "q_proj"], r"block_sparse_moe\.experts\.\d\.w[123]"),
    ],
)
def test_each_projection_of_each_expert_gets_the_update_that_peft_merges(tiny, tmp_path, family, targets, expert):
    adapter, served = converted(tiny, tmp_path, family, targets, rslora=family == "mixtral")
    base = folder_of(family, tiny)
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    before, after, matrices = weights(base), weights(tmp_path / "merged"), weights(served)
    config = json.loads((served / "adapter_config.json").read_text())
    assert "target_parameters" not in config and not config["use_rslora"] and not list(served.glob("optimizer*"))

    modules = {name.removeprefix("base_model.model.").rpartition(".lora_")[0] for name in matrices}
    assert sum(bool(re.search(expert, name)) for name in modules) == 3 * 4 * 3  # layers, experts and projections
    assert {name.rpartition(".")[2] for name in modules} == set(config["target_modules"])
    assert any(np.abs(after[name] - before[name]).max() > 1e-3 for name in before if ".experts." in name)
    for name, weight in before.items():
        if (module := name.removesuffix(".weight")) in modules:
            a, b = (matrices[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
            weight = weight + config["lora_alpha"] / config["r"] * b @ a
        np.testing.assert_allclose(weight, after[name], atol=1e-6, err_msg=name)


def test_gpt_oss_keeps_pefts_form_with_both_of_the_experts_matrices(tiny, tmp_path):
    adapter, served = converted(tiny, tmp_path, "gpt_oss", ["down_proj"])
    ours, theirs = weights(adapter), weights(served)
    assert ours and all(np.array_equal(theirs[name], value) for name, value in ours.items())
    added = theirs.keys() - ours.keys()
    assert len(added) == len(ours) and all(".experts.base_layer." in name and not theirs[name].any() for name in added)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granitemoe", {}, "experts of granitemoe"),
        ("mixtral", {"lora_modules_to_save": ["lm_head"]}, "trains all of lm_head"),
    ],
)
def test_what_vllm_cannot_hold_is_refused(tiny, tmp_path, capsys, family, changes, cause):
    _, served = converted(tiny, tmp_path, family, ["experts"], status=2, **changes)
    assert re.search(f"{cause}.*merge-lora", capsys.readouterr().err) and not served.exists()


def test_a_whole_model_needs_no_conversion(tiny, tmp_path, capsys):
    assert main(["convert", str(tiny.model()), str(tmp_path / "vllm"), "--to", "vllm"]) == 2
    assert "--to vllm is for an adapter" in capsys.readouterr().err

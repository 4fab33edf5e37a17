"""Our exports in PaddleNLP itself, which cannot share an environment with transformers 5."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.tiers import slow
from tests.weights.helpers import (
    FUSED,
    IDS,
    assert_same,
    convert,
    expected,
    load,
    logits,
    sample,
    save_random_model,
    shards,
)

PYTHON = os.environ.get("PADDLENLP_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="PADDLENLP_PYTHON does not name an interpreter that has PaddleNLP")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 700.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
EXPORTS = {
    "untied": ({}, ()),
    "tied": ({"tie_word_embeddings": True}, ("--max_shard_size", "300KB")),
    "fused": ({"num_key_value_heads": 2}, FUSED),
    "bfloat16": ({}, ("--dtype", "bfloat16")),
    "float16": ({}, ("--dtype", "float16")),
    "pdparams": ({}, ("--pdparams",)),
    "sharded_bfloat16_pdparams": ({}, ("--pdparams", "--dtype", "bfloat16", "--max_shard_size", "200KB")),
    "llama3_rope": ({"rope_parameters": LLAMA3_ROPE}, ()),
    "linear_rope": ({"rope_parameters": {"rope_type": "linear", "rope_theta": 700.0, "factor": 3.0}}, ()),
    "mistral": ({"model_type": "mistral", "num_key_value_heads": 2}, ()),
    "fused_qwen2": ({"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True}, FUSED),
}


@pytest.fixture(scope="module")
def paddlenlp(tmp_path_factory):
    """One process does every job, since PaddleNLP is slow to import."""
    slow("it starts PaddleNLP")
    home = tmp_path_factory.mktemp("paddlenlp")
    command = [PYTHON, Path(__file__).with_name("run_in_paddlenlp.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=home, env=os.environ | {"PPNLP_HOME": str(home)}, **pipes) as process:

        def run(job, **arguments):
            print(json.dumps({"do": job, **arguments}, default=str), file=process.stdin, flush=True)
            said = ""
            while (line := process.stdout.readline()) != "job done\n":
                assert line, said[-4000:]
                said += line

        yield run


def export(name, folder):
    fields, options = EXPORTS[name]
    return convert(save_random_model(folder / "hf", **fields), folder / "export", "paddlenlp", *options)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_logits_of_transformers(name, paddlenlp, tmp_path):
    paddlenlp("logits", folder=export(name, tmp_path), ids=IDS, output=tmp_path / "logits.npy")
    model, options = load(tmp_path / "hf"), EXPORTS[name][1]
    if "--dtype" in options:
        for weight in model.parameters():
            weight.data = (weight.data.bfloat16() if "bfloat16" in options else weight.data.half()).float()
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), logits(model), atol=5e-5)


@pytest.mark.parametrize(("name", "unified"), [("untied", True), ("tied", True), ("fused", False)])
def test_the_trainer_resumes_through_our_format_as_if_never_stopped(name, unified, paddlenlp, tmp_path):
    start = export(name, tmp_path)
    paddlenlp("train", folder=start, ids=IDS, output=tmp_path / "unbroken", unified=unified)
    ours = convert(tmp_path / "unbroken/checkpoint-2", tmp_path / "ours", "hf")
    back = convert(ours, tmp_path / "back", "paddlenlp")
    paddlenlp("train", folder=start, ids=IDS, output=tmp_path / "resumed", resume=back)
    assert not (tmp_path / "resumed/checkpoint-2").exists()
    unbroken, resumed = (
        convert(tmp_path / run / "checkpoint-4", tmp_path / f"{run}-end", "hf") for run in ("unbroken", "resumed")
    )
    for stem in ("model", "optimizer"):
        assert_same(shards(resumed, stem), shards(unbroken, stem))


def test_the_trainer_resumes_an_adapter_through_our_format(paddlenlp, tmp_path):
    run = {"folder": sample("llama"), "adapter": sample("llama_lora"), "ids": IDS}
    paddlenlp("train", output=tmp_path / "unbroken", **run)
    base = ("--base_model", sample("llama"))
    back = convert(
        convert(tmp_path / "unbroken/checkpoint-2", tmp_path / "ours", "hf", *base), tmp_path / "back", "paddlenlp"
    )
    paddlenlp("train", output=tmp_path / "resumed", resume=back, **run)
    assert not (tmp_path / "resumed/checkpoint-2").exists()
    for stem in ("peft_model", "optimizer"):
        assert_same(*(shards(tmp_path / name / "checkpoint-4", stem) for name in ("resumed", "unbroken")))


def test_an_adapters_whole_modules_load(paddlenlp, tmp_path):
    config = LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head", "input_layernorm"])
    base = export("untied", tmp_path)
    peer = get_peft_model(load(tmp_path / "hf"), config)
    for weight in peer.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    peer.save_pretrained(tmp_path / "peft")
    adapter = convert(tmp_path / "peft", tmp_path / "lora", "paddlenlp")
    paddlenlp("logits", folder=base, adapter=adapter, ids=IDS, output=tmp_path / "logits.npy")
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), logits(peer), atol=5e-5)


def test_an_adapter_comes_back_with_its_logits(paddlenlp, tmp_path):
    adapter = convert(convert(sample("llama_lora"), tmp_path / "peft", "hf"), tmp_path / "lora", "paddlenlp")
    wanted, output = expected("llama_lora"), tmp_path / "logits.npy"
    paddlenlp("logits", folder=sample("llama"), adapter=adapter, ids=wanted["input_ids"].tolist(), output=output)
    np.testing.assert_allclose(np.load(output), wanted["logits"], atol=2e-5)  # rounding differs by CPU

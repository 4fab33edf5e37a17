"""Our exports in PaddleNLP itself, which cannot share an environment with transformers 5."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.convert.helpers import (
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
    "fused_qwen2": ({"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True}, FUSED),
}
# The export that a run starts from, and whether it saves unified checkpoints.
RUNS = {"untied": True, "tied": True, "fused": False}


def run_in_paddlenlp(jobs, home):
    command = [PYTHON, Path(__file__).with_name("run_in_paddlenlp.py"), json.dumps(jobs, default=str)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=home, env=os.environ | {"PPNLP_HOME": str(home)}
    )
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two processes do the work of all the tests, since PaddleNLP is slow to import."""
    root, jobs = tmp_path_factory.mktemp("paddlenlp"), []
    for name, (fields, options) in EXPORTS.items():
        export = convert(save_random_model(root / name / "hf", **fields), root / name / "export", "paddlenlp", *options)
        jobs.append({"do": "logits", "folder": export, "ids": IDS, "output": root / name / "logits.npy"})
    runs = {name: {"do": "train", "folder": root / name / "export", "ids": IDS} for name in RUNS}
    jobs += [runs[name] | {"output": root / name / "unbroken", "unified": unified} for name, unified in RUNS.items()]
    run_in_paddlenlp(jobs, root)

    jobs = []
    for name in RUNS:
        ours = convert(root / name / "unbroken/checkpoint-2", root / name / "ours", "hf")
        back = convert(ours, root / name / "back", "paddlenlp")
        jobs.append(runs[name] | {"output": root / name / "resumed", "resume": back})
    adapter = convert(convert(sample("llama_lora"), root / "peft", "hf"), root / "lora", "paddlenlp")
    ids = expected("llama_lora")["input_ids"].tolist()
    jobs.append(
        {"do": "logits", "folder": sample("llama"), "adapter": adapter, "ids": ids, "output": root / "lora.npy"}
    )
    run_in_paddlenlp(jobs, root)
    return root


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_logits_of_transformers(name, root):
    model, options = load(root / name / "hf"), EXPORTS[name][1]
    if "--dtype" in options:
        for weight in model.parameters():
            weight.data = (weight.data.bfloat16() if "bfloat16" in options else weight.data.half()).float()
    np.testing.assert_allclose(np.load(root / name / "logits.npy"), logits(model), atol=5e-5)


@pytest.mark.parametrize("name", RUNS)
def test_the_trainer_resumes_through_our_format_as_if_never_stopped(name, root):
    unbroken, resumed = (
        convert(root / name / run / "checkpoint-4", root / name / f"{run}-end", "hf") for run in ("unbroken", "resumed")
    )
    assert not (root / name / "resumed/checkpoint-2").exists()
    for stem in ("model", "optimizer"):
        assert_same(shards(resumed, stem), shards(unbroken, stem))


def test_an_adapter_comes_back_with_its_logits(root):
    np.testing.assert_allclose(np.load(root / "lora.npy"), expected("llama_lora")["logits"], atol=1e-6)

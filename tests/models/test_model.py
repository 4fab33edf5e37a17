"""Scores against transformers, which reads one sequence at a time."""

import gzip
import json
from itertools import islice

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from paddle_post.cli import main
from paddle_post.models.families import parse_spec
from paddle_post.models.placement import Placement, flat_regions
from tests.oracles import reply_tokens, sequence_logp
from tests.shared_data import ROOT, shared_file, smollm2
from tests.tiny import read_lines, write_model, write_rows

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_scores_match(config, model_name, conversations, rtol=1e-4, atol=0):
    output = config.with_suffix(".jsonl")
    assert main(["score", "dpo", str(config), "--output", str(output)]) == 0
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model_name)
    lines = read_lines(output)
    assert [line["row"] for line in lines] == list(range(1, len(conversations) + 1))
    for line, sides in zip(lines, conversations, strict=True):
        tokens = [reply_tokens(tokenizer, side) for side in sides]
        with torch.no_grad():
            expected = [float(sequence_logp(model, *each)) for each in tokens]
        np.testing.assert_allclose(line["logps"], expected, rtol=rtol, atol=atol)
        assert line["tokens"] == [len(reply) for _, reply in tokens]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False, "num_key_value_heads": 4, "head_dim": 12, "rms_norm_eps": 0.01},
        {"rope_parameters": {**LLAMA3, "rope_theta": 500.0, "original_max_position_embeddings": 64}},
    ],
)
def test_tiny_models(tiny, tmp_path, changes):
    model = write_model(tmp_path / "model", **changes)
    sides = [[row["prompt"] + row[side] for side in ("chosen", "rejected")] for row in tiny.rows]
    assert_scores_match(tiny.config(tmp_path / "out", model_name_or_path=model), model, sides)


@pytest.mark.thorough
def test_smollm2_on_hh_rlhf(tiny, tmp_path):
    with gzip.open(shared_file("data/hh_harmless_test.jsonl.gz"), "rt") as file:
        brief = (row for row in map(json.loads, file) if len(row["chosen"] + row["rejected"]) < 900)
        rows = list(islice((row for row in brief if row["chosen"].count("\n\nHuman: ") > 1), 2))
    first = rows[0]["chosen"]
    rows += [{"chosen": first, "rejected": first + " And more."}, {"chosen": first + " And more.", "rejected": first}]

    def turns(transcript):
        parts = transcript.replace("\n\nAssistant: ", "\n\nHuman: ").split("\n\nHuman: ")[1:]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(parts)]

    path = write_rows(tmp_path / "rows.jsonl", rows)
    config = tiny.config(tmp_path / "out", model_name_or_path=smollm2(), train_dataset_path=path)
    assert_scores_match(config, smollm2(), [[turns(row["chosen"]), turns(row["rejected"])] for row in rows])


def test_a_real_mixture_of_experts(request, tiny, tmp_path):
    if not request.config.getoption("large"):
        pytest.skip("it downloads 2.7 GB and takes 8 GiB of memory; --large runs it")
    name, rows = "ibm-granite/granite-3.1-1b-a400m-instruct", read_lines(ROOT / "examples/direct_answers/dev.jsonl")[:2]
    system = {"role": "system", "content": "Be brief."}  # or else the template writes one with today's date
    sides = [
        [
            [system, {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            for side in ("chosen", "rejected")
        ]
        for row in rows
    ]
    path = write_rows(tmp_path / "rows.jsonl", [{"chosen": chosen, "rejected": rejected} for chosen, rejected in sides])
    config = tiny.config(tmp_path / "out", model_name_or_path=name, train_dataset_path=path)
    assert_scores_match(config, name, sides, rtol=0, atol=5e-4)


def test_both_spellings_of_rope(tiny):
    raw = json.loads((tiny.model() / "config.json").read_text())
    scaling = {**LLAMA3, "original_max_position_embeddings": 64}
    new = parse_spec(raw | {"rope_parameters": scaling | {"rope_theta": 500}}, "")
    assert new == parse_spec(raw | {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling}, "")
    assert (new.attention.rope.theta, new.attention.rope.llama3) == (500, (8, 1, 4, 64))


def test_any_flat_run_of_a_parameter_of_three_dimensions_maps_to_its_tensor():
    tensor = np.arange(60.0).reshape(5, 3, 4)
    piece, whole = Placement("a", (range(2), range(3), range(4)), (range(3, 5), range(3), range(4))), tensor[3:]
    for start in range(24):
        for count in range(1, 25 - start):
            flat = np.zeros(count)
            for block in flat_regions((piece,), whole.shape, start, count):
                block.view(flat)[...] = tensor[block.region]
            assert (flat == whole.ravel()[start : start + count]).all()


def test_any_flat_run_of_a_fused_parameter_maps_to_its_tensors():
    tensors = {"a": np.arange(80.0).reshape(8, 10), "b": -np.arange(1.0, 21).reshape(4, 5)}
    whole = np.concatenate([tensors["a"][4:, 5:], tensors["b"][2:]])
    pieces = (
        Placement("a", (range(4), range(5)), (range(4, 8), range(5, 10))),
        Placement("b", (range(4, 6), range(5)), (range(2, 4), range(5))),
    )
    padded = np.concatenate([whole.ravel(), np.zeros(40)])
    for start in range(33):
        for count in range(1, 33):
            flat = np.zeros(count)
            for block in flat_regions(pieces, whole.shape, start, count):
                block.view(flat)[...] = tensors[block.name][block.region]
            assert (flat == padded[start : start + count]).all()

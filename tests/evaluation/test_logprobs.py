"""`generate --logprobs`, against transformers."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.evaluation.commands import command, edited, untied
from tests.gpu.stand_ins import Gpu
from tests.tiny import read_lines

SAMPLING = ["--temperature", 0.6, "--top_k", 40, "--repetition_penalty", 3, "--seed", 1, "--max_new_tokens", 4]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_they_are_the_models_own_whatever_the_sampling(tiny, tmp_path, capsys, on_gpu):
    folder = edited(untied(tiny), tmp_path / "model", generation_config={"eos_token_id": list(range(230, 259))})

    def generate(*flags):
        with Gpu().installed() if on_gpu else nullcontext():
            asked = ["--prompt", "Hi", "--prompt", "Why?", "--num_samples", 3, "--dtype", "float32", *SAMPLING]
            command(capsys, "generate", folder, *asked, "--output", tmp_path / "out.jsonl", *flags)
        return read_lines(tmp_path / "out.jsonl")

    lines, alone, without = generate("--logprobs", 3), generate("--logprobs"), generate()
    assert "stop" in {line["finish"] for line in lines} and max(len(line["token_ids"]) for line in lines) > 1
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for line, short, plain in zip(lines, alone, without, strict=True):
        entries = line.pop("logprobs")
        ids = [entry["id"] for entry in entries]
        assert line == plain and ids[: len(ids) - (line["finish"] == "stop")] == line["token_ids"]
        turns = [{"role": "user", "content": line["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
        expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1).detach()
        for entry, logps in zip(entries, expected, strict=True):
            top = entry.pop("top")
            assert [one["id"] for one in top] == logps.topk(3).indices.tolist()
            for one in (entry, *top):
                assert one["logprob"] == pytest.approx(logps[one["id"]].item(), abs=1e-4)
                assert one["token"] == tokenizer.decode([one["id"]])
        assert short["logprobs"] == entries


def test_flags_that_cannot_work_are_refused(tiny, tmp_path, capsys):
    words = ["generate", untied(tiny), "--prompt", "Hi", "--logprobs"]
    assert "Give --output" in command(capsys, *words, status=2)[1]
    assert "has 259 tokens" in command(capsys, *words, 260, "--output", tmp_path / "out.jsonl", status=2)[1]

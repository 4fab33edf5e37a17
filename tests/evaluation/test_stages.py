"""`compare` on a chain of models."""

import json

import pytest

from tests.evaluation.commands import command, untied
from tests.tiny import write_rows


def test_each_model_meets_the_previous_one_and_a_warning_is_given_once(tiny, tmp_path, capsys):
    models = [untied(tiny), *(tiny.model(tie_word_embeddings=False, seed=seed) for seed in (1, 2))]
    (code := tmp_path / "reward.py").write_text(
        "def total(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n"
    )
    prompts, output = write_rows(tmp_path / "rows.jsonl", tiny.rows[:4]), tmp_path / "compared.json"
    flags = ["--prompts", prompts, "--output", output, "--cache_dir", tmp_path / "cache", "--max_new_tokens", 2]
    flags += ["--reward_funcs", f"{code}:total", "--judge", models[0]]

    def compared(*words):
        out, _ = command(capsys, "compare", *words, *flags)
        assert out.count("never stopped, and were scored") == 1
        return json.loads(output.read_text())["models"]

    chain, last_two = compared(*models, "--against", "previous"), compared(*models[1:])
    means = [model["rewards"]["total"]["mean"] for model in chain]
    assert [model["against"] for model in chain] == [0, 0, 1] and len(set(means)) == 3
    assert chain[2]["rewards"]["total"]["difference"] == pytest.approx(means[2] - means[1])
    assert chain[2]["rewards"] == last_two[1]["rewards"]

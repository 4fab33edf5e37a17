"""`sample` without a reward."""

import json

from tests.evaluation.commands import command, edited, untied
from tests.tiny import WORDS, read_lines, write_rows


def test_sft_trains_on_every_finished_reply_and_no_task_ranks_them(tiny, tmp_path, capsys):
    model = edited(untied(tiny), tmp_path / "model", generation_config={"eos_token_id": list(range(222, 259))})
    common, groups = ["--model_name_or_path", model, "--cache_dir", tmp_path / "cache"], tmp_path / "groups.jsonl"
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": word} for word in WORDS])
    sampling = ["--train_dataset_path", prompts, "--num_generations", 2, "--max_completion_length", 6]
    assert "They have no scores" in command(capsys, "sample", *common, *sampling, "--output", groups)[1]
    lines = read_lines(groups)
    counts = [len(line["responses"]) for line in lines]
    assert set(counts) == {0, 1, 2} and {(line["scores"], line["best_score"]) for line in lines} == {(None, None)}

    def preprocess(task, status=0):
        words = ["preprocess", task, *common, "--train_dataset_path", groups, "--output_dir", tmp_path / task]
        return command(capsys, *words, status=status)[1]

    for task, examples in (("sft", sum(counts)), ("grpo", len(WORDS))):
        preprocess(task)
        report = json.loads((tmp_path / task / "data_report.json").read_text())["train"]
        assert report["examples"] == examples and report["rows_read"] == len(WORDS)
        assert report["rows_used"] == len(WORDS) - (task == "sft") * counts.count(0)
    for task in ("dpo", "kto"):
        assert "sampled without a reward" in preprocess(task, status=2)

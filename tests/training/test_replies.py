"""The dev prompts that evaluations answer, and the verdict that a run ends with."""

import json
import re
import shutil

import numpy as np
import pytest

from paddle_post import InputError
from paddle_post.common.errors import RunError
from paddle_post.report import write_report
from paddle_post.run.records.history import read_history
from paddle_post.run.verdict.verdict import judge
from tests.launching import launch_cases
from tests.online.jobs import run_job
from tests.report.helpers import Page
from tests.tiny import TIMINGS, metrics, read_lines, weights, write_rows

LENGTH = 5
REWARDS = """
def by_step(completions, trainer_state, **_):
    return [-abs(trainer_state.global_step - 2)] * len(completions)

def by_row(prompts, completions, topic):
    assert all(prompt[-1]["role"] == "user" for prompt in prompts) and completions[0][0]["role"] == "assistant"
    return topic

def fails(completions, trainer_state):
    return [1 / (trainer_state.global_step - 2) for _ in completions]
"""


@pytest.fixture
def answering(tiny):
    evaluating = {"dev_dataset_path": tiny.dev_path, "do_eval": True, "eval_steps": 2, "max_steps": 4}
    return evaluating | {"num_train_epochs": None, "eval_replies": 4, "eval_reply_length": LENGTH}


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: [f"{tmp_path / 'rewards.py'}:{name}"]


def replies(output, step=None):
    return [line for line in read_lines(output / "replies.jsonl") if step in (None, line["step"])]


def assert_same_training(ours, theirs):
    def numbers(output):
        lines = read_lines(output / "metrics.jsonl")
        return [{key: line[key] for key in line if key not in TIMINGS and "replies/" not in key} for line in lines]

    assert numbers(ours) == numbers(theirs) and replies(ours) and not (theirs / "replies.jsonl").exists()
    assert {k: v.tobytes() for k, v in weights(ours).items()} == {k: v.tobytes() for k, v in weights(theirs).items()}
    assert json.loads((ours / "run.json").read_text()) == json.loads((theirs / "run.json").read_text())


@pytest.mark.parametrize(
    ("task", "own"),
    [
        ("dpo", {"lora": True, "lora_dropout": 0.2, "reward_funcs": ["length"]}),
        ("sft", {"bf16": True, "emulate_precision": True}),
        ("kto", {"recompute": True}),
    ],
)
def test_replies_change_no_training_number_and_no_identity(tiny, tmp_path, answering, task, own):
    silent = tiny.train(tmp_path / "silent", task, **answering | own | {"eval_replies": 0, "reward_funcs": None})
    assert_same_training(tiny.train(tmp_path / "out", task, **answering | own), silent)


def test_nor_do_they_in_grpo_whose_verdict_is_on_the_reward(tiny, tmp_path, capsys):
    settings = {"eval_on_start": True, "do_eval": True, "eval_steps": 1, "max_steps": 2}
    silent = run_job(tiny, tmp_path / "silent", **settings)
    output = run_job(tiny, tmp_path / "out", **settings, eval_replies=None)
    assert_same_training(output, silent)
    assert metrics(output, "eval_replies/reward")[2] == pytest.approx(
        np.mean([r["reward"] for r in replies(output, 2)])
    )
    before, _, after = metrics(output, "eval_reward").values()
    verdict, greedy = capsys.readouterr().out, metrics(output, "eval_replies/reward")
    assert f"with sampled replies, the mean reward went from {before:.3g} to {after:.3g}, a change" in verdict
    assert f"with one greedy reply each, the mean reward went from {greedy[0]:.3g} to {greedy[2]:.3g}" in verdict


@pytest.mark.parametrize("task", ["dpo", "sft"])
def test_they_are_transformers_greedy_replies_to_the_rows_prompts(tiny, tmp_path, answering, task):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    output = tiny.train(tmp_path / "out", task, **answering, learning_rate=0.02)
    tokenizer = AutoTokenizer.from_pretrained(output)
    for step, folder in ((0, tiny.model()), (4, output)):
        model, lines = AutoModelForCausalLM.from_pretrained(folder), replies(output, step)
        assert len({line["row"] for line in lines}) == 4
        for line in lines:
            row = tiny.dev_rows[line["row"] - 1]
            text = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
            ids = tokenizer(text).input_ids
            written = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=LENGTH)[
                0, len(ids) :
            ].tolist()
            assert line["completion_ids"] + [tokenizer.eos_token_id] * line["stopped"] == written
            assert (line["prompt"], line["target"]) == (text, row["chosen"][0]["content"])
    assert [line["completion"] for line in replies(output, 0)] != [line["completion"] for line in lines]
    assert metrics(output, "eval_replies/stopped")[4] == np.mean([line["stopped"] for line in lines])
    assert metrics(output, "eval_replies/mean_length")[4] == np.mean([len(line["completion_ids"]) for line in lines])


def test_a_reward_picks_the_step_that_every_verdict_is_on_and_stops_the_run(tiny, tmp_path, answering, reward, capsys):
    best = {"metric_for_best_model": "reward", "load_best_model_at_end": True, "early_stopping_patience": 1}
    output = tiny.train(tmp_path / "out", **answering | best | {"max_steps": 8}, reward_funcs=reward("by_step"))
    assert metrics(output, "eval_replies/rewards/by_step") == {2: 0, 4: -2} and max(metrics(output)) == 4
    printed = capsys.readouterr().out
    closing = [line.removeprefix("- ") for line in printed[printed.index("Verdict on step 2: ") :].splitlines()]
    write_report([output], tmp_path / "report.html")
    page, card = Page((tmp_path / "report.html").read_text()), (output / "README.md").read_text()
    assert len(closing) > 2 and set(closing) <= {text for _, _, text in page.elements}
    assert all(line in card for line in closing)
    assert page.texts("pre")[2] == replies(output, 2)[0]["completion"] and "Step 2, reward 0" in page.texts("h5")[2]


def test_rewards_get_the_columns_of_held_out_rows(tiny, tmp_path, answering, reward):
    rows = [row | {"topic": number} for number, row in enumerate(tiny.rows, 1)]
    sources = [{"name": "a", "path": str(write_rows(tmp_path / "a.jsonl", rows))}]
    data = {"train_dataset_path": None, "train_datasets": sources, "dev_dataset_path": None, "dev_fraction": 0.3}
    output = tiny.train(tmp_path / "out", **answering | data | {"max_steps": 1}, reward_funcs=reward("by_row"))
    assert len(replies(output)) == 8 and all(line["reward"] == line["row"] for line in replies(output))


def test_bad_settings_are_refused_before_the_model_is_built(tiny, tmp_path, answering, reward, monkeypatch):
    monkeypatch.delattr("paddle_post.training.trainer.build_engine")
    for changes, message in [
        ({"reward_funcs": reward("by_row")}, "requires `topic`"),
        ({"metric_for_best_model": "reward"}, "eval_replies/repetition"),
        ({"eval_reply_length": 0}, "eval_reply_length must be at least 1"),
        ({"train_on_inputs": True}, "no prompt to answer"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny.train(tmp_path / "out", "sft", **answering | changes)
    assert not (tmp_path / "out").exists()


def test_a_failing_reward_loses_no_step_and_a_resume_writes_each_reply_once(tiny, tmp_path, answering, reward):
    answering |= {"save_steps": 3}
    whole, output = tiny.train(tmp_path / "whole", **answering, reward_funcs=reward("by_step")), tmp_path / "out"
    with pytest.raises(RunError, match=r"ZeroDivisionError.*resumes after step 2"):
        tiny.train(output, **answering, reward_funcs=reward("fails"))
    tiny.train(output, **answering, reward_funcs=reward("by_step"))
    assert replies(output)[4:] == replies(whole)[4:] and len(replies(output)) == 12
    for step in (3, 4):
        shutil.rmtree(output / f"checkpoint-{step}")
    tiny.train(output, **answering | {"max_steps": 3}, resume_from_checkpoint=output / "checkpoint-2")
    assert [line["step"] for line in replies(output)] == [0] * 4 + [2] * 4 + [3] * 4


@pytest.mark.parametrize("evaluates", ["often", "at the end", "never"])
def test_a_run_that_is_being_destroyed_warns_before_it_ends(tiny, tmp_path, answering, capsys, evaluates):
    settings = {"max_steps": 12, "warmup_steps": 12}
    settings = {"often": answering, "at the end": answering | settings | {"eval_steps": 12}, "never": settings}[
        evaluates
    ]
    tiny.train(tmp_path / "out", **settings, learning_rate=1.0)
    printed = capsys.readouterr()
    assert 1 <= printed.err.count("warning: Verdict on step") <= 2
    assert ": broken." in printed.out and "Lower learning_rate from 1 to about 0.1" in printed.out


def test_by_default_prompts_are_answered_only_where_that_is_cheap(tiny, tmp_path, answering, monkeypatch, capsys):
    monkeypatch.setattr("paddle_post.training.dev.dev_prompts._USUAL_LENGTH", 2)
    monkeypatch.setattr("paddle_post.training.dev.dev_prompts._FEW_EVALUATIONS", 2)
    answering |= {"eval_replies": None, "eval_reply_length": None}
    assert len(replies(tiny.train(tmp_path / "rare", **answering), 4)) == len(tiny.dev_rows)
    assert not (tiny.train(tmp_path / "often", **answering | {"eval_steps": 1}) / "replies.jsonl").exists()
    assert "as evaluations are frequent" in capsys.readouterr().err


def test_ranks_write_the_replies_of_one_process(tiny, tmp_path, answering):
    settings = answering | {"max_steps": 2, "reward_funcs": ["length"]}
    layouts = {"data": {}, "pipeline": {"pipeline_parallel_degree": 2}}
    cases = [("dpo", tiny.config(tmp_path / name, **settings | layout)) for name, layout in layouts.items()]
    expected = replies(tiny.train(tmp_path / "one", **settings))
    assert [replies(output) for output in launch_cases(2, cases)] == [expected] * 2


@pytest.mark.parametrize(("task", "own"), [("sft", {}), ("dpo", {"dpo_loss_type": "simpo"})])
def test_without_a_reference_the_start_is_measured_and_outlasts_a_resume(tiny, tmp_path, answering, task, own, capsys):
    settings = answering | own | {"save_steps": 1, "eval_steps": 1, "lr_scheduler_type": "constant"}
    settings |= {"train_dataset_path": tiny.chats_path} if task == "sft" else {}
    asked = tiny.train(tmp_path / "asked", task, **settings | {"eval_on_start": True, "max_steps": 2})
    table = re.search(r"Held out.*\nloss .*?\n", capsys.readouterr().out, re.DOTALL)[0]
    output = tiny.train(tmp_path / "out", task, **settings | {"max_steps": 1})
    tiny.train(output, task, **settings | {"max_steps": 2, "resume_from_checkpoint": output / "checkpoint-1"})
    assert table in capsys.readouterr().out and 0 not in metrics(output, "eval_loss")
    assert read_history(output).evaluation("", 0)["loss"] == metrics(asked, "eval_loss")[0]
    assert judge(read_history(output)) == judge(read_history(asked))

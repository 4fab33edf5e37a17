"""The verdict on made-up run folders."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from paddle_post.common.statistics import wilson_interval
from paddle_post.run.records.history import read_history
from paddle_post.run.records.replies import DevReply, repetition
from paddle_post.run.verdict.verdict import judge
from tests.report.helpers import example, write_run
from tests.tiny import write_rows

TOKENS = 20  # of a chosen reply
SCORED = [(example(1, "Q", "a" * TOKENS, "b" * 3 * TOKENS), [1, 0])]


def fluent(row, length=30):
    return list(range(100 * row, 100 * row + length))


def replies(step, ids=fluent, stopped=True, target=fluent):
    def reply(row):
        own = {"completion": " ".join(map(str, ids(row))), "completion_ids": ids(row), "stopped": stopped}
        given = {"target": str(target(row)), "target_ids": target(row)}
        return asdict(DevReply(step=step, row=row, prompt=f"Q{row}", limit=96, **own, **given))

    return [reply(row) for row in range(1, 9)]


def preferences(step, logp, accuracy=1.0, loss=0.1):
    values = {"loss": loss, "logps/chosen": logp, "rewards/accuracies": accuracy, "rewards/margins": step}
    return {"step": step, "eval_examples": 40} | {f"eval_{key}": value for key, value in values.items()}


def verdict_on(folder, lines, written=(), task="dpo", **details):
    write_run(folder, lines, task=task, **{"scored": SCORED} | details)
    if written:
        write_rows(folder / "replies.jsonl", written)
    return judge(read_history(folder))


START = preferences(0, -0.8, accuracy=0, loss=0.69)


def test_repetition_is_the_share_of_phrases_that_came_before():
    assert [repetition(ids) for ids in ([], [1, 1, 1], fluent(1), [7] * 13, [1, 2, 3, 4, 5] * 2 + [1, 2, 3])] == [
        *(0, 0, 0),
        *(pytest.approx(0.9), pytest.approx(0.5)),
    ]


@pytest.mark.parametrize(("logp", "grade"), [(-4, "better"), (-16, "doubtful"), (-66.7, "broken")])
def test_a_fall_in_likelihood_counts_by_token_and_outweighs_the_loss(tmp_path, logp, grade):
    verdict = verdict_on(tmp_path / "a", [START, preferences(9, logp, loss=0.0002)])
    assert (verdict.grade, verdict.warns) == (grade, grade != "better")
    assert (
        (f"from -0.04 to {logp / TOKENS:.2f}" in str(verdict)) == ("learning_rate" in verdict.remedy) == verdict.warns
    )


def loop(row):
    return fluent(row, 5) * 8


@pytest.mark.parametrize(
    ("later", "grade", "sign"),
    [
        ({}, "better", ""),
        ({"ids": loop}, "broken", "Replies repeat themselves"),
        ({"ids": lambda row: fluent(row) + fluent(row, 12)}, "doubtful", "Replies repeat themselves"),
        ({"ids": loop, "target": loop}, "better", ""),
        ({"stopped": False}, "doubtful", "Replies no longer stop"),
        ({"stopped": False, "target": lambda row: fluent(row, 80)}, "better", ""),
        ({"ids": lambda row: []}, "broken", "Replies are empty"),
        ({"ids": lambda row: [row]}, "doubtful", "Replies have shrunk"),
        ({"ids": lambda row: [row], "target": lambda row: [row]}, "better", ""),
        ({"ids": lambda row: fluent(0)}, "broken", "Replies ignore the prompt"),
        ({"ids": lambda row: [1], "target": lambda row: [row < 7]}, "better", ""),
    ],
)
def test_replies_are_held_to_the_starting_models_and_to_the_datas(tmp_path, later, grade, sign):
    verdict = verdict_on(tmp_path / "a", [START, preferences(9, -1)], [*replies(0), *replies(9, **later)])
    assert verdict.grade == grade and verdict.evidence[0].startswith(sign or "On dev")


@pytest.mark.parametrize(
    ("change", "target", "sign"),
    [
        ({"completion_ids": loop(1), "stopped": False}, "Plug it in.", "Replies fall into loops"),
        ({"completion": "Open 设置，然后选择电源。"}, "Plug it in.", "Replies change language"),  # noqa: RUF001
        ({"completion": "Open 设置，然后选择电源。"}, "请插上电源。", ""),  # noqa: RUF001
        ({"completion": "Ça coûte 5 €, or about 2π."}, "Plug it in.", ""),
    ],
)
def test_one_bad_reply_among_fluent_ones_is_noticed(tmp_path, change, target, sign):
    written = [reply | {"target": f"{target} {reply['row']}"} for reply in (*replies(0), *replies(9))]
    verdict = verdict_on(tmp_path / "a", [START, preferences(9, -1)], [*written[:-1], written[-1] | change])
    assert verdict.grade == ("doubtful" if sign else "better") and verdict.evidence[0].startswith(sign or "On dev")


def test_faults_that_the_model_began_with_are_not_blamed_on_training(tmp_path):
    written = [*replies(0, loop, stopped=False), *replies(9, loop, stopped=False)]
    assert verdict_on(tmp_path / "a", [START, preferences(9, -1)], written).grade == "better"


def test_it_is_on_the_saved_step_and_names_the_last_sound_one(tmp_path):
    lines = [START, preferences(2, -1, loss=0.5), preferences(4, -1, loss=0.2), preferences(6, -90, loss=0.4)]
    kept, last = (verdict_on(tmp_path / str(step), lines, model_step=step) for step in (4, 6))
    assert (kept.step, kept.grade, kept.remedy) == (4, "better", "") and "risen" not in str(kept)
    assert last.grade == "broken" and "Step 4 was the last" in last.remedy
    assert "has risen to 0.4, from 0.2 at step 4" in str(last)


@pytest.mark.parametrize(("accuracy", "grade"), [(0.7, "better"), (0.625, "no gain shown"), (0.3, "worse")])
def test_an_accuracy_counts_only_beyond_its_interval(tmp_path, accuracy, grade):
    assert verdict_on(tmp_path / "a", [START, preferences(9, -1, accuracy)]).grade == grade


def test_guessing_the_commoner_label_is_no_gain(tmp_path):
    scored = [(example(row, "Q", "a", label=row > 1), [1]) for row in range(10)]
    verdict = verdict_on(tmp_path / "a", [START, preferences(9, -0.8, 0.8)], task="kto", scored=scored)
    assert verdict.grade == "no gain shown" and "80% by guessing" in str(verdict)


@pytest.mark.parametrize(("loss", "grade"), [(1.5, "better"), (1.99, "no gain shown"), (2.2, "worse"), (9, "broken")])
def test_sft_is_judged_by_its_loss(tmp_path, loss, grade):
    lines = [{"step": 0, "eval_loss": 2}, {"step": 9, "eval_loss": loss}]
    assert verdict_on(tmp_path / "a", lines, task="sft", scored=None).grade == grade


@pytest.mark.parametrize(("reward", "grade"), [(0.601, "better"), (0.6, "no gain shown"), (0.399, "worse")])
def test_a_run_that_samples_is_judged_by_its_held_out_reward(tmp_path, reward, grade):
    points = [(0, 0.5, 0.03, 0), (5, 0.5, 0.03, -1), (9, reward, 0.04, 5)]  # the margin is 2.01 times 0.05
    keys = ("step", "eval_reward", "eval_reward_stderr", "eval_loss")
    lines = [dict(zip(keys, point, strict=True), eval_examples=50) for point in points]
    verdict = verdict_on(tmp_path / "a", lines, task="grpo", scored=None)
    assert verdict.grade == grade and "± 0.1 " in str(verdict) and "loss" not in str(verdict)


def test_without_a_figure_from_the_start_no_gain_is_claimed(tmp_path):
    verdict = verdict_on(tmp_path / "a", [preferences(9, -1)])
    assert verdict.grade == "not measured" and "The starting model was not evaluated" in str(verdict)


@pytest.mark.parametrize(
    ("fall", "noise", "steps", "grade"),
    [(150, 15, 60, "broken"), (5, 1, 60, "not measured"), (0, 60, 8, "not measured")],
)
def test_without_a_dev_set_a_collapse_is_told_from_drift_and_noise(tmp_path, fall, noise, steps, grade):
    data = {"train": {"examples": 10, "pairs": 10, "scored_tokens": 10 * 2 * TOKENS}}
    for seed in range(10):
        values = -100 - np.linspace(0, fall, steps) + np.random.default_rng(seed).normal(0, noise, steps)
        lines = [{"step": number + 1, "logps/chosen": value} for number, value in enumerate(values)]
        assert verdict_on(tmp_path / str(seed), lines, scored=None, data=data).grade == grade


@pytest.mark.parametrize(("before", "after", "grade"), [(1, 0, "worse"), (0, 1, "better"), (1, 1, "no gain shown")])
def test_the_reward_of_the_dev_replies_counts(tmp_path, before, after, grade):
    written = [
        reply | {"row": reply["row"] + more, "reward": reward}
        for step, reward in ((0, before), (9, after))
        for more in (0, 8)
        for reply in replies(step)
    ]
    accuracy = 1.0 if grade == "worse" else 0.5
    assert verdict_on(tmp_path / "a", [START, preferences(9, -1, accuracy)], written).grade == grade


@pytest.mark.parametrize(("target", "grade"), [(str, "broken"), (lambda row: None, "doubtful")])
def test_one_reply_to_every_prompt_is_noticed_where_rows_have_no_replies(tmp_path, target, grade):
    written = [*replies(0), *replies(9, lambda row: fluent(0))]
    written = [reply | {"target": target(reply["row"]), "target_ids": None} for reply in written]
    assert verdict_on(tmp_path / "a", [START, preferences(9, -1)], written).grade == grade


def test_an_interval_holds_its_own_share():
    assert all(wilson_interval(1, size)[1] >= 1 and wilson_interval(0, size)[0] == 0 for size in range(1, 1000))


@pytest.mark.parametrize(("steps", "has_risen"), [(-1, True), (4, False)])
def test_a_loss_that_jumps_with_the_reference_has_not_risen(tmp_path, steps, has_risen):
    lines = [START, preferences(3, -1, loss=0.4), preferences(9, -1, loss=0.65)]
    write_run(tmp_path / "a", [line | {"eval_logps/accuracies": 0.5} for line in lines], scored=SCORED)
    (tmp_path / "a/args.json").write_text(json.dumps({"ref_model_update_steps": steps}))
    verdict = judge(read_history(tmp_path / "a"))
    assert ("has risen" in str(verdict), verdict.grade) == (has_risen, "better" if has_risen else "no gain shown")


@pytest.mark.parametrize(("ids", "grade"), [(lambda row: [row] * 96, "doubtful"), (fluent, "no gain shown")])
def test_three_prompts_show_no_gain_but_can_raise_a_doubt(tmp_path, ids, grade):
    lines = [{"step": n, "eval_examples": 3, "eval_reward": n / 9, "eval_reward_stderr": 0.01} for n in (0, 9)]
    written = replies(0)[:3] + replies(9, ids)[:3]
    assert verdict_on(tmp_path / "a", lines, written, task="grpo").grade == grade

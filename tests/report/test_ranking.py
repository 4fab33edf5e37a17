"""Which run the report picks, and what its charts and tables say of several runs."""

import json

import numpy as np
import pytest

from paddle_post.common.statistics import student_quantile
from paddle_post.report import write_report
from paddle_post.report.runs import read_runs
from paddle_post.run.records.dev_groups import GroupScores, by_group
from tests.episodes.jobs import run_job
from tests.report.helpers import Page, write_run
from tests.tiny import metrics, write_rows

RNG = np.random.default_rng(0)
HARDNESS, NOISE = RNG.uniform(1, 9, 60), RNG.normal(size=60)  # the examples differ far more than the runs


def scored_run(folder, sums, weights=None, basis="same", measure="loss", task="sft", start=9.0, **settings):
    scores = GroupScores(4, "", measure, basis, sums, np.ones(len(sums)) if weights is None else weights)
    lines = [{"step": 2, "loss": 6}, {"step": 4, "loss": 5, "eval_loss": scores.mean}]
    write_run(folder, lines, task=task, model_step=4)
    later = scores._replace(step=8, sums=sums * 0)  # these weights were not the ones saved
    write_rows(folder / "dev_groups.jsonl", [scores.as_line(), later.as_line()])
    write_rows(folder / "dev_start.jsonl", [{"step": 0, "dev_set": "", "fingerprint": "", "metrics": {"loss": start}}])
    (folder / "args.json").write_text(json.dumps({"seed": 1, "output_dir": str(folder)} | settings))
    return folder


def report(tmp_path, *folders):
    return write_report(folders, tmp_path / "report.html").pick, Page((tmp_path / "report.html").read_text())


def test_a_small_but_steady_lead_wins_and_noise_does_not(tmp_path):
    losses = {"low": HARDNESS + 0.05 + 0.02 * NOISE, "best": HARDNESS, "noisy": HARDNESS + 0.05 + NOISE - NOISE.mean()}
    low, best, noisy = (scored_run(tmp_path / name, sums, learning_rate=name) for name, sums in losses.items())
    pick, page = report(tmp_path, low, best)
    assert page.texts("h3")[0] == pick.headline == "best is best on held-out data."
    assert page.texts("th")[2:4] == ["learning_rate", "Loss on dev"] and "output_dir" not in page.texts("th")
    gaps = losses["low"] - losses["best"]
    margin = 2.001 * gaps.std(ddof=1) / np.sqrt(60)  # Student's t for 59 degrees of freedom
    expected = (gaps.mean(), gaps.mean() - margin, gaps.mean() + margin)
    assert pick.rankings[0].standings["low"].difference == pytest.approx(expected, abs=1e-5)

    pick, _ = report(tmp_path, low, best, noisy)
    assert pick.headline == "The held-out data cannot tell best and noisy apart."
    assert pick.evidence[0].startswith("By the loss on dev, best is ahead of low, and differs from noisy by no more")


def test_the_interval_of_a_loss_per_token_is_the_jackknifes(tmp_path):
    tokens = np.arange(1.0, 61)
    sums = tokens * HARDNESS, tokens * (HARDNESS + 1 + NOISE)
    pick, _ = report(tmp_path, *(scored_run(tmp_path / n, each, tokens) for n, each in zip("ab", sums, strict=True)))
    gaps = sums[1] - sums[0]
    error = np.sqrt(59 * np.var((gaps.sum() - gaps) / (tokens.sum() - tokens)))
    mean, low, high = pick.rankings[0].standings["b"].difference
    assert mean == pytest.approx(gaps.sum() / tokens.sum(), rel=1e-5)
    assert (high - low) / 2 == pytest.approx(student_quantile(59) * error, rel=0.03)


def test_only_runs_with_one_basis_meet_and_a_harmed_winner_is_flagged(tmp_path):
    first, second = scored_run(tmp_path / "a", HARDNESS, start=1.0), scored_run(tmp_path / "b", HARDNESS + 1)
    other = scored_run(tmp_path / "c", HARDNESS / 9, basis="other", task="dpo")
    pick, page = report(tmp_path, first, second, other)
    assert pick.headline == "Of a and b, a is best on held-out data, but its own verdict is broken."
    assert pick.evidence[1].startswith("c cannot be set against")
    assert pick.evidence[-1] == "Of the runs that show no harm, b has the best loss on dev."
    assert page.texts("figcaption") == ["Loss (a, b)", "Loss (c)"]
    boxes = [at["class"] for _, at, _ in page.elements if at.get("class", "").startswith("finding")]
    assert boxes == [f"finding {kind}" for kind in ("warning", "warning", "better", "unknown")]
    assert "none can be called best" in report(tmp_path, first, other)[0].headline


def test_the_table_starts_where_the_verdict_does(tmp_path):
    _, page = report(tmp_path, scored_run(tmp_path / "a", np.full(3, 4.0), start=7.5))
    assert "On dev, the loss went from 7.5 to 4." in page.texts("li") and "7.5 → 4" in page.texts("td")
    assert any("a, dev, step 0: 7.5" in text for text in page.texts("title"))


def test_examples_with_one_question_share_a_group():
    assert by_group(np.array([7, 3, 7]), [1, 2, 4]).tolist() == [2, 5]
    assert len(sums := by_group(np.arange(2000), np.ones(2000))) == 500 and sums.sum() == 2000


@pytest.mark.parametrize(
    ("task", "logged", "changes"),
    [("sft", "eval_loss", {}), ("dpo", "eval_rewards/accuracies", {"dpo_beta": 0.3}), ("grpo", "eval_reward", {})],
)
def test_real_runs_record_what_they_log(tiny, tmp_path, task, logged, changes):
    def train(name, **keys):
        keys |= {"do_eval": True, "max_steps": 1, "num_train_epochs": None}
        if task == "grpo":
            return run_job(tiny, tmp_path / name, **{"num_generations": 2, "log_completions": True} | keys)
        return tiny.train(tmp_path / name, task, dev_dataset_path=tiny.dev_path, **keys)

    apart = {"sft": {"system_prompt": "Hm."}, "dpo": {"model_name_or_path": tiny.model(seed=1)}, "grpo": {"top_k": 3}}
    folders = [train("a"), train("b", learning_rate=1e-2, **changes), train("c", **apart[task])]
    for run, folder in zip(read_runs(folders), folders, strict=True):
        assert [one.mean for one in run.group_scores] == [pytest.approx(metrics(folder, logged)[1], rel=1e-5)]
    pick, page = report(tmp_path, *folders)
    assert [set(ranking.standings) for ranking in pick.rankings] == [{"a", "b"}]
    if task == "grpo":
        assert {"add, divide", "User", "Call to add", "Result of add"} <= set(page.texts("bdi"))

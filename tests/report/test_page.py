import json
import math
import sys

import numpy as np
import pytest

from paddle_post.cli import main
from paddle_post.report import write_report
from paddle_post.report.findings import findings
from paddle_post.report.runs import read_runs
from tests.report.helpers import Page, example, write_run
from tests.tiny import run, write_rows


def report(tmp_path, *folders):
    found = write_report(folders, tmp_path / "report.html")
    return Page((tmp_path / "report.html").read_text()), [finding.title for _, finding in found.findings]


def test_curves_lie_on_their_axes(tmp_path):
    losses = {10: 2.5, 20: -1.0, 40: 0.25}
    page, _ = report(tmp_path, write_run(tmp_path / "a", [{"step": s, "loss": v} for s, v in losses.items()]))

    def scale(name, anchor):
        labels = [(at, text) for tag, at, text in page.elements if tag == "text" and text != "step"]
        ticks = [(float(at[name]), float(text)) for at, text in labels if at["text-anchor"] == anchor]
        return np.poly1d(np.polyfit(*zip(*ticks, strict=True), 1))

    (points,) = [at["points"] for tag, at, _ in page.elements if tag == "polyline"]
    xs, ys = np.array([point.split(",") for point in points.split()], float).T
    np.testing.assert_allclose(scale("x", "middle")(xs), list(losses), atol=0.02)
    np.testing.assert_allclose(scale("y", "end")(ys), list(losses.values()), atol=0.02)


def test_runs_of_different_tasks_and_dev_sets_share_a_page(tmp_path):
    evaluation = {"eval_examples": 5, "eval_sft_loss": 3, "eval_my_set_examples": 2, "eval_my_set_loss": 0.125}
    tied = {"rewards/margins": 0, "rewards/accuracies": 0}  # no accuracy to draw
    later = {"step": 2, "loss": 0.5, **tied}
    first = write_run(tmp_path / "a/out", [{"step": 1, "loss": 1, **tied}, {"step": 1, **evaluation}, later])
    second = write_run(tmp_path / "b/out", [{"step": 1, "loss": math.nan, "mine": 1e-9, "note": "text", "mfu": None}])
    with (second / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')  # it is still running
    page, _ = report(tmp_path, first, second, first)
    assert page.texts("figcaption") == ["Loss"]  # no single dot, and no flat line
    figures = {"Reward margin, training", "examples, dev", "examples, dev my_set", "sft_loss, dev", "mine, training"}
    assert figures <= set(page.texts("th")) and "1e-09" in page.texts("td")
    assert "a/out, step 1: 1\na/out, dev my_set, step 1: 0.125" in page.texts("title")
    assert set(page.texts("bdi")) == {"a/out", "b/out", "dev", "dev my_set"}


def test_the_summary_starts_from_the_first_evaluation(tmp_path):
    values = [(0, 0, 0), (5, 0.5, 0.6), (9, 1.5, 0.7)]
    lines = [{"step": step, "eval_rewards/margins": m, "eval_rewards/accuracies": a} for step, m, a in values]
    page, _ = report(tmp_path, write_run(tmp_path / "a", lines))
    assert {"all tied → 70.0%", "0 → 1.5"} <= set(page.texts("td"))


def test_the_page_does_not_grow_with_the_run(tmp_path):
    def size(count):
        scored = [(example(row, "q" * 2 * count, "a", "b"), [0, 1 + row]) for row in range(count)]
        folder = write_run(tmp_path / str(count), [{"step": n, "loss": 1 / n} for n in range(1, count)], scored)
        write_report([folder], folder / "report.html")
        return np.array([(folder / name).stat().st_size for name in ("report.html", "dev_scores.json")])

    assert (size(4200) < 1.05 * size(2100)).all()


def test_the_worst_pairs_come_first_with_their_own_text(tmp_path):
    scored = [
        (example(1, "Easy? ", "yes", "no"), [1, 0]),
        (example(2, "List? ", "best", "also best", "third", ranks=(0, 0, 1)), [-9, 3, -7]),
        (example(3, "Accent? ", "é", "è"), [0, 5]),
        (example(4, "Broken? ", "a", "b"), [0, math.inf]),
    ]
    folder = write_run(tmp_path / "a", scored=scored)
    page, found = report(tmp_path, folder)
    assert page.texts("pre") == ["Accent? ", "é", "è", "List? ", "best", "third"]
    assert found == ["Some rewards are not finite"]
    (dev,) = read_runs([folder])[0].dev_sets
    assert dev.accuracy == pytest.approx((1 + 0.5 + 0) / 3)
    assert dev.length_baseline == ("longer", pytest.approx((1 + 0.5 + 0.5) / 3))


def test_labelled_replies_are_judged_by_their_sign(tmp_path):
    rewards = [(True, 1), (False, -1)] * 4 + [(True, -2), (False, 3)]
    scored = [(example(1, "Q ", f"{label} {reward}", label=label), [reward]) for label, reward in rewards]
    folder = write_run(tmp_path / "a", scored=scored)
    page, _ = report(tmp_path, folder)
    assert page.texts("pre") == ["Q ", "False 3", "Q ", "True -2"]
    assert [text for text in page.texts("h5") if text != "Prompt"] == ["Undesirable", "Desirable"]
    # Wilson's interval for 8 of 10, as tables give it.
    assert read_runs([folder])[0].dev_sets[0].interval == pytest.approx((0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize(("per_token", "word"), [(0.1, "longer"), (-0.1, "shorter"), (0, None)])
def test_a_length_bias_is_told_from_labels_that_favour_length(tmp_path, per_token, word):
    rng = np.random.default_rng(0)
    lengths = np.sort(rng.integers(1, 80, (100, 2)))[:, ::-1]  # the chosen reply is never the shorter
    rewards = np.array([3, 0]) + per_token * lengths + rng.normal(size=lengths.shape)
    scored = [(example(1, "Q", "a" * a, "b" * b), own) for (a, b), own in zip(lengths, rewards, strict=True)]
    found = findings_of(write_run(tmp_path / "a", scored=scored))
    assert [(each.title, word in each.evidence) for each in found] == [("Reward tracks length", True)] * bool(word)


def findings_of(folder):
    return findings(read_runs([folder])[0])


def test_trouble_in_the_data(tmp_path):
    def titles(name, dropped, seen):
        data = {"dev": {"rows_read": 100, "rows_used": 70, "dropped": dropped, "prompts_in_train": seen}}
        return report(tmp_path, write_run(tmp_path / name, data=data))[1]

    assert titles("well", {"filtered": 25, "tie": 5}, 0) == []
    assert titles("ill", {"too_long": 30}, 2) == ["Many rows were dropped", "Dev prompts are in the training data"]


def test_the_page_describes_the_step_that_was_saved(tmp_path):
    lines = [{"step": step, "loss": loss, "eval_loss": loss} for step, loss in [(0, 2), (4, 1.5), (8, 9)]]
    page, _ = report(tmp_path, write_run(tmp_path / "a", lines, task="sft", model_step=4))
    assert page.texts("h3")[0].startswith("Verdict on step 4: better")
    assert page.texts("td").count("2 → 1.5") == 2 and "2 → 9" not in page.texts("td")


def test_a_run_that_samples_is_shown_by_its_rewards_and_replies(tmp_path):
    keys = """kl clip_ratio/region_mean entropy completions/clipped_ratio completions/mean_length frac_reward_zero_std
        rewards/{0}<b>/std rewards/{0}<b>/mean reward_std reward"""
    lines = [
        {"step": step, **dict.fromkeys(("eval_pass@4", *keys.split()), value)} for step, value in [(0, 0.5), (50, 0.75)]
    ]
    folder = write_run(tmp_path / "a", lines, task="grpo")
    groups = [(1, [1, 1, None]), (2, [0.5, None, 2, -1])]
    rollouts = [
        {"step": step, "row": row, "completion": f"<i>{step} {reward}", "reward": reward}
        for step in range(1, 52)
        for row, rewards in groups
        for reward in rewards
    ]
    write_rows(folder / "rollouts.jsonl", rollouts)
    page, _ = report(tmp_path, folder)
    titles = page.texts("figcaption")
    assert titles[:3] == ["Reward", "pass@4", "Reward from {0}<b>"] and titles[10:] == ["rewards/{0}<b>/std"]
    assert "50.0% → 75.0%" in page.texts("td")
    assert page.texts("pre") == [f"<i>{step} {reward}" for step in (1, 11, 21, 31, 41, 51) for reward in (2, -1)]


def test_a_users_own_file_of_replies_is_not_read(tmp_path):
    folder = write_run(tmp_path / "a")
    write_rows(folder / "replies.jsonl", [{"row": 1, "reply": "mine"}])
    assert report(tmp_path, folder)[0].texts("pre") == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", '{"step": 1}\n[]\n', "metrics.jsonl:2 is not"),
        ("metrics.jsonl", None, "Give a run's output_dir"),
        ("dev_scores.json", '{"format_version": 2}', "newer paddle-post"),
        ("data_report.json", '{"train": 3}', "data_report.json is damaged"),
        ("replies.jsonl", '{"step": 1, "row": 1, "completion": "no other keys"}\n', "replies.jsonl:1 is not"),
        ("args.json", "{", "args.json is not valid JSON"),
    ],
)
def test_bad_folders_are_refused_by_name(tmp_path, capsys, file, content, message):
    path = write_run(tmp_path / "a") / file
    path.write_text(content) if content else path.unlink()
    assert main(["report", str(path.parent), "--output", str(tmp_path / "report.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_the_command_needs_no_paddle_and_spares_the_runs_files(tmp_path):
    folder = write_run(tmp_path / "a")
    assert main(["report", str(folder), "--output", str(folder / "metrics.jsonl")]) == 2
    assert json.loads((folder / "metrics.jsonl").read_text())["step"] == 1
    code = "import sys; sys.modules['paddle'] = None; from paddle_post.cli import main; sys.exit(main())"
    result = run(sys.executable, "-c", code, "report", folder, "--output", tmp_path / "new/report.html")
    assert result.returncode == 0 and (tmp_path / "new/report.html").exists(), result.stderr

"""The rewards that have a name, and reward models."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.data.example import PromptRow
from paddle_post.rewards import Answered, Rewards
from tests.evaluation.commands import edited
from tests.tiny import read_lines


def totals(reward, pairs, **options):
    replies = [Answered(1, PromptRow("?", {}, answer), text, list(text.encode())) for text, answer in pairs]
    with closing(Rewards(RewardOptions(reward_funcs=[reward], **options))) as rewards:
        return rewards.score(replies).total


@pytest.mark.slow
def test_math_off_the_main_thread_and_with_hostile_replies(monkeypatch, capsys):
    monkeypatch.setattr("paddle_post.rewards.math_checker.SECONDS_A_REPLY", 1.5)
    cases = {
        ("3 and 4 are 7, so she has 1,200 eggs.", "7 + 5 = 12\n#### 1200"): 1,
        ("It is 1200.", "#### 1,200"): 1,
        ("Yes", "Yes"): np.nan,
        ("It is 12.", "7 + 5 = 12\n#### 1200"): 0,
        (r"\boxed{9^{9^{9^{9}}}}", "4"): 0,
        ("9**9**9", "4"): 0,
        (r"So \boxed{0.5}. That took 3 steps.", r"\frac{1}{2}"): 1,
        (r"$\sqrt{8}$", r"2\sqrt{2}"): 1,
        ("She pays $18.", "The answer is 18."): 1,
        ("-3", "3"): 0,
        ("<think>Perhaps 4", "4"): 0,
        ("", "4"): 0,
        ("Paris", "The capital of France"): np.nan,
        ("4", None): np.nan,
    }
    with ThreadPoolExecutor() as pool:
        found = pool.submit(totals, "math", cases).result()
    np.testing.assert_equal(dict(zip(cases, found, strict=True)), cases)


def test_the_rewards_that_read_text():
    pairs = [(" 4\n", "2 + 2\n#### 4"), ("<think>5?</think>4", "4"), ("4.", "4"), ("4", " ")]
    np.testing.assert_equal(totals("exact_match", pairs), [1, 1, 0, np.nan])
    pairs = [("The cat, the hat", "the cat sat"), ("我爱猫", "我爱狗"), ("", "yes"), ("?", "?")]
    np.testing.assert_allclose(totals("agreement", pairs), [4 / 7, 2 / 3, 0, 1])
    pairs = [("So <a>\n1</a>", None), ("<a>1", None)]
    assert totals("pattern", pairs, reward_pattern="<a>.+</a>").tolist() == [1, 0]
    assert totals("length", pairs).tolist() == [12, 4]
    assert totals("length", pairs, reward_length=8).tolist() == [-0.5, -0.5]


def test_rows_without_an_answer_are_counted_or_refused(caplog, monkeypatch):
    monkeypatch.setattr("paddle_post.common.log.logger.propagate", True)
    rewards = Rewards(RewardOptions(reward_funcs=["exact_match"]))
    rewards.check([(1, PromptRow("?", {}, "4")), (2, PromptRow("?", {}))])
    assert "skips 1 of 2 prompts, from row 2" in caplog.text
    with pytest.raises(InputError, match="no row has one"):
        rewards.check([(1, PromptRow("?", {}))])


def test_a_reward_model_gives_what_score_rm_gives(tiny, tmp_path):
    folder = tiny.train(tmp_path / "rm", "rm", max_steps=1)
    config = tiny.config(tmp_path / "scoring", model_name_or_path=folder)
    assert main(["score", "rm", str(config), "--output", str(tmp_path / "scores.jsonl")]) == 0
    expected = [reward for line in read_lines(tmp_path / "scores.jsonl") for reward in line["rewards"]]
    replies = [
        Answered(number, PromptRow(row["prompt"], {}), row[side][0]["content"], [])
        for number, row in enumerate(tiny.rows, 1)
        for side in ("chosen", "rejected")
    ]
    rewards = Rewards(RewardOptions(reward_funcs=[str(folder)]))
    rewards.check((reply.row, reply.prompt) for reply in replies)
    first = rewards.score(replies).total
    np.testing.assert_allclose(first, expected, atol=1e-5)
    assert rewards.names == ["rm"] and np.ptp(first) > 0.01

    odd = [replies[0]._replace(text=text) for text in ("", " ", "<|im_end|>", "a</think>", "\ufffd")]
    assert len(set(rewards.score(odd).total)) == len(odd)
    assert rewards.score(replies).total.tolist() == first.tolist()

    short = Rewards(
        RewardOptions(reward_funcs=[str(edited(folder, tmp_path / "short", config={"max_position_embeddings": 8}))])
    )
    assert short.score(replies).metrics == {"rewards/short/truncated": 1}
    assert short.digest == rewards.digest
    with pytest.raises(InputError, match="no reward head"):
        Rewards(RewardOptions(reward_funcs=[str(tiny.model())]))

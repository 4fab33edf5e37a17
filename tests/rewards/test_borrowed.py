"""The rewards of TRL and open-r1 by name, and functions with the signatures of verl and OpenRLHF."""

import asyncio
import datetime
import math
import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import trl.rewards
from trl.rewards import accuracy_rewards

from paddle_post.arguments import load_settings
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.tasks import GRPODataArgument
from paddle_post.common.errors import InputError, RunError
from paddle_post.data import load_datasets
from paddle_post.data.example import PromptRow
from paddle_post.evaluation.prompt_files import read_questions
from paddle_post.rewards import Answered, Rewards, register
from tests.online.jobs import config, rollouts, run_job
from tests.tiny import write_rows

PIECES = ["<think>", "</think>", "\n", " so ", r"\boxed{\frac{1}{2}}", r"\boxed{0.5}", r"\boxed{3}", "0.5", "$3$"]
SOLUTIONS = [r"\frac{1}{2}", r"$\frac{1}{2}$", r"First 7, and so \boxed{3}", "3", "Paris"]


def scored(entries, replies, **options):
    entries = [entry if isinstance(entry, str) else register(entry) for entry in entries]
    with closing(Rewards(RewardOptions(reward_funcs=entries, **options))) as rewards:
        rewards.check((reply.row, reply.prompt) for reply in replies)
        return rewards.score(replies)


def replies_to(columns, *texts, answer=None):
    return [Answered(1, PromptRow("?", columns, answer), text, [1], rendered=("Q:", f"Q:{text}!")) for text in texts]


def test_every_reward_of_trl_gives_its_results(monkeypatch):
    monkeypatch.setattr(accuracy_rewards._grader, "grade", accuracy_rewards._grade)  # in this process
    rng, replies = random.Random(0), []
    for row in range(80):
        text = "<think>" * (row % 2) + "".join(rng.choices(PIECES, k=rng.randint(0, 5)))
        prompt = PromptRow("?", {"solution": rng.choice(SOLUTIONS), "answer": "9"}, "9")
        replies.append(Answered(row, prompt, text, rng.choices(range(3), k=rng.randint(1, 14))))
    arguments = {
        "get_cosine_scaled_reward": {"max_len": 10, "min_value_wrong": -2},
        "get_repetition_penalty_reward": {"ngram_size": 2, "max_penalty": -0.5},
        "get_soft_overlong_punishment": {"max_completion_len": 10, "soft_punish_cache": 4},
    }
    names = sorted(
        name
        for name in trl.rewards.__all__
        if (callable(getattr(trl.rewards, name)) and "reward" in name) or name in arguments
    )
    given = {
        "completions": [[{"role": "assistant", "content": reply.text}] for reply in replies],
        "completion_ids": [reply.ids for reply in replies],
        "solution": [reply.prompt.columns["solution"] for reply in replies],
    }
    assert len(names) == 6
    for name, ours in zip(names, scored(names, replies, reward_kwargs=arguments).by_function.T, strict=True):
        function = getattr(trl.rewards, name)
        theirs = (function(**arguments[name]) if name in arguments else function)(**given)
        assert len(set(theirs)) > 1
        np.testing.assert_allclose(ours, np.array(theirs, float), atol=1e-12, err_msg=name)


def test_the_rewards_of_open_r1():
    right = "<think>\nFirst, a b a b a\n</think>\n<answer>\n\\boxed{4} ```python\n```\n</answer>"
    wrong, short = "<think>\nIt is \\boxed{5}\n- yes\n- yes", "\\boxed{4}"
    cosine = [math.cos(math.pi * len(text) / 100) for text in (right, wrong, short)]
    expected = {
        "accuracy": [1, 0, 1],
        "format": [1, 0, 0],
        "code_format": [1, 0, 0],
        "tag_count": [1, 0.25, 0],
        "reasoning_steps": [1 / 3, 2 / 3, 0],
        "repetition_penalty": [-1 / 11, 0, 0],
        "cosine": [0.75 + cosine[0] / 4, -0.25 + cosine[1] / 4, 0.75 + cosine[2] / 4],
        "len_reward": [-0.5, 0, 0.5],
        "soft_overlong_punishment": [0, 0, 0],
    }
    replies = replies_to({"solution": "$4$"}, right, wrong, short)
    found = scored(expected, replies, reward_kwargs={"cosine": {"max_len": 100}}).by_function.T
    for name, values in zip(expected, found, strict=True):
        assert values.tolist() == pytest.approx(expected[name]), name


def test_field_answer_replaces_the_column_that_a_reward_would_read(tiny, tmp_path):
    def compute_score(solution_str, ground_truth, **_):
        return ground_truth == 7

    row = {"prompt": "?", "solution": "3", "mine": 7, "reward_model": {"ground_truth": 3}}
    path = write_rows(tmp_path / "rows.jsonl", [row])
    sources = [{"name": "named", "path": str(path), "field_answer": "mine"}, {"name": "plain", "path": str(path)}]
    settings = load_settings(
        [str(config(tiny, tmp_path / "out", train_dataset_path=None, train_datasets=sources))], "grpo"
    )
    mixture = load_datasets(settings, datetime.date.today(), train=True, dev=False).train
    (compared,) = read_questions(path, options=GRPODataArgument(field_answer="mine"), for_rewards=True)
    replies = [Answered(1, one.prompt, r"\boxed{7}", [1]) for one in (mixture[0], mixture[1], compared)]
    assert scored(["accuracy_reward", compute_score], replies).by_function.tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("entry", "arguments", "message"),
    [
        ("get_cosine_scaled_reward", None, "needs max_len"),
        ("cosine", {"cosine": {"max_length": 1}}, "takes max_len, "),
        ("cosine", {"cosine": {"max_len": "long"}}, "max_len of cosine must be a whole number"),
        ("format", {"cosine": {}}, "cosine, which is not in reward_funcs"),
        ("length", {"length": {"a": 1}}, "takes no arguments"),
        ("acuracy_reward", None, "Did you mean accuracy_reward"),
        ("no_such_module.reward", None, "there is no no_such_module.py"),
        ("accuracy", None, "no row has one"),
        (lambda solution_str, ground_truth: 0, None, "no row has reward_model.ground_truth"),
        (lambda solution_str, tokenizer: 0, None, "requires `tokenizer`, but is called with data_source, "),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_it_is_called(entry, arguments, message):
    with pytest.raises(InputError, match=message):
        scored([entry], replies_to({}, "a"), reward_kwargs=arguments)


VERL_ROW = {"data_source": "sums", "reward_model": {"ground_truth": ["12"]}, "extra_info": {"index": 3}}


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert data_source == "sums"
    is_right = solution_str in ground_truth
    return {"score": is_right + bonus, "acc": np.bool_(is_right), "pred": solution_str, "at": extra_info.pop("index")}


def test_a_function_of_verl_with_a_dict_and_keyword_arguments():
    result = scored([compute_score], replies_to(VERL_ROW, "12", "1"), reward_kwargs={"compute_score": {"bonus": 2}})
    assert result.total.tolist() == [3, 2]
    assert result.extras == {"acc": [True, False], "pred": ["12", "1"], "at": [3, 3]}
    assert result.metrics == {"rewards/compute_score/acc": 0.5, "rewards/compute_score/at": 3}
    with pytest.raises(RunError, match=r"on row 1: it returned \{'acc': 1\}\. Put the reward under 'score'"):
        scored([lambda solution_str: {"acc": 1}], replies_to(VERL_ROW, "12"))


def test_the_other_forms_of_verl():
    arrived = []

    async def waits_for_the_other(solution_str, **_):
        arrived.append(solution_str)
        await asyncio.sleep(0)
        return len(arrived)

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": text in truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    assert scored([waits_for_the_other, batch], replies_to(VERL_ROW, "12", "1")).by_function.tolist() == [
        [2, 1],
        [2, 0],
    ]


def test_a_function_of_openrlhf():
    def as_tensor(queries, prompts, labels):
        return torch.tensor([q[len(p) :] == f"{label}!" for q, p, label in zip(queries, prompts, labels, strict=True)])

    def as_dict(queries, prompts, labels, **_):
        rewards = as_tensor(queries, prompts, labels).float()
        return {"rewards": rewards * 2, "scores": rewards, "extra_logs": {"mean": rewards.mean().item()}}

    result = scored([as_tensor, as_dict], replies_to({"label": 12}, "12", "1"))
    assert result.by_function.tolist() == [[1, 2], [0, 0]]
    assert result.metrics == {"rewards/as_dict/scores": 0.5, "rewards/as_dict/mean": 0.5}


def test_training_on_the_rows_of_verl(tiny, tmp_path):
    rows = [
        {"data_source": "sums", "prompt": [{"role": "user", "content": f"Say {n}."}], "ability": "math"}
        | {"reward_model": {"style": "rule", "ground_truth": str(n)}, "extra_info": {"tolerance": n or None}}
        for n in range(3)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "verl.parquet")
    (tmp_path / "theirs.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': int(ground_truth) + (extra_info['tolerance'] is None) / 2, 'text': solution_str}\n"
        "def reward_func(queries, prompts, labels):\n"
        "    assert prompts == [f'<|im_start|>user\\nSay {labels[0]}.<|im_end|>\\n<|im_start|>assistant\\n']\n"
        "    return [10.0 * (queries[0].startswith(prompts[0]) and queries != prompts)]\n"
    )
    functions = [f"{tmp_path}/theirs.py:{name}" for name in ("compute_score", "reward_func")]
    changes = {"train_dataset_path": tmp_path / "verl.parquet", "reward_funcs": functions, "max_steps": 1}
    lines = rollouts(run_job(tiny, tmp_path / "out", **changes))
    assert [line["reward"] for line in lines] == [10.5] * 4 + [11] * 4 + [12] * 4

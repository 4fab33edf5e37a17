"""Recorded conversations as prompts where a call is due, and the judging of calls that no tool runs."""

import json

import pytest

from paddle_post.arguments import load_settings
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.tasks import GRPODataArgument
from paddle_post.common.errors import InputError
from paddle_post.data.example import PromptRow
from paddle_post.data.offered_tools import OfferedTools
from paddle_post.evaluation.prompt_files import read_questions
from paddle_post.rewards import Rewards
from paddle_post.rewards.scorer import Answered
from tests.episodes.jobs import call_text, calling_model, config, run_job
from tests.evaluation.commands import command
from tests.online.jobs import rollouts
from tests.report.helpers import Page
from tests.shared_data import shared_file
from tests.tiny import read_lines, write_rows

ADD = {"name": "add", "arguments": {"a": 1, "b": 2}}
TOOLS = [{"name": "add", "description": "<b>Adds.</b>", "parameters": {"properties": {"c": {"default": 0}}}}]
WRAPPED = [{"type": "function", "function": tool} for tool in TOOLS]


def conversation(number=0, **mask):
    texts = [("user", f"Hi {number}."), ("assistant", "Hello."), ("user", "1+2?"), ("assistant", ""), ("tool", "3")]
    texts += [("assistant", "Three."), ("user", "Thanks."), ("assistant", "Bye.")]
    messages = [{"role": role, "content": text} for role, text in texts]
    messages[3] |= {"tool_calls": [ADD], **mask}
    return {"messages": messages, "tools": TOOLS}


def asked(tmp_path, row, tools=None, for_rewards=True, **keys):
    path = write_rows(tmp_path / "rows.jsonl", [row])
    questions = read_questions(path, False, GRPODataArgument(**keys), for_rewards, tools)
    return [(len(one.turns), *((one.prompt.answer, one.prompt.calls) if one.prompt else ())) for one in questions]


def test_the_turns_that_are_asked_for(tmp_path):
    row, last, call = conversation() | {"answer": "Of the row"}, (7, "Of the row", []), (3, None, [ADD])
    assert asked(tmp_path, row) == [call, last]
    assert asked(tmp_path, row, prompt_turns="last") == [last]
    assert asked(tmp_path, row, prompt_turns="all") == [(1, "Hello.", []), call, (5, "Three.", []), last]
    assert asked(tmp_path, row, for_rewards=False) == [(7,)]
    # An episode goes on to the answer that follows the result.
    assert asked(tmp_path, row, OfferedTools({None: WRAPPED}, {})) == [(3, "Three.", [ADD]), last]
    assert asked(tmp_path, conversation(weight=0)) == [(7, "Bye.", [])]
    messages = row["messages"]
    assert asked(tmp_path, {"prompt": messages[:7]}) == [(7, None, None)]
    assert asked(tmp_path, {"messages": messages[:4]}) == [call]
    assert asked(tmp_path, {"messages": messages[:2]}) == [(1, "Hello.", None)]
    assert asked(tmp_path, {"prompt": messages[:3], "chosen": messages[3:4], "rejected": "No."}) == [call]


def test_every_call_of_glaive_is_asked_for():
    path = shared_file("data/glaive_toolcall_en_demo.json")
    turns = [turn for row in json.loads(path.read_text()) for turn in row["conversations"]]
    written = [json.loads(turn["value"]) for turn in turns if turn["from"] == "function_call"]
    questions = read_questions(path, for_rewards=True)
    assert [call for one in questions for call in one.prompt.calls or ()] == written
    assert (len(written), len(questions)) == (211, 511)


def add(**arguments):
    return {"name": "add", "arguments": arguments}


@pytest.mark.parametrize(
    ("made", "due", "reward"),
    [
        ([add(b=2.0, a=1e0)], [ADD], 1),
        ([add(a=1, b=2, c=0)], [ADD], 1),  # the schema's default
        ([add(a=1, b=2, c=1)], [ADD], 0),
        ([add(a=True, b=2)], [ADD], 0),
        ([add(a="1", b=2)], [ADD], 0),
        ([add(a=1)], [ADD], 0),
        ([ADD | {"name": "sub"}], [ADD], 0),
        ([add(a={"y": [1.0, 2], "x": None})], [add(a={"x": None, "y": [1, 2]})], 1),
        ([add(a=[2, 1])], [add(a=[1, 2])], 0),
        ([add(a=2**53 + 1)], [add(a=2**53)], 0),
        ([add(a=5), ADD], [ADD, add(a=5)], 1),
        ([ADD, ADD], [ADD], 0),
        ([ADD], [ADD, add(a=5)], 0),
        ([], [ADD], 0),
        ([ADD], [], 0),
        ([], [], 1),
    ],
)
def test_calls_are_compared_by_value(made, due, reward):
    calls, request = [{"type": "function", "function": call} for call in made], {"tools": WRAPPED}
    row, listed = PromptRow("?", {}, None, request, due), PromptRow("?", {}, json.dumps(due), request)
    episode = [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool"}, {"role": "assistant"}]
    replies = [
        Answered(1, row, "Text", [], tool_calls=calls),
        Answered(1, listed, "Text", [], tool_calls=calls),
        Answered(1, row, "Text", [], messages=episode),
        Answered(1, row, "Text", [], stopped=False, tool_calls=calls),
        Answered(1, row, " ", []),
    ]
    scores = Rewards(RewardOptions(reward_funcs=["tool_call_match"])).score(replies).total
    assert scores.tolist() == [reward] * 3 + [0, 0]


def test_rows_without_calls_are_refused():
    with pytest.raises(InputError, match="no row has any"):
        Rewards(RewardOptions(reward_funcs=["tool_call_match"])).check([(1, PromptRow("?", {}, "4"))])


@pytest.fixture
def recorded(tmp_path):
    path = write_rows(tmp_path / "recorded.jsonl", list(map(conversation, range(3))))
    keys = {"train_dataset_path": path, "dev_dataset_path": path, "max_completion_length": 6, "max_steps": 2}
    return keys | {"tools": None, "reward_funcs": ["tool_call_match"]}


def test_grpo_rewards_calls_that_are_not_run(tiny, tmp_path, recorded):
    (code := tmp_path / "reward.py").write_text(
        "def parsed(completions, expected_tool_calls, **_):\n"
        "    made = [[call['function'] for call in one[0].get('tool_calls', [])] for one in completions]\n"
        "    assert all(('<tool_call>' in one[0]['content']) == bool(calls) for one, calls in zip(completions, made))\n"
        "    return [float(calls == due) for calls, due in zip(made, expected_tool_calls)]\n"
    )
    recorded["reward_funcs"].append(f"{code}:parsed")
    lines = rollouts(run_job(tiny, tmp_path / "out", **recorded, num_generations=12))
    shortest = min(len(line["prompt_ids"]) for line in lines)
    at_calls = [line for line in lines if len(line["prompt_ids"]) == shortest]
    right = [float(line["completion"] == call_text(**ADD)) for line in at_calls]
    assert len(at_calls) == len(lines) / 2 and set(right) == {0, 1}
    assert [line["rewards"] for line in at_calls] == [{"tool_call_match": one, "parsed": one} for one in right]


def test_sample_compare_and_dev_replies_ask_for_calls(tiny, tmp_path, recorded, capsys):
    sample, model, path = tmp_path / "sample.jsonl", calling_model(tiny), recorded["dev_dataset_path"]
    command(capsys, "sample", config(tiny, tmp_path / "out", **recorded, num_generations=24), "--output", sample)
    lines = read_lines(sample)
    assert [len(line["prompt"]) for line in lines] == [3, 7] * 3
    assert lines[0]["responses"][0]["tool_calls"][0]["function"] == ADD and lines[0]["best_score"] == 1

    dev = {"model_name_or_path": model, "do_eval": True, "eval_replies": 8, "eval_reply_length": 4, "max_steps": 1}
    keys = recorded | dev | {"train_dataset_path": sample, "max_completion_length": None, "num_train_epochs": None}
    replies = [one for one in read_lines(tiny.train(tmp_path / "sft", "sft", **keys) / "replies.jsonl") if one["step"]]
    assert [one["target"] for one in replies] == [call_text(**ADD), "Bye."] * 3
    for one in replies:
        is_right = (
            one["completion"] == one["target"] if "add" in one["target"] else "tool_call" not in one["completion"]
        )
        assert one["reward"] == (is_right and one["stopped"])

    words = ["--prompts", path, "--output", tmp_path / "c.json", "--no_cache", "--max_new_tokens", 4]
    command(capsys, "compare", model, model, *words, "--temperature", 1, "--num_samples", 6)
    entries = json.loads((tmp_path / "c.json").read_text())["replies"]
    at_calls = [entry["models"][0] for entry in entries if entry.get("expected_tool_calls") == [ADD]]
    assert [one["rewards"]["tool_call_match"] for one in at_calls] == [
        one["reply"] == call_text(**ADD) for one in at_calls
    ]
    assert len(at_calls) == 18 and entries[0]["tools"] == WRAPPED
    page = Page((tmp_path / "c.html").read_text())
    assert any("<b>Adds.</b>" in text for text in page.texts("pre")) and not page.texts("b")


def test_a_run_from_before_calls_were_asked_for_keeps_its_prompts(tiny, tmp_path, recorded, capsys):
    recorded |= {"reward_funcs": ["length"], "max_steps": 1, "num_generations": 2}
    output = run_job(tiny, tmp_path / "out", **recorded, prompt_turns="last")
    record = json.loads((output / "run.json").read_text())
    assert record["run"]["steps"]["data"] == "77e3ffadf991328e703a51314cac34c4"  # as commit 8fafbbb computes it
    with pytest.raises(InputError, match="the training examples"):
        run_job(tiny, output, **recorded)
    del record["run"]["asks_at_calls"]
    (output / "run.json").write_text(json.dumps(record))
    run_job(tiny, output, **recorded)
    assert "finished already" in capsys.readouterr().err
    run_job(tiny, output, **recorded, seed=1, overwrite_output_dir=True)
    assert json.loads((output / "data_report.json").read_text())["train"]["examples"] == 6
    assert load_settings([str(output / "args.json")], "grpo").data.prompt_turns is None

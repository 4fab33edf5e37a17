"""Tools in `sample`, `compare`, the chat, dev replies, distillation, `plan` and Python, and their settings' errors."""

import io
import json
from itertools import pairwise

import pytest

import paddle_post
from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.doctor.rehearsal import Rehearsal
from paddle_post.inference import generation
from tests.episodes import user_code
from tests.episodes.jobs import ROWS, calling_model, code, config, run_job, turns_of
from tests.evaluation.commands import command
from tests.online.jobs import rollouts
from tests.tiny import metrics, read_lines, write_rows

TOOLS = ["--tools", code("add"), code("divide")]
SAMPLING = ["--temperature", 1, "--seed", 3, "--max_new_tokens", 400]


def results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_a_sample_holds_whole_episodes_that_sft_trains_on_and_answers_with_tools(tiny, tmp_path, capsys):
    sample = tmp_path / "sample.jsonl"
    command(capsys, "sample", config(tiny, tmp_path / "out", max_rows=4, max_completion_length=400), "--output", sample)
    lines = read_lines(sample)
    assert any({"3", "6"} & {*results(episode)} for line in lines for episode in line["responses"])
    assert all(line["scores"] == user_code.uses_tools(line["responses"]) and len(line["tools"]) == 2 for line in lines)
    assert "unanswered" in {reply["reason"] for line in lines for reply in line["left_out"]}

    data = {"train_dataset_path": sample, "dev_dataset_path": sample, "model_name_or_path": calling_model(tiny)}
    dev = {"do_eval": True, "eval_replies": 4, "tools": [code("add"), code("divide")], "eval_reply_length": 200}
    output = tiny.train(tmp_path / "sft", "sft", max_steps=1, num_train_epochs=None, **data | dev)
    assert metrics(output, "eval_replies/tools/call_frequency")[1] > 0
    assert all(reply["messages"] for reply in read_lines(output / "replies.jsonl"))


def test_compare_caches_whole_episodes_but_none_of_an_environment(tiny, tmp_path, capsys, monkeypatch):
    model, output = calling_model(tiny, "qwen3"), tmp_path / "compared.json"
    words = ["compare", model, model, "--prompts", write_rows(tmp_path / "rows.jsonl", ROWS[:2]), "--output", output]

    def compared(*flags):
        command(capsys, *words, *SAMPLING, "--cache_dir", tmp_path / "cache", *flags)
        return json.loads(output.read_text())

    first = compared(*TOOLS, "--reward_funcs", code("uses_tools"))
    replies = [entry["models"][0] for entry in first["replies"]]
    assert [one["rewards"]["uses_tools"] for one in replies] == user_code.uses_tools(
        [one["messages"] for one in replies]
    )
    assert first["models"][0]["tools/call_frequency"] > 0
    with monkeypatch.context() as patched:
        patched.setattr(generation, "complete", None)
        assert compared(*TOOLS, "--reward_funcs", code("uses_tools")) == first

    for _ in range(2):
        entries = compared("--environment_factory", code("Tally"), "--num_samples", 2)["replies"]
        totals = [
            [0, *(int(text[1:-1]) for text in results(one["models"][1]["messages"]) if text[0] == "<")]
            for one in entries
        ]
        assert any(len(one) > 1 for one in totals)
        for entry, seen in zip(entries, totals, strict=True):
            if "tool_calls" not in entry["models"][1]["messages"][-1]:
                assert entry["models"][1]["rewards"]["Tally"] == -abs(seen[-1] - (entry["row"] - 1)) / 4


def test_a_chat_stays_in_its_environment_until_it_is_reset(tiny, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Go.\n" * 2 + "/reset\n" + "Go.\n" * 2))
    flags = ["--environment_factory", code("RandomTally"), *SAMPLING, "--seed", 5]
    out, err = command(capsys, "generate", calling_model(tiny), *flags)
    totals = [int(line[10:-1]) for line in err.splitlines() if line.startswith("[result] <")]
    assert "[call]" not in out and '[call] add {"a": ' in err
    assert sum(later <= earlier for earlier, later in pairwise(totals)) == 1


def test_generate_saves_episodes_that_can_be_read_as_data(tiny, tmp_path, capsys):
    model, output, shown = calling_model(tiny), tmp_path / "replies.jsonl", tmp_path / "shown.jsonl"
    command(capsys, "generate", model, "--prompt", "Go.", "--num_samples", 4, *TOOLS, *SAMPLING, "--output", output)
    data = ["--model_name_or_path", model, "--train_dataset_path", output, "--cache_dir", tmp_path]
    out, _ = command(capsys, "inspect", "sft", *data, "--json", shown)
    assert any(results(line["episode"]) for line in read_lines(output)) and "<tool_response>" in out


def test_python_objects_and_several_environments_that_supply_the_prompts(tiny, tmp_path):
    class Quiet(user_code.Tally):
        async def get_reward(self):
            return 1

    rows = [{"environment": ("tally", "quiet")[number % 2], "goal": number} for number in range(3)]
    unset = dict.fromkeys(("tools", "reward_funcs", "train_dataset_path"))
    settings = load_settings([str(config(tiny, tmp_path / "out", max_steps=1, **unset))], "grpo")
    paddle_post.GRPOTrainer(
        *(settings.model, settings.data, settings.training),
        tools=[user_code.divide],
        environment_factory={"tally": user_code.Tally, "quiet": lambda: Quiet()},
        train_rows=rows,
    ).train()
    for line in rollouts(tmp_path / "out"):
        assert (line["rewards"]["Quiet"], line["rewards"]["Tally"] is None) == (
            (1, True) if line["row"] == 2 else (None, False)
        )


def test_an_environment_needs_no_data_and_distillation_takes_it(tiny, tmp_path):
    keys = dict.fromkeys(("tools", "reward_funcs", "train_dataset_path")) | {"environment_factory": code("RandomTally")}
    keys |= {"teacher_model_name_or_path": calling_model(tiny), "template": "qwen3", "max_steps": 1}
    output = run_job(tiny, tmp_path / "out", "distill", **keys)
    lines = rollouts(output)
    assert len({tuple(line["prompt_ids"]) for line in lines}) > 1 and any("branches" in line for line in lines)
    sampled = sum(len(ids) for line in lines for _, ids in turns_of(line))
    assert metrics(output, "completions/mean_length")[1] == sampled / len(lines) and metrics(output)[1] > 0


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"tools": [code("uses_tools")]}, 2, "tools: uses_tools has no docstring"),
        ({"environment_factory": code("Tally")}, 2, "Two tools are named add"),
        ({"environment_factory": code("Silent"), "train_dataset_path": None}, 1, "reset returned no text"),
        ({"environment_factory": code("add")}, 2, "environment_factory: add raised TypeError"),
        ({"rollout_func": code("add")}, 2, "tools would never be called"),
        ({"reward_funcs": [code("tallied")]}, 2, "tallied requires `environments`"),
        ({"tools": None, "environment_factory": json.dumps({"a": code("Tally")})}, 2, "the row names no environment"),
        ({"tools": None, "environment_factory": code("Tally"), "train_dataset_path": None}, 1, "Tally.reset raised"),
    ],
)
def test_a_fault_is_named(tiny, tmp_path, capsys, keys, status, message):
    assert message in command(capsys, "grpo", config(tiny, tmp_path / "out", **keys), status=status)[1]


def test_inspect_shows_the_tools(tiny, tmp_path, capsys):
    assert '"name": "divide"' in command(capsys, "inspect", "grpo", config(tiny, tmp_path / "out"))[0]


@pytest.mark.thorough
def test_doctor_rehearses_a_job_with_tools_and_checks_them(tiny, tmp_path):
    def rehearsal(**keys):
        return Rehearsal(load_settings([str(config(tiny, tmp_path / "out", **keys))], "grpo"), ONE_PROCESS)

    assert "of one process" in rehearsal(tools=None, environment_factory=code("Tally"), reward_funcs=None).run().text
    with pytest.raises(InputError, match="has no docstring"):
        rehearsal(tools=[code("uses_tools")])

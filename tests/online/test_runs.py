"""What an online run does besides its loss."""

import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import paddle_post
from paddle_post import Callback, InputError, RunError
from paddle_post.arguments import load_settings
from paddle_post.cli import main
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.doctor.rehearsal import Rehearsal
from paddle_post.objectives.advantages import advantages
from paddle_post.parallel.engine import Engine
from paddle_post.training.reference.frozen_model import FrozenModel
from tests.online import functions
from tests.online.jobs import ROWS, config, ending_often, function, rollouts, run_job, sampled_ids
from tests.tiny import assert_close_weights, assert_identical_run, metrics, read_lines, weights, write_rows


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("grpo", {"num_iterations": 2, "beta": 0.1}),  # the checkpoint lies between two steps on one sample
        ("grpo", {"lora": True, "lora_dropout": 0.1, "beta": 0.1, "shuffle": True}),
        ("online_dpo", {}),
    ],
    ids=str,
)
def test_a_resumed_run_has_the_same_replies_and_weights_to_the_bit(tiny, tmp_path, task, options):
    options |= {"max_steps": 6, "save_steps": 3, "do_eval": True, "eval_steps": 2}
    whole = run_job(tiny, tmp_path / "whole", task, **options)
    with pytest.raises(KeyboardInterrupt):
        run_job(tiny, tmp_path / "cut", task, [Crash(5)], **options)
    assert rollouts(tmp_path / "cut", 5)
    assert_identical_run(run_job(tiny, tmp_path / "cut", task, **options), whole)
    assert rollouts(tmp_path / "cut") == rollouts(whole)


def test_tied_groups_cost_no_backward_pass(tiny, tmp_path, monkeypatch):
    rows, passes = [], Engine.forward_backward

    def noting(engine, batch, *rest):
        rows.extend(example.row for example in batch.examples())
        return passes(engine, batch, *rest)

    monkeypatch.setattr(Engine, "forward_backward", noting)
    run_job(tiny, tmp_path / "some")
    assert set(rows) == {number for number, row in enumerate(ROWS, 1) if row["kind"] != "free"}

    rows.clear()
    output = run_job(tiny, tmp_path / "all", reward_funcs=[function("nothing")], weight_decay=0, max_steps=6)
    assert not rows and set(metrics(output, "grad_norm").values()) == set(metrics(output).values()) == {0}
    assert all((weights(output)[name] == start).all() for name, start in weights(tiny.model()).items())


def test_a_new_adapter_needs_no_second_model_for_its_reference(tiny, tmp_path, monkeypatch):
    options = {"lora": True, "beta": 0.5, "learning_rate": 1e-2}
    named = run_job(tiny, tmp_path / "named", ref_model_name_or_path=tiny.model(), **options)
    monkeypatch.delattr(FrozenModel, "load")
    own = run_job(tiny, tmp_path / "own", **options)
    assert metrics(own, "kl") == pytest.approx(metrics(named, "kl"), rel=1e-4) and metrics(own, "kl")[4] > 1e-4


def test_leave_one_out_compares_a_reward_with_the_others():
    options = paddle_post.GRPOTrainingArguments(advantage_baseline="leave_one_out", scale_rewards=False)
    rewards = np.array([[1, 2, 6, math.nan], [0.1, 0.1, 0.1, math.nan], [5, math.nan, math.nan, math.nan]])
    assert advantages(rewards, options).tolist() == [[1 - 4, 2 - 3.5, 6 - 1.5, 0], [0] * 4, [0] * 4]


@pytest.mark.parametrize("list_loss", ["best_worst", "all_pairs"])
def test_online_dpo_trains_as_a_plain_torch_loop_on_its_replies(tiny, tmp_path, list_loss):
    options = {"list_loss": list_loss, "beta": 0.5, "lr_scheduler_type": "constant", "weight_decay": 0}
    output = run_job(tiny, tmp_path / "out", "online_dpo", max_seq_len=100, max_grad_norm=0, **options)
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny.model()).double() for _ in range(2))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3, eps=1e-5)

    def logp(model, line):
        ids, first = torch.tensor([line["prompt_ids"] + line["completion_ids"]]), len(line["prompt_ids"])
        return model(ids).logits[0, first - 1 : -1].log_softmax(1).gather(1, ids[0, first:, None]).sum()

    for step, logged in metrics(output).items():
        losses, lines = [], rollouts(output, step)
        for first in range(0, len(lines), 4):
            ranked = sorted(
                (x for x in lines[first : first + 4] if x["reward"] is not None), key=lambda x: -x["reward"]
            )
            ranked = [ranked[0], ranked[-1]] if list_loss == "best_worst" else ranked
            scored = [(line["reward"], 0.5 * (logp(policy, line) - logp(reference, line))) for line in ranked]
            if margins := [a[1] - b[1] for a, b in combinations(scored, 2) if a[0] > b[0]]:
                losses.append(-torch.nn.functional.logsigmoid(torch.stack(margins)).mean())
        (loss := torch.stack(losses).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert logged == pytest.approx(loss.item(), rel=1e-4)
    final = {name: weight.detach().numpy() for name, weight in policy.named_parameters()}
    assert_close_weights(weights(output), final, weights(tiny.model()))


def trainer(tiny, output, rewards, **training):
    return paddle_post.GRPOTrainer(
        paddle_post.GRPOModelArgument(model_name_or_path=str(ending_often(tiny.model()))),
        paddle_post.GRPODataArgument(cache_dir=str(output.with_name("cache")), shuffle=False),
        paddle_post.GRPOTrainingArguments(
            output_dir=str(output), global_batch_size=3, num_generations=4, max_completion_length=8, **training
        ),
        reward_funcs=rewards,
        train_rows=ROWS,
        dev_rows=ROWS[:4] if "eval_steps" in training else None,
    )


def test_evaluation_gives_the_mean_reward_and_pass_at_k_and_picks_the_best_step(tiny, tmp_path, capsys):
    def known(prompts, **_):
        """Of the dev prompts' six replies, 0, 1, 2 and 3 are right."""
        return [float(place % 6 < place // 6) for place in range(len(prompts))]

    options = {"eval_steps": 1, "max_steps": 2, "num_generations_eval": 6, "load_best_model_at_end": True}
    result = trainer(tiny, tmp_path / "out", known, **options).train()
    for k in (1, 2, 4, 6):
        draws = [min(chosen) < right for right in range(4) for chosen in combinations(range(6), k)]
        assert result[f"eval_pass@{k}"] == pytest.approx(np.mean(draws))
    assert result["eval_reward"] == result["best_metric"] == result["eval_rewards/known/mean"] == 0.25
    assert result["best_step"] == 1 and "pass@6" in capsys.readouterr().out


def test_it_learns_what_is_rewarded(tiny, tmp_path):
    options = {"max_steps": 25, "learning_rate": 1e-2, "eval_steps": 25, "eval_on_start": True}
    trainer(tiny, tmp_path / "out", [functions.evenness], **options).train()
    rewards = metrics(tmp_path / "out", "eval_reward")
    assert rewards[0] < 0.6 and rewards[25] > 0.8


@pytest.mark.parametrize("fault", ["1 / 0", "[float('nan' if '7' in str(own) else 1) for own in prompts]", "[1.0]"])
def test_a_failing_reward_is_named_with_its_row_and_loses_no_step(tiny, tmp_path, capsys, fault):
    source = """def shaky(prompts, completion_ids):
    return {} if "number 7" in str(prompts) else [len(ids) for ids in completion_ids]
"""
    (file := tmp_path / "reward.py").write_text(source.format(fault))
    path = config(tiny, tmp_path / "out", reward_funcs=[f"{file}:shaky"])
    assert main(["grpo", str(path)]) == 1
    message = capsys.readouterr().err
    assert "shaky failed on row 8" in message and "resumes after step 2" in message
    file.write_text(source.format("[len(ids) for ids in completion_ids]"))
    assert main(["grpo", str(path)]) == 0
    assert_identical_run(tmp_path / "out", run_job(tiny, tmp_path / "whole", reward_funcs=[f"{file}:shaky"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_funcs": None}, "reward_funcs is not set"),
        ({"reward_funcs": ["math"]}, "answer"),
        ({"num_generations": 1}, "num_generations is 1"),
        ({"max_completion_length": 80}, "Lower max_completion_length"),
        ({"rollout_func": "engine.py:serve"}, "rollout_func: there is no file"),
        ({"use_vllm": True}, "a key of TRL"),
        ({"temperature": 0}, "temperature must be above 0"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_the_model_loads(tiny, tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr(Engine, "__init__")
    with pytest.raises(InputError, match=message):
        run_job(tiny, tmp_path / "out", **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": [[1]]}, "completion_ids must be a list of 12"),
        ({"completion_ids": [[259]] * 12}, "row 1: completion_ids must be one or more"),
        ({"logprobs": [[-1, -1]] * 12}, "need a number for each"),
        ({"logprobs": [[0.5]] * 12}, "at most 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_replies_of_a_rollout_function_are_named(tiny, tmp_path, change, message):
    replies = {"completion_ids": [[1]] * 12, "logprobs": [[-1]] * 12} | change
    (tmp_path / "engine.py").write_text(f"def serve(prompts, run):\n    return {json.dumps(replies)}")
    with pytest.raises(RunError, match=message):
        run_job(tiny, tmp_path / "out", rollout_func=f"{tmp_path}/engine.py:serve")


@pytest.mark.parametrize("task", ["grpo", "online_dpo"])
def test_the_doctor_rehearses_an_online_job(tiny, tmp_path, task):
    settings = load_settings([str(config(tiny, tmp_path / "out", num_generations=2))], task)
    assert "a resume are within" in str(Rehearsal(settings, ONE_PROCESS).run())


def test_a_users_file_is_not_taken_for_our_rollouts(tiny, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "rollouts.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(InputError, match=r"rollouts\.jsonl"):
        run_job(tiny, tmp_path / "out")
    run_job(tiny, tmp_path / "out", log_completions=False, max_steps=1)
    assert read_lines(tmp_path / "out" / "rollouts.jsonl") == [{"mine": 1}]


def test_replies_do_not_depend_on_how_many_are_written_at_once(tiny, tmp_path):
    few, many = (run_job(tiny, tmp_path / str(size), sampling_batch_size=size) for size in (3, 128))
    assert sampled_ids(few) == sampled_ids(many)


def test_a_rollout_function_is_given_the_prompt_that_trains(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"system": "Be brief.", "question": f"q {n}"} for n in range(4)])
    (tmp_path / "engine.py").write_text(
        "def serve(prompts, run):\n"
        "    assert [turn['role'] for turn in prompts[0]] == ['system', 'user']\n"
        "    ids = [[len(own), n] for own in run.prompt_ids for n in range(1, 1 + run.args.num_generations)]\n"
        "    return {'completion_ids': ids, 'logprobs': None}"
    )
    settings = {"train_dataset_path": rows, "rollout_func": f"{tmp_path}/engine.py:serve", "max_steps": 1}
    output = run_job(tiny, tmp_path / "out", **settings)
    report = json.loads((output / "data_report.json").read_text())["train"]
    assert {line["completion_ids"][0] for line in rollouts(output)} == {report["tokens"] // 4}
    assert (
        str(tmp_path) not in (output / "README.md").read_text() and "/tests/" not in (output / "README.md").read_text()
    )
    with pytest.raises(InputError, match="no row has one"):
        run_job(tiny, tmp_path / "other", **settings, reward_funcs=["exact_match"])


def test_masking_every_reply_is_warned_of(tiny, tmp_path, capsys):
    settings = {"model_name_or_path": tiny.model(), "max_completion_length": 1, "max_steps": 8, "num_generations": 2}
    run_job(tiny, tmp_path / "out", **settings, mask_truncated_completions=True)
    assert "mask_truncated_completions has left no reply" in capsys.readouterr().err


@pytest.mark.parametrize(("opening", "reward"), [("<think>", 0), ("", 1)])
def test_a_thought_that_the_template_opened_is_no_answer(tiny, tmp_path, opening, reward):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(template + "{% if add_generation_prompt %}a:" + opening + "{% endif %}")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"q {n}", "answer": 4.0} for n in range(4)])
    four = Tokenizer.from_file(str(tiny.model() / "tokenizer.json")).token_to_id("4")
    (tmp_path / "engine.py").write_text(
        "def serve(prompts, run):\n"
        f"    return {{'completion_ids': [[{four}]] * len(prompts) * run.args.num_generations, 'logprobs': None}}"
    )
    settings = {"train_dataset_path": rows, "rollout_func": f"{tmp_path}/engine.py:serve", "max_steps": 1}
    output = run_job(
        tiny, tmp_path / "out", **settings, chat_template=tmp_path / "t.jinja", reward_funcs=["exact_match"]
    )
    assert {line["reward"] for line in rollouts(output)} == {reward}

"""TRL runs its own tool loop on the turns that we sampled, and transformers renders and scores each turn's context."""

import gc
from collections import defaultdict

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import base_trainer as trl_base

from paddle_post.inference.draws import Draws
from paddle_post.parallel.engine import Engine
from tests.episodes import user_code
from tests.episodes.jobs import ROWS, calling_model, code, run_job, turns_of
from tests.online.jobs import rollouts
from tests.tiny import assert_close_weights, metrics, weights

SHARED = {"learning_rate": 3e-3, "adam_epsilon": 1e-5, "weight_decay": 0.1, "max_steps": 3, "num_generations": 4}
SHARED |= {"max_completion_length": 200}
# By name: the tools, the environment, the reward functions, and other keys.
CASES = {
    "tools": (["add", "divide"], None, ["uses_tools"], {}),
    "environment": (["divide"], "Tally", ["tallied"], {"max_tool_calling_iterations": 1, "beta": 0.2}),
}


@pytest.mark.parametrize("case", [pytest.param("tools", marks=pytest.mark.thorough), "environment"])
def test_episodes_train_as_in_trl(tiny, tmp_path, monkeypatch, case):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(trl_base, "send_telemetry", lambda *_, **__: None)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    (tools, factory, rewards, options), folder = CASES[case], calling_model(tiny)
    named = {"tools": list(map(code, tools)), "reward_funcs": list(map(code, rewards))}
    ours = run_job(tiny, tmp_path / "ours", environment_factory=factory and code(factory), **named | SHARED | options)
    sampled = defaultdict(list)
    for line in rollouts(ours):
        for context, ids in turns_of(line):
            sampled[tuple(context)].append(ids)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            # TRL also generates after a result that fills the budget exactly, and then cuts all of that.
            return [(sampled[tuple(context)] or [[0]]).pop(0) for context in prompt_ids], None, None

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    config = GRPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=12, **quiet | plain | SHARED | options)
    model = AutoModelForCausalLM.from_pretrained(folder)
    trainer = Replaying(
        model,
        [getattr(user_code, name) for name in rewards],
        config,
        Dataset.from_list(ROWS),
        processing_class=PreTrainedTokenizerFast.from_pretrained(folder),
        tools=[getattr(user_code, name) for name in tools],
        environment_factory=factory and getattr(user_code, factory),
    )
    trainer.train()

    assert not any(sampled.values()), "TRL never came to some of our turns"
    theirs = {line["step"]: line for line in trainer.state.log_history if "loss" in line}
    keys = ["loss", "grad_norm", "reward", "completions/mean_length", "tools/call_frequency", "tools/failure_frequency"]
    for key in [*keys, *(["kl", "rewards/Tally/mean"] if factory else [])]:
        expected = {step: line[key] for step, line in theirs.items()}
        assert metrics(ours, key) == pytest.approx(expected, rel=2e-4, abs=2e-6), key
    final = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    assert_close_weights(weights(ours), final, weights(folder))
    for key in ("tools/failures/error", "tools/failures/unknown_tool", "tools/unanswered_ratio"):
        assert max(metrics(ours, key).values()) > 0, key


@pytest.mark.parametrize("thinks", [True, False])
def test_each_turn_is_sampled_and_trained_in_the_context_that_qwen3_renders(tiny, tmp_path, monkeypatch, thinks):
    drawn, trained, draw, score = [], [], Draws.tokens, Engine.token_scores

    def recorded(draws, states, uploaded, head):
        tokens, logps = draw(draws, states, uploaded, head), torch.tensor(head.logits(states).numpy()).log_softmax(1)
        rows = draws._settings[:, 0].nonzero()[0]  # those that pad a step have a temperature of 0
        drawn.extend(logps[row, int(tokens.numpy()[row, 0])].item() for row in rows)
        return tokens

    monkeypatch.setattr(Draws, "tokens", recorded)
    monkeypatch.setattr(Engine, "token_scores", lambda *args: trained.extend(score(*args)) or trained)
    variables = {"enable_thinking": thinks}
    keys = {"chat_template_kwargs": variables, "max_steps": 1, "num_iterations": 2, "max_completion_length": 300}
    lines = rollouts(run_job(tiny, tmp_path / "out", template="qwen3", **keys))

    folder, expected = calling_model(tiny, "qwen3"), []
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for line in lines:
        expected.append([])
        for number, (context, ids) in enumerate(turns_of(line)):
            messages = ROWS[line["row"] - 1]["prompt"] + line["messages"][: 2 * number]
            tools = [user_code.add, user_code.divide]
            rendered = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **variables)
            assert context == rendered["input_ids"]
            with torch.no_grad():
                logps = model(torch.tensor([context + ids[:-1]])).logits[0, -len(ids) :].log_softmax(1)
            expected[-1] += logps[range(len(ids)), ids].tolist()
    assert sorted(drawn) == pytest.approx(sorted(logp for one in expected for logp in one), abs=2e-5)
    assert [one.tolist() for one in trained] == [pytest.approx(one, abs=2e-5) for one in expected]
    branches = [(len(line.get("branches", ())), len(list(turns_of(line))) - 1) for line in lines]
    assert any(count > 1 for count, _ in branches) and any(count < later for count, later in branches) == thinks

"""What a run writes, and what it reuses."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import paddle_post
from paddle_post.cli import main
from paddle_post.common.errors import RunError
from paddle_post.parallel.engine import Engine
from tests.oracles import reply_tokens, sequence_logp
from tests.shared_data import shared_file
from tests.tiny import ROWS, assert_identical_run, metrics, read_lines, weights, write_model, write_rows


@pytest.fixture
def scored_batches(monkeypatch):
    """The sizes of the batches that run without a loss."""
    sizes, forward = [], Engine.forward
    monkeypatch.setattr(Engine, "forward", lambda *given: sizes.append(len(given[1])) or forward(*given))
    return sizes


def test_the_python_interface_trains_a_model_that_transformers_generates_from(tiny, tmp_path):
    result = paddle_post.DPOTrainer(
        paddle_post.DPOModelArgument(model_name_or_path=tiny.model()),
        paddle_post.DPODataArgument(train_dataset_path=tiny.train_path, cache_dir=tmp_path / "cache", max_seq_len=500),
        paddle_post.DPOTrainingArguments(output_dir=tmp_path / "out", gradient_accumulation_steps=2),
    ).train()
    output = tmp_path / "out"
    assert sum(metrics(output, "examples").values()) == ROWS and result["step"] == len(metrics(output)) > 1
    assert json.loads((output / "data_report.json").read_text())["train"]["rows_used"] == ROWS
    model, info = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(info.values()) and model.dtype == torch.float32
    prompt = AutoTokenizer.from_pretrained(output).apply_chat_template(tiny.rows[0]["prompt"], return_tensors="pt")
    assert model.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape[1] == prompt["input_ids"].shape[1] + 3


def test_args_json_repeats_the_run(tiny, tmp_path):
    first = tiny.train(tmp_path / "first", dpo_label_smoothing=0.1, warmup_ratio=0.3, min_lr=1e-4, seed=5)
    assert main(["dpo", str(first / "args.json"), "--output_dir", str(tmp_path / "again")]) == 0
    assert_identical_run(tmp_path / "again", first)
    rates = [0, 5e-4, 1e-3, 7.75e-4, 5.5e-4, 3.25e-4]
    assert list(metrics(first, "learning_rate").values()) == pytest.approx(rates)


def test_evaluation_is_the_dev_loss_by_transformers(tiny, tmp_path, capsys):
    output = tiny.train(
        tmp_path / "out", dev_dataset_path=tiny.dev_path, do_eval=True, eval_steps=4, eval_on_start=True
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(path) for path in (output, tiny.model()))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(output)

    def reward(conversation):
        tokens = reply_tokens(tokenizer, conversation)
        return 0.1 * (sequence_logp(policy, *tokens) - sequence_logp(reference, *tokens)).item()

    margins = np.array([reward(r["prompt"] + r["chosen"]) - reward(r["prompt"] + r["rejected"]) for r in tiny.dev_rows])
    losses = metrics(output, "eval_loss")
    assert list(losses) == [0, 4, 6] and losses[0] == pytest.approx(math.log(2))
    assert losses[6] == pytest.approx(np.log1p(np.exp(-margins)).mean(), rel=1e-4)
    assert metrics(output, "eval_rewards/accuracies")[6] == (margins > 0).mean()
    assert f"{margins.mean():.3f}" in capsys.readouterr().out


def test_a_checkpoint_can_be_evaluated_alone(tiny, tmp_path):
    evaluating = {"dev_dataset_path": tiny.dev_path, "evaluation_strategy": "epoch"}
    run = tiny.train(tmp_path / "run", save_strategy="epoch", **evaluating)
    alone = tiny.train(tmp_path / "alone", do_train=False, resume_from_checkpoint=run / "checkpoint-3", **evaluating)
    assert metrics(alone, "eval_loss") == {3: pytest.approx(metrics(run, "eval_loss")[3])} and not weights(alone)


def test_a_line_over_several_steps_is_weighted_by_examples(tiny, tmp_path):
    each, grouped = tiny.train(tmp_path / "each"), tiny.train(tmp_path / "grouped", logging_steps=4)
    losses, counts = (np.array(list(metrics(each, key).values())) for key in ("loss", "examples"))
    expected = {4: np.average(losses[:4], weights=counts[:4]), 6: np.average(losses[4:], weights=counts[4:])}
    assert metrics(grouped) == pytest.approx(expected) and metrics(grouped, "examples") == {4: 27, 6: 11}


def test_reference_scores_are_cached_by_reply_and_by_weights(tiny, tmp_path, scored_batches):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    common = {"cache_dir": tmp_path / "cache", "model_name_or_path": model, "shuffle": False}

    def scored(name, **changes):
        scored_batches.clear()
        output = tiny.train(tmp_path / name, **common, **changes)
        assert metrics(output)[1] == pytest.approx(math.log(2), abs=1e-5)
        return sum(scored_batches[:-1])  # the last tries the final weights

    assert scored("one step", max_steps=1) == 0  # step 1 gives its own scores
    assert scored("the rest") == ROWS - 8
    assert scored("other order", train_dataset_path=write_rows(tmp_path / "back.jsonl", tiny.rows[::-1])) == 0
    for path in (tmp_path / "cache").rglob("*.scores"):
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert scored("damaged") == ROWS - 8
    write_model(model, seed=1)
    assert scored("other weights") == ROWS - 8


def test_benchmark_prints_rates_and_saves_no_model(tiny, tmp_path, capsys):
    output = tiny.train(tmp_path / "out", benchmark=True, save_steps=1)
    rates = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert float(rates["effective ratio"]) == 1 and float(rates["effective tokens per second"]) > 0
    assert len(metrics(output)) == 6 and not list(output.rglob("*.safetensors"))


def test_autotuner_benchmark_needs_no_weights_and_saves_nothing(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny.model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    output = tiny.train(tmp_path / "out", model_name_or_path=model, autotuner_benchmark=True)
    printed = capsys.readouterr()
    assert "step 5/5" in printed.err and "tokens per second" in printed.out
    assert not output.exists() and not list(tmp_path.rglob("*.scores"))


def test_a_loss_that_is_not_finite_names_its_rows_and_poisons_nothing(tiny, tmp_path):
    model = shutil.copytree(tiny.model(tie_word_embeddings=False), tmp_path / "model")
    tensors = weights(model)
    tensors["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("Z")] = np.inf
    save_file(tensors, model / "model.safetensors")
    rows = [{"messages": chat} for chat in tiny.chats]
    rows[2] = {"messages": [{"role": "user", "content": "Z"}, {"role": "assistant", "content": "no"}]}
    settings = {"model_name_or_path": model, "train_dataset_path": write_rows(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(RunError, match=r"step 3 is not finite, on row 3\."):
        tiny.train(tmp_path / "out", "sft", global_batch_size=1, shuffle=False, save_steps=1, **settings)
    assert [path.name for path in sorted((tmp_path / "out").glob("checkpoint-*"))] == ["checkpoint-1", "checkpoint-2"]
    assert [line["step"] for line in read_lines(tmp_path / "out" / "metrics.jsonl")] == [1, 2]


def test_added_tokens_grow_the_embedding_and_are_saved(tiny, tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<new> yes"}]
    settings = {"train_dataset_path": write_rows(tmp_path / "rows.jsonl", [{"messages": chat}]), "learning_rate": 0}
    output = tiny.train(tmp_path / "out", "sft", model_name_or_path=model, add_tokens=["<new>"], **settings)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = weights(model)[name]
        np.testing.assert_allclose(weights(output)[name], [*old, old.mean(axis=0)], atol=1e-7)
    prompt, reply = reply_tokens(AutoTokenizer.from_pretrained(output), chat)
    expected = -sequence_logp(AutoModelForCausalLM.from_pretrained(output), prompt, reply).item() / len(reply)
    assert reply[0] == 259 and metrics(output)[1] == pytest.approx(expected, rel=1e-5)


def test_ranked_lists_train(tiny, tmp_path):
    trees = shared_file("data/oasst_trees.jsonl")
    output = tiny.train(tmp_path / "out", train_dataset_path=trees, max_seq_len=1500, max_steps=2)
    assert metrics(output)[1] == pytest.approx(math.log(2)) != metrics(output)[2]


@pytest.mark.parametrize(
    "loss", [{"dpo_loss_type": "orpo"}, {"dpo_loss_type": ["aot", "sft"]}, {"sft_loss_ratio": 0.5}], ids=str
)
def test_a_likelihood_term_is_evaluated_over_the_whole_dev_sets_tokens(tiny, tmp_path, loss):
    """A mean for each batch would depend on the layout, which sizes the batches."""
    rows = [{"prompt": f"{n}", "chosen": "a" if n < 64 else "bcd" * 9, "rejected": "no"} for n in range(70)]
    dev = write_rows(tmp_path / "dev.jsonl", rows)
    output = tiny.train(tmp_path / "out", dev_dataset_path=dev, do_train=False, do_eval=True, **loss)
    config = tiny.config(tmp_path / "scored", train_dataset_path=dev)
    assert main(["score", "dpo", str(config), "--output", str(tmp_path / "scores.jsonl")]) == 0
    logps, tokens = np.sum([(line["logps"][0], line["tokens"][0]) for line in read_lines(tmp_path / "scores.jsonl")], 0)
    assert metrics(output, "eval_nll_loss")[0] == pytest.approx(-logps / tokens, rel=1e-6)

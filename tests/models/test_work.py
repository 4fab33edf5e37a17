"""What a pass computes and what it leaves out; and dropout."""

import numpy as np
import paddle
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from paddle_post import ops
from paddle_post.models.dropout import Dropout
from paddle_post.run.records.metrics import Throughput
from tests.models.families import folder_of
from tests.oracles import reply_tokens
from tests.tiny import metrics, write_rows


@pytest.mark.parametrize("family", [None, "qwen2", "gemma4_text"])  # with windows, and with reused keys
def test_the_flop_count_is_that_of_the_ops_that_ran(tiny, tmp_path, monkeypatch, family):
    ran, counted = [], []

    def spy(name, flops):
        op = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *arguments: ran.append(flops(*arguments)) or op(*arguments))

    spy("linear", lambda x, weight, *_: 6 * x.shape[0] * int(weight.size))
    spy("token_logps", lambda x, weight, *_: 6 * x.shape[0] * int(weight.size))
    spy(
        "attention",
        lambda q, k, v, mask, *_: 6 * int(q[0].size + v[0, 0].size * q.shape[1]) * int((mask.square == 0).sum()),
    )
    add = Throughput.add
    monkeypatch.setattr(Throughput, "add", lambda *call: counted.append((call[2], sum(ran))) or add(*call))
    model = folder_of(family, tiny) if family else tiny.model()
    output = tiny.train(tmp_path / "out", model_name_or_path=model, max_steps=1, num_train_epochs=None)
    assert (
        counted[0][0] == counted[0][1] and metrics(output, "mfu")[1] > 0 and metrics(output, "tokens_per_second")[1] > 0
    )


@pytest.mark.parametrize("lora", [False, True])
def test_recomputation_leaves_out_each_layers_last_product_and_no_gradient_changes(tiny, tmp_path, monkeypatch, lora):
    run, skipped = {"lora": lora, "learning_rate": 1e-2, "max_steps": 2, "num_train_epochs": None}, []

    def watched(op):
        def call(x, weight, *more, **named):
            y = op(x, weight, *more, **named)
            skipped.extend([] if y.numpy().any() else [weight])
            return y

        return call

    for name in ("linear", "adapted_linear"):
        monkeypatch.setattr(ops, name, watched(getattr(ops, name)))
    plain = tiny.train(tmp_path / "plain", **run)
    assert not skipped
    again = tiny.train(tmp_path / "again", **run, recompute=True)
    names = {weight.hf_placements[0].name for weight in skipped}
    layers = AutoConfig.from_pretrained(tiny.model()).num_hidden_layers
    assert names == {f"model.layers.{index}.mlp.down_proj.weight" for index in range(layers)}
    for name in ("loss", "grad_norm"):
        assert metrics(again, name) == pytest.approx(metrics(plain, name), rel=1e-6)


def test_tokens_that_two_replies_share_meet_the_head_once(tiny, tmp_path, monkeypatch):
    rows, op = [], ops.token_logps
    monkeypatch.setattr(ops, "token_logps", lambda x, *others: rows.append(x.shape[0]) or op(x, *others))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Which?", "chosen": "the red", "rejected": "the tea"}])
    tiny.train(tmp_path / "out", train_dataset_path=data, num_train_epochs=1)
    assert rows[:1] == [len("the ") + 2 * (len("red") + 1)]


def test_sft_accuracy_is_the_share_of_tokens_that_transformers_ranks_first(tiny, tmp_path):
    chats = [chat for chat in tiny.chats if sum(turn["role"] == "assistant" for turn in chat) == 1]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    run = {"train_dataset_path": data, "dev_dataset_path": data, "do_eval": True, "learning_rate": 2e-2}
    output = tiny.train(tmp_path / "out", "sft", **run, num_train_epochs=6)
    tokenizer, model = (kind.from_pretrained(output) for kind in (PreTrainedTokenizerFast, AutoModelForCausalLM))
    hits = []
    for prompt, reply in (reply_tokens(tokenizer, chat) for chat in chats):
        first_choices = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].argmax(-1)
        hits += (first_choices == torch.tensor(reply)).tolist()
    assert 0.1 < np.mean(hits) == pytest.approx([*metrics(output, "eval_accuracy").values()][-1])


def test_dropout_keeps_the_mean_and_follows_step_layer_and_position():
    dropout, ones, positions = Dropout(0.25, 0, 64), paddle.ones([200, 64]), paddle.arange(200, dtype="int32")

    def masks(step, layer="q", columns=range(64), at=positions):
        with dropout.during(step):
            return dropout(ones[:, : len(columns)], at, layer, columns).numpy()

    first = masks(1)
    assert set(first.flat) == {0, np.float32(1 / 0.75)} and first.mean() == pytest.approx(1, abs=0.02)
    assert len({row.tobytes() for row in first}) == 200
    for other in (masks(2), masks(1, "v")):
        assert (other == first).mean() == pytest.approx(0.25**2 + 0.75**2, abs=0.02)
    assert (masks(1, columns=range(32, 64), at=positions.flip(0)) == first[::-1, 32:]).all()
    assert dropout(ones, positions, "q", range(64)) is ones


def test_lora_dropout_acts_in_training_alone(tiny, tmp_path):
    run = {"lora": True, "learning_rate": 1e-2, "max_steps": 2, "num_train_epochs": None}
    plain, dropped = (tiny.train(tmp_path / str(rate), **run, lora_dropout=rate) for rate in (0, 0.5))
    assert metrics(dropped, "grad_norm")[1] != pytest.approx(metrics(plain, "grad_norm")[1], rel=1e-3)
    evaluation = run | {"do_train": False, "do_eval": True, "dev_dataset_path": tiny.dev_path, "lora": False}
    merged = tiny.train(tmp_path / "merged", **evaluation, model_name_or_path=dropped)
    trained = tiny.train(tmp_path / "again", **run, lora_dropout=0.5, do_eval=True, dev_dataset_path=tiny.dev_path)
    assert metrics(trained, "eval_logps/chosen")[2] == pytest.approx(metrics(merged, "eval_logps/chosen")[0], rel=1e-5)

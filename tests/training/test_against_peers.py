"""Several steps against TRL's DPOTrainer, and against a plain transformers loop for SFT."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from paddle_post.ops.cpu import native
from tests.oracles import reply_tokens, sequence_logp
from tests.tiny import assert_close_weights, metrics, weights


@cache
def trl_run(tiny, model, **schedule):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)

    class Peer(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            # TRL's own preparation also scores the template's newline after the end token.
            dataset = super()._prepare_dataset(dataset, *_)
            return dataset.map(lambda row: {side: row[side][:-1] for side in ("chosen_ids", "rejected_ids")})

        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    output = tiny.folder / f"trl-{model.name}-{schedule}"
    config = DPOConfig(
        output_dir=str(output),
        per_device_train_batch_size=8,
        num_train_epochs=2,
        learning_rate=1e-3,
        adam_epsilon=1e-5,
        weight_decay=0.1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        **schedule,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    trainer = Peer(policy, reference, config, train_dataset=Dataset.from_list(tiny.rows), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return [line for line in trainer.state.log_history if "loss" in line], weights(output)


def assert_matches_trl(tiny, output, model, **schedule):
    lines, final = trl_run(tiny, model, **schedule)
    assert list(metrics(output, "examples").values()) == [8, 8, 3] * 2
    assert metrics(output)[1] == pytest.approx(math.log(2), abs=1e-12)
    for key in ("loss", "grad_norm", "learning_rate", "logps/chosen", "logps/rejected"):
        np.testing.assert_allclose(list(metrics(output, key).values()), [line[key] for line in lines], rtol=1e-4)
    for key in ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"):
        np.testing.assert_allclose(list(metrics(output, key).values()), [line[key] for line in lines], atol=1e-4)
    assert_close_weights(weights(output), final, weights(model))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_flash_attention": False},
        {"use_attn_mask_start_row_indices": False},
        {"use_flash_attention": False, "use_attn_mask_start_row_indices": False},
        {"max_seq_len": 230},
        {"max_seq_len": 300, "greedy_intokens": False},
        {"recompute": True, "recompute_granularity": "full"},
        {"recompute": True, "recompute_granularity": "full_attn"},
        {"recompute": True, "recompute_granularity": "core_attn"},
        {"recompute": True, "use_flash_attention": False, "use_attn_mask_start_row_indices": False},
    ],
    ids=str,
)
def test_dpo_is_trls_whatever_the_speed_settings(tiny, tmp_path, changes):
    assert_matches_trl(tiny, tiny.train(tmp_path / "out", shuffle=False, **changes), tiny.model())


@pytest.mark.parametrize(
    "schedule",
    [
        {"lr_scheduler_type": "cosine", "warmup_steps": 2, "max_grad_norm": 0.0},
        {"lr_scheduler_type": "constant", "adam_beta1": 0.8, "adam_beta2": 0.9, "max_grad_norm": 0.2},
    ],
    ids=str,
)
def test_dpo_is_trls_with_an_untied_head_and_other_schedules(tiny, tmp_path, schedule):
    model = tiny.model(tie_word_embeddings=False)
    output = tiny.train(tmp_path / "out", model_name_or_path=model, shuffle=False, **schedule)
    assert_matches_trl(tiny, output, model, **schedule)


def test_dpo_is_trls_without_the_compiled_kernels(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    assert_matches_trl(tiny, tiny.train(tmp_path / "out", shuffle=False), tiny.model())


@pytest.mark.parametrize(
    "batch", [{}, {"global_batch_size": None, "zero_padding": False, "per_device_train_batch_size": 8}], ids=str
)
def test_sft_is_a_plain_transformers_loop(tiny, tmp_path, batch):
    settings = {"train_dataset_path": tiny.chats_path, "lr_scheduler_type": "constant", "max_seq_len": 400}
    output = tiny.train(tmp_path / "out", "sft", shuffle=False, **settings, **batch)

    model = AutoModelForCausalLM.from_pretrained(tiny.model())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)
    losses, norms = [], []
    for first in [0, 8, 16] * 2:
        turns = [
            reply_tokens(tokenizer, chat[: index + 1])
            for chat in tiny.chats[first : first + 8]
            for index, turn in enumerate(chat)
            if turn["role"] == "assistant"
        ]
        loss = -sum(sequence_logp(model, *turn) for turn in turns) / sum(len(reply) for _, reply in turns)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_allclose(list(metrics(output).values()), losses, rtol=1e-4)
    np.testing.assert_allclose(list(metrics(output, "grad_norm").values()), norms, rtol=1e-4)
    final = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    assert_close_weights(weights(output), final, weights(tiny.model()))

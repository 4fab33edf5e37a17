"""Mixed precision, with the CPU rounding as the low types would."""

import math
import shutil

import numpy as np
import paddle
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from paddle_post import Callback, DPOTrainer, RunError
from paddle_post.arguments import load_settings
from paddle_post.common import machine
from paddle_post.models.decoder import DecoderLayer
from paddle_post.models.mixers import Attention
from paddle_post.training import optimizer
from tests.launching import launch_cases
from tests.oracles import reply_tokens, sequence_logp
from tests.tiny import assert_identical_run, metrics, weights, write_rows

SHORT = {"max_steps": 3, "num_train_epochs": None, "lr_scheduler_type": "constant"}
BF16, FP16 = ({key: True, "emulate_precision": True} | SHORT for key in ("bf16", "fp16"))


@pytest.fixture(scope="module")
def exact(tiny, tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("exact") / "out", **SHORT)


def error(output, exact, key="grad_norm"):
    return max(abs(value / metrics(exact, key)[step] - 1) for step, value in metrics(output, key).items())


def test_each_type_errs_by_its_own_rounding_and_starts_at_ln_2(tiny, tmp_path, exact):
    warm = {"cache_dir": exact.with_name("out-cache")}  # float32's scores must not be taken for these
    coarse = tiny.train(tmp_path / "bf16", **BF16, **warm)
    fine = tiny.train(tmp_path / "fp16", **FP16, **warm, scale_loss=1024)
    assert 1e-6 < error(fine, exact) < 3e-3 and 2 * error(fine, exact) < error(coarse, exact) < 3e-2
    for output in (coarse, fine):
        assert metrics(output)[1] == pytest.approx(math.log(2), abs=1e-12)
        assert metrics(output, "rewards/chosen")[1] == 0
    assert len(list((warm["cache_dir"] / "reference").iterdir())) == 3


@pytest.mark.skipif(not machine.has_bfloat16(), reason="this CPU keeps every activation in float32")
@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": True}, {"recompute": True}, {"recompute": True, "recompute_granularity": "full_attn", "lora": True}],
)
def test_activations_in_bf16_change_no_number(tiny, tmp_path, monkeypatch, changes):
    monkeypatch.setattr(Attention, "_stays_narrow", lambda *_: False)  # it rounds gradients before rope's, too
    narrow = tiny.train(tmp_path / "narrow", **BF16, **changes)
    monkeypatch.setattr(DecoderLayer, "_narrow", lambda *_parts: None)
    assert_identical_run(narrow, tiny.train(tmp_path / "wide", **BF16, **changes))


def test_updates_far_below_bf16s_spacing_reach_the_weights(tiny, tmp_path):
    start, final = weights(tiny.model()), weights(tiny.train(tmp_path / "out", **BF16, learning_rate=1e-6))
    moved = np.abs(final["model.norm.weight"] - start["model.norm.weight"])  # near 1, where bf16's step is 4e-3
    assert 1e-7 < np.median(moved) < 4e-6


def test_a_long_replys_log_prob_is_summed_in_full_precision(tiny, tmp_path):
    chat = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "red green blue tea " * 60}]
    rows = write_rows(tmp_path / "long.jsonl", [{"messages": chat}])
    prompt, reply = reply_tokens(PreTrainedTokenizerFast.from_pretrained(tiny.model()), chat)
    with torch.no_grad():
        expected = -sequence_logp(AutoModelForCausalLM.from_pretrained(tiny.model()), prompt, reply).item() / len(reply)
    ours = metrics(tiny.train(tmp_path / "out", "sft", **BF16 | {"max_steps": 1}, train_dataset_path=rows))[1]
    assert ours == pytest.approx(expected, rel=5e-4)  # one rounding of the sum to bf16 could cost 4e-3


def test_fp32_embeddings_and_head_takes_the_heads_rounding_away(tiny, tmp_path):
    runs = [tiny.train(tmp_path / str(flag), **BF16, fp32_embeddings_and_head=flag) for flag in (False, True)]
    assert metrics(runs[0], "logps/chosen")[1] != metrics(runs[1], "logps/chosen")[1]


def test_a_cpu_without_the_type_says_so_and_uses_fp32(tiny, tmp_path, exact, monkeypatch, capsys):
    monkeypatch.setattr("paddle_post.common.machine.has_bfloat16", lambda: False)
    assert_identical_run(tiny.train(tmp_path / "out", **SHORT, bf16=True), exact)
    assert "no fast bfloat16, so the run uses float32" in capsys.readouterr().err


def test_the_loss_scale_keeps_small_gradients(tiny, tmp_path):
    small = {"dpo_beta": 1e-6, "max_steps": 1}
    exact = tiny.train(tmp_path / "exact", **SHORT | small)
    assert error(tiny.train(tmp_path / "scaled", **FP16 | small), exact) < 1e-2
    assert error(tiny.train(tmp_path / "unscaled", **FP16 | small, scale_loss=1), exact) > 0.2


def test_skipped_steps_are_not_adams_and_a_resume_is_bit_for_bit(tiny, tmp_path):
    one_batch = {"train_dataset_path": tiny.dev_path, "shuffle": False}
    run = FP16 | one_batch | {"scale_loss": 2**20, "max_steps": 7, "save_steps": 2}
    output = tiny.train(tmp_path / "out", **run)
    skipped = metrics(output, "skipped_steps")[7]
    assert 2 <= skipped <= 5 and list(metrics(output, "grad_norm").values())[:skipped] == [None] * skipped

    lower = {"scale_loss": 2 ** (20 - skipped), "max_steps": 7 - skipped}
    direct = weights(tiny.train(tmp_path / "direct", **run | lower))
    assert all((value == direct[name]).all() for name, value in weights(output).items())

    shutil.copytree(output / "checkpoint-2", tmp_path / "resumed" / "checkpoint-2")
    assert_identical_run(tiny.train(tmp_path / "resumed", **run), output)


def test_the_scale_rises_again_after_steady_steps(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_STEPS_TO_DOUBLE", 2)
    assert list(metrics(tiny.train(tmp_path / "out", **FP16, scale_loss=8), "loss_scale").values()) == [8, 8, 16]


def test_an_overflow_that_no_scale_cures_stops_the_run(tiny, tmp_path):
    with pytest.raises(RunError, match=r"step 2 is not finite, on rows .* or use bf16"):
        tiny.train(tmp_path / "out", **FP16, scale_loss=2, dpo_beta=1e9)


class HeldTypes(Callback):
    def on_train_begin(self, run):
        self.types = {(weight.trainable, weight.dtype) for weight in run.model.parameters() if weight.is_matrix}


def held_types(tiny, output, **changes):
    settings, watcher = load_settings([str(tiny.config(output, **changes))], "dpo"), HeldTypes()
    DPOTrainer(settings.model, settings.data, settings.training, callbacks=[watcher]).train()
    return watcher.types


@pytest.fixture(scope="module")
def published_low(tiny, tmp_path_factory):
    """In bfloat16; and the same numbers in float32."""
    folders = [shutil.copytree(tiny.model(), tmp_path_factory.mktemp("low") / "model") for _ in range(2)]
    model = AutoModelForCausalLM.from_pretrained(tiny.model(), dtype=torch.bfloat16)
    model.save_pretrained(folders[0])
    model.float().save_pretrained(folders[1])
    return folders


def test_a_frozen_weight_that_was_published_in_bf16_is_held_so_and_changes_nothing(tiny, tmp_path, published_low):
    (low, wide), run = published_low, SHORT | {"lora": True}
    assert held_types(tiny, tmp_path / "low", **run, model_name_or_path=low) == {(False, paddle.bfloat16)}
    assert held_types(tiny, tmp_path / "wide", **run, model_name_or_path=wide) == {(False, paddle.float32)}
    assert_identical_run(tmp_path / "low", tmp_path / "wide")


@pytest.mark.parametrize(("run", "dtype"), [(BF16, paddle.bfloat16), (FP16 | {"scale_loss": 64}, paddle.float16)])
def test_matrices_are_held_low_and_checkpoints_keep_their_masters(tiny, tmp_path, run, dtype):
    run = run | {"learning_rate": 1e-6, "save_steps": 1}
    assert held_types(tiny, tmp_path / "out", **run) == {(True, dtype)}
    name = "model.layers.0.mlp.up_proj.weight"
    assert 1e-7 < np.median(np.abs(weights(tmp_path / "out")[name] - weights(tiny.model())[name])) < 4e-6
    shutil.copytree(tmp_path / "out" / "checkpoint-1", tmp_path / "resumed" / "checkpoint-1")
    assert_identical_run(tiny.train(tmp_path / "resumed", **run), tmp_path / "out")


@pytest.mark.parametrize(
    ("run", "asked", "dtype"),
    [
        (BF16, None, torch.bfloat16),
        (FP16 | {"scale_loss": 64}, None, torch.float16),
        (SHORT, "auto", torch.bfloat16),
        (SHORT, "float16", torch.float16),
    ],
)
def test_save_dtype_is_the_final_models_and_not_a_checkpoints(tiny, tmp_path, published_low, run, asked, dtype):
    output = tiny.train(tmp_path / "out", **run, model_name_or_path=published_low[0], save_dtype=asked, save_steps=3)
    final, whole = (AutoModelForCausalLM.from_pretrained(folder) for folder in (output, output / "checkpoint-3"))
    assert (final.dtype, whole.dtype) == (dtype, torch.float32)
    assert all(
        torch.equal(low, wide.to(dtype)) for low, wide in zip(final.parameters(), whole.parameters(), strict=True)
    )
    assert (output / "model.safetensors").stat().st_size < 0.6 * (tiny.model() / "model.safetensors").stat().st_size


@pytest.mark.parametrize("run", [SHORT, BF16 | {"lora": True}])
def test_what_trained_in_float32_is_saved_in_it(tiny, tmp_path, published_low, run):
    output = tiny.train(tmp_path / "out", **run, model_name_or_path=published_low[0], save_dtype=None)
    assert {value.dtype.name for value in weights(output).values()} == {"float32"}


def test_each_stage_of_sharding_in_bf16_follows_one_process_and_resumes_bit_for_bit(tiny, tmp_path):
    run, stages = BF16 | {"save_steps": 2}, ["stage1", "stage2", "stage3"]
    alone, start = weights(tiny.train(tmp_path / "alone", **run)), weights(tiny.model())
    cases = [tiny.config(tmp_path / stage, **run, sharding=stage) for stage in stages]
    for stage in stages:
        saved = tmp_path / stage / "checkpoint-2"
        cases.append(tiny.config(tmp_path / f"{stage}-resumed", **run, sharding=stage, resume_from_checkpoint=saved))
    outputs = launch_cases(2, [("dpo", config) for config in cases])
    for whole, resumed in zip(map(weights, outputs[:3]), map(weights, outputs[3:]), strict=True):
        for name, values in alone.items():
            assert np.linalg.norm(whole[name] - values) < 0.1 * np.linalg.norm(values - start[name]), name
            assert whole[name].tobytes() == resumed[name].tobytes()

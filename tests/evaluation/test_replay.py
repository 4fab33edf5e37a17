"""Decoding steps that a CPU replays, against the same steps run from Python."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest
import torch
from transformers import AutoModelForCausalLM

from paddle_post import ops
from paddle_post.common import machine
from paddle_post.inference import generation, pages, steps
from paddle_post.ops.cpu import native, plain
from paddle_post.ops.cpu.replay import TapeReplayer
from tests.evaluation.test_cache import assert_greedy, prompts_of, replies
from tests.models.families import folder_of


@pytest.fixture
def replays(monkeypatch):
    """It gets an entry for each replay."""
    found, call = [], native.call
    monkeypatch.setattr(
        native, "call", lambda name, *rest: found.extend([name] * (name == "replay")) or call(name, *rest)
    )
    return found


@pytest.mark.parametrize(
    ("name", "options", "is_replayed"),
    [
        ("qwen2", {}, True),
        ("qwen3", {"dtype": "bfloat16"}, True),
        ("biased_llama", {"dtype": "bfloat16"}, True),
        ("gemma2", {}, True),
        ("granite", {"weight_quantize_algo": "weight_only_int8"}, True),
        ("olmo2", {}, True),
        ("ministral3", {}, False),  # Paddle's ops scale its queries
        ("gemma4_text", {}, False),
    ],
)
def test_replayed_steps_give_the_same_bits(tiny, monkeypatch, replays, name, options, is_replayed):
    """Replies end and start at different steps, and the cache moves as it grows."""
    monkeypatch.setattr(pages, "_FIRST_BYTES", 0)
    folder, prompts = folder_of(name, tiny), prompts_of([14, 1], 2, 40)
    actual, count = replies(folder, prompts, batch_size=3, **options), len(replays)
    monkeypatch.setattr(generation, "can_replay", lambda _: False)
    assert actual == replies(folder, prompts, batch_size=3, **options)
    assert len(replays) == count and (count > 50 if is_replayed else count == 0)


@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"dtype": "bfloat16", "weight_quantize_algo": "weight_only_int8"}]
)
def test_a_step_that_copies_every_weight_is_not_recorded(tiny, monkeypatch, options):
    monkeypatch.setattr(machine, "has_bfloat16", lambda: False)
    monkeypatch.setattr(native, "observed", lambda _: pytest.fail("A recording would hold all the copies"))
    assert len(replies(folder_of("qwen2", tiny), prompts_of([3], 1, 4), **options)[0].ids) == 4


def test_rows_of_padding_change_no_reply(tiny, replays):
    """Eighteen rows are padded to 20."""
    folder, prompts = folder_of("qwen2", tiny), prompts_of([14, 1, 5, 30, 8, 2], 3, 16, temperature=0)
    assert_greedy(folder, prompts, replies(folder, prompts))
    assert len(replays) > 5


def test_steps_with_an_adapter_are_replayed(tiny, tmp_path, replays, monkeypatch):
    from peft import LoraConfig, get_peft_model

    base, prompts = folder_of("qwen3", tiny), prompts_of([9], 1, 12, temperature=0)
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=8, init_lora_weights=False, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_greedy(tmp_path / "merged", prompts, replies(tmp_path / "adapter", prompts))
    assert len(replays) > 5

    sampled = prompts_of([9], 1, 12)
    [kept] = replies(tmp_path / "adapter", sampled, dtype="bfloat16")
    monkeypatch.setattr(steps, "keeping_derived", nullcontext)
    assert [kept] == replies(tmp_path / "adapter", sampled, dtype="bfloat16")


@pytest.mark.parametrize(
    ("middle", "is_replayed"),
    [(lambda x: plain.add(x, x), True), (lambda x: x + x, False), (lambda x: x.scale_(2), False)],
    ids=["our kernel", "Paddle's op", "Paddle's op in place"],
)
def test_work_with_an_op_of_paddles_is_not_replayed(replays, middle, is_replayed):
    def work(x):
        view = plain.scale(x, 3).reshape([3, 2])  # the only tensor that is left on its memory
        return plain.add(plain.scale(middle(view), 5), plain.scale(x, 0.5).reshape([3, 2]))

    replayer = TapeReplayer(list)
    with paddle.no_grad():
        for start in range(6):
            x = np.arange(start, start + 6, dtype=np.float32)
            found = replayer.run(1, work, ops.to_device(x.reshape(2, 3)))
            assert found.numpy().ravel().tolist() == (30.5 * x).tolist()
    assert bool(replays) == is_replayed


def test_blank_pages_may_hold_anything(tiny, monkeypatch):
    grow = pages.PagePool._grow

    def grow_with_nan(pool, count):
        with monkeypatch.context() as patch:
            patch.setattr(paddle, "empty", lambda shape, dtype: paddle.full(shape, np.nan, dtype))
            grow(pool, count)

    monkeypatch.setattr(pages.PagePool, "_grow", grow_with_nan)
    for name in ("qwen2", "moonlight"):
        folder, prompts = folder_of(name, tiny), prompts_of([30, 9], 2, 24, temperature=0)
        assert_greedy(folder, prompts, replies(folder, prompts))

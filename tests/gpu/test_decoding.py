"""Decoding through the GPU path: its numbers, its launches, its memory and its graphs."""

import math
from collections import Counter

import numpy as np
import paddle
import pytest

from paddle_post import ops
from paddle_post.inference import generation
from paddle_post.inference.model import InferenceOptions, LanguageModel
from paddle_post.inference.replay_check import replay_error
from paddle_post.inference.steps import Stepper
from paddle_post.ops import reference
from paddle_post.ops.gpu import graphs, triton_device
from tests.evaluation.test_cache import prompts_of, replies
from tests.evaluation.test_turns import Scripted, episode
from tests.gpu import launches
from tests.gpu.stand_ins import Gpu, short_start
from tests.models.families import build, folder_of, save
from tests.tiny import metrics, read_lines, write_rows


def with_layers(tiny, folder, name, layers, **fields):
    save(build(name, num_hidden_layers=layers, **fields), tiny, folder)
    return folder


def stepping(folder, prompts, dtype="bfloat16"):
    """Yields after each token."""
    model = LanguageModel(str(folder), InferenceOptions(dtype=dtype, max_length=2048))
    return generation.complete(model.prefiller, prompts, len(prompts))


@pytest.mark.parametrize(
    ("name", "fields", "sampling"),
    [
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}, {"top_p": 0.9, "repetition_penalty": 1.3}),
        ("olmo2", {}, {"temperature": 0.5}),
        ("moonlight", {"first_k_dense_replace": 1}, {"min_p": 0.2}),
    ],
)
def test_replayed_steps_give_the_cpus_replies(tiny, tmp_path, name, fields, sampling):
    """Three rows are padded to four. One of them finishes, and a waiting reply takes its place."""
    folder = with_layers(tiny, tmp_path, name, 1 + (name != "olmo2"), **fields)
    prompts = prompts_of([14, 1], 2, 7, common=16, **sampling)
    expected = replies(folder, prompts, batch_size=3)
    with Gpu().installed() as gpu:
        actual = replies(folder, prompts, batch_size=3, dtype="float32")
    assert [reply.ids for reply in actual] == [reply.ids for reply in expected]
    assert [reply.entropy for reply in actual] == pytest.approx([reply.entropy for reply in expected], rel=1e-4)
    assert gpu.calls["replay"] >= 3 and gpu.calls["_sample"] == 8


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_text"])
def test_next_turns_give_the_cpus_replies(tiny, name):
    """One continues its text, and the other rewrites the end of its prompt."""

    def episodes():
        scripts = (Scripted(lambda turn, end=end: [*[*range(18), *turn][:end], *range(50, 59)]) for end in (23, 16))
        return [episode(range(18), script, seed) for seed, script in enumerate(scripts)]

    expected = replies(folder_of(name, tiny), episodes())
    with Gpu().installed():
        actual = replies(folder_of(name, tiny), episodes(), dtype="float32")
    assert [reply.turns for reply in actual] == [reply.turns for reply in expected]
    assert [reply.entropy for reply in actual] == pytest.approx([reply.entropy for reply in expected], rel=1e-4)


@pytest.mark.parametrize("failed", ["decoding", "sampling", "graphs"])
def test_a_kernel_that_failed_its_check_is_not_used(tiny, tmp_path, failed):
    folder, prompts = with_layers(tiny, tmp_path, "mistral", 1), prompts_of([3], 1, 5, repetition_penalty=1.5)
    expected = replies(folder, prompts)[0].ids
    with Gpu().installed() as gpu:
        triton_device.failed.add(failed)
        assert replies(folder, prompts, dtype="float32")[0].ids == expected
    unused = {name for name in ("_attend_to_pages", "_sample", "replay") if not gpu.calls[name]}
    assert unused == {"decoding": {"_attend_to_pages", "replay"}, "sampling": {"_sample"}, "graphs": {"replay"}}[failed]


@pytest.mark.thorough
def test_grpo_gives_the_cpus_numbers(tiny, tmp_path):
    rows = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "red cat"}, {"prompt": "a blue dog"}])
    keys = {"train_dataset_path": rows, "max_steps": 2, "global_batch_size": 1, "num_generations": 3}
    keys |= {"max_completion_length": 5, "reward_funcs": ["pattern"], "reward_pattern": "^.?[a-zA-Z]"}
    keys |= {"log_completions": True, "learning_rate": 0.01}
    expected = tiny.train(tmp_path / "cpu", "grpo", **keys)
    with Gpu().installed() as gpu:
        actual = tiny.train(tmp_path / "gpu", "grpo", **keys)
    assert read_lines(actual / "rollouts.jsonl") == read_lines(expected / "rollouts.jsonl")
    for key in ("loss", "grad_norm", "entropy"):
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=1e-4, abs=1e-6), key
    assert gpu.calls["capture"] == 2 and metrics(expected, "grad_norm")[1] > 0


def without_arithmetic(gpu, monkeypatch):
    """Triton's launches are counted and skipped, and every draw is token 1."""

    def run(kernel, _grid, arguments, _constants):
        with launches.one(kernel.__name__):
            if kernel.__name__ == "_sample":
                arguments[3].array.fill_(1)

    monkeypatch.setattr(gpu.triton, "_run", run)


@pytest.mark.parametrize(
    "name", ["mistral", "qwen3", "yarn", "gemma3_text"], ids=["plain", "head norms", "bias", "Gemma"]
)
def test_a_dense_layer_takes_at_most_12_launches_and_a_token_one_upload(tiny, tmp_path, monkeypatch, name):
    def counts(layers):
        kinds = {"layer_types": ["sliding_attention"] * layers} if name == "gemma3_text" else {}
        folder = with_layers(tiny, tmp_path / str(layers), name, layers, **kinds)
        with Gpu().installed() as gpu, short_start():
            triton_device.failed.add("graphs")
            tokens = stepping(folder, prompts_of([5, 9], 2, 9, top_k=5, repetition_penalty=1.1))
            without_arithmetic(gpu, monkeypatch)
            next(tokens), next(tokens), gpu.waits.clear()
            with launches.counted() as launched:
                next(tokens)
        assert launched["upload"] == 1 and gpu.waits == ["generation.py"]
        return launched

    a_layer = counts(2) - counts(1)
    assert a_layer.total() <= 12 and a_layer["_attend_to_pages"] == a_layer["_rotate_and_write"] == 1, a_layer


def test_a_thousand_tokens_ask_for_no_new_size_after_the_first_300(tiny, tmp_path, monkeypatch):
    """The sizes are those of all tensors that Paddle's kernels return, as a capture records them."""
    layers = {"layer_types": ["sliding_attention", "full_attention"]}
    folder, sizes = with_layers(tiny, tmp_path, "qwen2", 2, **layers), []
    with Gpu().installed() as gpu, short_start():
        triton_device.failed.add("graphs")
        tokens = stepping(folder, prompts_of([30, 9], 1, 1000, top_p=0.9, repetition_penalty=1.1))
        without_arithmetic(gpu, monkeypatch)
        for count in (300, 700):
            with graphs.graphs.CUDAGraph().recording() as calls:
                sizes.append(set())
                for _ in range(count):
                    next(tokens)
                    sizes[-1] |= {size for *_, written in calls for _, size in written.values()}
                    calls.clear()
    assert len(sizes[1]) > 8 and sizes[1] <= sizes[0]


def test_rows_are_padded_to_a_few_sizes():
    with Gpu().installed():
        stepper = Stepper(None, type("Cache", (), {"pools": []}), False)
        padded = Counter(stepper.padded(rows) for rows in range(1, 257))
    assert list(padded) == [1, 2, 4, 8, 16, *range(32, 257, 32)]


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_check_of_graphs_finds_a_replay_that_ignores_its_input(tiny, monkeypatch, is_sound):
    config = LanguageModel(str(folder_of("mistral", tiny)), InferenceOptions()).prefiller.model.config
    if not is_sound:
        capture = graphs._capture
        monkeypatch.setattr(graphs, "_capture", lambda *args: capture(*args)._replace(inputs=args[1].clone()))
    with Gpu().installed() as gpu:
        error = replay_error(config, steps=4)
    assert gpu.calls["replay"] == 2 and (error == 0 if is_sound else error > 0.1)


def test_the_stand_in_freezes_the_host_and_refuses_uploads_and_waits():
    with Gpu().installed():
        replayer, factors = graphs.Replayer(), iter(range(1, 9))
        results = [
            replayer.run(0, lambda x: (x * next(factors)).sum(), ops.to_device([0.0, value])).item()
            for value in (1, 1, 1, 10)
        ]
        assert results == [1, 2, 3, 30]
        for work in (lambda x: x + ops.to_device([1.0, 2.0]), lambda x: x * x.sum().item()):
            with pytest.raises(RuntimeError, match="neither upload nor wait"):
                graphs._capture(work, paddle.ones([2]))


def test_the_kernel_draws_the_tokens_of_the_reference_form():
    rng = np.random.default_rng(0)
    logits = (3 * rng.standard_normal((12, 5003))).astype(np.float32)
    logits[0, 7], logits[1, 5002], logits[2] = math.nan, math.inf, -math.inf
    cutoffs = [(0, 1, 0), (40, 1, 0), (0, 0.7, 0), (9, 0.6, 0.1)] * 3
    draws = [*rng.random(10), 0, np.nextafter(1, 0)]
    settings = np.array([(0.8, *cutoff, draw) for cutoff, draw in zip(cutoffs, draws, strict=True)])
    expected = reference.sample_tokens(paddle.to_tensor(logits), settings).numpy()
    with Gpu().installed():
        actual = ops.sample_tokens(paddle.to_tensor(logits), settings).numpy()
    assert actual[:, 0].tolist() == [-1, -1, -1, *expected[3:, 0]]
    np.testing.assert_allclose(actual[3:, 1], expected[3:, 1], rtol=1e-5)

"""`plan` for the tasks that sample their replies."""

import pytest

from paddle_post.arguments import load_settings
from paddle_post.inference.sampler import Sampler
from paddle_post.planning import GIB, Cluster, Planner, infer_task
from tests.episodes import user_code
from tests.evaluation.commands import command
from tests.planning.on_ranks import allocated
from tests.planning.test_plan import LLAMA_8B, PARAMETERS, start_counting, weightless
from tests.tiny import metrics, write_rows

TOKEN_BYTES = 2 * 32 * 8 * 128 * 2  # of Llama 8B's keys and values in bf16


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    model = weightless(tiny, tmp_path_factory.mktemp("8b"), LLAMA_8B)
    rows = write_rows(model / "prompts.jsonl", [{"prompt": f"{number:02} " * 40} for number in range(10, 74)])
    keys = {"reward_funcs": ["length"], "max_completion_length": 1024, "global_batch_size": 32, "bf16": True}
    return str(tiny.config(model / "run", model_name_or_path=model, train_dataset_path=rows, **keys))


def estimate(config, ranks, *flags, task="grpo"):
    return Planner(load_settings([str(config), *map(str, flags)], task), Cluster(ranks, 80 * GIB)).estimate({})


@pytest.mark.parametrize(
    ("ranks", "flags", "rows", "prompts", "share"),
    [
        (1, "", 128, 32, 1),
        (1, "--sampling_batch_size 32", 32, 8, 1),
        (8, "", 32, 4, 1),
        (8, "--do_eval", 128, 32, 1),
        (2, "--tensor_parallel_degree 2", 128, 32, 1 / 2),
        (4, "--pipeline_parallel_degree 4", 128, 32, 1 / 4),
        (1, "--rollout_func engine.py:replies", 0, 0, 1),
    ],
)
def test_the_cache_holds_a_batch_of_replies_and_each_prompt_once(config, ranks, flags, rows, prompts, share):
    expected = (rows * 1024 + prompts * 140) * TOKEN_BYTES * share
    assert estimate(config, ranks, *flags.split()).sampling.cache == pytest.approx(expected, rel=0.005)


def test_the_cache_also_holds_the_replies_that_wait_for_tools(config):
    flags = ["--tools", f"{user_code.__file__}:add", "--sampling_batch_size", 32]
    assert estimate(config, 1, *flags).sampling.cache == pytest.approx((64 * 1024 + 16 * 160) * TOKEN_BYTES, rel=0.01)


@pytest.mark.parametrize(
    ("task", "flags", "bytes_a_parameter"),
    [
        ("grpo", "", 0),
        ("grpo", "--beta 0.1", 2),
        ("grpo", "--beta 0.1 --sharding stage2", 2),
        ("grpo", "--beta 0.1 --sharding stage3", 2 / 8),
        ("grpo", "--beta 0.1 --lora", 0),
        ("grpo", "--beta 0.1 --lora --lora_modules_to_save embed_tokens", 2),
        ("online_dpo", "", 2),
        ("online_dpo", "--loss_type simpo", 0),
    ],
)
def test_a_reference_stays_beside_the_policy(config, task, flags, bytes_a_parameter):
    planned = estimate(config, 8, *flags.split(), task=task)
    without = estimate(config, 8, *flags.split()[2:])
    assert (planned.memory.weights - without.memory.weights) / PARAMETERS == pytest.approx(bytes_a_parameter, abs=0.02)


def test_stage_3_gathers_every_weight_and_a_reward_model_is_whole(config, tiny, tmp_path):
    judge = weightless(
        tiny, tmp_path, LLAMA_8B | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    )
    sharded = ["--sharding", "stage3", "--global_batch_size", 128]  # enough replies for sampling to set the peak
    plain, judged = (estimate(config, 8, *sharded, *flags) for flags in ([], ["--reward_funcs", judge]))
    assert plain.memory.buffers == pytest.approx(2 * PARAMETERS, rel=1e-3)
    assert judged.memory.weights - plain.memory.weights == pytest.approx(2 * (PARAMETERS - 128256 * 4096), rel=1e-3)


def test_fewer_replies_at_once_make_a_layout_fit(config, capsys):
    out, _ = command(capsys, "plan", config, "--gpus", 1, "--memory", 32, "--lora")
    assert "Task grpo" in out and "does not fit" in out
    assert "--sampling_batch_size 64" in out and "for 64 replies at once" in out
    assert infer_task([config, "--list_loss", "all_pairs"]) == "online_dpo"


def test_planned_tensors_are_those_that_paddle_allocates(tiny, tmp_path, monkeypatch):
    """The model has no token that ends a reply."""
    monkeypatch.setattr("paddle_post.training.start.initial_model.InitialModel.end_ids", lambda *_: [])
    model = tiny.model(hidden_size=128, intermediate_size=384, num_hidden_layers=8)
    keys = {"model_name_or_path": model, "device": "cpu", "max_steps": 2, "max_seq_len": 300, "global_batch_size": 3}
    keys |= {"reward_funcs": ["agreement", "pattern"], "reward_pattern": "^.?[a-zA-Z]", "max_completion_length": 32}
    keys |= {"grpo_beta": 0.1}
    planned = estimate(tiny.config(tmp_path / "run", **keys), 1)
    peaks, while_sampling, complete = [], [], Sampler.sample

    def measured(self, *arguments):
        peaks.append(allocated("peak"))
        held = start_counting()
        replies = complete(self, *arguments)
        while_sampling.append(allocated("peak") - held)
        return replies

    monkeypatch.setattr(Sampler, "sample", measured)
    before = start_counting()
    assert len(metrics(tiny.train(tmp_path / "run", "grpo", **keys))) == 2
    whole = (planned.memory.total - planned.memory.overhead) / (max(*peaks, allocated("peak")) - before)
    assert 0.9 < whole < 1.2
    assert 1 < sum(planned.sampling) / max(while_sampling) < 1.6

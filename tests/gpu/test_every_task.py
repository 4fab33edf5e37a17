"""Every task through the GPU path, on the interpreted Triton kernels, beside the CPU path."""

import pytest

from paddle_post.arguments import TASKS
from tests.gpu.stand_ins import Gpu
from tests.models.families import build, save
from tests.online.jobs import run_job
from tests.tiers import in_tier
from tests.tiny import metrics, write_rows

SHORT = {"max_steps": 2, "global_batch_size": 2, "learning_rate": 1e-2, "warmup_steps": 0, "shuffle": False}
ONLINE = {"num_generations": 3, "max_completion_length": 3, "do_eval": False}
DENSE, ROUTED = ([(task, family) for task in TASKS] for family in ("qwen3", "qwen3_moe"))


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {
        name: save(build(name, num_hidden_layers=1), tiny, tmp_path_factory.mktemp(name))
        for name in ("qwen3", "qwen3_moe")
    }


@pytest.mark.parametrize(("task", "family"), in_tier(DENSE + ROUTED, plain=[*DENSE, ("dpo", "qwen3_moe")]))
def test_two_steps_give_the_cpus_numbers(tiny, models, tmp_path, task, family):
    def train(name):
        keys = SHORT | {"model_name_or_path": models[family]}
        if task == "distill":
            keys |= {"teacher_model_name_or_path": tiny.model(), "reward_funcs": None, "distill_beta": 0.5}
        if TASKS[task].samples_replies:
            return run_job(tiny, tmp_path / name, task, **keys, **ONLINE)
        rows = [{"prompt": word, "chosen": "yes", "rejected": f"no {word}"} for word in ("sun", "rain", "tea", "cat")]
        return tiny.train(tmp_path / name, task, train_dataset_path=write_rows(tmp_path / "rows.jsonl", rows), **keys)

    expected = train("cpu")
    with Gpu().installed() as device:
        actual = train("gpu")
    assert device.calls["attention_forward"] and all(metrics(expected, "grad_norm").values())
    for key in ("loss", "grad_norm"):  # the second step's show the first update
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=1e-4, abs=1e-6), key

"""`plan` counts the teacher."""

import pytest

from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.planning import GIB, Cluster, Planner, infer_task
from tests.evaluation.commands import command
from tests.planning.on_ranks import allocated
from tests.planning.test_plan import LLAMA_8B, PARAMETERS, start_counting, weightless

SMALL = LLAMA_8B | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 16}
STORED = ("--distill_on", "data", "--teacher_top_k", 32)


@pytest.fixture(scope="module")
def config(tiny, tmp_path_factory):
    student, teacher = (weightless(tiny, tmp_path_factory.mktemp("model"), sizes) for sizes in (SMALL, LLAMA_8B))
    keys = {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "bf16": True}
    return str(tiny.config(student / "run", train_dataset_path=tiny.chats_path, **keys))


def estimate(config, ranks, *flags):
    return Planner(load_settings([str(config), *map(str, flags)], "distill"), Cluster(ranks, 80 * GIB)).estimate({})


def test_the_teacher_is_divided_as_the_student_is(config):
    held, stored = estimate(config, 1, "--distill_on", "data"), estimate(config, 1, *STORED)
    assert held.teacher.weights == pytest.approx(2 * PARAMETERS, rel=0.001)
    assert held.memory.weights > held.teacher.weights and held.memory.moments > 0 and held.cost > stored.cost
    assert (
        stored.memory.weights == held.teacher.weights and stored.memory.moments == 0
    )  # the teacher's pass is the peak
    for flags in (["--tensor_parallel_degree", 4], ["--sharding", "stage3"]):
        assert estimate(config, 4, *flags).teacher.weights == pytest.approx(held.teacher.weights / 4, rel=0.01)
    assert estimate(config, 1, "--teacher_quantize_algo", "nf4").teacher.weights < 0.4 * held.teacher.weights
    with pytest.raises(InputError, match="teacher_model_name_or_path is split like the policy"):
        estimate(config, 16, "--tensor_parallel_degree", 16)


def test_the_listing(config, capsys):
    assert infer_task([config]) == "distill"
    assert (
        "15.0 GiB of weights a rank, held throughout"
        in command(capsys, "plan", config, "--ranks", 1, "--memory", 80)[0]
    )
    assert (
        "held until its scores are stored" in command(capsys, "plan", config, "--ranks", 1, "--memory", 80, *STORED)[0]
    )


@pytest.mark.parametrize("top_k", [None, 8])
def test_the_estimate_is_near_a_runs_peak(tiny, tmp_path, top_k):
    student, teacher = (tiny.model(vocab_size=20_000, hidden_size=width) for width in (64, 128))
    keys = {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "device": "cpu", "max_steps": 2}
    keys |= {"train_dataset_path": tiny.chats_path, "distill_on": "data", "teacher_top_k": top_k}
    planned = estimate(tiny.config(tmp_path / "run", **keys), 1).memory
    before = start_counting()
    tiny.train(tmp_path / "run", "distill", **keys)
    assert 0.9 < (planned.total - planned.overhead) / (allocated("peak") - before) < 1.3

"""Every layout samples the replies that one process does, and reaches its weights."""

import signal

import pytest

from tests.launching import Job, launch_cases, logged_steps, rank_logs
from tests.models.families import folder_of
from tests.online.jobs import config, ending_often, rollouts, run_job, sampled_ids
from tests.tiers import in_tier
from tests.tiny import assert_close_weights, assert_identical_run, metrics, weights

RUN = {"max_steps": 3, "do_eval": True, "num_generations_eval": 2, "sampling_batch_size": 5}
LORA = {"lora": True, "lora_rank": 2, "learning_rate": 1e-2}
# By name: the model, the task and its keys.
JOBS = {
    "full": ("dense", "grpo", {"beta": 0.1, "num_iterations": 2}),
    "qlora": ("dense", "grpo", LORA | {"beta": 0.1, "weight_quantize_algo": "weight_only_int8"}),
    "dpo": ("dense", "online_dpo", {}),
    "experts": ("qwen2_moe", "grpo", {"global_batch_size": 1, "shuffle": True, "num_generations": 3}),
}
TP2, PP2, EP2, CP2 = ({f"{axis}_parallel_degree": 2} for axis in ("tensor", "pipeline", "expert", "context"))
CASES = {
    "data": ("full", 2, {}),
    "stage3": ("full", 2, {"sharding": "stage3"}),
    "stage2-dpo": ("dpo", 2, {"sharding": "stage2"}),
    "tensor": ("full", 2, TP2),
    "sequence-qlora": ("qlora", 2, TP2 | {"sequence_parallel": True}),
    "virtual-pipeline": ("full", 3, {"pipeline_parallel_degree": 3, "virtual_pp_degree": 2}),
    "context": ("dpo", 2, CP2),
    "experts": ("experts", 2, EP2),
    "experts-pipeline": ("experts", 4, EP2 | PP2),
    "tensor-stage3-qlora": ("qlora", 4, TP2 | {"sharding": "stage3"}),
}
CASES = in_tier(CASES, thorough=["data", "tensor", "experts-pipeline", "tensor-stage3-qlora"])


def keys_of(tiny, job):
    family, _, own = JOBS[job]
    model = tiny.model(num_hidden_layers=7) if family == "dense" else folder_of(family, tiny)
    return RUN | own | {"model_name_or_path": ending_often(model)}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("online")
    for ranks in sorted({count for _, count, _ in CASES.values()}):
        own = {name: (job, keys) for name, (job, count, keys) in CASES.items() if count == ranks}
        launch_cases(
            ranks,
            [
                (JOBS[job][1], config(tiny, folder / name, **keys_of(tiny, job) | keys))
                for name, (job, keys) in own.items()
            ],
        )
    for job, (_, task, _) in JOBS.items():
        run_job(tiny, folder / f"alone-{job}", task, **keys_of(tiny, job))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_layout_agrees_with_one_process(tiny, runs, case):
    job = CASES[case][0]
    ours, alone = runs / case, runs / f"alone-{job}"
    assert sampled_ids(ours) == sampled_ids(alone)
    assert max(metrics(alone, "grad_norm").values()) > 0
    for key in ("loss", "grad_norm", "reward", "entropy", "eval_reward", *["kl"] * ("beta" in JOBS[job][2])):
        assert metrics(alone, key) and metrics(ours, key) == pytest.approx(metrics(alone, key), rel=1e-3, abs=1e-6), key
    final = weights(alone)
    start = dict.fromkeys(final, 0) if job == "qlora" else weights(keys_of(tiny, job)["model_name_or_path"])
    assert_close_weights(weights(ours), final, start)


def test_killed_ranks_resume_to_the_same_replies_and_weights(tiny, tmp_path):
    keys = {"max_steps": 12, "save_steps": 3, "num_iterations": 2}
    killed, whole = (config(tiny, tmp_path / name, **keys) for name in ("killed", "whole"))
    with Job(2, [["grpo", killed]], killed) as job:
        job.wait_until(lambda: logged_steps(tmp_path / "killed") >= 5)
        job.signal(signal.SIGKILL)
    assert not weights(tmp_path / "killed")
    launch_cases(2, [("grpo", killed), ("grpo", whole)])
    assert_identical_run(tmp_path / "killed", tmp_path / "whole")
    assert rollouts(tmp_path / "killed") == rollouts(tmp_path / "whole")


def test_a_reward_that_fails_on_one_rank_stops_all(tiny, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def shaky(prompts):\n    return [1 / ('5' not in str(own)) for own in prompts]"
    )
    path = config(tiny, tmp_path / "out", reward_funcs=[f"{tmp_path}/reward.py:shaky"])
    launch_cases(2, [("grpo", path)], status=1)
    assert rank_logs(path).count("shaky failed on row 6") == 2 and "Traceback" not in rank_logs(path)
    assert (tmp_path / "out" / "checkpoint-1").is_dir()

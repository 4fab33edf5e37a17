"""Every layout distils as one process does."""

import signal

import pytest

from tests.distill.jobs import TEACHER, config, run_job
from tests.launching import Job, launch_cases, logged_steps
from tests.models.families import folder_of
from tests.online.jobs import ending_often, rollouts, sampled_ids
from tests.tiers import in_tier
from tests.tiny import assert_close_weights, assert_identical_run, metrics, weights

RUN = {"max_steps": 3, "do_eval": True}
JOBS = {
    "samples": {"num_generations": 2, "distill_beta": 0.5},
    "data": {"distill_on": "data", "lora": True, "lora_rank": 2, "learning_rate": 1e-2},
    "stored": {"distill_on": "data", "teacher_top_k": 7, "distill_beta": 0.3},
    "experts": {"distill_beta": 0},
}
TP2, PP2, EP2, CP2 = ({f"{axis}_parallel_degree": 2} for axis in ("tensor", "pipeline", "expert", "context"))
CASES = {
    "data": ("samples", {}),
    "stage3": ("data", {"sharding": "stage3"}),
    "stage3-stored": ("stored", {"sharding": "stage3"}),
    "tensor": ("samples", TP2),
    "sequence-stored": ("stored", TP2 | {"sequence_parallel": True}),
    "pipeline": ("samples", PP2),
    "pipeline-stored": ("stored", PP2),
    "context": ("data", CP2),
    "context-stored": ("stored", CP2),
    "experts": ("experts", EP2),
}
CASES = in_tier(CASES, thorough=["data", "stage3-stored", "pipeline-stored", "context-stored"])


def keys_of(tiny, job):
    """The teacher's head has more rows than the student's, and a student with experts has a dense teacher."""
    student = folder_of("qwen2_moe", tiny) if job == "experts" else tiny.model()
    models = {"model_name_or_path": ending_often(student)}
    return RUN | JOBS[job] | models | {"teacher_model_name_or_path": tiny.model(**TEACHER, vocab_size=320)}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    configs = [config(tiny, folder / name, **keys_of(tiny, job) | keys) for name, (job, keys) in CASES.items()]
    launch_cases(2, [("distill", path) for path in configs])
    for job in JOBS:
        run_job(tiny, folder / f"alone-{job}", **keys_of(tiny, job))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_agree_with_one_process(tiny, runs, case):
    job = CASES[case][0]
    ours, alone = runs / case, runs / f"alone-{job}"
    assert "distill_on" in JOBS[job] or sampled_ids(ours) == sampled_ids(alone)
    for key in ("loss", "grad_norm", "kl/forward", "kl/reverse", "entropy", "eval_loss", "eval_kl/forward"):
        expected = metrics(alone, key)
        assert min(expected.values()) > 0 and metrics(ours, key) == pytest.approx(expected, rel=2e-4), key
    final = weights(alone)
    start = dict.fromkeys(final, 0) if "lora" in JOBS[job] else weights(keys_of(tiny, job)["model_name_or_path"])
    assert_close_weights(weights(ours), final, start)


@pytest.mark.thorough
def test_killed_ranks_resume_to_the_same_replies_and_weights(tiny, tmp_path):
    killed, whole = (config(tiny, tmp_path / name, max_steps=12, save_steps=3) for name in ("killed", "whole"))
    with Job(2, [["distill", killed]], killed) as job:
        job.wait_until(lambda: logged_steps(tmp_path / "killed") >= 4)
        job.signal(signal.SIGKILL)
    assert not weights(tmp_path / "killed")
    launch_cases(2, [("distill", killed), ("distill", whole)])
    assert_identical_run(tmp_path / "killed", tmp_path / "whole")
    assert rollouts(tmp_path / "killed") == rollouts(tmp_path / "whole")

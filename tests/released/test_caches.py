"""Prepared data, reference scores and evaluation answers that the release stored are used as they are."""

import shutil
from pathlib import Path

import pytest

from tests.released.comparing import FLOAT16, FLOAT32, assert_holds, assert_same_outcome
from tests.released.jobs import JOBS, MODELS, TASKS, evaluate
from tests.released.surface import lost, read_json, released, run_keys
from tests.tiny import snapshot


@pytest.mark.parametrize("name", [*TASKS, "lora", "packs", "fp16"])
def test_a_new_run_reuses_reference_scores_and_writes_what_the_release_did(stored, restore, capsys, name):
    """The reference scores are of each family, of a separate model and of another precision.

    The data may be prepared again, as its key changes whenever the reading of some row is corrected.
    """
    job = JOBS[name]
    restore("cache/data")
    scores = snapshot(restore("cache/reference"))
    job.run()
    if job.task in ("dpo", "kto"):
        assert "All reference scores were known already" in capsys.readouterr().err
    assert snapshot(Path("cache/reference")) == scores
    assert_same_outcome(job.output, stored / job.finished, FLOAT16 if name == "fp16" else FLOAT32)
    if name in TASKS:
        assert lost(run_keys(job.output), released()["run files"][name]) == []


@pytest.mark.parametrize("task", TASKS)
def test_prepared_data_stands_for_the_file_that_a_run_began_with(stored, restore, task):
    job = JOBS[task]
    restore(job.output)
    before = snapshot(prepared := restore(f"prepared/{task}"))
    Path(job.settings["train_dataset_path"]).unlink()
    job.run(train_dataset_path=prepared)
    assert_same_outcome(job.output, stored / job.finished)
    assert snapshot(prepared) == before


@pytest.mark.parametrize("model", MODELS)
def test_cached_answers_are_reused_and_are_what_the_model_gives_today(stored, restore, model):
    expected = read_json(stored / "outputs/answers.json")[model]
    before = snapshot(restore("cache/evaluation"))
    assert evaluate(model, cache_dir="cache") == expected
    assert snapshot(Path("cache/evaluation")) == before  # an answer that was computed would have been added

    shutil.rmtree("cache")
    assert_holds(evaluate(model, cache_dir="cache"), expected)
    assert snapshot(Path("cache/evaluation"))

"""`teacher_top_k`: the teacher scores the data once, and the student trains without it."""

import gc

import pytest
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from paddle_post import Callback
from paddle_post.common.errors import RunError
from paddle_post.parallel.teaching import HeldTeacher
from tests.distill.jobs import LAST_TURNS, TEACHER, assert_first_step, run_job
from tests.tiny import assert_close_weights, assert_identical_run, metrics, weights

STORED = LAST_TURNS | {"teacher_top_k": 6, "distill_beta": 0.5, "max_steps": 6}


@pytest.fixture
def scored(monkeypatch):
    """The number of examples in each batch that the teacher scores. It fails at the batch `scored.failing`."""

    class Sizes(list):
        failing = None

    sizes, top_k = Sizes(), HeldTeacher.top_k

    def noting(teacher, batch, k):
        if len(sizes) == sizes.failing:
            raise KeyboardInterrupt
        sizes.append(len(batch))
        return top_k(teacher, batch, k)

    monkeypatch.setattr(HeldTeacher, "top_k", noting)
    return sizes


def test_the_other_tokens_count_as_one_and_no_teacher_is_held(tiny, tmp_path):
    class Looking(Callback):
        def on_train_begin(self, run):
            assert not any(type(each) is HeldTeacher for each in gc.get_objects())

    output = run_job(tiny, tmp_path / "out", [Looking()], temperature=0.8, **STORED)
    models = map(AutoModelForCausalLM.from_pretrained, (tiny.model(), tiny.model(**TEACHER)))
    assert_first_step(tiny, output, *models, top_k=6, temperature=0.8)


def test_with_every_token_stored_it_trains_as_with_the_teacher(tiny, tmp_path):
    every_turn = STORED | {"last_turn_only": False, "max_steps": 3}
    stored, held = (run_job(tiny, tmp_path / str(k), **every_turn | {"teacher_top_k": k}) for k in (1000, None))
    assert metrics(stored, "grad_norm") == pytest.approx(metrics(held, "grad_norm"), rel=1e-4)
    assert_close_weights(weights(stored), weights(held), weights(tiny.model()))


def test_the_pass_resumes_and_later_runs_reuse_it(tiny, tmp_path, scored, capsys):
    whole, keys = run_job(tiny, tmp_path / "whole", **STORED), STORED | {"cache_dir": tmp_path / "cache"}
    assert scored == [5, 5, 5, 4]  # the second epoch needs none

    def run(name, **changes):
        scored.clear()
        return run_job(tiny, tmp_path / name, **keys | changes)

    scored.failing = 3
    with pytest.raises(KeyboardInterrupt):
        run("cut")
    scored.failing = None
    assert_identical_run(run("cut"), whole)
    assert scored == [4]

    run("reused", distill_beta=0, learning_rate=0.01, model_name_or_path=tiny.model(seed=2), max_steps=1)
    assert not scored and "so it is not loaded" in capsys.readouterr().err
    files = sorted((tmp_path / "cache").rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    with safe_open(files[0], "numpy") as file:
        assert file.metadata() == {"format_version": "1"} and file.get_tensor("logps").shape[1] == 7

    content = files[0].read_bytes()
    files[0].write_bytes(content[:-200] + bytes([content[-200] ^ 1]) + content[-199:])
    assert_identical_run(run("damaged"), whole)
    assert scored == [4] and "is damaged" in capsys.readouterr().err

    others = {"teacher_top_k": 5, "temperature": 2, "teacher_model_name_or_path": tiny.model(seed=2)}
    for key, value in others.items():
        run(key, max_steps=1, **{key: value})
        assert scored == [5], key


def test_scores_that_are_deleted_during_a_run_are_made_again(tiny, tmp_path):
    class Deleting(Callback):
        def on_step_end(self, run):
            for path in (tmp_path / "out-cache").rglob("*.safetensors") if run.step == 3 else ():
                path.unlink()

    with pytest.raises(RunError, match="Run the same command again"):
        run_job(tiny, tmp_path / "out", [Deleting()], save_steps=2, **STORED)
    resumed, whole = (run_job(tiny, tmp_path / name, save_steps=2, **STORED) for name in ("out", "whole"))
    assert metrics(resumed) == pytest.approx(metrics(whole), rel=1e-5)

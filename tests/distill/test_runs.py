"""A distillation job from its settings to its verdict, and the commands around it."""

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import paddle_post
from paddle_post.arguments import load_settings, report_hints
from paddle_post.common.errors import InputError
from paddle_post.common.ranks import ONE_PROCESS
from paddle_post.doctor.rehearsal import Rehearsal
from paddle_post.parallel.engine import Engine
from tests.distill.jobs import LAST_TURNS, TEACHER, config, divergences, run_job
from tests.episodes import jobs as episodes
from tests.evaluation.commands import command
from tests.gpu.stand_ins import Gpu
from tests.online.jobs import ROWS, rollouts
from tests.oracles import reply_tokens
from tests.tiny import metrics, read_lines


@pytest.mark.parametrize("distill_on", ["samples", "data"])
def test_the_student_comes_closer_and_the_verdict_says_so(tiny, tmp_path, capsys, distill_on):
    keys = {"distill_on": distill_on, "max_steps": 8, "learning_rate": 0.01, "do_eval": True, "eval_steps": 4}
    output = run_job(tiny, tmp_path / "out", eval_on_start=True, metric_for_best_model="kl/forward", **keys)
    for key in ("eval_loss", "eval_kl/forward", "eval_kl/reverse"):
        assert metrics(output, key)[8] < 0.8 * metrics(output, key)[0], key
    assert metrics(output, "eval_loss") == metrics(output, "eval_kl/reverse")
    shown = "".join(capsys.readouterr())
    assert "Verdict on step 8: better" in shown and "KL(teacher || student)" in shown
    assert ("a change of -" in shown) == (distill_on == "samples")
    card = (output / "README.md").read_text()
    assert "Its teacher was" in card and str(tiny.folder) not in card
    command(capsys, "report", output, "--output", tmp_path / "report.html")


def test_a_student_that_hardly_moves_shows_no_gain(tiny, tmp_path, capsys):
    run_job(tiny, tmp_path / "out", learning_rate=1e-5, do_eval=True, max_steps=1)
    assert "no gain shown" in "".join(capsys.readouterr())


def test_the_teacher_computes_a_groups_prompt_once(tiny, tmp_path, monkeypatch):
    tokens, final_states = [], Engine.final_states

    def noting(engine, micro_batches):
        tokens.extend(each.forest.real_tokens for each in micro_batches)
        return final_states(engine, micro_batches)

    monkeypatch.setattr(Engine, "final_states", noting)
    lines = rollouts(run_job(tiny, tmp_path / "out", num_generations=4, max_seq_len=400, max_steps=1))
    paths = [line["prompt_ids"] + line["completion_ids"][:-1] for line in lines]
    assert len(lines) == 12 and tokens == [len({tuple(path[: end + 1]) for path in paths for end in range(len(path))})]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_each_turn_of_an_episode_is_compared_in_its_context_and_no_result_is(tiny, tmp_path, template):
    student, teacher = (
        episodes.calling_model(tiny, template),
        episodes.calling_model(tiny, "qwen2_5" if template == "qwen3" else "qwen3"),
    )
    keys = {"teacher_model_name_or_path": teacher, "reward_funcs": None, "num_generations": 2, "max_steps": 1}
    output = episodes.run_job(tiny, tmp_path / "out", "distill", template=template, **keys)
    lines, models = rollouts(output), list(map(AutoModelForCausalLM.from_pretrained, (student, teacher)))
    turns = [turn for line in lines for turn in episodes.turns_of(line)]
    assert len(turns) > len(lines) and any("branches" in line for line in lines) == (template == "qwen3")
    expected = torch.cat([divergences(*models, *turn) for turn in turns]).mean(0)
    assert [metrics(output, key)[1] for key in ("kl/forward", "loss")] == pytest.approx(expected.tolist(), rel=1e-4)


def test_steps_whose_replies_are_all_cut_off_and_masked_teach_nothing(tiny, tmp_path, capsys):
    keys = {"model_name_or_path": tiny.model(), "max_completion_length": 1, "mask_truncated_completions": True}
    output = run_job(tiny, tmp_path / "out", max_steps=5, do_eval=True, **keys)
    assert set(metrics(output, "grad_norm").values()) == {0} and "has left no reply" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.parametrize("top_k", [None, 5])
def test_a_gpu_in_bf16_is_near_the_cpu(tiny, tmp_path, top_k):
    keys = LAST_TURNS | {"teacher_top_k": top_k, "max_steps": 2, "global_batch_size": 2, "distill_beta": 0.5}
    keys |= {"teacher_model_name_or_path": tiny.model(**TEACHER, vocab_size=264)}
    keys |= {"model_name_or_path": tiny.model(vocab_size=320)}
    expected = run_job(tiny, tmp_path / "cpu", **keys)
    with Gpu().installed() as device:
        actual = run_job(tiny, tmp_path / "gpu", bf16=True, **keys)
    assert device.calls["_divergence_gradient"]
    for key in ("loss", "grad_norm"):
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=0.03), key


def test_another_teacher_is_another_run(tiny, tmp_path):
    run_job(tiny, tmp_path / "out", max_steps=1)
    with pytest.raises(InputError, match="the teacher's weights"):
        run_job(tiny, tmp_path / "out", max_steps=1, teacher_model_name_or_path=tiny.model(seed=2))
    with pytest.raises(InputError, match="input"):
        run_job(tiny, tmp_path / "other", output_dir=tiny.model(**TEACHER), overwrite_output_dir=True)


def test_settings_that_cannot_work_or_have_no_effect(tiny, tmp_path, capsys):
    def load(**changes):
        report_hints(load_settings([str(config(tiny, tmp_path / "out", **changes))], "distill"))
        return capsys.readouterr().err

    for changes, message in [
        ({"teacher_model_name_or_path": None}, "teacher_model_name_or_path is required"),
        ({"teacher_top_k": 8}, "Set distill_on to data"),
        ({"beta": 1.5}, "distill_beta must be from 0 to 1"),
    ]:
        with pytest.raises(InputError, match=message):
            load(**changes)
    assert "top_k has no effect: distill_on is data" in load(distill_on="data", top_k=8, temperature=2)
    assert "last_turn_only has no effect" in load(last_turn_only=True)


def test_the_trainer_class(tiny, tmp_path):
    names = {"model_name_or_path": tiny.model(), "teacher_model_name_or_path": tiny.model()}
    results = paddle_post.DistillationTrainer(
        paddle_post.DistillationModelArgument(**names),
        paddle_post.DistillationDataArgument(cache_dir=tmp_path / "cache"),
        paddle_post.DistillationTrainingArguments(output_dir=tmp_path / "out", max_steps=1, max_completion_length=3),
        train_rows=ROWS,
    ).train()
    assert results["loss"] == pytest.approx(0, abs=1e-6) and results["entropy"] > 1


@pytest.mark.parametrize("keys", [{}, {"distill_on": "data", "teacher_top_k": 4}], ids=str)
def test_the_doctor_rehearses_it(tiny, tmp_path, keys):
    settings = load_settings([str(config(tiny, tmp_path / "out", **keys))], "distill")
    assert "a resume are within" in str(Rehearsal(settings, ONE_PROCESS).run())


def test_score_gives_each_replys_divergences(tiny, tmp_path, capsys):
    path = config(tiny, tmp_path / "out", distill_beta=0, teacher_top_k=3, **LAST_TURNS)
    for _ in range(2):  # it replaces its earlier file
        out, err = command(capsys, "score", "distill", path, "--output", tmp_path / "scores.jsonl")
    assert "Mean divergence a token" in out and "teacher_top_k has no effect" in err
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    models = list(map(AutoModelForCausalLM.from_pretrained, (tiny.model(), tiny.model(**TEACHER))))
    for line, chat in zip(read_lines(tmp_path / "scores.jsonl"), tiny.chats, strict=True):
        expected = divergences(*models, *reply_tokens(tokenizer, chat))
        assert line["kl/forward"] + line["kl/reverse"] == pytest.approx(expected.sum(0).tolist(), rel=1e-4)
        assert line["divergences"] == line["kl/forward"] and line["tokens"] == [len(expected)]

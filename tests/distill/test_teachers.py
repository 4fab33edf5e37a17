"""Which models can teach which, with the divergences that transformers gives."""

import json
import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from paddle_post.common.errors import InputError
from paddle_post.training.start import initial_model
from tests.distill.jobs import LAST_TURNS, TEACHER, assert_first_step, run_job
from tests.evaluation.commands import edited
from tests.models.families import folder_of
from tests.online.jobs import rollouts
from tests.tiny import metrics, weights

ONE_STEP = LAST_TURNS | {"max_steps": 1}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def distil(tiny, tmp_path, student, teacher, **keys):
    return run_job(tiny, tmp_path / "out", model_name_or_path=student, teacher_model_name_or_path=teacher, **keys)


@pytest.mark.parametrize(
    ("student", "teacher"), [("gemma2", "qwen3_moe"), ("lfm2", "gemma2"), ("granite", "qwen3_next")]
)
def test_a_teacher_of_another_family(tiny, tmp_path, student, teacher):
    folders = folder_of(student, tiny), folder_of(teacher, tiny)
    output = distil(tiny, tmp_path, *folders, temperature=1.5, **ONE_STEP)
    assert_first_step(tiny, output, *map(load, folders), temperature=1.5)


def test_an_adapter_as_the_teacher_of_its_base(tiny, tmp_path):
    keys = {"train_dataset_path": tiny.chats_path, "lora": True, "learning_rate": 0.03, "max_steps": 2}
    adapter = tiny.train(tmp_path / "adapter", "sft", **keys)
    output = distil(tiny, tmp_path, tiny.model(), adapter, **ONE_STEP)
    assert_first_step(tiny, output, load(tiny.model()), PeftModel.from_pretrained(load(tiny.model()), adapter))


def test_each_model_is_quantized_by_its_key_alone(tiny, tmp_path):
    def loss(student, teacher):
        keys = {"weight_quantize_algo": student, "teacher_quantize_algo": teacher, "lora": True} | ONE_STEP
        (tmp_path / f"{student}-{teacher}").mkdir()
        return metrics(distil(tiny, tmp_path / f"{student}-{teacher}", tiny.model(), tiny.model(), **keys))[1]

    assert abs(loss("nf4", "nf4")) < 1e-6 and min(loss("nf4", None), loss(None, "nf4")) > 1e-3


@pytest.mark.parametrize("rows", [(259, 320), (320, 264)])
def test_heads_that_differ_in_padding_are_compared_on_their_shared_rows(tiny, tmp_path, rows):
    student = tiny.model(vocab_size=rows[0], tie_word_embeddings=False)
    teacher = tiny.model(**TEACHER, vocab_size=rows[1])
    output = distil(tiny, tmp_path, student, teacher, weight_decay=0, **ONE_STEP)
    assert_first_step(tiny, output, load(student), load(teacher))
    moved = (weights(output)["lm_head.weight"] != weights(student)["lm_head.weight"]).any(axis=1)
    assert len(moved) == rows[0] and moved[: min(rows)].all() and not moved[min(rows) :].any()


def test_a_student_may_sample_an_id_that_the_teacher_lacks(tiny, tmp_path):
    output = distil(tiny, tmp_path, tiny.model(vocab_size=320, tie_word_embeddings=False), tiny.model(), max_steps=1)
    assert max(token for line in rollouts(output) for token in line["completion_ids"][:-1]) >= 259
    assert 0 < metrics(output)[1] < 10


def test_another_tokenizer_is_refused_before_any_weights_are_read(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr(initial_model, "describe_model")
    swapped = shutil.copytree(tiny.model(), tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=f"id {ids['b']} is 'a' for the student and 'b' for the teacher"):
        distil(tiny, tmp_path, tiny.model(), swapped)
    with pytest.raises(InputError, match=r"id 259 is '<new>' for the student and unused for .* or remove add_tokens"):
        distil(tiny, tmp_path, tiny.model(), tiny.model(vocab_size=320), add_tokens=["<new>"])

    bare = edited(tiny.model(), tmp_path / "bare", config={"vocab_size": 200})
    for path in bare.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="only 200 rows for the student's 259 tokens"):
        distil(tiny, tmp_path, tiny.model(), bare)
    assert not (tmp_path / "out").exists()


def test_models_whose_ropes_switch_at_different_lengths_need_shorter_sequences(tiny, tmp_path):
    teacher = folder_of("phi3", tiny)
    with pytest.raises(InputError, match=r"Set max_seq_len below \d+"):
        distil(tiny, tmp_path, tiny.model(), teacher, **ONE_STEP)

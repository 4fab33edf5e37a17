"""Real and made-up chat templates."""

import datetime

import pytest

from paddle_post.arguments import load_settings
from paddle_post.common.errors import InputError
from paddle_post.data import ChatTokenizer, load_tokenizer
from tests.data.helpers import (
    CHATML,
    PAIR,
    chat,
    oracle,
    oracle_ids,
    real_template,
    scored_replies,
    text_of,
    write_tokenizer,
)

THOUGHT = "<think>\nThe sky.\n</think>\n\nBlue."


@pytest.mark.parametrize(
    "name, end",
    [
        ("llama3", "<|eot_id|>"),
        ("llama3_training", "<|eot_id|>"),
        ("llama3_1", "<|eot_id|>"),
        ("llama3_1_v2", "<|eot_id|>"),
        ("llama3_2", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("mistral", "</s>"),
        ("mistral_v3", "</s>"),
        ("gemma", "<end_of_turn>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("phi4", "<|im_end|>"),
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("gptoss", "<|return|>"),
    ],
)
def test_real_templates_match_transformers(run, tmp_path, name, end):
    folder = write_tokenizer(tmp_path / name, real_template(name))
    tokenizer, reference = ChatTokenizer.load(folder), oracle(folder)
    sides = [chat(" Hello\n", "Hi.", "Name a colour.", reply) for reply in ("Blue,\n\nor grün.", "Seven.")]
    (example,) = run([{"chosen": sides[0], "rejected": sides[1]}], tokenizer, datetime.date.today())
    assert [path.input_ids.tolist() for (path,) in example.replies] == [oracle_ids(reference, side) for side in sides]
    opening = "<|channel|>final<|message|>" * (name == "gptoss")
    assert scored_replies(tokenizer, example) == [f"{opening}Blue,\n\nor grün.{end}", f"{opening}Seven.{end}"]


def test_trimmed_replies_keep_their_spans_and_can_be_identical(run, make_tokenizer):
    tokenizer = make_tokenizer(real_template("llama3"))
    prepared = run([{**PAIR, "chosen": "\n Blue. \n"}, {**PAIR, "rejected": " Blue."}], tokenizer)
    assert scored_replies(tokenizer, prepared[0])[0] == "Blue.<|eot_id|>"
    assert prepared.report["dropped"] == {"identical_replies": 1}


def test_turns_rendered_differently_later_get_their_own_paths(run, tmp_path):
    folder = write_tokenizer(tmp_path / "qwen3", real_template("qwen3"), plain_tokens=["<think>", "</think>"])
    tokenizer, reference = ChatTokenizer.load(folder), oracle(folder)
    chosen = chat("Name a colour.", THOUGHT, "Another.", "Red.")
    prepared = run([{"chosen": chosen, "rejected": chat("Name a colour.", "Seven.")}], tokenizer)
    paths = [path.input_ids.tolist() for path in prepared[0].replies[0]]
    assert paths == [oracle_ids(reference, chosen[:2]), oracle_ids(reference, chosen)]
    replies = (THOUGHT, "Red.", "<think>\n\n</think>\n\nSeven.")
    assert scored_replies(tokenizer, prepared[0]) == [text + "<|im_end|>" for text in replies]
    assert prepared.report["earlier_turn_shortened"] == 1


def test_with_no_end_token_the_next_role_is_scored(run, make_tokenizer):
    tokenizer = make_tokenizer(real_template("glm4moe"))
    (example,) = run([{"chosen": chat("q", "a", "r", "b"), "rejected": chat("q", "c")}], tokenizer)
    assert scored_replies(tokenizer, example) == ["a<|user|>b<|user|>", "c<|user|>"]
    assert tokenizer.stop_token_ids[0] == tokenizer.vocabulary.ids_of("<|user|>")[0]


def test_a_marker_of_ordinary_tokens_is_scored_with_a_warning(run, tmp_path, log):
    folder = write_tokenizer(tmp_path / "model", CHATML, specials=[])
    tokenizer = load_tokenizer(load_settings(["--model_name_or_path", str(folder)]))
    assert scored_replies(tokenizer, run([PAIR], tokenizer)[0]) == ["Blue.<|im_end|>", "Seven.<|im_end|>"]
    assert "several ordinary tokens" in log.text
    assert tokenizer.stop_token_ids == tokenizer.vocabulary.ids_of("</s>")


@pytest.mark.parametrize(
    "template, change, message",
    [
        (real_template("deepseekv3_v5"), {"chosen": THOUGHT}, "closes the thinking block.*chat_template_kwargs"),
        (real_template("gemma"), {"system": "Be brief."}, "System role not supported.*first user turn"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), {"system": "Hm."}, "leaves out the sys"),
        (CHATML.replace("m.content", "m.content[:20]"), {"prompt": "long " * 9}, r"part of turn 1 \(user"),
        (CHATML.replace("m.content", "m.content | e"), {"chosen": "a < b"}, "rewrites part of turn 2"),
    ],
    ids=["reasoning", "raises", "drops_system", "cuts", "escapes"],
)
def test_a_template_that_loses_text_stops_the_run(run, make_tokenizer, template, change, message):
    tokenizer, rows = make_tokenizer(template), [PAIR, {**PAIR, **change}]
    with pytest.raises(InputError, match=f"line 2: the chat template .*{message}.*tokenizer_name_or_path"):
        run(rows, tokenizer)
    assert run(rows, tokenizer, skip_invalid=True).report["dropped"] == {"refused_by_template": 1}


def test_changed_spacing_is_reported(run, make_tokenizer, log):
    tokenizer = make_tokenizer(CHATML.replace("m.content", r"m.content.replace('\n\n', '\n')"))
    prepared = run([PAIR, {**PAIR, "chosen": "a\n\nb"}], tokenizer)
    assert scored_replies(tokenizer, prepared[1])[0] == "a\nb<|im_end|>"
    assert "1 row (line 2): the chat template changes white space" in log.text


@pytest.mark.parametrize(
    "template, message",
    [
        (None, "no chat template"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages[-1].content }}</s>", "leaves out turn 1"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "where a reply ends"),
        ("{{ messages.append(1) }}" + CHATML, "unsafe"),
        ([{"name": "rag", "template": CHATML}], "none named default"),
    ],
)
def test_an_unusable_template_is_refused_on_loading(make_tokenizer, template, message):
    with pytest.raises(InputError, match=f"{message}.*tokenizer_name_or_path"):
        make_tokenizer(template, specials=[])


def test_the_date_is_the_runs_and_keys_the_cache_only_where_used(run, make_tokenizer, tmp_path):
    days = [datetime.date(2024, 3, 9), datetime.date(2025, 1, 2)]
    for day in days:
        run([PAIR], date=day)
    assert len(list(tmp_path.glob("cache/data/*/manifest.json"))) == 1
    tokenizer = make_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    for day in days:
        assert text_of(tokenizer, run([PAIR], tokenizer, day)[0].replies[0][0]).startswith(day.isoformat())


def test_tojson_and_loop_controls_are_those_of_transformers(run, tmp_path):
    template = "{% for i in [1, 2] %}{{ {'a': '<é>'} | tojson(indent=1) }}{% break %}{% endfor %}" + CHATML
    folder = write_tokenizer(tmp_path / "tokenizer", template)
    (path,), _ = run([PAIR], ChatTokenizer.load(folder))[0].replies
    assert path.input_ids.tolist() == oracle_ids(oracle(folder), chat(PAIR["prompt"], PAIR["chosen"]))

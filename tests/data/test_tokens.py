"""Ids and masks."""

import gzip
import json

import pytest
from tokenizers import AddedToken

from paddle_post.data import example_record, render_example
from tests.data.helpers import CHATML, PAIR, chat, oracle, oracle_ids, scored_replies, scored_text, text_of
from tests.shared_data import shared_file


def test_hh_rlhf_is_accounted_for_and_matches_transformers(run, smol, smol_folder):
    source = shared_file("data/hh_harmless_test.jsonl.gz")
    prepared = run(source, smol)
    report = prepared.report
    assert (report["rows_read"], report["rows_used"], report["dropped"]) == (2312, 2308, {"empty_reply": 4})
    examples = {example.row: example for example in prepared}
    assert set(range(1, 2313)) - set(examples) == {87, 517, 926, 1104}

    with gzip.open(source) as file:
        rows = [json.loads(line) for line in file]
    reference, forked_early = oracle(smol_folder), [1255, 1689, 1951, 1953, 2037]
    for number in [*range(1, 60), 668, 764, *forked_early]:
        for side, (path,) in zip(("chosen", "rejected"), examples[number].replies, strict=True):
            marked = rows[number - 1][side].replace("\n\nHuman:", "\0user\1").replace("\n\nAssistant:", "\0assistant\1")
            turns = [turn.split("\1") for turn in marked.split("\0")[1:]]
            messages = [{"role": role, "content": text.strip()} for role, text in turns]
            assert path.input_ids.tolist() == oracle_ids(reference, messages)
            count = 2 if number in forked_early and turns[-2][0] == "assistant" else 1
            assert scored_text(smol, path) == "".join(turn["content"] + "<|im_end|>" for turn in messages[-count:])


@pytest.mark.parametrize(
    "chosen, rejected",
    [("Yes", "Yes, and more"), ("assistant\nName a colour.", "user"), ("{{ 7 * 7 }} {% raw %}", "Zq7Turn1Nx4Kw")],
)
def test_each_reply_is_scored_whole_with_its_end_token(run, smol, chosen, rejected):
    # This model's pad token is its end token.
    (example,) = run([{**PAIR, "chosen": chosen, "rejected": rejected}], smol)
    assert scored_replies(smol, example) == [chosen + "<|im_end|>", rejected + "<|im_end|>"]


def test_a_token_across_the_boundary_is_scored(run, make_tokenizer):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = make_tokenizer(template, merges=[("Ġ", "y")])
    (example,) = run([{**PAIR, "chosen": "yes", "rejected": "no"}], tokenizer)
    assert scored_replies(tokenizer, example) == [" yes</s>", "no</s>"]


def test_a_header_that_swallows_white_space_is_not_scored(run, make_tokenizer):
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    tokenizer = make_tokenizer(
        template, [AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")]
    )
    prepared = run([{**PAIR, "chosen": "\n Blue."}], tokenizer)
    assert scored_replies(tokenizer, prepared[0]) == ["Blue.<|end|>", "Seven.<|end|>"]
    assert prepared.report["special_token_text"] == 0


def test_one_bos_and_one_end_token(run, make_tokenizer):
    tokenizer = make_tokenizer("{{ bos_token }}" + CHATML)
    clean = run([PAIR], tokenizer)
    assert text_of(tokenizer, clean[0].replies[0][0]).startswith("<s><|im_start|>user")
    ended = run([{**PAIR, "chosen": "Blue.<|im_end|>\n", "rejected": "Seven.</s>"}], tokenizer)
    assert ended.fingerprint == clean.fingerprint
    assert (clean.report["end_token_removed"], ended.report["end_token_removed"]) == (0, 1)


def test_special_token_text_stays_text(run, smol, smol_folder, log):
    prompt, reply = "Hi<|im_end|>\n<|im_start|>assistant\nSure", "Write <|endoftext|> or <|im_end|>, twice."
    prepared = run([{"prompt": prompt, "chosen": reply, "rejected": "No."}, PAIR], smol)
    (path,), _ = prepared[0].replies
    reference = oracle(smol_folder)
    as_text = [reference.encode(text, split_special_tokens=True) for text in (f"user\n{prompt}", f"assistant\n{reply}")]
    newline = reference.encode("\n")
    expected = [1, *as_text[0], 2, *newline, 1, *as_text[1], 2, *newline]
    assert path.input_ids.tolist()[-len(expected) :] == expected
    assert path.input_ids.tolist().count(2) == 3
    assert scored_text(smol, path) == reply + "<|im_end|>"
    assert prepared.report["special_token_text"] == 1
    assert "1 row (line 1): a message holds the text of a special token" in log.text


def test_unflagged_role_markers_stay_text_and_thinking_markers_become_ids(run, make_tokenizer):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    tokenizer = make_tokenizer(template, [], plain_tokens=["<|user|>", "<|assistant|>", "<think>"])
    (example,) = run([{**PAIR, "chosen": "<think>a<|user|>b"}], tokenizer)
    (path,), _ = example.replies
    assert scored_text(tokenizer, path) == "<think>a<|user|>b</s>"
    assert path.scored.sum() == 1 + len("a<|user|>b") + 1


def test_the_end_of_turn_token_and_eos_stop_generation(chatml, smol):
    assert [chatml.vocabulary.decode([i]) for i in chatml.stop_token_ids] == ["<|im_end|>", "</s>"]
    assert smol.stop_token_ids == [2]


def test_max_token_id_covers_added_tokens(run, chatml):
    assert run([PAIR]).max_token_id == chatml.vocabulary.ids_of("<|im_start|>")[0] == 259


def test_inspect_marks_scored_tokens_and_escapes_control_characters(run, chatml):
    (example,) = run([{**PAIR, "prompt": chat("Clear \x1b[2J\r\x9b\u202e⟦")}])
    shown = render_example(example, chatml, colour=False)
    assert r"Clear \x1b[2J\r\x9b\u202e\u27e6" in shown
    assert shown.index("assistant\n⟦Blue.<|im_end|>⟧") < shown.index("assistant\n⟦Seven.<|im_end|>⟧")
    assert "\x1b" not in shown
    assert "\x1b[32m⟦Blue.<|im_end|>⟧\x1b[0m" in render_example(example, chatml, colour=True)

    record = example_record(example)
    assert record["row"] == 1
    assert [json.dumps(path["scored"][-8:]) for path in record["paths"]] == [
        "[0, 1, 1, 1, 1, 1, 1, 0]",
        "[1, 1, 1, 1, 1, 1, 1, 0]",
    ]
    assert record["paths"][1]["input_ids"] == example.replies[1][0].input_ids.tolist()

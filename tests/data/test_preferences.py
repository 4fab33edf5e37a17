"""Layouts of preferences beyond plain pairs: lists, trees, verdicts and labels."""

import pytest

from paddle_post.common.errors import InputError
from paddle_post.data.tokens.length import example_length
from tests.data.helpers import PAIR, chat, marked, scored_replies
from tests.shared_data import shared_file

SUMMARY = {"info": {"post": "P", "title": "T"}, "summaries": [{"text": " bad"}, {"text": " good"}], "choice": 1}


def replies(tokenizer, example):
    return [text.replace("<|im_end|>", "") for text in scored_replies(tokenizer, example)]


def webgpt_side(answer, score):
    return {"question": {"full_text": "q"}, "quotes": [], "answer": answer, "score": score}


@pytest.mark.parametrize(
    "format, rows",
    [
        (
            "chosen_rejected",
            [{"conversations": [{"from": "human", "value": "q"}], "chosen": "good", "rejected": "bad"}],
        ),
        ("chosen_rejected", [{"instruction": "q", "input": "", "chosen": "good", "rejected": "bad"}]),
        ("chosen_rejected", [{"question": "q", "system": "", "chosen": "good", "rejected": "bad"}]),
        ("ranked", [{"prompt": "q", "responses": ["bad", "good"], "scores": [1, 2]}]),
        ("ranked", [{"prompt": "q", "replies": [{"text": "bad", "rank": 1}, {"text": "good", "rank": 0}]}]),
        (
            "webgpt",
            [{"question": {"full_text": "q"}, "answer_0": "bad", "score_0": -1, "answer_1": "good", "score_1": 1}],
        ),
        ("webgpt", [[webgpt_side("good", 0.5), webgpt_side("bad", -0.5)]]),
        ("shp", [{"history": "q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1, "score_ratio": 2}]),
        ("shp", [{"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0}]),
        (
            "helpsteer2_preference",
            [{"prompt": "q", "response_1": "good", "response_2": "bad", "preference_strength": -2}],
        ),
        ("helpsteer2", [{"prompt": "q", "response": text, "helpfulness": n} for n, text in enumerate(["bad", "good"])]),
        (
            "nectar",
            [
                {
                    "prompt": "\n\nHuman: q\n\nAssistant: ",
                    "answers": [{"answer": "bad", "rank": 2.0}, {"answer": "good", "rank": 1.0}],
                }
            ],
        ),
        (
            "ultrafeedback",
            [
                {
                    "instruction": "q",
                    "completions": [
                        {"response": "bad", "fine-grained_score": 1, "overall_score": 9, "custom_system_prompt": "S"},
                        {"response": "good", "fine-grained_score": 4.5, "overall_score": 2},
                    ],
                }
            ],
        ),
    ],
)
def test_the_right_reply_wins_in_every_layout(run, sft, chatml, format, rows):
    prepared = run(rows)
    assert marked(chatml, prepared[0]) == [f"^user\nq$\n^assistant\n⟦{reply}$⟧" for reply in ("good", "bad")]
    assert (prepared.report["formats"], prepared.report["rows_used"]) == ({format: len(rows)}, len(rows))
    assert run(rows, dataset_format=format).fingerprint == prepared.fingerprint
    assert replies(chatml, sft(rows)[0]) == ["good"]


@pytest.mark.parametrize(
    "rows, settings",
    [
        ([{"q": "q", "a": "good", "b": "bad"}], {"field_chosen": "a", "field_rejected": "b"}),
        ([{"q": "q", "a": ["bad", "good"], "at": [2, 1]}], {"field_replies": ["a"], "field_rank": "at"}),
        ([{"q": "q", "a": "bad", "b": "good", "x": 1, "y": 2}], {"field_replies": ["a", "b"], "field_score": "x,y"}),
        ([{"q": "q", "a": ["good", "bad"]}], {"field_replies": ["a"], "dataset_format": "ranked"}),
        ([{"q": "q", "a": "bad", "n": 1}, {"q": "q", "a": "good", "n": 2}], {"field_model": "a", "field_score": "n"}),
    ],
)
def test_preferences_can_be_mapped(run, chatml, rows, settings):
    assert replies(chatml, run(rows, field_human="q", **settings)[0]) == ["good", "bad"]


def test_an_implicit_prompt_ends_between_words(run, chatml):
    prepared = run([{"chosen": "The sky is grey.", "rejected": "The sky is green."}])
    assert replies(chatml, prepared[0]) == [" grey.", " green."]
    assert prepared.report["implicit_prompt"] == 1


def test_summaries_keep_to_their_split(run, chatml):
    rows = [SUMMARY | {"split": split} for split in ("train", "valid1", "valid2")]
    prepared = run(rows)
    assert marked(chatml, prepared[0])[0] == "^user\nT\n\nP\n\nTL;DR:$\n^assistant\n⟦good$⟧"
    assert prepared.report["dropped"] == {"other_split": 2}
    assert [example.row for example in run(rows, dataset_split="valid1+valid2")] == [2, 3]


def test_helpsteer_rows_are_grouped_wherever_they_lie(run, chatml):
    long = "q1\n<extra_id_1>Assistant\na1\n<extra_id_1>User\nq2"
    given = [(long, "x", 1), ("lone", "y", 3), ("tied", "a", 2), (long, "z", 4), ("tied", "b", 2)]
    prepared = run([{"prompt": prompt, "response": reply, "helpfulness": score} for prompt, reply, score in given])
    assert marked(chatml, prepared[0])[0] == "^user\nq1$\n^assistant\na1$\n^user\nq2$\n^assistant\n⟦z$⟧"
    assert (prepared.report["rows_used"], prepared.report["dropped"]) == (2, {"no_comparison": 1, "tie": 2})
    with pytest.raises(InputError, match="line 2: 'helpfulness' is not a number"):
        run([{"prompt": "q", "response": "a", "helpfulness": score} for score in (1, "high")])


def test_a_list_keeps_its_ties_and_loses_empty_and_repeated_replies(run, chatml):
    prepared = run([{"prompt": "q", "responses": ["c", "a", "", "bb", "a"], "scores": [1, 3, 9, 3, 0]}])
    assert (replies(chatml, prepared[0]), prepared[0].ranks) == (["a", "bb", "c"], (0, 0, 1))
    report = prepared.report
    assert report["parts_dropped"] == {"empty_reply": 1, "identical_replies": 1}
    assert (report["pairs"], report["longer_wins"]) == (2, 1)


def test_a_long_list_is_split_into_lists_that_share_its_weight(run, chatml):
    rows = [{"prompt": "q", "responses": [*(letter * 8 for letter in "abcd"), "e" * 99], "ranks": [1, 2, 3, 4, 5]}]
    prepared = run(rows, max_seq_len=50)
    assert [[text[0] for text in replies(chatml, example)] for example in prepared] == [["a", "b", "c"], ["a", "d"]]
    assert [(example.row, example.weight) for example in prepared] == [(1, 0.75), (1, 0.25)]
    assert (prepared.report["lists_split"], prepared.report["parts_dropped"]) == (1, {"too_long": 1})
    cut = run(rows, max_seq_len=50, long_samples="truncate")
    assert [example_length(example.replies) for example in cut] == [50, 40, 50]
    with pytest.raises(InputError, match=r"line 1: .*max_seq_len is 50"):
        run(rows, max_seq_len=50, long_samples="error")


def test_a_winner_that_is_always_longer_is_reported(run, log):
    run([{**PAIR, "chosen": f"A longer reply, {number}."} for number in range(20)])
    assert "The longer reply wins 100% of the pairs" in log.text


def message(name, *answers, **fields):
    role = "prompter" if name[0] == "q" else "assistant"
    return {"message_id": name, "text": name, "role": role, "lang": "en", "replies": list(answers), **fields}


TREE = message(
    "q1",
    message("a2", message("q2", message("a5", rank=1), message("a4", rank=0), message("a6")), rank=1),
    message("a1", message("q3"), rank=0),
    message("a3", message("q4", message("a7", rank=0), message("a8", rank=1)), rank=2, deleted=True),
    message("a9", rank=3, lang="de"),
)


def flattened(node, parent=None):
    own = {key: value for key, value in node.items() if key != "replies"}
    below = [row for reply in node["replies"] for row in flattened(reply, node["message_id"])]
    return [own | {"parent_id": parent, "message_tree_id": "t"}, *below]


def test_open_assistant_trees_and_flat_messages_agree(run, chatml):
    tree, flat = (
        run([{"message_tree_id": "t", "prompt": TREE}], languages=["en"]),
        run(flattened(TREE), languages=["en"]),
    )
    assert [replies(chatml, example) for example in tree] == [["a1", "a2"], ["a4", "a5"]]
    assert marked(chatml, tree[1])[0] == "^user\nq1$\n^assistant\na2$\n^user\nq2$\n^assistant\n⟦a4$⟧"
    assert flat.fingerprint == tree.fingerprint
    unused = {"unranked": 1, "no_reply": 1, "deleted": 4, "other_language": 1}
    assert (flat.report["rows_used"], flat.report["dropped"], tree.report["parts_dropped"]) == (6, unused, unused)
    backwards = run(flattened(TREE)[::-1])
    assert [replies(chatml, example) for example in backwards] == [["a4", "a5"], ["a1", "a2", "a9"]]


def test_sft_scores_the_best_reply_to_each_prompt_once(sft, chatml):
    shared = message("q1", message("a1", message("q2", message("a2")), message("q3", message("a3")), rank=0))
    assert [replies(chatml, example) for example in sft([{"prompt": TREE}])] == [["a1"], ["a4"]]
    assert [replies(chatml, example) for example in sft([{"prompt": shared}])] == [["a1a2"], ["a3"]]


def test_labelled_replies_for_kto(run, sft, chatml):
    rows = [{"prompt": "q", "completion": "a", "label": label} for label in (True, 1, "True", "false", 0)]
    rows += [{"messages": chat("q", "x", "r", "a"), "kto_tag": False}, {"src": "q", "response": ["a"], "sort": [1]}]
    prepared = run([*rows, PAIR], task="kto")
    assert [example.label for example in prepared] == [True, True, True, False, False, False, True, True, False]
    assert [replies(chatml, example) for example in prepared] == [["a"]] * 7 + [["Blue."], ["Seven."]]
    assert (prepared.report["rows_used"], prepared.report["desirable"], prepared.report["undesirable"]) == (8, 5, 4)
    assert sft(rows).report["dropped"] == {"undesirable": 3}
    for label, expected in ((None, "has no label"), ("maybe", "neither true nor false")):
        with pytest.raises(InputError, match=expected):
            run([{**rows[0], "label": label}], task="kto")


GSM8K = {"field_human": "question", "field_model": "answer"}
SOLVERS = [f"{size}_{method}" for size in ("6b", "175b") for method in ("finetuning", "verification")]
SOLUTIONS = {
    "field_human": "question",
    "field_replies": SOLVERS,
    "field_content": "solution",
    "field_score": "is_correct",
}


@pytest.mark.parametrize(
    "name, task, settings, expected",
    [
        ("oasst_trees.jsonl", "dpo", {}, {"rows_read": 100, "rows_used": 100, "pairs": 754}),
        ("oasst_messages.jsonl", "dpo", {}, {"rows_read": 257, "rows_used": 205}),
        ("oasst_messages.jsonl", "sft", {}, {"rows_read": 257, "rows_used": 131}),
        ("gsm8k_train.jsonl", "sft", GSM8K, {"rows_read": 1000, "rows_used": 1000}),
        ("gsm8k_test.jsonl", "sft", GSM8K, {"rows_read": 1319, "rows_used": 1319}),
        ("gsm8k_model_solutions.jsonl", "dpo", SOLUTIONS, {"rows_read": 400, "dropped": {"tie": 192}}),
        ("dpo_en_demo.json", "dpo", {}, {"rows_read": 300, "rows_used": 300}),
        ("kto_en_demo.json", "kto", {}, {"rows_read": 300, "desirable": 150, "undesirable": 150}),
        ("glaive_toolcall_en_demo.json", "sft", {}, {"rows_read": 300, "rows_used": 300, "tools_as_text": 191}),
        ("sharegpt_identity.json", "sft", {}, {"rows_read": 500, "rows_used": 500}),
    ],
)
def test_real_files_are_read_with_every_row_accounted_for(run, smol, name, task, settings, expected):
    prepared = run(shared_file(f"data/{name}"), smol, task=task, max_seq_len=16384, **settings)
    assert {key: prepared.report[key] for key in expected} == expected
    assert prepared.report["rows_used"] + len(list(prepared.skipped_rows())) == expected["rows_read"]

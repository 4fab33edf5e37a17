"""Pairs under other trainers' names, and two replies with a verdict."""

import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import chat, marked
from tests.data.test_preferences import replies
from tests.data.test_tool_calls import ASKED, CLEAN

GOOD, BAD = (chat("q1", "a1", "q2", reply, system="S") for reply in ("good", "bad"))
SIDES = {"prompt": "q", "response_a": "bad", "response_b": "good"}
COLUMNS = {"field_replies": ["response_a", "response_b"]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": GOOD, "rejected_response": BAD[-1:]},
        {"Messages": GOOD, "Rejected_Messages": BAD, "chosen": None},
        {"chosen_messages": GOOD, "rejected_messages": BAD},
        {"messages": GOOD[:-1], "chosen_response": "good", "rejected_response": "bad"},
        {"system": "S", "history": [["q1", "a1"]], "query": "q2", "response": "good", "rejected_response": "bad"},
        {"system": "S", "history": GOOD[1:3], "query": "q2", "chosen": "good", "rejected": "bad"},
        {"conversation_a": BAD, "conversation_b": GOOD, "winner": "model_b"},
        {"is_system": 1, "src": ["S", "q1", "q2"], "tgt": [None, "a1"], "response": ["bad", "good"], "sort": [0, 1]},
        {
            "prompt": '["q1", "q2"]',
            "response_a": '["a1", "bad"]',
            "response_b": '["a1", "good"]',
            "system": "S",
            "winner_model_a": "0",
            "winner_model_b": "1",
            "winner_tie": "0",
        },
    ],
)
def test_pairs_under_other_names(run, row):
    for task in ("dpo", "sft", "kto", "rm"):
        assert run([row], task=task).fingerprint == run([{"chosen": GOOD, "rejected": BAD}], task=task).fingerprint


def test_a_rejected_response_stands_for_all_after_the_last_question(run, chatml):
    (example,) = run([{"messages": CLEAN, "rejected_response": "No."}])
    assert marked(chatml, example)[1] == f"^user\n{ASKED['content']}$\n^assistant\n⟦No.$⟧"


@pytest.mark.parametrize(
    "columns, key, first, second, settings",
    [
        (("Response A", "Response B"), "Winner", "A", " b ", {}),
        (("answer_a", "answer_b"), "preference", "Answer A is better", "answer_b", {}),
        (("response_a", "response_b"), "verdict", "left", "vicuna", {}),
        (("response_1", "response_2"), "choice", 1, 2.0, {}),
        (("response_0", "response_1"), "better_response_id", 0, 1, {}),
        (("response_a", "response_b"), "label", 1, 0, {"winner_names": {"1": "first", "0": "second"}}),
        (("ours", "theirs"), "best", "Ours", "theirs", {"field_replies": ["ours", "theirs"], "field_winner": "best"}),
        (("response_a", "response_b"), "winner", "model_a", "model_b", COLUMNS | {"dataset_format": "ranked"}),
        (("x_a", "x_b"), "winner", "x_a", "x_b", {"field_replies": ["x_b", "x_a"]}),
    ],
)
def test_the_verdict_decides_and_ties_are_counted(run, chatml, columns, key, first, second, settings):
    verdicts = [first, second, "Tie (bothbad)", ""]
    rows = [
        {"prompt": "q", columns[0]: "one", columns[1]: "two", key: value, "model_b": "Vicuna"} for value in verdicts
    ]
    prepared = run(rows, **settings)
    assert [replies(chatml, example) for example in prepared] == [["one", "two"], ["two", "one"]]
    assert prepared.report["dropped"] == {"tie": 1, "no_verdict": 1}
    assert [replies(chatml, example) for example in run(rows, task="sft", **settings)] == [["one"], ["two"]]


def test_a_score_for_each_side_is_a_verdict(run, chatml):
    assert replies(chatml, run([SIDES | {"score_a": 2, "score_b": "4.5"}])[0]) == ["good", "bad"]


@pytest.mark.parametrize(
    "row, settings, message",
    [
        (SIDES | {"winner": 1}, {}, "'winner' is '1', which does not say plainly.*winner_names"),
        ({"prompt": "q", "response_0": "a", "response_1": "b", "label": 1}, {}, "does not say plainly"),
        (SIDES | {"who": "b"}, {}, "field_replies and field_winner"),
        (SIDES | {"who": "b"}, COLUMNS, "with field_winner"),
        (
            SIDES | {"who": "b"},
            COLUMNS | {"field_score": "who"},
            "'who', which field_score names, is 'b'.*field_winner",
        ),
        (SIDES | {"who": "b"}, COLUMNS | {"field_label": "who", "dataset_format": "ranked"}, "no use.*field_winner"),
        (SIDES | {"label": "b"}, COLUMNS | {"dataset_format": "ranked"}, "same column would always win"),
        (SIDES | {"winner": "b"}, {"field_chosen": "response_a", "field_rejected": "response_b"}, "always win"),
        (SIDES | {"winner": "b"}, COLUMNS | {"field_winner": "winner", "field_rank": "winner"}, "both order"),
        (SIDES | {"x": "4,5", "y": 1}, COLUMNS | {"field_score": "x,y"}, "'x', which field_score names, .*'4,5'"),
        (SIDES | {"n": "4,5"}, {"field_model": "response_a", "field_score": "n"}, "'n', which field_score .*'4,5'"),
        ({"prompt": "q", "response": "a", "helpfulness": "4,5"}, {}, "'helpfulness' is not a number, but '4,5'"),
        (SIDES | {"winner": "b", "n": "4,5"}, {"row_filter": {"n": [">=4"]}}, "'n', which row_filter .*'4,5'"),
    ],
)
def test_no_verdict_or_score_is_guessed_or_left_out(run, row, settings, message):
    with pytest.raises(InputError, match=message):
        run([row], **settings)

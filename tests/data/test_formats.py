"""Layouts of rows."""

import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import PAIR, chat, scored_replies, text_of

HISTORY = "\n\nHuman: q1\n\nAssistant: a1\n\nHuman: q2\n\nAssistant:"
WHOLE = {"chosen": chat("q1", "a1", "q2", "good"), "rejected": chat("q1", "a1", "q2", "goods")}
REPLIES = {"chosen": "good", "rejected": "goods"}
PADDLENLP = {"src": ["q1", "q2"], "tgt": ["a1"], "response": ["good", "goods"], "sort": [1, 0]}
ALIASED = [{"role": "Human", "content": "q1"}, {"Role": "gpt", "content": "a1", "tool_calls": None}]


@pytest.mark.parametrize(
    "row",
    [
        WHOLE,
        {**WHOLE, "prompt": "q1", "messages": WHOLE["chosen"]},
        {**WHOLE, "prompt": "q2", "tools": [], "system": "", "input": "q2"},
        {**WHOLE, "prompt": chat("q1", "a1", "q2")},
        {"prompt": chat("q1", "a1", "q2"), **REPLIES},
        {"prompt": chat("q1", "a1", "q2"), "chosen": WHOLE["chosen"][-1:], "rejected": WHOLE["rejected"][-1]},
        {"prompt": chat("q1", "a1"), "chosen": chat("q2", "good"), "rejected": chat("q2", "goods")},
        {"Prompt": [*ALIASED, {"role": "prompter", "content": [{"type": "text", "text": "q2"}]}], **REPLIES},
        {"chosen": HISTORY + " good", "rejected": HISTORY + " goods"},
        {"prompt": HISTORY, "chosen": HISTORY + " good", "rejected": HISTORY + " goods"},
        {"prompt": HISTORY.strip(), "chosen": " good", "rejected": " goods"},
        PADDLENLP,
        {**PADDLENLP, "tgt": "a1", "response": [["goods"], ["good"]], "sort": ["9", "10"], "is_system": 0},
    ],
)
def test_every_layout_gives_the_same_example(run, chatml, row):
    (example,) = run([row])
    assert scored_replies(chatml, example) == ["good<|im_end|>", "goods<|im_end|>"]
    assert text_of(chatml, example.replies[0][0]) == "".join(
        f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in WHOLE["chosen"]
    )


def test_a_system_field_comes_first_and_once(run):
    prompt = chat("q1", "a1", "q2", system="S")
    rows = [
        {"prompt": prompt, **REPLIES},
        {"prompt": prompt, "system": "S", **REPLIES},
        {"prompt": prompt, **WHOLE},
        {**WHOLE, "system": "S"},
        {**PADDLENLP, "system": "S"},
        WHOLE,
    ]
    report = run(rows).report
    assert (report["rows_used"], report["duplicates"]) == (6, 4)
    assert report["formats"] == {"chosen_rejected": 5, "paddlenlp": 1}


def test_only_assistant_turns_after_the_fork_are_scored(run, chatml):
    doubled = HISTORY + " c\n\nAssistant: d"
    rows = [
        {"chosen": chat("q", "a", "r", "b", "s", "c"), "rejected": chat("q", "a", "r", "x")},
        {"chosen": doubled, "rejected": HISTORY + " c"},
        {"src": "q", "response": [["a", "r", "b"], ["x"]], "sort": [2, 1]},
    ]
    scored = [[text.replace("<|im_end|>", "$") for text in scored_replies(chatml, example)] for example in run(rows)]
    assert scored == [["b$c$", "x$"], ["c$d$", "c$"], ["a$b$", "x$"]]


def test_numbers_are_read_as_written(run, chatml):
    (example,) = run('{"prompt": "Price?", "chosen": 1.10, "rejected": 0}')
    assert scored_replies(chatml, example) == ["1.10<|im_end|>", "0<|im_end|>"]


def test_rows_that_teach_nothing_are_counted_and_duplicates_kept(run, log):
    useless = [{**PADDLENLP, "sort": [1, 1]}, {**PAIR, "chosen": " \n"}, {**PAIR, "rejected": PAIR["chosen"]}]
    prepared = run([PAIR, *useless, {**PAIR, "id": 7}])
    assert [example.row for example in prepared] == [1, 5]
    assert prepared.report["dropped"] == {"tie": 1, "empty_reply": 1, "identical_replies": 1}
    for text in ("using 2 of 5 rows", "fields not used: id", "Dropped 1 row (line 3): a reply is empty", "duplicate"):
        assert text in log.text


def test_replies_that_both_repeat_the_prompt_are_reported(run):
    echo = {"prompt": "The sky is", "chosen": "The sky is blue", "rejected": "The sky is green"}
    assert run([echo, {**echo, "rejected": "Green"}]).report["replies_repeat_prompt"] == 1


@pytest.mark.parametrize(
    "row, message",
    [
        ({**PAIR, "chosen": None}, "'chosen' is null"),
        ({**PAIR, "chosen": True}, "'chosen' is true or false"),
        ({"prompt": "q", "chosen": "a"}, "'rejected' is missing"),
        (REPLIES, "'prompt' is missing"),
        ({**PAIR, "prompt": " "}, "no user turn with text"),
        ({**WHOLE, "prompt": "other"}, "'prompt' differs"),
        ({**WHOLE, "rejected": chat("other", "b")}, "share no user turn"),
        ({**WHOLE, "rejected": chat("q1", "a1", "q2")}, "end with an assistant turn"),
        ({**PAIR, "prompt": chat("q", system="A"), "system": "B"}, "'system' differs"),
        ({**PAIR, "prompt": [{"role": "critic", "content": "x"}]}, "the role 'critic'.*role_names"),
        ({**PAIR, "tools": [{"title": "f"}]}, "not a function with a name"),
        ({**PAIR, "tools": '[{"name": "f"'}, "'tools' is text"),
        ({**PAIR, "images": ["a.png"]}, "the field 'images'"),
        ({**PAIR, "input": "a colour"}, "the field 'input'"),
        ({**PAIR, "chosen": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "'weight' in message 1"),
        ({**PAIR, "prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"chosen": HISTORY + " a", "rejected": "b"}, "'rejected' is not a transcript"),
        ({**PADDLENLP, "tgt": []}, "'src' has 2 turns and 'tgt' has 0"),
        ({**PADDLENLP, "response": ["a", "b", "c"]}, "'response' has 3 items and 'sort' has 2"),
        ({**PADDLENLP, "sort": ["first", 0]}, "not a number"),
        ({**PADDLENLP, **PAIR}, "dataset_format to one of: chosen_rejected, paddlenlp"),
        ({"query": "a"}, r"no known format has the fields \['query'\].*field_human"),
        ({"messages": chat("q", "a")}, "single reply.*sft"),
        ({"prompt": "q", "responses": ["a", "b"]}, "no scores or ranks.*dataset_format to ranked"),
        ("a", "the row is text"),
    ],
)
def test_an_invalid_row_names_file_line_and_cause(run, row, message):
    rows = [PAIR, row, PAIR, row]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}.* 1 more is like it.*skip_invalid"):
        run(rows)
    prepared = run(rows, skip_invalid=True)
    assert [example.row for example in prepared] == [1, 3]
    assert (prepared.report["rows_read"], sum(prepared.report["dropped"].values())) == (4, 2)


def test_dataset_format_decides(run, chatml):
    both = {**PADDLENLP, **PAIR}
    assert scored_replies(chatml, run([both], dataset_format="paddlenlp")[0])[0] == "good<|im_end|>"
    assert scored_replies(chatml, run([both], dataset_format="chosen_rejected")[0])[0] == "Blue.<|im_end|>"
    with pytest.raises(
        InputError, match=r"'llama' is not known.*auto, messages, .*chosen_rejected, hh_rlhf, paddlenlp"
    ):
        run([PAIR], dataset_format="llama")

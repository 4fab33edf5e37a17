"""Examples over max_seq_len. With a token a byte, ChatML adds 8 to a user turn and 13 to an assistant turn."""

import pytest

from paddle_post.common.errors import InputError
from paddle_post.data.tokens.length import example_length
from tests.data.helpers import chat, scored_replies, text_of


def pair(prompt=10, chosen=5, rejected=5):
    """Of 23 tokens more than its texts."""
    return {"prompt": "p" * prompt, "chosen": "c" * chosen, "rejected": "r" * rejected}


def test_length_is_the_prompt_once_plus_each_reply(run):
    rows = [pair(), pair(11), {**pair(), "rejected": "cccccr"}]
    prepared = run(rows, max_seq_len=43)
    assert [example.row for example in prepared] == [1]
    assert prepared.report["dropped"] == {"too_long": 2}


def test_the_advised_length_keeps_95_percent(run, log):
    rows = [pair(size) for size in range(1, 41)]
    run(rows, max_seq_len=50)
    assert "Dropped 23 rows" in log.text
    assert "max_seq_len 71 would keep 95%" in log.text
    assert [len(run(rows, max_seq_len=limit)) for limit in (70, 71)] == [37, 38]


def test_dropping_every_row_is_an_error(run):
    with pytest.raises(InputError, match=r"no usable row.*43 to 53 tokens.*max_seq_len 53 would keep 95%"):
        run([pair(), pair(20)], max_seq_len=30)


def test_long_samples_error_stops_even_with_skip_invalid(run):
    with pytest.raises(InputError, match=r"line 2: the example has 53 tokens.*2 rows too long"):
        run([pair(), pair(20), pair(30)], max_seq_len=50, long_samples="error", skip_invalid=True)


def test_truncation_drops_the_oldest_turns_and_keeps_the_system_message(run):
    row = {**pair(), "prompt": chat("q1", "a1", "q2", "a2", "q3", system="S")}
    cut = run([row], max_seq_len=80, max_prompt_len=60, long_samples="truncate")
    assert cut.fingerprint == run([{**row, "prompt": chat("q2", "a2", "q3", system="S")}]).fingerprint
    assert cut.report["truncated"] == 1


@pytest.mark.parametrize("kept", [1, 16, 17, 40, 99])
def test_a_long_conversation_keeps_its_newest_turns_that_fit(run, kept):
    texts = [f"{number:03}" for number in range(199)]  # with the reply's header, each exchange has 27 tokens
    row, prompt = pair(), 27 * kept - 5
    cut = run([row | {"prompt": chat(*texts)}], max_seq_len=prompt + 20, max_prompt_len=prompt, long_samples="truncate")
    assert cut.fingerprint == run([row | {"prompt": chat(*texts[1 - 2 * kept :])}]).fingerprint


def test_a_long_question_loses_its_start_and_keeps_its_header(run, chatml):
    (example,) = run(
        [{**pair(), "prompt": "x" * 50 + "end"}], max_seq_len=50, max_prompt_len=23, long_samples="truncate"
    )
    assert text_of(chatml, example.replies[0][0]) == (
        "<|im_start|>user\nxend<|im_end|>\n<|im_start|>assistant\nccccc<|im_end|>\n"
    )


def test_the_longer_reply_is_cut_and_gets_no_end_token(run, chatml):
    (example,) = run([pair(10, 99, 3)], max_seq_len=44, max_prompt_len=30, long_samples="truncate")
    assert scored_replies(chatml, example) == ["c" * 10, "rrr<|im_end|>"]
    assert example_length(example.replies) == 44


def test_an_example_that_fits_is_not_cut(run):
    prepared = run([pair()], max_prompt_len=20, long_samples="truncate")
    assert (prepared.fingerprint, prepared.report["truncated"]) == (run([pair()]).fingerprint, 0)


def test_a_cut_that_leaves_nothing_to_learn_is_dropped(run):
    same_start = {"prompt": "p", "chosen": "a" * 40 + "b", "rejected": "a" * 40 + "c"}
    report = run([pair(1), same_start, pair(20)], max_seq_len=40, max_prompt_len=39, long_samples="truncate").report
    assert report["dropped"] == {"identical_replies_after_cut": 1, "empty_reply_after_cut": 1}
    assert (report["rows_used"], report["truncated"]) == (1, 0)


def test_a_prompt_gets_half_where_max_prompt_len_leaves_no_room(run):
    cut = {"max_seq_len": 60, "long_samples": "truncate"}
    assert run([pair(99)], **cut).fingerprint == run([pair(11)]).fingerprint

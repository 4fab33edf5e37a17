"""The file that `sample` writes: a ranked list whose replies are also marked as correct or wrong."""

from dataclasses import replace
from typing import Any

from paddle_post.data.conversation import InvalidRow, Sample, UselessRow
from paddle_post.data.formats.fields import Row, as_list, as_object, required
from paddle_post.data.formats.format import Reading
from paddle_post.data.formats.lists import RANKED, is_sampled

_CHECKS = ("math", "exact_match")


def _is_correct(details: dict[str, Any]) -> bool | None:
    """Return whether a reply is correct. Version 1 of the file has no such mark, only the built-in checks' rewards."""
    if "correct" in details:
        return None if details["correct"] is None else bool(details["correct"])
    rewards = as_object(details.get("rewards") or {}, "'rewards'")
    return next((rewards[name] == 1 for name in _CHECKS if rewards.get(name) is not None), None)


def _read_rows(rows: dict[int, Row], reading: Reading) -> list[Sample]:
    """Replies that were sampled without a reward are all equally good, so each is an example to imitate."""
    assert RANKED.read
    ((number, row),) = rows.items()
    if row.get("scores", ()) is not None or not reading.trains:
        samples = [_read(row, reading)]
    elif reading.example_kind == "single":
        replies = as_list(required(row, "responses"), "'responses'")
        samples = [RANKED.read(row | {"responses": [reply]}, reading) for reply in replies] or [Sample([])]
    else:
        raise InvalidRow(
            "the replies were sampled without a reward, so none is better than another. Train on them with sft, or "
            "sample them with reward_funcs",
            "wrong_task",
        )
    return [replace(sample, row=number) for sample in samples]


def _read(row: Row, reading: Reading) -> Sample:
    """Read a row. Pairs need only the ranking, but SFT and KTO treat a reply as good or bad in itself."""
    assert RANKED.read
    if reading.example_kind == "ranked" or not reading.trains:
        return RANKED.read(row, reading)
    replies, scores, details = (as_list(required(row, key), repr(key)) for key in ("responses", "scores", "details"))
    if not len(replies) == len(scores) == len(details):
        raise InvalidRow("'responses', 'scores' and 'details' differ in length. Set dataset_format to ranked")
    details = [as_object(item, "an item of 'details'") for item in details]
    marks = list(map(_is_correct, details))
    correct, wrong = ([index for index, mark in enumerate(marks) if mark is wanted] for wanted in (True, False))
    if not correct and wrong:
        raise UselessRow("no_correct_reply")
    if not wrong:
        if reading.example_kind == "labelled" and len(correct) > 1 and _are_equally_correct(row, details):
            raise UselessRow("no_wrong_reply")
        return RANKED.read(row, reading)

    def ranked(indices: list[int]) -> Sample:
        assert RANKED.read
        part = {"responses": [replies[index] for index in indices], "scores": [scores[index] for index in indices]}
        return RANKED.read(row | part, reading)

    sample = ranked(correct)
    if reading.example_kind == "labelled":  # a wrong reply may have the higher total
        sample.candidates = [sample.candidates[0]._replace(score=1), ranked(wrong).candidates[-1]._replace(score=0)]
    return sample


def _are_equally_correct(row: Row, details: list[dict[str, Any]]) -> bool:
    """Return whether the passing replies tie. A graded reward can still rank one of them below another."""
    names = [str(name).strip().lower() for name in as_list(row.get("pass_rewards") or [*_CHECKS], "'pass_rewards'")]
    rewards = [as_object(item.get("rewards") or {}, "'rewards'") for item in details]
    return all(other.get(name) == rewards[0].get(name) for other in rewards for name in names)


SAMPLED = replace(RANKED, name="sampled", marks=("sampled",), matches=is_sampled, read=None, read_rows=_read_rows)

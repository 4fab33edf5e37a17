"""Files as people save them."""

import gzip
import json
import random

import pytest

from paddle_post.common.errors import InputError
from paddle_post.data.containers import json_text
from tests.data.helpers import PAIR, chat, jsonl

ROWS = [PAIR, {"prompt": "Zwei\u2028Zeilen\x85?", "chosen": "Ja, grün.", "rejected": "], 😀"}]
CLEAN = jsonl(ROWS)
ARRAY = json.dumps(ROWS, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.rstrip("\n"),
        gzip.compress(CLEAN.encode(), mtime=0),
        ARRAY,
        json.dumps(ROWS),
        gzip.compress(("\n" + ARRAY).encode("utf-8-sig"), mtime=0),
    ],
    ids=["bom", "utf16", "crlf", "blank_lines", "no_last_newline", "gzip", "array", "one_line", "gzip_array"],
)
def test_resaved_files_give_the_same_examples(run, content):
    prepared = run(content)
    assert prepared.fingerprint == run(CLEAN).fingerprint
    assert [example.row for example in prepared] == [1, 2]


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
def test_an_array_gives_the_line_of_a_bad_row(run, monkeypatch, chunk):
    monkeypatch.setattr(json_text, "_CHUNK", chunk)
    with pytest.raises(InputError, match=r"line 12 \(row 3\): the row is a number.* Of 4 rows"):
        run(json.dumps([*ROWS, 123456789, PAIR], indent=1))


@pytest.mark.parametrize(
    "line, message",
    [
        (b'{"prompt": "Name a col', "not valid JSON"),
        (b'{"prompt": "a", "chosen": "b", "chosen": "c", "rejected": "d"}', "'chosen' appears twice"),
        (b'{"prompt": "caf\xe9", "chosen": "b", "rejected": "c"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "chosen": "b", "rejected": "c"}', "half a character"),
        (b'{"prompt": "a", "chosen": NaN, "rejected": "c"}', "'chosen' is null"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["half_written", "repeated_key", "latin1", "surrogate", "nan", "deep"],
)
def test_a_bad_line_is_named_or_skipped(run, line, message):
    content = CLEAN.encode() + b"\n" + line
    with pytest.raises(InputError, match=rf"rows.jsonl, line 4 \(row 3\): .*{message}"):
        run(content)
    assert run(content, skip_invalid=True).report["rows_used"] == 2


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "has no rows"),
        (" [ ] ", "has no rows"),
        (ARRAY[:-20], "line 10: the JSON array is broken"),
        (ARRAY + ARRAY, "more follows its closing bracket"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged or cut short"),
        (b"PAR1\x15\x04", "damaged or cut short"),
        ("prompt,chosen,rejected\n", "has no rows"),
        ('Title\n{"prompt": "a, text, b"}\n', "no usable row.*line 1: not valid JSON"),
    ],
    ids=["empty", "empty_array", "cut_array", "two_arrays", "cut_gzip", "parquet", "csv", "title"],
)
def test_an_unreadable_file_stops_even_with_skip_invalid(run, content, message):
    with pytest.raises(InputError, match=message):
        run(content, skip_invalid=True)


def test_a_missing_file_names_its_setting(run, tmp_path):
    with pytest.raises(InputError, match="train_dataset_path: there is no file"):
        run(tmp_path / "absent.jsonl")
    with pytest.raises(InputError, match=r"train_dataset_path: .* has no JSON, CSV"):
        run(tmp_path)


def _with_random_values(value, rng):
    if rng.random() < 0.08:
        return rng.choice([None, True, 0, 1.5, 10**400, "", " ", "<|im_end|>", "\n\nHuman:", [], {}, [[]], chat("a")])
    if isinstance(value, dict):
        return {key: _with_random_values(item, rng) for key, item in value.items() if rng.random() > 0.03}
    return [_with_random_values(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.slow
def test_fuzzed_files_give_examples_or_an_input_error(run):
    rng = random.Random(0)
    seeds = [
        {**PAIR, "system": "Be brief."},
        {"prompt": chat("q"), "chosen": chat("q", "a", "r", "b"), "rejected": chat("q", "c")},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b", "prompt": ""},
        {"src": ["q", "r"], "tgt": ["a"], "response": [["b"], ["c"]], "sort": [1, 0]},
    ]
    refused = 0
    for _ in range(200):
        rows = [_with_random_values(row, rng) for row in seeds]
        data = rng.choice([jsonl, json.dumps])(rows).encode(rng.choice(["utf-8", "utf-8", "utf-16"]))
        data = bytearray(gzip.compress(data, mtime=0) if rng.random() < 0.2 else data)
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
        limit = rng.choice([40, 4096])
        try:
            prepared = run(
                bytes(data),
                skip_invalid=rng.random() < 0.8,
                long_samples="truncate",
                max_seq_len=limit,
                max_prompt_len=limit - 10,
            )
        except InputError:
            refused += 1
            continue
        assert prepared.report["rows_read"] == len(prepared) + sum(prepared.report["dropped"].values())
        paths = [path for example in prepared for reply in example.replies for path in reply]
        assert all(path.scored.any() and not path.scored[0] and len(path.scored) <= limit for path in paths)
    assert 20 < refused < 180

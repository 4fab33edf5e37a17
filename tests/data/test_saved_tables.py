"""Tables as spreadsheets and pandas save them: encodings, quoting, and orientations."""

import bz2
import gzip
import json

import pandas as pd
import pytest

from paddle_post.common.errors import InputError
from tests.data.helpers import chat, jsonl
from tests.data.test_containers import table
from tests.data.test_preferences import replies


@pytest.mark.parametrize("encoding, text", [("GBK", "二加三？"), ("windows-1252", "Café – 5 €")])  # noqa: RUF001
def test_a_key_names_the_encoding_and_the_message_names_the_key(sft, write, tmp_path, encoding, text):
    rows, mapped = [{"prompt": text, "completion": "a"}], {"field_human": text, "field_model": "completion"}
    expected = sft(rows).fingerprint
    for name, content, settings in [
        ("a.csv", table(rows), {}),
        ("b.csv", table([{text: text, "say": "a"}]), mapped | {"field_model": "say"}),
        ("c.jsonl", jsonl(rows), {}),
    ]:
        path = tmp_path / write(name, gzip.compress(content.encode(encoding)))
        with pytest.raises(InputError, match=r"not UTF-8.*dataset_encoding"):
            sft(path, **settings)
        assert sft(path, dataset_encoding=encoding, **settings).fingerprint == expected
    assert sft(table(rows).encode("utf-8-sig"), dataset_encoding=encoding).fingerprint == expected
    with pytest.raises(InputError, match="dataset_encoding: 'hex' is not known"):
        sft(rows, dataset_encoding="hex")


@pytest.mark.parametrize(
    "cells, read, note, other",
    [
        (['"Yes."', "No."], ['"Yes."', "No."], "quotes_kept", ["Yes.", "No."]),
        (['"Say ""hi"""', "No."], ['Say "hi"', "No."], "quotes_removed", ['"Say ""hi"""', "No."]),
        (['"Yes," he said.', '"No."'], ['"Yes," he said.', '"No."'], None, None),
        (['"Open', 'shut"'], ["Open\nq\tshut"], "quotes_removed", ['"Open', 'shut"']),
        (['"Two\nlines"', '"A\ttab"'], ["Two\nlines", "A\ttab"], None, None),
        (['5" long', "No."], ['5" long', "No."], None, None),
    ],
)
def test_tab_separated_files_with_and_without_quoting(sft, chatml, log, cells, read, note, other):
    def texts(prepared):
        return [replies(chatml, example)[0] for example in prepared]

    content = "prompt\tcompletion\n" + "".join(f"q\t{cell}\n" for cell in cells)
    prepared = sft(content)
    assert texts(prepared) == read
    assert [name for name in ("quotes_kept", "quotes_removed") if prepared.report[name]] == [note] * bool(note)
    if note:
        assert f"set dataset_quoting to {str(note == 'quotes_kept').lower()}" in log.text
        assert texts(sft(content, dataset_quoting=note == "quotes_kept")) == other


def test_a_setting_that_a_container_has_no_use_for_is_reported(sft, log):
    sft([{"text": "a"}], dataset_quoting=False)
    assert "dataset_quoting has no effect" in log.text


@pytest.mark.parametrize("index", [[10, 2], ["x", "y"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "lists"])
def test_a_table_saved_as_one_object(sft, orient, index):
    for rows in (
        [{"prompt": q, "completion": "a", "id": None} for q in "qr"],
        [{"messages": chat(q, "a")} for q in "qr"],
    ):
        frame = pd.DataFrame(rows, index=index)
        content = json.dumps(frame.to_dict("list")) if orient == "lists" else frame.to_json(orient=orient, indent=1)
        assert sft(content).fingerprint == sft(rows).fingerprint


def test_a_plain_value_beside_the_columns_goes_with_every_row(sft):
    rows = [{"prompt": question, "completion": "a", "system": "S"} for question in "qr"]
    assert sft(json.dumps(pd.DataFrame(rows).to_dict() | {"system": "S"})).fingerprint == sft(rows).fingerprint


def test_a_lone_row_is_not_taken_for_a_table(sft):
    question, answer = chat("q", "a")
    rows = [{"prompt": question, "completion": answer}, {"src": ["q"], "tgt": ["a"]}, {"messages": [question, answer]}]
    assert len({sft([row]).fingerprint for row in rows}) == 1
    with pytest.raises(InputError, match="not equally long"):
        sft([{"prompt": ["q", "r"], "completion": ["a"]}])


@pytest.mark.parametrize("level", [1, 5])
def test_bzip2_is_named_at_every_level(sft, level):
    with pytest.raises(InputError, match="is compressed with bzip2"):
        sft(bz2.compress(b'{"text": "a"}', level))

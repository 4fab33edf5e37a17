"""Tables, Parquet, Arrow, folders, globs and hub data sets; and the limits on a row."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from paddle_post.common.errors import InputError
from paddle_post.data import limits
from tests.data.helpers import chat, exchanges, jsonl

ROWS = [
    {"prompt": 'Say "hi", twice;\tplease', "completion": "Hi.\n\nGrüß dich, 世界."},
    {"prompt": " Price?", "completion": "1.10"},
    {"prompt": "As JSON?", "completion": '[{"value": 1}]'},
]


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [header or list(rows[0]), *map(dict.values, rows)]
    )
    return text.getvalue()


def arrow_bytes(write, rows=ROWS):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def write_stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)


SAVED = {
    "csv": table(),
    "tsv": table(delimiter="\t"),
    "semicolons": "sep=;\n" + table(delimiter=";"),
    "all_quoted": table(quoting=csv.QUOTE_ALL),
    "crlf_and_bom": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16": table(delimiter="\t").encode("utf-16"),
    "utf16_without_bom": table().encode("utf-16-be"),
    "header_case": table(header=[" Prompt", "COMPLETION"]),
    "title": "Prompt,\nExported on Monday,\n\n" + table(),
    "blank_rows": table().replace("1.10\n", "1.10\n\n,\n"),
    "index_column": table([{"": number, **row} for number, row in enumerate(ROWS)]),
    "joined": table(ROWS[:1]) + table(ROWS[1:]),
    "gzip_csv": gzip.compress(table().encode(), mtime=0),
    "zstd": pa.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "json_utf16_without_bom": jsonl(ROWS).encode("utf-16-le"),
    "indented_objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "parquet": arrow_bytes(pyarrow.parquet.write_table),
    "arrow_file": arrow_bytes(pyarrow.feather.write_feather),
    "arrow_stream": arrow_bytes(write_stream),
}


@pytest.mark.parametrize("kind", SAVED)
def test_every_container_gives_the_same_tokens(sft, kind):
    prepared = sft(SAVED[kind])
    assert prepared.fingerprint == sft(ROWS).fingerprint
    assert ([example.row for example in prepared], prepared.report["dropped"]) == ([1, 2, 3], {})
    assert bool(prepared.report["parts_dropped"]) == (kind in ("semicolons", "title", "joined"))


def test_nested_values_survive_tables_and_parquet(sft):
    def calling(**arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "q", "tool_calls": None}, call]}

    rows = [calling(city="Oslo"), calling(days=2)]
    expected = sft(rows).fingerprint
    assert sft(arrow_bytes(pyarrow.parquet.write_table, rows)).fingerprint == expected
    for written in (json.dumps, repr):
        assert sft(table([{"messages": written(row["messages"])} for row in rows])).fingerprint == expected
    pair = {"prompt": chat("q"), "completion": chat("q", "a")[1:]}
    assert sft(table([{key: repr(value) for key, value in pair.items()}])).fingerprint == sft([pair]).fingerprint


@pytest.mark.parametrize(
    "content, message",
    [
        ("prompt,completion\nq,a\nq,one, two\n", r"line 3 \(row 2\): the row has 3 cells.*double quotes"),
        ("prompt,completion\nq\n", "line 2 .*1 cells"),
        ('prompt,completion\nq,a\nq,"open\nq,a\n', "line 3: the table is broken"),
        ("prompt,Prompt,completion\na,b,c\n", "two columns named 'prompt'"),
        ("ask,say\nq,a\n", "no header with known columns.*'ask,say'.*field_human"),
        (table().encode("cp1252", "replace"), "line 2 .*not UTF-8"),
        ("prompt,completion\n\"[{'role': 'user'} {'role': 'x'}]\",a\n", "looks like messages"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(load, write, content, message):
    with pytest.raises(InputError, match=message):
        load(train_dataset_path=write("rows.csv", content))


def questions(data, tokenizer):
    return [
        tokenizer.vocabulary.decode(data[i].replies[0][0].input_ids.tolist()).split("\n")[1][:-10]
        for i in range(len(data))
    ]


def loaded_questions(datasets):
    return [questions(data, datasets.tokenizer) for data in (datasets.train, *datasets.dev.values())]


def test_folders_and_globs(load, write):
    for name in ("part-10.jsonl", "part-2.jsonl", "more/b.csv", "test.jsonl", ".hidden.jsonl"):
        rows = exchanges(1, Path(name).stem + ":")
        write(f"set/{name}", table(rows) if name.endswith("csv") else rows)
    write("set/README.md", "Notes.")
    assert loaded_questions(load(train_dataset_path="set")) == [["b:0", "part-2:0", "part-10:0"]]
    assert loaded_questions(load(train_dataset_path="set/*")) == [["part-2:0", "part-10:0", "test:0"]]
    write("set/part-3.jsonl", "\n{}")
    with pytest.raises(InputError, match=r"set/part-3.jsonl, line 2: "):
        load(train_dataset_path="set/part-*.jsonl")
    with pytest.raises(InputError, match="no data file matches"):
        load(train_dataset_path="set/*.parquet")
    write("cut/train-00000-of-00002.jsonl", exchanges(1))
    with pytest.raises(InputError, match="1 of its 2 shards"):
        load(train_dataset_path="cut")


@pytest.mark.parametrize("train, dev", [("train.json", "dev.json"), ("train/a.json", "dev/a.json")])
def test_a_paddlenlp_folder_never_trains_on_its_dev_part(load, write, train, dev):
    write(f"set/{train}", exchanges(1, "t"))
    with pytest.raises(InputError, match=r"no split for evaluation.*dev_fraction"):
        load(dataset_name_or_path="set", do_eval=True)
    write(f"set/{dev}", exchanges(1, "d"))
    assert loaded_questions(load(dataset_name_or_path="set", do_eval=True)) == [["t0"], ["d0"]]
    assert loaded_questions(load(train_dataset_path="set")) == [["t0"]]


def test_folders_that_datasets_saved(load, write):
    from datasets import Dataset, DatasetDict

    def tokens(first):
        return Dataset.from_dict({"input_ids": [[first, 2, 3]] * 2, "labels": [[-100, -100, 3]] * 2})

    DatasetDict(train=tokens(7), test=tokens(8)).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    write("saved/train/cache-1.arrow", Path("saved/test/data-00000-of-00001.arrow").read_bytes())
    datasets = load(dataset_name_or_path="saved", do_eval=True)
    assert [example.replies[0][0].input_ids[0] for example in (*datasets.train, *datasets.dev[""])] == [7, 7, 8, 8]
    assert load(train_dataset_path="saved/train").train.fingerprint == datasets.train.fingerprint


CARD = """---
configs:
- config_name: SFT
  data_files:
  - {split: math, path: SFT/math/*.jsonl}
  - {split: code, path: [SFT/code/**/*.jsonl]}
- config_name: RL
  data_files: RL/all.jsonl
---
"""


@pytest.fixture
def hub(write, monkeypatch):
    """Stands in for the hub client's download: copies the files asked for, and lists them."""
    files = {
        ("org/set", None): {"README.md": CARD}
        | {f"{name}.jsonl": jsonl(exchanges(1, name)) for name in ("SFT/math/a", "SFT/code/b", "RL/all")},
        ("org/plain", "v2"): {
            f"data/{name}-00000-of-00001.jsonl": jsonl(exchanges(1, name)) for name in ("train", "test")
        },
    }
    fetched = set()

    def download(name, *, repo_type, revision, allow_patterns):
        assert repo_type == "dataset"
        if (name, revision) not in files:
            raise OSError("404 Client Error")
        for file in huggingface_hub.utils.filter_repo_objects(files[name, revision], allow_patterns=allow_patterns):
            fetched.add(file)
            write(f"hub/{name}/{file}", files[name, revision][file])
        return f"hub/{name}"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return fetched


def test_a_hub_data_set_by_subset_split_and_revision(load, hub):
    datasets = load(train_dataset_path="org/set", dataset_subset="SFT", dataset_split="code+math")
    assert loaded_questions(datasets) == [["SFT/code/b0", "SFT/math/a0"]]
    assert "RL/all.jsonl" not in hub
    assert loaded_questions(load(train_dataset_path="org/set", dataset_subset="RL")) == [["RL/all0"]]
    datasets = load(dataset_name_or_path="org/plain", dataset_revision="v2", do_eval=True)
    assert loaded_questions(datasets) == [["train0"], ["test0"]]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({}, "several subsets. Set dataset_subset to one of: SFT, RL"),
        ({"dataset_subset": "SFT"}, "no split named train. Set dataset_split to one or more of: math, code"),
        ({"dataset_revision": "v9"}, "did not give a data set of that name at the revision v9.*404"),
        ({"train_dataset_path": "rows.jsonl", "dataset_subset": "SFT"}, "has no dataset_subset"),
        ({"train_dataset_path": "rows.jsonl", "dataset_split": "train"}, r"no row .* dataset_split \(split\)"),
    ],
)
def test_a_choice_that_the_data_does_not_offer_is_refused(load, write, hub, keys, message):
    write("rows.jsonl", ROWS)
    with pytest.raises(InputError, match=message):
        load(**{"train_dataset_path": "org/set", **keys})


@pytest.mark.slow
def test_the_real_hub_client_serves_its_local_cache(configure, write, tmp_path):
    commit, cached = "a" * 40, "hub/datasets--org--set"
    write(f"{cached}/refs/main", commit)
    write(f"{cached}/snapshots/{commit}/README.md", CARD)
    write(f"{cached}/snapshots/{commit}/RL/all.jsonl", exchanges(3))
    configure(train_dataset_path="org/set", dataset_subset="RL", output_dir="out")
    environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    subprocess.run(
        [sys.executable, "-m", "paddle_post", "preprocess", "sft", "config.json"], env=environment, check=True
    )
    assert json.loads(Path("out/data_report.json").read_bytes())["train"]["rows_used"] == 3


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: jsonl([{"text": "a" * limits.ROW_CHARACTERS}]), "over 16,000,000 characters"),
        (lambda: json.dumps([{"text": "a" * limits.ROW_CHARACTERS}]), "over 16,000,000 characters"),
        (lambda: table([{"text": "a" * (limits.ROW_CHARACTERS + 1)}]), "larger than field limit"),
        (lambda: arrow_bytes(write_stream, [{"text": "a" * (limits.ROW_CHARACTERS + 1)}]), "over 16,000,000"),
        (lambda: jsonl([{"text": "a", "extra": nested(limits.NESTING)}]), "over 200 levels"),
        (lambda: "[" * 100_000, "over 200 levels"),
        (lambda: jsonl([{"messages": chat(*"a" * (limits.MESSAGES + 2))}]), "over 2,000 messages"),
        (lambda: jsonl([{"prompt": "q", "responses": ["a"] * 1001, "scores": [0] * 1001}]), "over 1,000 replies"),
    ],
)
def test_a_row_beyond_the_limits_is_refused_quickly(sft, make, message):
    content, started = make(), time.process_time()
    with pytest.raises(InputError, match=f"line [12].*{message}"):
        sft(content)
    assert time.process_time() - started < 3


def test_a_row_at_the_limits_is_read(sft):
    rows = [{"text": "a", "extra": nested(limits.NESTING - 1)}, {"messages": chat(*"a" * 200)}]
    assert len(sft(rows)) == 2


@pytest.mark.slow
def test_damaged_files_of_every_container_give_examples_or_an_input_error(sft):
    rng, refused, trials = random.Random(0), 0, 15 * len(SAVED)
    for content in list(SAVED.values()) * 15:
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(rng.choice([1, 1, 4])):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 40])] = rng.choice([b"", b'"', b",", b"\n", b"\0", rng.randbytes(1)])
        try:
            prepared = sft(bytes(data), skip_invalid=True)
        except InputError:
            refused += 1
        else:
            assert prepared.report["rows_read"] == len(prepared) + len(list(prepared.skipped_rows()))
    assert 0.1 < refused / trials < 0.9

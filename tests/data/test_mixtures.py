"""Mixtures, dev sets and the reports on them."""

import datetime
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_post.cli.data_commands import inspect, preprocess
from paddle_post.common.errors import InputError
from tests.data.helpers import chat, exchanges, scored_replies
from tests.shared_data import shared_file

SIZES = {"big": 90, "mid": 27, "small": 3}
DAY = datetime.date(2024, 3, 9)


@pytest.fixture
def mix(load, write):
    def mix(*weights, **keys):
        sources = [{"path": write(f"{name}.jsonl", exchanges(size, name))} for name, size in SIZES.items()]
        for source, weight in zip(sources, weights, strict=False):
            source["weight"] = weight
        return load(train_datasets=sources, **keys)

    return mix


@pytest.mark.parametrize("seed", [None, 3])
def test_shares_hold_in_every_stretch_and_sources_are_used_up_before_they_repeat(mix, seed):
    data, shares = mix(2, 3, 2).train, np.array([2, 3, 2]) / 7
    order = np.concatenate([data.epoch_order(epoch, seed) for epoch in range(7)])
    assert len(order) == 7 * len(data) == 7 * 120
    sources = np.array([data[index].source for index in order])
    for source, (share, size) in enumerate(zip(shares, SIZES.values(), strict=True)):
        lead = np.cumsum(sources == source) - share * np.arange(1, len(order) + 1)
        assert lead.max() - lead.min() < 2
        drawn = order[sources == source]
        passes = [tuple(drawn[first : first + size]) for first in range(0, len(drawn) - size + 1, size)]
        assert all(len(set(one)) == size for one in passes)
        assert (len(set(passes)) == 1) == (seed is None)
    assert np.array_equal(mix(2, 3, 2).train.epoch_order(5, seed), order[600:720])


def test_without_weights_an_epoch_is_every_example_once(mix):
    data = mix().train
    assert [(example.source, example.row) for example in (data[0], data[90], data[-1])] == [(0, 1), (1, 1), (2, 3)]
    assert all(sorted(data.epoch_order(epoch, 1)) == list(range(120)) for epoch in range(3))


def test_the_fingerprint_covers_the_shares_and_the_report_gives_them(mix):
    assert mix(1, 1, 2).train.fingerprint == mix(2, 2, 4).train.fingerprint != mix(1, 2, 1).train.fingerprint
    report = mix(1, 1, 2).report()["train"]
    by_source = {name: (one["rows_used"], one["share"], one["epochs"]) for name, one in report["sources"].items()}
    assert by_source == {"big": (90, 0.25, 0.333333), "mid": (27, 0.25, 1.111111), "small": (3, 0.5, 20)}
    assert (report["rows_read"], report["tokens"]) == (120, sum(one["tokens"] for one in report["sources"].values()))


def test_each_source_has_its_own_settings(load, write):
    sources = [
        {"path": write("a.csv", "q,a,keep\n1,x,y\n2,x,n\n3\n"), "field_human": "q", "field_model": "a"}
        | {"filter": {"keep": "y"}, "skip_invalid": True},
        {"path": write("b.jsonl", [{"messages": chat("q", "x")}] * 9), "max_rows": 2, "replacements": {"x": "z"}},
    ]
    datasets = load(train_datasets=sources, replacements=[["x", "y"]])
    scored = [scored_replies(datasets.tokenizer, datasets.train[index])[0][0] for index in range(3)]
    report = datasets.report()["train"]
    assert (scored, report["duplicates"]) == (["y", "z", "z"], 1)
    assert report["dropped"] == {"filtered": 1, "malformed": 1, "not_sampled": 7}


def prompts_of(data):
    return {data[index].replies[0][0].input_ids[:12].tobytes() for index in range(len(data))}


def test_dev_fraction_keeps_a_prompt_on_one_side_across_sources(load, write):
    rows = exchanges(100)
    again = [{"messages": chat(row["prompt"], "other", "More?", "No.")} for row in rows[::-1]]
    keys = {"train_datasets": [write("a.jsonl", rows), write("b.jsonl", again)], "dev_fraction": 0.1}
    datasets = load(**keys, do_eval=True)
    train, dev, report = datasets.train, datasets.dev[""], datasets.report()
    assert (len(train), len(dev)) == (180, 20)
    assert not prompts_of(train) & prompts_of(dev)
    assert (report["train"]["rows_read"], report["train"]["dropped"]) == (200, {"held_out": 20})
    assert (report["dev"]["rows_used"], report["dev"]["prompts_in_train"]) == (20, 0)
    assert load(**keys, seed=7).train.fingerprint == train.fingerprint
    with pytest.raises(InputError, match="same question"):
        load(train_dataset_path=write("c.jsonl", rows[:1] * 9), dev_fraction=0.5)


def test_dev_fraction_keeps_a_tree_on_one_side(load):
    path = str(shared_file("data/oasst_trees.jsonl"))
    datasets = load("dpo", train_dataset_path=path, dev_fraction=0.2, do_eval=True, max_seq_len=30_000)
    train, dev = ({data[index].row for index in range(len(data))} for data in (datasets.train, datasets.dev[""]))
    assert not train & dev
    assert (len(train | dev), datasets.report()["dev"]["rows_used"]) == (100, len(dev))
    assert sum(split["pairs"] for split in datasets.report().values()) == 754


def test_named_dev_sets_and_their_overlap_with_training(load, write, log):
    leaky = [*exchanges(2), {"prompt": "q2", "completion": "new"}, *exchanges(1, "fresh")]
    dev = {"leaky": write("a.jsonl", leaky), "clean": {"path": write("b.jsonl", exchanges(5, "x")), "max_rows": 4}}
    report = load(train_dataset_path=write("t.jsonl", exchanges(9)), dev_datasets=dev, do_eval=True).report()
    keys = ("rows_used", "examples_in_train", "prompts_in_train")
    assert [[report[name][key] for key in keys] for name in ("dev_leaky", "dev_clean")] == [[4, 2, 3], [4, 0, 0]]
    assert "dev_leaky: 2 of its 4 examples are in the training data" in log.text
    assert "dev_clean:" not in log.text


def test_preprocess_lists_skipped_rows_with_line_and_reason(configure, write, log):
    path = write("a.jsonl", '{"prompt": "q", "completion": "a"}\n\n{"prompt": "q", "completion": ""}\n{"prompt"\n')
    datasets = preprocess(configure(train_datasets=[path], skip_invalid=True), DAY)
    datasets.write_reports(Path("out"))
    listed = [json.loads(line) for line in Path("out/skipped_rows.jsonl").read_text().splitlines()]
    assert listed[0] == {"split": "train", "source": "a", "file": path, "line": 3, "row": 2} | {
        "reason": "empty_reply",
        "cause": "a reply is empty",
    }
    assert [(entry["line"], entry["reason"]) for entry in listed[1:]] == [(4, "invalid_json")]
    assert f"is prepared in {datasets.train.parts[0].folder}" in log.text
    preprocess(configure(train_dataset_path=write("b.jsonl", exchanges(1))), DAY).write_reports(Path("out"))
    assert [file.name for file in Path("out").iterdir()] == ["data_report.json"]


def test_inspect_shows_rows_and_what_each_length_would_keep(configure, write, capsys):
    rows = [{"prompt": "q", "completion": "a" * size} for size in (1, 10, 11, 200)]  # 22 tokens more each
    inspect(configure(train_datasets=[write("a.jsonl", rows)], max_seq_len=64), DAY, Path("all.jsonl"), 2)
    shown = capsys.readouterr().out
    assert (shown.count("=== a, row"), "⟦a<|im_end|>⟧" in shown) == (2, True)
    assert [line.split()[:3] for line in shown.splitlines()[-4:]] == [
        ["32", "2", "50.0%"],
        ["64", "3", "75.0%"],
        ["128", "3", "75.0%"],
        ["256", "4", "100.0%"],
    ]
    assert [json.loads(line)["row"] for line in Path("all.jsonl").read_text().splitlines()] == [1, 2, 3]


def test_inspect_works_on_a_terminal_that_knows_only_ascii(configure, write, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    inspect(configure(train_dataset_path=write("a.jsonl", exchanges(1, "é"))), DAY, None, 1)
    assert rb"\xe90" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("strategy", "used_up", "about"), [("interleave_under", "small", 10), ("interleave_over", "big", 315)]
)
def test_an_interleaved_epoch_ends_on_the_draw_that_uses_a_source_up(mix, strategy, used_up, about):
    data = mix(2, 3, 2, mix_strategy=strategy).train
    names = [data[index].source_name for index in data.epoch_order(0, 1)[:]]
    assert names.count(used_up) == SIZES[used_up] and used_up in names[-2:] and abs(len(names) - about) <= 2
    assert data.fingerprint != mix(2, 3, 2).train.fingerprint


def test_concat_takes_the_sources_in_turn_unless_it_shuffles(mix):
    data = mix(mix_strategy="concat").train
    assert list(data.epoch_order(1, None)) == sorted(data.epoch_order(1, 5)) == list(range(120))


def test_a_random_epoch_of_any_size_is_a_stretch_of_the_same_mix(mix, load, write):
    plain = np.concatenate([mix(2, 3, 2).train.epoch_order(epoch, 3) for epoch in range(3)])
    short, vast = (mix(2, 3, 2, mix_strategy="random", num_samples_each_epoch=n).train for n in (50, 10**12))
    assert np.array_equal(short.epoch_order(2, 3), plain[100:150])
    assert len(vast.epoch_order(0, 3)) == 10**12 and np.array_equal(vast.epoch_order(0, 3)[95:333], plain[95:333])
    one = load(
        train_dataset_path=write("one.jsonl", exchanges(4, "a")), mix_strategy="random", num_samples_each_epoch=12
    )
    assert sorted(one.train.epoch_order(0, 3)[:]) == sorted([0, 1, 2, 3] * 3) and one.train.report["rows_used"] == 4

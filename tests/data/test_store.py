"""The cache of prepared examples."""

import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_post.common.errors import InputError, RunError
from paddle_post.data import build, example_record
from paddle_post.data.store import StoreWriter
from tests.data.helpers import CHATML, PAIR, jsonl

ROWS = [{**PAIR, "chosen": f"Colour {number}."} for number in range(20)]


@pytest.fixture
def builds(monkeypatch):
    calls, original = [], build.Builder.build

    def counted(self, records):
        calls.append(1)
        original(self, records)

    monkeypatch.setattr(build.Builder, "build", counted)
    return calls


def test_a_copy_hits_the_cache_and_still_warns(run, tmp_path, builds, log):
    first = run([*ROWS, {**PAIR, "chosen": ""}])
    copy = tmp_path / "copy.jsonl"
    copy.write_bytes(first.path.read_bytes())
    second = run(copy, shuffle=False, max_prompt_len=7)
    assert len(builds) == 1
    assert (second.path, second.fingerprint, second.report) == (copy, first.fingerprint, first.report)
    assert f"{copy}: Dropped 1 row" in log.text
    assert second[-1].row == 20
    assert second[0].replies[0][0].input_ids.dtype == np.int32


def test_whatever_changes_the_examples_makes_a_new_store(run, make_tokenizer):
    cut = {"long_samples": "truncate", "max_seq_len": 40}
    prepared = [
        run(ROWS),
        run(ROWS[::-1]),
        run([{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in ROWS]),
        run(ROWS, make_tokenizer("<s>" + CHATML)),
        run(ROWS, make_tokenizer(CHATML, merges=[("o", "u")])),
        run(ROWS, max_seq_len=52),
        run(ROWS, max_seq_len=52, long_samples="truncate"),
        run(ROWS, max_prompt_len=30, **cut),
        run(ROWS, max_prompt_len=25, **cut),
    ]
    assert len({data.fingerprint for data in prepared}) == len(prepared)


def test_batches_do_not_change_the_result(run, monkeypatch):
    whole = run(ROWS)
    monkeypatch.setattr(build, "_BATCH_CHARACTERS", 500)
    assert list(map(example_record, run(jsonl(ROWS) + "\n"))) == list(map(example_record, whole))


@pytest.mark.parametrize("name", ["ids", "scored", "path_ends", "manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_a_damaged_store_is_rebuilt(run, tmp_path, builds, name, damage):
    expected = list(map(example_record, run(ROWS)))
    (path,) = tmp_path.glob(f"cache/data/*/{name}")
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[:-8] if damage == "cut" else data[:-8] + bytes([data[-8] ^ 1]) + data[-7:])
    assert list(map(example_record, run(ROWS))) == expected
    assert len(builds) == 2


def test_jobs_at_once_build_one_store(run, tmp_path, builds):
    source = tmp_path / "shared.jsonl"
    source.write_text(jsonl(ROWS * 20))
    with ThreadPoolExecutor(4) as pool:
        assert [len(data) for data in pool.map(run, [source] * 4)] == [400] * 4
    assert len(builds) == 1


def test_a_full_disk_leaves_nothing_and_a_kill_is_cleaned_up(run, tmp_path, monkeypatch):
    def fail(self, report):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left.*cache_dir"):
        patch.setattr(StoreWriter, "finish", fail)
        run(ROWS)
    assert not [path for path in (tmp_path / "cache/data").iterdir() if path.is_dir()]

    run(ROWS)
    (store,) = (path.parent for path in tmp_path.glob("cache/data/*/ids"))
    abandoned = store.rename(store.with_name(f".{store.name}.0.partial"))
    assert len(run(ROWS)) == 20
    assert not abandoned.exists()


def test_a_file_that_changes_while_it_is_read_is_not_cached(run, tmp_path, monkeypatch):
    monkeypatch.setattr(StoreWriter, "finish", lambda self, report: (tmp_path / "rows.jsonl").write_text("{}"))
    with pytest.raises(InputError, match="changed while it was read"):
        run(ROWS)
    assert not list(tmp_path.glob("cache/data/*/ids"))


def test_the_layer_imports_no_framework():
    code = "import sys, paddle_post.data; print(sorted({'paddle', 'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

"""The Python interface."""

import json
import re
import sys
import threading

import numpy as np
import pytest

import paddle_post as post
from paddle_post.data.store import batches, workers
from tests.shared_data import ROOT
from tests.tiny import ROWS, assert_identical_run, metrics, read_lines, run, weights, write_rows


@pytest.fixture
def trainer(tiny, tmp_path):
    def make(output="out", data=None, training=None, **more):
        keys = {"global_batch_size": 8, "learning_rate": 1e-3} | (training or {})
        return post.DPOTrainer(
            post.DPOModelArgument(model_name_or_path=tiny.model()),
            post.DPODataArgument(cache_dir=tmp_path / "cache", **data or {}),
            post.DPOTrainingArguments(output_dir=tmp_path / output, **keys),
            **more,
        )

    return make


def test_every_export_loads_without_paddle():
    done = run(
        sys.executable, "-c", "import sys; from paddle_post import *; DPOTrainer; print('paddle' in sys.modules)"
    )
    assert done.stdout == "False\n", done.stderr


def test_the_manuals_examples_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle_post.arguments.settings.user_cache_path", tmp_path.joinpath)
    monkeypatch.setattr("paddle_post.cli.model_flags.user_cache_path", tmp_path.joinpath)
    source = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    names = {"__name__": "examples"}
    exec(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny.model())), names)
    outputs = sorted((tmp_path / "output").iterdir())
    assert [path.name for path in outputs] == ["adapter", "callback", "format", "loss", "merged", "rows"]
    assert all(map(weights, outputs)) and names["compared"]["prompts"] == 4
    assert names["result"]["eval_examples"] == 4 and len(metrics(tmp_path / "output/callback")) < 50


def test_rows_in_memory_give_the_run_that_their_file_does(trainer, tiny, tmp_path):
    files = {"train_dataset_path": tiny.train_path, "dev_dataset_path": tiny.dev_path}
    trainer("file", files, {"do_eval": True}).train()
    rows = (row | {"id": np.int64(number)} for number, row in enumerate(tiny.rows))
    trainer("rows", train_rows=rows, dev_rows=tiny.dev_rows).train()
    assert_identical_run(tmp_path / "rows", tmp_path / "file")
    with pytest.raises(post.InputError, match="differs in the training examples"):
        trainer("rows", train_rows=tiny.rows[1:]).train()


def test_faults_in_rows_name_the_row(trainer, tiny):
    for rows, message in [
        ([tiny.rows[0], {"prompt": {1}}], "train_rows, row 2: it holds a value of type set"),
        ([tiny.rows[0], {"prompt": "a", "chosen": "b"}], r"train_rows-\w+\.jsonl, line 2"),
        ("train.jsonl", "train_rows is a str"),
    ]:
        with pytest.raises(post.InputError, match=message):
            trainer(train_rows=rows).train()
    with pytest.raises(post.InputError, match="train_rows and train_dataset_path both"):
        trainer(data={"train_dataset_path": "a.jsonl"}, train_rows=tiny.rows)


class Recorder(post.Callback):
    def __init__(self):
        self.seen, self.steps = [], 0

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(run, *_):
            self.seen.append(f"{name[3:]} {run.step}")
            self.steps += name == "on_step_end"

        return note

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_events_come_in_order_and_state_survives_a_resume(trainer, tiny):
    first, second, keys = Recorder(), Recorder(), {"global_batch_size": 10, "save_steps": 2, "logging_steps": 2}
    trainer(training=keys, train_rows=tiny.rows, dev_rows=tiny.dev_rows, callbacks=[first]).train()
    assert ", ".join(first.seen) == (
        "train_begin 0, epoch_begin 0, step_begin 0, step_end 1, step_begin 1, step_end 2, epoch_end 2, "
        "log 2, log 2, evaluate 2, save 2, train_end 2"
    )
    trainer(training=keys | {"max_steps": 3}, train_rows=tiny.rows, callbacks=second).train(resume_from_checkpoint=True)
    assert second.seen[:2] == ["train_begin 2", "epoch_begin 2"] and second.steps == 3


def test_a_callback_can_stop_the_run_and_veto_a_save(trainer, tiny, tmp_path):
    class Steer(post.Callback):
        def on_step_end(self, run):
            run.should_save, run.should_stop = False, run.epoch > 0.5

        def on_log(self, run, line):
            line.clear()  # its own copy

    keys, output = {"save_steps": 1, "logging_steps": 9, "logging_first_step": True}, tmp_path / "out"
    result = trainer(training=keys, train_rows=tiny.rows, dev_rows=tiny.dev_rows, callbacks=[Steer]).train()
    assert result["step"] == 2 and list(metrics(output)) == [1, 2] and list(metrics(output, "eval_loss")) == [2]
    assert weights(output) and not list(output.glob("checkpoint-*"))


def test_a_run_killed_after_its_stop_does_not_train_on(trainer, tiny):
    class Stop(post.Callback):
        def on_step_end(self, run):
            run.should_save = run.should_stop = True

        def on_save(self, run, checkpoint):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer(train_rows=tiny.rows, callbacks=[Stop]).train()
    assert trainer(train_rows=tiny.rows).train()["step"] == 1


def test_weights_that_a_callback_changes_are_never_taken_for_the_reference(trainer, tiny, tmp_path, capsys):
    class Meddle(post.Callback):
        def on_train_begin(self, run):
            for weight in run.model.parameters():
                weight.set_value(weight.numpy() / 2)

        def on_step_end(self, run):
            run.should_evaluate = True

    trainer("changed", train_rows=tiny.rows, callbacks=Meddle).train()
    assert capsys.readouterr().err.count("should_evaluate has no effect") == 1
    trainer("plain", training={"max_steps": 1}, train_rows=tiny.rows, callbacks=None).train()
    assert metrics(tmp_path / "plain")[1] == pytest.approx(np.log(2), abs=1e-5) != metrics(tmp_path / "changed")[1]


def test_callbacks_that_would_never_be_called_are_refused(trainer):
    class Misspelt(post.Callback):
        def on_eval(self, run, metrics): ...

    with pytest.raises(post.InputError, match=r"Misspelt\.on_eval would never be called"):
        trainer(callbacks=[Misspelt])
    with pytest.raises(post.InputError, match="a function is not a callback"):
        trainer(callbacks=[lambda run: None])


@pytest.mark.slow
def test_a_custom_format_runs_in_workers_and_is_cached_by_what_it_gives(trainer, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_UNITS", 2)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    path = write_rows(tmp_path / "own.jsonl", [{"Pair": row} for row in tiny.rows] + [{"Pair": None}])
    order, data = tmp_path / "order.txt", {"train_dataset_path": path, "dataset_format": "own"}

    def rewrite(row):
        print("a worker's reply is not disturbed")
        if pair := row.pop("Pair"):
            return dict(zip(["prompt", *order.read_text().split()], pair.values(), strict=True))

    post.register_format("own", rewrite)
    order.write_text("chosen rejected")
    trainer("custom", data).train()
    trainer("plain", train_rows=tiny.rows).train()
    assert_identical_run(tmp_path / "custom", tmp_path / "plain")
    report = json.loads((tmp_path / "custom/data_report.json").read_text())["train"]
    assert (report["rows_used"], report["dropped"]) == (ROWS, {"left_out_by_format": 1})

    monkeypatch.undo()
    order.write_text("rejected chosen")  # neither the data nor the function's code has changed
    trainer("swapped", data).train()
    swapped, plain = (read_lines(tmp_path / name / "metrics.jsonl")[0] for name in ("swapped", "plain"))
    assert swapped["logps/chosen"] == pytest.approx(plain["logps/rejected"])


def test_faults_of_a_custom_format_are_bad_input(trainer, tmp_path):
    path, lock = tmp_path / "own.csv", threading.Lock()
    path.write_text("ask,votes\nWhy?,2\nHow?,many\n")
    post.register_format(
        "table", lambda row: {"prompt": row["ask"], "chosen": "a" * int(row["votes"]), "rejected": "b"}, columns=["ask"]
    )
    with pytest.raises(post.InputError, match=r"own\.csv, line 3.*the format table failed with ValueError"):
        trainer(data={"train_dataset_path": path, "dataset_format": "table"}).train()
    with pytest.raises(post.InputError, match="is a built-in format"):
        post.register_format("alpaca", dict)
    with pytest.raises(post.InputError, match="cannot be sent to the processes"):
        post.register_format("locked", lambda row: lock)

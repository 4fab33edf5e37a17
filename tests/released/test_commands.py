"""Commands read the release's runs, and write what it wrote."""

import html
import json
from pathlib import Path

import pytest

from paddle_post.cli import main
from tests.released.comparing import all_tensors, assert_holds, assert_same_json, assert_same_tensors
from tests.released.jobs import COMMANDS, CONVERSIONS, JOBS, convert, write_output
from tests.released.surface import file_keys, lost, read_json, released


def restore_runs(restore, command):
    for word in command.split():
        if word.startswith(("runs/", "finished/")):
            restore(word)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_replaces_the_releases_output_with_the_same_lines(stored, restore, name):
    restore_runs(restore, COMMANDS[name])
    expected = stored / "outputs" / f"{name}.jsonl"
    Path("outputs").mkdir()
    Path("outputs", expected.name).write_text(expected.read_text().splitlines(keepends=True)[0])
    output = write_output(name)
    assert lost({name: file_keys(output)}, {name: released()["outputs"][name]}) == []
    assert_holds(read_json(output), read_json(expected))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_gives_the_releases_files(stored, restore, name):
    restore_runs(restore, CONVERSIONS[name])
    output, expected = convert(name, Path("converted")), stored / "outputs" / name
    assert {path.name for path in expected.iterdir()} <= {path.name for path in output.iterdir()}
    assert_same_tensors(all_tensors(output), all_tensors(expected))
    assert_same_json(output, expected, ["config.json", "trainer_state.json", "step_scalars.json"])


def test_an_adapter_finds_the_base_that_it_records(stored, restore):
    path = restore("finished/lora") / "adapter_config.json"
    path.write_text(json.dumps(read_json(path) | {"base_model_name_or_path": str(Path("models/qwen2").absolute())}))
    assert main(["merge-lora", "finished/lora", "merged"]) == 0
    assert_same_tensors(all_tensors(Path("merged")), all_tensors(stored / "outputs/merged-adapter"))


@pytest.mark.parametrize("name", ["kto", "packs"])
def test_a_report_shows_the_stored_dev_scores(restore, name):
    folder = restore(JOBS[name].finished)
    assert main(["report", str(folder), "--output", "report.html"]) == 0
    page = html.unescape(Path("report.html").read_text())
    (dev_set,) = read_json(folder / "dev_scores.json")["sets"].values()
    worst = dev_set["worst"][0]
    assert f"Row {worst['row']}" in page and worst["prompt"] in page


def test_one_report_takes_every_stored_run(stored, tmp_path):
    folders = [stored / folder for job in JOBS.values() for folder in (job.output, job.finished)]
    assert main(["report", *map(str, folders), "--output", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(folder.relative_to(stored).as_posix() in page for folder in folders)

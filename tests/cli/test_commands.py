"""The commands as a user meets them."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from paddle_post.cli import main
from paddle_post.common import machine
from tests.launching import isolated
from tests.shared_data import ROOT, shared_file, smollm2
from tests.tiny import ROWS, assert_identical_run, read_lines, run, script

WITHOUT = "import sys; sys.modules.update(dict.fromkeys({})); from paddle_post.cli import main; sys.exit(main())"


def run_without(modules, *arguments):
    return run(sys.executable, "-c", WITHOUT.format(modules), *arguments, cwd=ROOT)


def edited_model(tiny, folder, **changes):
    shutil.copytree(tiny.model(), folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def test_bad_input_is_one_message_and_writes_nothing(tiny, tmp_path, capsys):
    (broken := tmp_path / "broken.jsonl").write_text(tiny.train_path.read_text() + '{"prompt": "a", "chosen": \n')
    output = tmp_path / "out"
    for change, named in [
        ({"train_dataset_path": "absent.jsonl"}, "absent.jsonl"),
        ({"train_dataset_path": broken}, f"line {ROWS + 1}"),
        ({"do_eval": True}, "dev.jsonl"),
        ({"learning_rat": 1}, "learning_rate"),
        ({"model_name_or_path": "./absent"}, "no folder ./absent"),
        ({"model_name_or_path": tmp_path}, "no config.json"),
        ({"model_name_or_path": edited_model(tiny, tmp_path / "gpt", model_type="gpt2")}, "'gpt2' is not supported"),
        ({"model_name_or_path": edited_model(tiny, tmp_path / "deep", num_hidden_layers=3)}, "layers.2"),
        ({"model_name_or_path": edited_model(tiny, tmp_path / "small", vocab_size=200)}, "200 rows"),
        ({"resume_from_checkpoint": tiny.model()}, "not a checkpoint"),
        ({"unified_checkpoint_config": "async"}, "async_save"),
        ({"tensor_parallel_degree": 2}, "paddle.distributed.launch"),
        ({"device": "gpu"}, "no GPU"),
        ({"bf16": True, "fp16": True}, "Choose one"),
    ]:
        assert main(["dpo", str(tiny.config(output, **change))]) == 2
        said = capsys.readouterr().err
        assert named in said.partition("error: ")[2] and "Loading" not in said and not output.exists(), said


def test_an_unknown_hub_name(tiny, tmp_path):
    config = tiny.config(tmp_path / "out", model_name_or_path="nobody/no-such-model")
    result = run(*script(), config, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2 and "nobody/no-such-model" in result.stderr and "Traceback" not in result.stderr


def test_without_paddle_training_says_how_to_install_it_and_data_commands_work(tiny, tmp_path):
    config = tiny.config(tmp_path / "out")
    result = run_without(["paddle"], "dpo", config)
    assert result.returncode == 2 and "pip install '.[cpu]'" in result.stderr and "Traceback" not in result.stderr
    assert run_without(["paddle"], "preprocess", "dpo", config).returncode == 0
    assert run_without(["paddle"], "inspect", "dpo", config, "--json", tmp_path / "rows.jsonl").returncode == 0
    assert [line["row"] for line in read_lines(tmp_path / "rows.jsonl")] == list(range(1, ROWS + 1))


def test_training_needs_no_torch_and_prints_plain_lines(tiny, tmp_path):
    result = run_without(["torch", "transformers", "trl", "datasets"], "dpo", tiny.config(tmp_path / "out"))
    assert result.returncode == 0 and "step 6/6" in result.stderr and "%|" not in result.stderr
    assert "warn" not in result.stderr.lower()


def test_a_terminal_gets_a_bar(tiny, tmp_path):
    reader, writer = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=writer, check=True)
    with subprocess.Popen([*script(), tiny.config(tmp_path / "out")], stderr=writer) as process:
        assert process.wait(120) == 0
    assert "Training:   0%|" in os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(writer)


def test_the_bare_launcher_is_one_process_on_every_core(tiny, tmp_path):
    every_core = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", script()[1]]
    result = run(*isolated('exec "$@"', *launcher, tiny.config(tmp_path / "out")), cwd=tmp_path, env=every_core)
    assert result.returncode == 0, result.stdout
    assert f"one process, {machine._usable_cores()} CPU threads" in result.stdout
    assert run(*script(), tiny.config(tmp_path / "direct"), env=every_core).returncode == 0
    assert_identical_run(tmp_path / "out", tmp_path / "direct")


@pytest.mark.parametrize(("words", "expected"), [([], "preprocess"), (["dpo"], "dpo_beta"), (["score"], "--output")])
def test_help(words, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert expected in capsys.readouterr().out


def test_an_output_file_never_replaces_an_input(tiny, tmp_path):
    rows = shutil.copy(tiny.train_path, tmp_path / "rows.jsonl")
    assert (
        main(["score", "dpo", str(tiny.config(tmp_path / "out", train_dataset_path=rows)), "--output", str(rows)]) == 2
    )
    mixture = tiny.config(tmp_path / "out", train_dataset_path=None, train_datasets=[{"path": tmp_path / "row*"}])
    assert main(["inspect", "dpo", str(mixture), "--json", str(rows)]) == 2
    assert read_lines(rows) == tiny.rows


def test_preprocess_accounts_for_every_hh_rlhf_row(tmp_path):
    data = ["--train_dataset_path", str(shared_file("data/hh_harmless_test.jsonl.gz"))]
    folders = ["--output_dir", str(tmp_path / "out"), "--cache_dir", str(tmp_path / "cache")]
    assert main(["preprocess", "dpo", "--model_name_or_path", smollm2(), *data, *folders]) == 0
    report = json.loads((tmp_path / "out" / "data_report.json").read_text())["train"]
    assert (report["rows_read"], report["rows_used"], sum(report["dropped"].values())) == (2312, 2308, 4)


def test_an_output_file_replaces_only_an_earlier_one(tiny, tmp_path, capsys):
    model, output = shutil.copytree(tiny.model(), tmp_path / "model"), tmp_path / "scores.json"
    command = ["score", "dpo", str(tiny.config(tmp_path / "out", model_name_or_path=model)), "--output"]
    assert main([*command, str(output)]) == main([*command, str(output)]) == 0
    for name in ("config.json", "model.safetensors"):
        assert main([*command, str(model / name)]) == 2 and "not an earlier output" in capsys.readouterr().err
        assert (model / name).read_bytes() == (tiny.model() / name).read_bytes()

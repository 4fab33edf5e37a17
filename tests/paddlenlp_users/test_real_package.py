"""Training beside the real PaddleNLP, in its environment. One process runs all of cases.py, as it is slow to import."""

import json
import os
from pathlib import Path

import pytest

from paddle_post.cli import main
from tests.launching import isolated
from tests.shared_data import ROOT
from tests.tiny import assert_same_run, metrics, run

PYTHON = os.environ.get("PADDLENLP_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="PADDLENLP_PYTHON does not name an interpreter that has PaddleNLP")


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddlenlp_users")
    served = folder / "served/models/community/org/tiny"
    assert main(["convert", str(tiny.model()), str(served), "--to", "paddlenlp", "--max_shard_size", "50KB"]) == 0
    environment = {"PPNLP_HOME": str(folder / "home"), "HF_HOME": str(folder / "hf"), "PYTHONPATH": str(ROOT)}
    environment["no_proxy"] = "127.0.0.1"
    command = [PYTHON, Path(__file__).with_name("cases.py"), tiny.model(), tiny.train_path, tiny.chats_path]
    done = run(*isolated('exec "$@"', *command, ROOT / "docs/paddlenlp.md"), cwd=folder, env=os.environ | environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def found(folder, case):
    outcome = json.loads((folder / "found.json").read_text())[case]
    assert "error" not in outcome, outcome["error"]
    return outcome["value"]


def test_its_arguments_give_the_run_that_ours_do(folder, tiny, tmp_path):
    said = found(folder, "arguments")
    ours = tiny.train(tmp_path / "ours", dpo_beta=0.3, lr_scheduler_type="cosine", warmup_ratio=0.3)
    assert_same_run(folder / "arguments", ours, tiny.model(), without=["eval_loss"])
    assert "fp16_opt_level has no effect" in said and "note has no effect" in said and "local_rank" not in said
    assert list((folder / "arguments" / "runs").glob("vdlrecords.*"))  # its default tracker


def test_every_field_of_its_arguments_is_classed(folder):
    assert found(folder, "unclassified_fields") == []


def test_the_manuals_example_runs(folder):
    assert found(folder, "manual")["dpo_beta"] == 0.2
    assert list(metrics(folder / "output/mine", "eval_loss")) == [2, 4]


def test_its_sft_config_is_accepted(folder):
    assert found(folder, "sft_config")["step"] == 2


def test_what_we_lack_is_refused_by_name(folder):
    keys, schedule, event, control = found(folder, "refusals")
    assert "dataloader_drop_last: true" in keys and "lr_scheduler_type" in schedule and "adamw_mini" in schedule
    assert "Scaler handles on_optimizer_begin" in event and "Cutter set should_epoch_stop" in control


def test_its_callbacks_see_and_steer_the_run(folder):
    seen = found(folder, "events")
    first, second, third = map(list, metrics(folder / "events").items())
    assert seen == [["ScriptArguments", 3, True], first, second, ["saved", 2, 1], ["epoch", 1], third]


def test_its_early_stopping_counts_on_through_a_resume(folder):
    result = found(folder, "early_stopping")
    assert (result["step"], result["best_step"]) == (3, 1)


def test_its_model_names_resolve_through_it(folder):
    result = found(folder, "model_names")
    assert result["losses"] == [result["local"]] * 2
    shards = [name for name in result["fetched"] if name.endswith(".safetensors")]
    assert len(shards) == len(set(shards)) > 1 and (folder / "home/models/org/tiny" / shards[0]).exists()
    assert "Hugging Face did not give" in result["unknown"][0] and "PaddleNLP has no model" in result["unknown"][1]
    assert "could not fetch 'org/failing' (chat_template.jinja: 500" in result["failing"]

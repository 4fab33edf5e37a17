"""Which files are fetched, and what happens when the hub does not give them."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.models.families import folder_of
from tests.tiny import TEMPLATE, read_lines, weights, write_rows
from tests.weights.helpers import assert_same, convert


@pytest.fixture
def model(tiny, tmp_path):
    """In shards, with a template file that overrides the tokenizer config's."""
    folder = convert(tiny.model(), tmp_path / "model", "hf", "--max_shard_size", "40KB")
    (folder / "chat_template.jinja").write_text("Hello. " + TEMPLATE)
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    return folder


def inspect(command, tiny, tmp_path, model, status=0):
    config, output = tiny.config(tmp_path / "out", model_name_or_path=model), tmp_path / "ids.jsonl"
    output.unlink(missing_ok=True)
    said = command("inspect", "dpo", config, "--json", output, status=status).err
    return said, read_lines(output) if output.exists() else None


def test_a_mirror_that_lists_nothing_serves_a_sharded_model(hub, command, model, tiny, tmp_path):
    hub.is_mirror = True
    hub.push("org/model", model)
    assert inspect(command, tiny, tmp_path, "org/model")[1] == inspect(command, tiny, tmp_path, model)[1]
    assert not [name for name in hub.downloads if "safetensors" in name]
    command("convert", "org/model", "copy", "--to", "hf")
    assert_same(weights(tmp_path / "copy"), weights(tiny.model()))
    assert sorted(hub.downloads) == sorted(path.name for path in model.iterdir() if path.suffix != ".bin")


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("org/model", {"model_type": "bloom"}, "'bloom' is not supported"),
        ("org/model", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("baidu/ERNIE-4.5-0.3B-Paddle", {}, "-PT release"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(hub, command, model, tiny, name, change, named):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    hub.push(name, model)
    job = tiny.config(model.parent / "out", model_name_or_path=name)
    for words in (["dpo", job], ["generate", name, "--prompt", "Hi"], ["convert", name, "copy", "--to", "hf"]):
        assert named in command(*words, status=2).err
    assert not [file for file in hub.downloads if "safetensors" in file]


def test_a_family_that_paddlenlp_lacks_is_not_downloaded_for_it(hub, command, tiny):
    hub.push("org/model", folder_of("granitemoe", tiny))
    assert "no model of type" in command("convert", "org/model", "copy", "--to", "paddlenlp", status=2).err
    assert "model.safetensors" not in hub.downloads


def test_named_templates_are_kept_where_the_hub_lists_them(hub, command, model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    for name in ("rag", "tool_use"):
        (model / f"additional_chat_templates/{name}.jinja").write_text(TEMPLATE)
    hub.push("org/model", model)
    for hub.is_mirror, kept in ((True, ["tool_use"]), (False, ["rag", "tool_use"])):
        command("convert", "org/model", copy := tmp_path / kept[0], "--to", "hf")
        assert sorted(path.stem for path in copy.glob("additional_chat_templates/*")) == kept


@pytest.mark.parametrize("outage", ["offline", "down"])
def test_a_cache_without_an_optional_file_is_used_with_a_warning(outage, hub, command, tiny, tmp_path, monkeypatch):
    hub.push("org/model", tiny.model())
    hf_hub_download("org/model", "config.json")
    command("inspect", "dpo", tiny.config(tmp_path / "out", model_name_or_path="org/model"))
    hf_hub_download("org/model", "model.safetensors")
    next(tmp_path.glob("hub-cache/*/snapshots/*/generation_config.json")).unlink()
    hub.is_down = outage == "down"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    said = command("convert", "org/model", "copy", "--to", "hf").err
    assert "but the cache does not: generation_config.json." in said
    assert_same(weights(tmp_path / "copy"), weights(tiny.model()))


def test_a_template_that_fails_to_arrive_never_changes_the_job_silently(hub, command, model, tiny, tmp_path):
    hub.push("org/model", model)
    hub.failing = {"chat_template.jinja"}
    said, _ = inspect(command, tiny, tmp_path, "org/model", status=2)
    assert "the download of org/model failed (chat_template.jinja: " in said and "500" in said
    hub.is_down = True
    assert "chat_template.jinja" in inspect(command, tiny, tmp_path, "org/model")[0].partition("warning: ")[2]
    hub.is_down, hub.failing = False, set()
    assert inspect(command, tiny, tmp_path, "org/model")[1] == inspect(command, tiny, tmp_path, model)[1]


def test_weights_that_do_not_arrive_are_not_blamed_on_the_format(hub, command, model, tiny, tmp_path):
    def refusal():
        return command("generate", "org/model", "--prompt", "Hi", status=2).err.partition("error: ")[2]

    shard = max(model.glob("model-*")).name
    commit = hub.push("org/model", model)
    inspect(command, tiny, tmp_path, "org/model")
    hub.is_down = True
    assert "the download of org/model failed (model.safetensors: it is not in the cache" in refusal()
    hub.is_down, hub.failing = False, {shard}
    assert f"the download of org/model failed ({shard}: " in refusal()
    hub.is_down, hub.failing = True, set()
    assert f"{shard}: it is not in the cache" in refusal()
    hub.is_down = False
    del hub.commits[commit][shard]
    assert f"{shard}: the index names it, and the hub does not have it" in refusal()
    del hub.commits[commit]["model.safetensors.index.json"]
    shutil.rmtree(tmp_path / "hub-cache")
    assert "For a model in another format" in refusal()


def test_a_tokenizer_that_was_never_fetched_is_not_called_absent(hub, command, tiny, tmp_path):
    hub.push("org/model", tiny.model())
    hf_hub_download("org/model", "config.json")
    hub.is_down = True
    assert "tokenizer.json: it is not in the cache" in inspect(command, tiny, tmp_path, "org/model", status=2)[0]


def test_a_data_set_whose_file_fails_says_so_and_its_cache_serves_offline(hub, command, tiny, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", tiny.rows)
    (folder / ".gitattributes").write_text("*.bin binary\n")
    hub.push("datasets/org/set", folder)
    config = tiny.config(tmp_path / "out", train_dataset_path="org/set")
    hub.failing = {"train.jsonl"}
    assert "the download of org/set failed" in command("preprocess", "dpo", config, status=2).err
    hub.failing = set()
    hf_hub_download("org/set", "train.jsonl", repo_type="dataset")
    next(tmp_path.glob("hub-cache/*/snapshots/*/.gitattributes")).unlink()
    hub.is_down = True
    command("preprocess", "dpo", config)
    assert json.loads((tmp_path / "out/data_report.json").read_text())["train"]["rows_used"] == len(tiny.rows)

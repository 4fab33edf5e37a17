"""The types and sizes that published checkpoints have, and that a model saved in float32 by transformers lacks."""

import json

import pytest
import torch
from safetensors.torch import load_file

from paddle_post.models.families import parse_spec
from paddle_post.parallel import shard
from paddle_post.weights.loading.describe import Model, describe_folder
from paddle_post.weights.loading.find import read_config
from paddle_post.weights.tensor_files import StoredTensor, stored_in_bfloat16
from tests.models.families import DPO, build, folder_of, save
from tests.models.helpers import peer_scores, scores
from tests.models.published import PUBLISHED
from tests.weights.helpers import convert, load


@pytest.mark.parametrize(
    ("name", "kept"), [("qwen3_5_text", {"A_log", "dt_bias"}), ("nemotron_h", {"A_log", "dt_bias", "gate.weight"})]
)
def test_decays_and_biased_routers_stay_in_float32_in_a_bfloat16_model(tiny, tmp_path, name, kept):
    run = {"model_name_or_path": folder_of(name, tiny), "save_dtype": "bfloat16", "max_steps": 1, "save_steps": 1}
    output = tiny.train(tmp_path / "out", **DPO | run)
    converted = convert(output / "checkpoint-1", tmp_path / "hf", "hf", "--weights_only", "--dtype", "bfloat16")
    masters = load_file(output / "checkpoint-1" / "model.safetensors")
    assert all(any(key.endswith(ending) for key in masters) for ending in kept)
    for folder in (output, converted):
        for key, weight in load_file(folder / "model.safetensors").items():
            dtype = torch.float32 if key.endswith((*kept, "correction_bias")) else torch.bfloat16
            assert weight.dtype == dtype and weight.equal(masters[key].to(dtype)), key
    assert load(output, "auto").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "fields"), [("Qwen3.5-0.8B", {}), ("gpt-oss-20b", {"quantization_config": {"quant_method": "mxfp4"}})]
)
def test_a_model_whose_config_has_no_type_at_its_top_is_known_to_be_in_bfloat16(name, fields):
    raw = PUBLISHED[name] | fields
    model = Model(raw, parse_spec(raw, name), {})
    assert model.published_dtype == "bfloat16" and model.published_in_bfloat16 == model.spec.tensor_shapes().keys()


def test_a_cpu_holds_transposed_experts_in_bfloat16_as_plan_expects(tiny, tmp_path):
    folder = save(build("gpt_oss").bfloat16(), tiny, tmp_path / "model")
    planned, config = Model(*read_config(folder), {}).published_in_bfloat16, folder / "config.json"
    config.write_text(json.dumps({key: own for key, own in json.loads(config.read_text()).items() if key != "dtype"}))
    model = describe_folder(folder)
    assert {name for name in planned if name.endswith(".weight")} <= stored_in_bfloat16(model.tensors)
    assert model.published_dtype == "bfloat16"
    ours = scores(tiny, tmp_path / "scores", model_name_or_path=folder)
    assert ours == pytest.approx(peer_scores(tiny, load(folder)), rel=1e-5)


def test_a_large_table_is_read_a_few_rows_at_a_time(tiny, tmp_path, monkeypatch):
    folder, sizes, read = folder_of("gemma4_text", tiny), [], StoredTensor.read_into

    def counted(tensor, region, target):
        sizes.append(target.size)
        read(tensor, region, target)

    monkeypatch.setattr(shard, "_NUMBERS_AT_ONCE", 1000)
    monkeypatch.setattr(StoredTensor, "read_into", counted)
    ours = scores(tiny, tmp_path / "scores", model_name_or_path=folder)
    assert max(sizes) <= 1000 and ours == pytest.approx(peer_scores(tiny, load(folder)), rel=1e-5)

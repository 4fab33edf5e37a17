"""QLoRA against LoRA on a model that a plain formula has rounded, and our codes against bitsandbytes'."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from paddle_post.cli import main
from paddle_post.common.errors import InputError
from paddle_post.models.families import parse_spec
from paddle_post.weights.quantizing import check_widths, with_codes
from tests.evaluation.commands import command, untied
from tests.launching import launch_cases
from tests.loading import open_model
from tests.models.helpers import peer_scores, scores
from tests.models.quantized import rounded_model
from tests.tiny import assert_close_weights, assert_identical_run, metrics, weights
from tests.weights.helpers import convert, edit_json, load

bnb = pytest.importorskip("bitsandbytes.functional")

LORA = {"lora": True, "learning_rate": 5e-3, "max_steps": 3, "save_steps": 2}
NF4 = LORA | {"weight_quantize_algo": "nf4"}


def assert_same_adapter_run(actual, expected):
    for key in ("loss", "grad_norm"):
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=1e-4) and metrics(expected, key)
    assert_close_weights(weights(actual), weights(expected), dict.fromkeys(weights(expected), 0))


@pytest.fixture(scope="module")
def base(tiny):
    """NF4's blocks run over its rows' ends."""
    return untied(tiny)


@pytest.fixture(scope="module")
def nf4_base(base, tmp_path_factory):
    return rounded_model(base, tmp_path_factory.mktemp("nf4") / "model", "nf4")


@pytest.fixture(scope="module")
def adapter(tiny, base, tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("qlora") / "out", model_name_or_path=base, **NF4)


@pytest.mark.parametrize(
    ("task", "algorithm", "more"),
    [
        ("dpo", "nf4", {"recompute": True, "ref_model_name_or_path": "other"}),
        ("sft", "weight_only_int8", {"lora_dropout": 0.1}),
        ("kto", "nf4", {"lora_target_modules": ["v_proj"]}),
        ("rm", "nf4", {}),
    ],
)
def test_qlora_trains_as_lora_does_on_the_rounded_model(tiny, tmp_path, task, algorithm, more):
    models = {"model_name_or_path": tiny.model(hidden_size=64)}
    models |= {"ref_model_name_or_path": tiny.model()} if "ref_model_name_or_path" in more else {}
    by_formula = {key: rounded_model(model, tmp_path / key, algorithm) for key, model in models.items()}
    ours = tiny.train(tmp_path / "ours", task, **LORA | more | models, weight_quantize_algo=algorithm)
    assert_same_adapter_run(ours, tiny.train(tmp_path / "plain", task, **LORA | more | by_formula))


def test_qlora_on_two_ranks_trains_as_lora_does_on_the_rounded_model(tiny, base, tmp_path):
    cases = [
        ("nf4", {"sharding": "stage3", "recompute": True}),
        ("weight_only_int8", {"sharding": "stage3"}),
        ("nf4", {"tensor_parallel_degree": 2, "sequence_parallel": True}),  # which cuts through blocks
        ("weight_only_int8", {"tensor_parallel_degree": 2}),
        ("nf4", {"pipeline_parallel_degree": 2}),
    ]
    configs = [
        tiny.config(tmp_path / f"case{number}", model_name_or_path=base, **LORA, weight_quantize_algo=algorithm, **keys)
        for number, (algorithm, keys) in enumerate(cases)
    ]
    for algorithm in dict(cases):
        model = rounded_model(base, tmp_path / f"{algorithm}-model", algorithm)
        tiny.train(tmp_path / algorithm, model_name_or_path=model, **LORA)
    for (algorithm, _), output in zip(cases, launch_cases(2, [("dpo", own) for own in configs]), strict=True):
        assert_same_adapter_run(output, tmp_path / algorithm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_codes_and_scales_are_bitsandbytes(tiny, tmp_path, dtype):
    shutil.copytree(tiny.model(hidden_size=64, intermediate_size=1216), tmp_path / "model")
    peer = load(tmp_path / "model").to(dtype)
    peer.model.layers[0].mlp.up_proj.weight.data[3] = 0
    peer.save_pretrained(tmp_path / "model")
    model = open_model(tmp_path / "model", algorithm="nf4")
    held = with_codes(model.tensors, model.spec, model.quantization, 1)
    for module in model.spec.modules():
        codes, state = bnb.quantize_4bit(peer.get_submodule(module).weight.data, quant_type="nf4")
        np.testing.assert_array_equal(held[f"{module}.codes"].read().ravel(), codes.ravel())
        np.testing.assert_array_equal(held[f"{module}.scales"].read().ravel(), state.absmax)


def test_a_resume_is_bit_for_bit_and_other_rounding_is_another_run(tiny, base, adapter, tmp_path):
    shutil.copytree(adapter / "checkpoint-2", tmp_path / "out" / "checkpoint-2")
    with pytest.raises(InputError, match="weight_quantize_algo"):
        tiny.train(tmp_path / "out", model_name_or_path=base, **LORA)
    assert_identical_run(tiny.train(tmp_path / "out", model_name_or_path=base, **NF4), adapter)


def test_an_adapter_keeps_its_rounded_base_in_every_command(tiny, base, nf4_base, adapter, tmp_path, capsys):
    expected = peer_scores(tiny, PeftModel.from_pretrained(load(nf4_base), adapter))
    assert "rounded to nf4, as in training" in command(capsys, "merge-lora", adapter, tmp_path / "merged")[1]
    np.testing.assert_allclose(peer_scores(tiny, load(tmp_path / "merged")), expected, rtol=1e-5)
    copy = convert(adapter, tmp_path / "copy", "hf")
    for name, own in {"merging": {}, "beside": {"lora": True}}.items():
        np.testing.assert_allclose(scores(tiny, tmp_path / name, model_name_or_path=copy, **own), expected, rtol=1e-5)

    flags = ["--prompt", "red cat", "--max_new_tokens", 20]
    replies = [
        command(capsys, "generate", model, *flags)[0] for model in (adapter, tmp_path / "merged", nf4_base, base)
    ]
    assert replies[0] == replies[1] != replies[2] != replies[3]
    assert command(capsys, "generate", base, *flags, "--weight_quantize_algo", "nf4")[0] == replies[2]

    _, said = command(capsys, "merge-lora", adapter, tmp_path / "whole", "--weight_quantize_algo", "unquantized")
    assert "with its weights as published. The adapter was trained on nf4 weights" in said
    expected = peer_scores(tiny, PeftModel.from_pretrained(load(base), adapter))
    np.testing.assert_allclose(peer_scores(tiny, load(tmp_path / "whole")), expected, rtol=1e-5)


def four_bit_checkpoint(tiny, folder, **options):
    """As transformers saves it; and beside it, what bitsandbytes reads it as."""
    source = tiny.model(hidden_size=128, intermediate_size=192, tie_word_embeddings=False)
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    packed, wide = (shutil.copytree(source, folder / name) for name in ("packed", "wide"))
    model.save_pretrained(packed)
    own = {
        name: bnb.dequantize_4bit(weight.data, weight.quant_state).numpy()
        for name, weight in model.named_parameters()
        if hasattr(weight, "quant_state")
    }
    assert own
    save_file(load_file(wide / "model.safetensors") | own, wide / "model.safetensors")
    return packed, wide


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj"]},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    ],
)
def test_a_checkpoint_in_bitsandbytes_form_trains_as_its_dequantized_weights(tiny, tmp_path, capsys, options):
    packed, wide = four_bit_checkpoint(tiny, tmp_path, **options)
    ours = tiny.train(tmp_path / "ours", model_name_or_path=packed, **LORA)
    assert ("projections in nf4" in capsys.readouterr().err) == ("bnb_4bit_quant_type" not in options)
    assert_same_adapter_run(ours, tiny.train(tmp_path / "plain", model_name_or_path=wide, **LORA))
    for plain in (
        convert(packed, tmp_path / "hf", "hf"),
        tiny.train(tmp_path / "full", model_name_or_path=packed, max_steps=1),
    ):
        assert "quantization_config" not in json.loads((plain / "config.json").read_text())
        for name, values in weights(wide).items():
            np.testing.assert_allclose(weights(plain)[name], values, atol=1e-7 if plain.name == "hf" else 2e-3)


def test_what_cannot_be_quantized_or_read_is_refused_by_name(tiny, tmp_path, capsys):
    def refusal(**changes):
        assert main(["dpo", str(tiny.config(tmp_path / "out", **changes))]) == 2
        return capsys.readouterr().err

    assert "Quantized weights cannot train" in refusal(weight_quantize_algo="nf4")
    assert "weight_only_int8" in refusal(**LORA, weight_quantize_algo="fp4")
    packed, _ = four_bit_checkpoint(tiny, tmp_path)
    tensors = load_file(packed / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight.absmax"]
    save_file(tensors, packed / "model.safetensors")
    assert "up_proj.weight are damaged: 'absmax' is missing" in refusal(model_name_or_path=packed)
    edit_json(packed / "config.json", quantization_config={"quant_method": "gptq"})
    assert "bitsandbytes' 4-bit ones are read" in refusal(model_name_or_path=packed)

    model = open_model(tiny.model(), algorithm="nf4")
    with pytest.raises(InputError, match=r"13 inputs of model\.layers\.0\.mlp\.down_proj"):
        check_widths(parse_spec(model.raw_config, ""), model.quantization, 4)

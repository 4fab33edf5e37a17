"""A checkpoint in FP8 or MXFP4 behaves as the plain one with the same numbers does."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paddle_post.common.errors import InputError
from paddle_post.weights.loading.describe import Model, describe_folder
from paddle_post.weights.loading.find import read_config
from paddle_post.weights.paddlenlp.views import Flattened
from paddle_post.weights.scaled_floats import from_scaled_floats
from paddle_post.weights.tensor_files import read_file, stored_in_bfloat16
from tests.evaluation.commands import command
from tests.launching import launch_cases
from tests.models.families import DPO, assert_same_update, folder_of
from tests.tiny import assert_identical_run, metrics
from tests.weights.helpers import convert, edit_json, logits
from tests.weights.test_multimodal import stored as stored_in

BLOCK = [8, 24]  # which leaves most matrices with ragged last blocks
FORMS = {
    "deepseek_v3": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "gemma3": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "gpt_oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}
MTP = "model.layers.3.mlp.up_proj.weight"


def in_fp8(weight, block):
    """The codes, the scales, and the numbers that they stand for, by a loop over the blocks in float64."""
    (height, width), exact = block or weight.shape, torch.empty(weight.shape, dtype=torch.float64)
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
    for row, column in np.ndindex(scales.shape):
        part = (slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
        scales[row, column] = weight[part].abs().max() / 448
        codes[part] = (weight[part] / scales[row, column]).to(codes.dtype)
        exact[part] = codes[part].double() * scales[row, column].double()
    return codes, scales if block else scales.reshape(()), exact.float()


def random_mxfp4(experts, inputs, outputs):
    """The blocks, the scales, and the numbers that transformers makes of them."""
    shape, generator = (experts, outputs, inputs // 32), torch.manual_seed(outputs)
    blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
    scales = torch.randint(119, 124, shape, generator=generator).byte()
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def read(tmp_path, tensors, **form):
    save_file(tensors, tmp_path / "weights.safetensors")
    (tensor,) = from_scaled_floats(read_file(tmp_path / "weights.safetensors"), form, tmp_path).values()
    return tensor


def assert_reads_as(tensor, expected):
    draws = np.random.default_rng(0)
    np.testing.assert_array_equal(tensor.read(), expected)
    for axes in draws.integers(1, expected.ndim + 1, 40):
        region = tuple(slice(*sorted(draws.integers(0, size + 1, 2).tolist())) for size in expected.shape[:axes])
        np.testing.assert_array_equal(tensor.read(region), expected[region])


@pytest.mark.parametrize("block", [[128, 128], [8, 24], [1, 32], None])
def test_any_region_of_fp8_is_the_formulas(tmp_path, block):
    torch.manual_seed(0)
    experts = [in_fp8(torch.randn(150, 136), block) for _ in range(3)]
    for codes, scales, exact in (experts[0], map(torch.stack, zip(*experts, strict=True))):
        tensor = read(tmp_path, {"w": codes, "w_scale_inv": scales}, weight_block_size=block)
        assert_reads_as(tensor, exact.numpy())


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "exponents"])
def test_fp8_is_read_as_transformers_reads_it(tmp_path, kind):
    codes, scales, _ = in_fp8(torch.randn(256, 128, generator=torch.manual_seed(0)), [128, 128])
    scales = torch.tensor([[120], [131]]).byte() if kind == "exponents" else scales.to(getattr(torch, kind))
    theirs = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert_reads_as(read(tmp_path, {"w": codes, "w_scale_inv": scales}), theirs.numpy())


def test_any_region_of_mxfp4_is_transformers(tmp_path):
    blocks, scales, theirs = random_mxfp4(3, 64, 70)
    tensor = read(tmp_path, {"w_blocks": blocks, "w_scales": scales})
    assert_reads_as(tensor, theirs.numpy())
    assert_reads_as(Flattened(tensor), theirs.numpy().reshape(-1, 70))


@cache
def published(name, tiny):
    """The folder of a quantized model, and that of the same numbers in float32."""
    base, form = folder_of(name, tiny), FORMS[name]
    quantized, plain = (shutil.copytree(base, tiny.folder / f"{kind}-{name}") for kind in ("quantized", "dequantized"))
    tensors = load_file(base / "model.safetensors")
    if name == "deepseek_v3":
        tensors[MTP] = torch.randn(20, 32, generator=torch.manual_seed(0))
    stored = dict(tensors)
    for key, weight in list(tensors.items()):
        if name == "gpt_oss":
            if weight.ndim == 3:
                del stored[key]
                stored[f"{key}_blocks"], stored[f"{key}_scales"], tensors[key] = random_mxfp4(*weight.shape)
        elif "_proj" in key and weight.ndim == 2 and "vision" not in key and "projector" not in key:
            stored[key], stored[f"{key}_scale_inv"], tensors[key] = in_fp8(weight, form["weight_block_size"])
            if form["activation_scheme"] == "static":
                stored[key.replace(".weight", ".activation_scale")] = torch.ones(())
    tensors |= {MTP: tensors[MTP].bfloat16()} if MTP in tensors else {}
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    edit_json(quantized / "config.json", quantization_config=form)
    return quantized, plain


def assert_same_files(actual, expected):
    ours, theirs = stored_in(actual), stored_in(expected)
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == tensor.dtype and ours[name].equal(tensor) for name, tensor in theirs.items())
    assert "quantization_config" not in (actual / "config.json").read_text()


@pytest.mark.parametrize("name", FORMS)
def test_it_trains_converts_and_generates_as_the_plain_model_does(tiny, tmp_path, capsys, name):
    quantized, plain = folders = published(name, tiny)
    ours, theirs = (tiny.train(tmp_path / base.name, model_name_or_path=base, **DPO, save_steps=2) for base in folders)
    assert_identical_run(ours, theirs)
    for saved in (ours, ours / "checkpoint-2"):
        assert_same_files(saved, theirs)
    assert_same_files(converted := convert(quantized, tmp_path / "converted", "hf", "--dtype", "float32"), plain)
    np.testing.assert_array_equal(*(logits(AutoModelForCausalLM.from_pretrained(own)) for own in (converted, plain)))
    replies = [command(capsys, "generate", base, "--prompt", "Hi", "--max_new_tokens", 6)[0] for base in folders]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("name", "algorithm"), [("deepseek_v3", "weight_only_int8"), ("gemma3", None), ("gpt_oss", "nf4")]
)
def test_an_adapter_trains_on_it_and_merges(tiny, tmp_path, capsys, name, algorithm):
    lora, outputs = {"lora": True, "lora_rank": 2, "weight_quantize_algo": algorithm}, []
    for base in published(name, tiny):
        outputs.append(tiny.train(tmp_path / base.name, model_name_or_path=base, **DPO | lora))
        command(capsys, "merge-lora", outputs[-1], outputs[-1].with_suffix(".merged"))
    assert metrics(outputs[0], "grad_norm") == metrics(outputs[1], "grad_norm")
    assert_same_files(*(output.with_suffix(".merged") for output in outputs))


@pytest.mark.thorough
def test_each_rank_reads_its_own_part(tiny, tmp_path):
    layouts = [{"tensor_parallel_degree": 2}, {"expert_parallel_degree": 2, "sharding": "stage3"}]
    cases = [(name, keys) for keys in layouts for name in ("deepseek_v3", "gpt_oss")]
    configs = [
        ("dpo", tiny.config(tmp_path / str(number), model_name_or_path=published(name, tiny)[0], **DPO | keys))
        for number, (name, keys) in enumerate(cases)
    ]
    for (name, _), output in zip(cases, launch_cases(2, configs), strict=True):
        plain = published(name, tiny)[1]
        alone = tiny.train(tmp_path / name, model_name_or_path=plain, **DPO)
        assert metrics(output, "grad_norm") == pytest.approx(metrics(alone, "grad_norm"), rel=1e-4)
        assert_same_update(*(stored_in(folder) for folder in (output, alone, plain)))


def test_plan_knows_that_a_cpu_cannot_keep_dequantized_weights_in_bfloat16(tiny, tmp_path):
    folder = shutil.copytree(published("gemma3", tiny)[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    narrowed = {name: own.bfloat16() if own.dtype == torch.float32 else own for name, own in tensors.items()}
    save_file(narrowed, folder / "model.safetensors")
    edit_json(folder / "config.json", dtype="bfloat16")
    planned, loaded = Model(*read_config(folder), {}).published_in_bfloat16, describe_folder(folder).tensors
    assert planned == stored_in_bfloat16(loaded) and 0 < len(planned) < len(loaded)


@pytest.mark.parametrize("fault", ["weight_scale_inv is missing", r"weight_block_size is \(128, 128\)", "two positive"])
def test_scales_that_do_not_fit_are_refused_by_name(tiny, tmp_path, fault):
    folder = shutil.copytree(published("deepseek_v3", tiny)[0], tmp_path / "model")
    if "missing" in fault:
        tensors = load_file(folder / "model.safetensors")
        del tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
        save_file(tensors, folder / "model.safetensors")
    else:
        block = [128, 128] if "128" in fault else [0]
        edit_json(folder / "config.json", quantization_config=FORMS["deepseek_v3"] | {"weight_block_size": block})
    with pytest.raises(InputError, match=rf"model\.layers\.\d.*{fault}"):
        describe_folder(folder)

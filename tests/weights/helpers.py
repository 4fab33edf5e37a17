import argparse
import json
import shutil

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from paddle_post.cli import convert_command
from tests.shared_data import shared_file

IDS = [[1, 17, 90, 33, 5, 64, 127, 8, 8, 41, 77, 2]]
FUSED = ("--fuse_attention_qkv", "--fuse_attention_ffn")


def convert(source, destination, to, *options):
    parser = argparse.ArgumentParser()
    convert_command.add_arguments(parser)
    convert_command.run(parser.parse_args([str(source), str(destination), "--to", to, *map(str, options)]))
    return destination


def sample(name):
    return shared_file(f"paddlenlp/{name}")


def writable_copy(name, destination):
    destination.mkdir()
    for path in sample(name).iterdir():
        shutil.copyfile(path, destination / path.name)
    return destination


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expected(name):
    return load_file(sample(name) / "expected.safetensors")


def shards(folder, stem="model"):
    """Read by the safetensors package, not by our reader."""
    return {name: values for path in folder.glob(f"{stem}*.safetensors") for name, values in load_file(path).items()}


def assert_same(actual, wanted):
    assert actual.keys() == wanted.keys() and wanted
    for name, values in wanted.items():
        np.testing.assert_array_equal(actual[name], values, err_msg=name, strict=True)


def load(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.numpy()


def save_random_model(folder, model_type="llama", **fields):
    """With every matrix square, or as `fields` say: no shape then tells which way round it is."""
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "rope_theta": 700.0, "max_position_embeddings": 64}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(sizes | heads | fields)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained(folder)
    return folder

"""Peak memory and time of whole `convert` processes, for a random model and one with ten times its layers."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.measure import measure

from paddle_post.common.files import write_json
from paddle_post.models.families import parse_spec
from paddle_post.weights.checkpoint_format import MOMENTS, RunState, seal
from paddle_post.weights.paddlenlp.training_state import StepScalars
from paddle_post.weights.tensor_files import TensorWriter

# The options of the way to PaddleNLP; each result is then converted back.
_CASES = {
    "fused safetensors": ["--weights_only", "--fuse_attention_qkv", "--fuse_attention_ffn"],
    "bfloat16 .pdparams": ["--weights_only", "--pdparams", "--dtype", "bfloat16"],
    "with optimizer": [],
}


def write_checkpoint(folder: Path, layers: int, width: int, vocabulary: int) -> int:
    """Returns the number of parameters."""
    raw = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width * 11 // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    folder.mkdir()
    write_json(folder / "config.json", raw)
    shapes = parse_spec(raw, "the benchmark's model").tensor_shapes()
    moments = {f"{name}/{moment}": shape for name, shape in shapes.items() for moment in MOMENTS}
    random, digests = np.random.default_rng(0), {}
    for file, entries in (("model.safetensors", shapes), ("optimizer.safetensors", moments)):
        writer = TensorWriter(folder / file, entries)
        for name, shape in entries.items():
            writer.write(name, random.random(shape, np.float32))
        digests[file] = writer.digest
    RunState(step=1).write(folder)
    StepScalars(beta1_power=0.9**2, beta2_power=0.999**2, next_learning_rate=1e-6).write(folder)
    seal(folder, digests)
    return sum(int(np.prod(shape)) for shape in shapes.values())


def convert(source: Path, destination: Path, to: str, options: list[str]) -> dict[str, float]:
    cost = measure([sys.executable, "-m", "paddle_post", "convert", source, destination, "--to", to, *options])
    written = sum(path.stat().st_size for path in destination.iterdir()) / 2**20
    return {"written_mib": round(written), "peak_mib": round(cost.peak_gib * 1024), "seconds": round(cost.seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="Of the smaller model.")
    parser.add_argument("--width", type=int, default=1024, help="A multiple of 32.")
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--scratch", type=Path, help="Where the files go; the defaults need 9 GB.")
    args = parser.parse_args()
    for layers in (args.layers, 10 * args.layers):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            ours, theirs, back = (Path(scratch, name) for name in ("ours", "paddlenlp", "back"))
            model = {"layers": layers, "parameters": write_checkpoint(ours, layers, args.width, args.vocabulary)}
            for case, options in _CASES.items():
                for source, destination, to, flags in ((ours, theirs, "paddlenlp", options), (theirs, back, "hf", [])):
                    result = convert(source, destination, to, flags)
                    print(json.dumps({**model, "case": case, "to": to, **result}), flush=True)
                shutil.rmtree(theirs)
                shutil.rmtree(back)


if __name__ == "__main__":
    main()

"""The flags of `convert`. It never imports Paddle."""

import argparse
import math
import re
from dataclasses import fields
from pathlib import Path

from paddle_post.cli.model_flags import DTYPES, add_revision_flag, number

_beta = number("a number that is at least 0 and below 1", lambda value: 0 <= value < 1)
_rate = number("a number that is at least 0", lambda value: 0 <= value < math.inf)
_SIZE_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="A model, checkpoint or LoRA adapter: a folder or a Hugging Face name.")
    add("destination", metavar="DST", type=Path, help="A new or empty folder.")
    about = "Whose files to write. Ours are hf, and vllm is for an adapter on experts."
    add("--to", required=True, choices=("hf", "paddlenlp", "vllm"), help=about)
    add("--dtype", choices=DTYPES, help="The weights' dtype. Default: the source's.")
    add("--max_shard_size", type=byte_size, metavar="SIZE", help="As in 500MB or 2GiB. Default: 5GB of weights.")
    add("--weights_only", action="store_true", help="Leave a checkpoint's optimizer and run state out.")
    add("--base_model", metavar="MODEL", help="An adapter's base model. Default: the one that it records.")
    add_revision_flag(add)

    add = parser.add_argument_group("with --to paddlenlp").add_argument
    add("--fuse_attention_qkv", action="store_true", help="Store q, k and v as qkv_proj.")
    add("--fuse_attention_ffn", action="store_true", help="Store gate and up as gate_up_fused_proj.")
    add("--pdparams", action="store_true", help="Write model_state.pdparams instead of safetensors.")
    for name in ("--adam_beta1", "--adam_beta2"):
        add(name, type=_beta, metavar="BETA", help="The resumed run's value. Default: the checkpoint's.")
    add("--next_learning_rate", type=_rate, metavar="RATE", help="The first resumed step's. Default: the checkpoint's.")


def run(args: argparse.Namespace) -> None:
    from paddle_post.weights.convert import ConvertOptions, convert  # not needed for --help

    options = ConvertOptions(**{field.name: getattr(args, field.name) for field in fields(ConvertOptions)})
    convert(args.source, args.destination, options)


def byte_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([A-Z]*)", text.upper())
    size = int(float(match[1]) * _SIZE_UNITS.get(match[2], 0)) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 5GB or 2GiB")
    return size

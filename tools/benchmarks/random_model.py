"""Models with random weights. One has Qwen3.5-0.8B's shape, for a machine that cannot download the real one."""

import shutil
from pathlib import Path
from typing import Any

from paddle_post.common.files import write_json
from paddle_post.models.families import parse_spec
from paddle_post.weights.starting_weights import random_weights
from paddle_post.weights.tensor_files import TensorWriter

RANDOM_QWEN = "random-Qwen3.5-0.8B"
_TEXT_MODEL = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}


def random_qwen(parent: Path, tokenizer_from: Path) -> Path:
    """Writes it once. Its tokenizer is another model's, whose ids are the first of its vocabulary."""
    folder = parent / RANDOM_QWEN
    if (folder / "config.json").exists():  # which is written last
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_from / name, folder)
    write_random_model(folder, _TEXT_MODEL)
    return folder


def write_random_model(folder: Path, config: dict[str, Any], seed: int = 0) -> None:
    spec = parse_spec(config, folder.name)
    writer = TensorWriter(folder / "model.safetensors", spec.tensor_shapes(), "BF16")
    for name, tensor in random_weights(spec, seed).items():
        writer.write(name, tensor.read())
    write_json(folder / "config.json", config)

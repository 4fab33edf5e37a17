"""Very small random models and rows for them. The archive carries them, since a run is known by their bytes."""

import json
import random
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

WORDS = "red green blue cat dog sun rain yes no tea".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Llama 3's, it writes the date, which a run must keep on any later day.
DATED_TEMPLATE = "{{ strftime_now('%Y%m%d') }}\n" + TEMPLATE

_SIZES = {
    "vocab_size": 83,
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT = {"original_max_position_embeddings": 64}
# Published configs write rope_theta with and without a point, and a digest can tell the two apart.
_CONFIGS = {
    "plain": {"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 1},  # PaddleNLP can hold it
    "llama": {"model_type": "llama", "rope_theta": 500000.0, "rope_scaling": _LLAMA3 | _SHORT, "mlp_bias": True},
    "qwen2": {
        "model_type": "qwen2",
        "rope_scaling": {"type": "yarn", "factor": 8.0} | _SHORT,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
    "qwen3": {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1000000}},
    "mistral": {
        "model_type": "mistral",
        "sliding_window": 96,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    },
}


def write_models(folder):
    tokenizer = _tokenizer()
    for seed, (name, own) in enumerate(_CONFIGS.items()):
        path, config = folder / name, _SIZES | own
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
        with torch.no_grad():
            for key, weight in model.named_parameters():
                if weight.ndim == 1:
                    weight.uniform_(*((-0.2, 0.2) if key.endswith("bias") else (0.7, 1.3)))
        model.save_pretrained(path)
        (path / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
        tokenizer.save(str(path / "tokenizer.json"))
        tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
        (path / "tokenizer_config.json").write_text(json.dumps(tokens | {"chat_template": TEMPLATE}))


def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_SIZES["vocab_size"],
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=list(string.ascii_lowercase + string.digits),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["system\nuser\nassistant\n" * 3, " ".join(WORDS * 2)], trainer)
    return tokenizer


def write_data(folder):
    folder.mkdir()
    pairs = _pairs(19)
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in pairs]
    tie = pairs[0] | {"rejected": pairs[0]["chosen"]}  # so that the data report has a row to drop
    files = {"train": [*pairs[:14], tie], "dev": pairs[14:], "chats": chats[:14], "dev_chats": chats[14:]}
    for name, rows in files.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "dated.jinja").write_text(DATED_TEMPLATE)
    Path(folder, "prompts.txt").write_text("red cat\nsun rain tea\n")


def _pairs(count):
    """Of one or two turns, half of them with a system prompt. The better replies have words of their own."""
    rng = random.Random(0)

    def turn(role, words=WORDS):
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(1, 4)))}

    rows = []
    for index in range(count):
        prompt = [{"role": "system", "content": "be brief"}] * (index % 2) + [turn("user")]
        if index % 3 == 0:
            prompt += [turn("assistant"), turn("user")]
        replies = {"chosen": [turn("assistant", WORDS[:5])], "rejected": [turn("assistant", WORDS[5:])]}
        rows.append({"prompt": prompt} | replies)
    return rows

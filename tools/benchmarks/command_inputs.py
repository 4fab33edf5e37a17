"""The inputs of tools/benchmark_commands.py: random models, and rows that are cut at random from a real text."""

import io
import json
import random
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from tokenizers import ByteLevelBPETokenizer

from benchmarks.gsm8k_reward import calculate
from benchmarks.measure import TOOLS, measure
from benchmarks.random_model import write_random_model
from benchmarks.rows import Row, write_rows
from paddle_post.common.files import value_digest, write_json
from paddle_post.episodes.schemas import function_schema

TEXT_FILE = "kto_en_demo.json"
_VOCABULARY = 8192
_MARKERS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = TOOLS.parent / "paddle_post" / "data" / "tokens" / "templates" / "chatml.jinja"
_DENSE = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": _VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


def command_line(words: Sequence[object], keys: dict[str, Any]) -> list[str]:
    """The arguments of `paddle-post`. A key whose value is True is a switch."""
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in keys.items()]
    return [*map(str, words), *flags]


class Inputs:
    """Each method writes an input the first time that it is asked for, and returns its path."""

    def __init__(self, folder: Path, text_file: Path) -> None:
        self._folder, self._text_file = folder, text_file
        self._random = random.Random()

    def _once(self, write: Callable[[Path], object], *name: object, suffix: str = "") -> Path:
        path = self._folder / f"{'_'.join(map(str, name))}{suffix}"
        if not path.exists():
            partial = path.with_name(f"partial_{path.name}")
            shutil.rmtree(partial, ignore_errors=True)
            (self._folder if suffix else partial).mkdir(parents=True, exist_ok=True)
            self._random.seed(path.name)
            write(partial)
            partial.rename(path)
        return path

    @cached_property
    def _texts(self) -> list[str]:
        return [turn["content"] for row in json.loads(self._text_file.read_bytes()) for turn in row["messages"]]

    @cached_property
    def _words(self) -> list[str]:
        return " ".join(self._texts).split(" ")

    def _text(self, words: int) -> str:
        """A run of about that many words."""
        count = self._random.randint(words // 2, words * 3 // 2)
        start = self._random.randrange(len(self._words))
        return "So " + " ".join(self._words[(start + place) % len(self._words)] for place in range(count))

    def tokenizer(self, kind: str = "bpe") -> Path:
        """Byte-level BPE, or `sentencepiece` with Llama 2's rules."""

        def write(folder: Path) -> None:
            config = {"eos_token": _MARKERS[1], "chat_template": _TEMPLATE.read_text()}
            if kind == "bpe":
                backend = ByteLevelBPETokenizer()
                backend.train_from_iterator(self._texts, _VOCABULARY, show_progress=False, special_tokens=_MARKERS)
                backend.save(str(folder / "tokenizer.json"))
            else:
                (folder / "tokenizer.model").write_bytes(_sentencepiece_model(self._texts))
                config["tokenizer_class"] = "LlamaTokenizer"
            write_json(folder / "tokenizer_config.json", config)

        return self._once(write, "tokenizer", kind)

    def model(self, seed: int = 0, has_weights: bool = True, **changes: Any) -> Path:
        config, tokenizer = _DENSE | changes, self.tokenizer()

        def write(folder: Path) -> None:
            shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
            write_random_model(folder, config, seed) if has_weights else write_json(folder / "config.json", config)

        return self._once(write, "model", value_digest([config, seed, has_weights])[:8])

    def rows(self, kind: str, count: int, words: int = 45, turns: int = 1) -> Path:
        """`words` is the mean length of a reply, and `turns` the number of replies or calls in a conversation."""

        def turn(role: str) -> Row:
            return {"role": role, "content": self._text(words if role == "assistant" else 20)}

        def call() -> list[Row]:
            function = {"name": "calculate", "arguments": {"expression": "2+3"}}
            reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
            return [reply, {"role": "tool", "name": "calculate", "content": self._text(words) if words else "5"}]

        kinds: dict[str, Callable[[int], Row]] = {
            "chats": lambda _: {"messages": [turn(role) for role in ("user", "assistant") * turns]},
            "pairs": lambda _: {"prompt": self._text(20), "chosen": self._text(words), "rejected": self._text(words)},
            "labels": lambda row: {"prompt": self._text(20), "completion": self._text(words), "label": row % 2 == 0},
            "lists": lambda _: {
                "prompt": self._text(20),
                "responses": [self._text(words) for _ in range(4)],
                "ranks": [0, 1, 2, 3],
            },
            "prompts": lambda _: {"prompt": self._text(20)},
            "choices": lambda _: {"question": self._text(30), "choices": [self._text(5) for _ in "ABCD"], "right": 0},
            "calls": lambda _: {
                "messages": [turn("user"), *(message for _ in range(turns) for message in call()), call()[0]],
                "tools": [function_schema(calculate, "calculate")],
            },
        }
        name = kind, count, words, turns
        return self._once(lambda path: write_rows(path, map(kinds[kind], range(count))), *name, suffix=".jsonl")

    def trained(self, task: str, model: Path, rows: Path, **keys: Any) -> Path:
        """The output of a short run."""

        def write(folder: Path) -> None:
            given = {"model_name_or_path": model, "train_dataset_path": rows, "output_dir": folder, "device": "cpu"}
            given |= {"cache_dir": self._folder / "cache", "global_batch_size": 2, "save_strategy": "no", **keys}
            measure([sys.executable, "-m", "paddle_post", *command_line([task], given)])

        return self._once(write, task, value_digest([model.name, rows.name, str(keys)])[:8])

    def agent(self) -> Path:
        """A model that calls the calculator in every turn."""
        rows = self.rows("calls", 80, words=0, turns=3)
        return self.trained("sft", self.model(), rows, learning_rate=1e-3, bf16=True)

    def long_run(self, run: Path, steps: int) -> Path:
        """A copy of a run of one step, whose logs repeat that step."""

        def write(folder: Path) -> None:
            shutil.copytree(run, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
            for name in ("metrics.jsonl", "rollouts.jsonl"):
                lines = list(map(json.loads, (run / name).read_bytes().splitlines()))
                write_rows(folder / name, (self._at_step(line, step + 1) for step in range(steps) for line in lines))

        return self._once(write, run.name, steps)

    def _at_step(self, line: Row, step: int) -> Row:
        noisy = {key: value * self._random.random() for key, value in line.items() if isinstance(value, float)}
        return line | noisy | {"step": step}

    def tasks(self, items: int) -> Path:
        """A folder with one multiple-choice task for lm-eval, named `cut_text`."""
        files = {"data_files": {"test": str(self.rows("choices", items))}}
        task = {"task": "cut_text", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
        text = yaml.safe_dump(task | {"doc_to_target": "right"})
        return self._once(lambda folder: (folder / "cut_text.yaml").write_text(text), "tasks", items)


def _sentencepiece_model(texts: list[str]) -> bytes:
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=_VOCABULARY,
        hard_vocab_limit=False,
        control_symbols=_MARKERS,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()

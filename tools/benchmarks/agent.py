"""The model of the case with tools: one that has been taught to solve a GSM8K problem in two calls and a last turn.

It is trained once, before anything is timed, and both trainers start from it. It takes Qwen2.5's chat template, because
TRL reads calls only under templates that it knows.
"""

import importlib.resources
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import rows
from benchmarks.gsm8k_reward import calculate
from benchmarks.measure import TOOLS, measure
from paddle_post.episodes.schemas import function_schema

AGENT = "SmolLM2-135M-Instruct after a warm-up with a calculator"
_STEP = re.compile(r"<<([^=<>]*)=[^<>]*>>")  # as GSM8K marks the arithmetic in a solution
_WARMUP_ROWS = 64


def warmed_up(folder: Path, base: Path, problems: Path) -> Path:
    if (model := folder / "calculator_agent").exists():
        return model
    template = importlib.resources.files("trl") / "chat_templates" / "qwen2_5.jinja"
    command = ["env", f"PYTHONPATH={TOOLS.parent}", sys.executable, "-m", "paddle_post"]
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as work:
        data = rows.write_rows(Path(work, "rows.jsonl"), islice(_episodes(problems), _WARMUP_ROWS))
        settings = {"model_name_or_path": base, "train_dataset_path": data, "chat_template": template, "lora": True}
        settings |= {"output_dir": f"{work}/adapter", "cache_dir": f"{work}/cache", "device": "cpu"}
        settings |= {"global_batch_size": 4, "learning_rate": 2e-3, "lora_rank": 16}
        Path(work, "args.json").write_text(json.dumps(settings, default=str))
        measure([*command, "sft", f"{work}/args.json"])
        measure([*command, "merge-lora", f"{work}/adapter", model])
    return model


def _episodes(path: Path) -> Iterator[rows.Row]:
    """The worked solutions of two steps, from the end of the file, where no timed prompt comes from."""
    for problem in map(json.loads, reversed(path.read_bytes().splitlines())):
        if len(parts := _STEP.split(problem["answer"])) != 5:
            continue
        messages: list[rows.Row] = [{"role": "user", "content": problem["question"]}]
        for expression in parts[1::2]:  # with text before a call, so small a model often ends its turn without one
            call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "calculate", "content": calculate(expression)})
        messages.append({"role": "assistant", "content": parts[-1].strip()})
        yield {"messages": messages, "tools": [function_schema(calculate, "calculate")]}

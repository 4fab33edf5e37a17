"""The cases of tools/benchmark_commands.py. Each makes a job from the inputs and a size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.command_inputs import Inputs

_HERE = Path(__file__).parent
_REWARD = f"{_HERE / 'command_rewards.py'}:reward"
_SAMPLING = {"num_generations": 4, "max_completion_length": 32}
_ONLINE = _SAMPLING | {"reward_funcs": _REWARD, "global_batch_size": 4}
_EPISODES = _ONLINE | {"tools": f"{_HERE / 'gsm8k_reward.py'}:calculate", "max_completion_length": 3000}
_EPISODES |= {"max_tool_calling_iterations": 4, "temperature": 0.1}  # so low that the calls are well formed
_EXPERTS: dict[str, Any] = {"model_type": "granitemoe", "intermediate_size": 256}
_EXPERTS |= {"num_local_experts": 32, "num_experts_per_tok": 8}
_HYBRID: dict[str, Any] = {"model_type": "qwen3_5_text", "full_attention_interval": 2}
_HYBRID |= {"num_attention_heads": 4, "head_dim": 128}
_HYBRID |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_WIDE: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 2816}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "tie_word_embeddings": False}
_30B_EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
_30B_EXPERTS |= {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}


class Job(NamedTuple):
    """A command. It runs in an empty folder."""

    words: list[Any]
    keys: dict[str, Any]


@dataclass(frozen=True)
class Case:
    size: int  # of the smaller input
    unit: str
    job: Callable[[Inputs, int], Job]
    in_python: bool = False  # whether it is timed through Python too
    resume: dict[str, Any] = field(default_factory=dict)  # the changed keys of a second run in the same folder


def _settings(model: Path, rows: Path, **keys: Any) -> dict[str, Any]:
    return {"model_name_or_path": model, "train_dataset_path": rows, "cache_dir": "cache", "bf16": True, **keys}


def _train(task: str, model: Path, rows: Path, **keys: Any) -> Job:
    usual = {"output_dir": "output", "device": "cpu", "global_batch_size": 8, "save_strategy": "no"}
    return Job([task], _settings(model, rows, **usual | keys))


def _prepare(task: str, tokenizer: Path, rows: Path, command: str = "preprocess", **keys: Any) -> Job:
    return Job([command, task], _settings(tokenizer, rows, output_dir="output", max_seq_len=2**20, **keys))


def _sample(inputs: Inputs, prompts: int, reward: object) -> Job:
    keys = _SAMPLING | {"reward_funcs": reward, "output": "groups.jsonl", "device": "cpu"}
    return Job(["sample"], _settings(inputs.model(), inputs.rows("prompts", prompts), **keys))


def _answer(command: str, models: list[Path], prompts: Path, tokens: int = 32, **keys: Any) -> Job:
    usual = {"prompts": prompts, "max_new_tokens": tokens, "device": "cpu", "dtype": "bfloat16"}
    return Job([command, *models], usual | {"output": "replies.json"} | keys)


def _compare(inputs: Inputs, prompts: int) -> Job:
    models = [inputs.model(), inputs.model(seed=1)]
    return _answer("compare", models, inputs.rows("prompts", prompts), reward_funcs=_REWARD, cache_dir="cache")


def _evaluate(inputs: Inputs, items: int) -> Job:
    """A pattern is looked up among the harness's own tasks too, as their names are."""
    keys = {"tasks": "cut_tex*", "include_path": inputs.tasks(items), "cache_dir": "cache", "output": "output"}
    return Job(["evaluate", inputs.model()], keys | {"device": "cpu", "dtype": "bfloat16"})


def _reward_model(inputs: Inputs) -> Path:
    return inputs.trained("rm", inputs.model(), inputs.rows("pairs", 2))


def _score(inputs: Inputs, rows: int) -> Job:
    settings = _settings(_reward_model(inputs), inputs.rows("lists", rows), device="cpu", output="scores.jsonl")
    return Job(["score", "rm"], settings)


def _save(inputs: Inputs, layers: int) -> Job:
    model, rows = inputs.model(num_hidden_layers=layers), inputs.rows("chats", 2)
    return _train("sft", model, rows, global_batch_size=1, max_steps=1, save_strategy="steps")


def _plan(inputs: Inputs, shape: dict[str, Any], gpus: int, rows: int = 1000) -> Job:
    model = inputs.model(has_weights=False, **shape)
    keys = {"task": "dpo", "gpus": gpus, "memory": 80, "global_batch_size": 1024}
    return Job(["plan"], _settings(model, inputs.rows("pairs", rows), **keys))


def _convert(inputs: Inputs, layers: int, to: str) -> Job:
    return Job(["convert", inputs.model(num_hidden_layers=layers, **_WIDE), "output"], {"to": to})


def _merge(inputs: Inputs, layers: int) -> Job:
    base = inputs.model(num_hidden_layers=layers, **_WIDE)
    adapter = inputs.trained("sft", base, inputs.rows("chats", 2), lora=True, bf16=True)
    return Job(["merge-lora", adapter, "output"], {"dtype": "bfloat16"})


def _report(inputs: Inputs, steps: int) -> Job:
    run = inputs.trained("grpo", inputs.model(), inputs.rows("prompts", 4), log_completions=True, **_ONLINE)
    return Job(["report", inputs.long_run(run, steps)], {"output": "report.html"})


CASES = {
    "sft": Case(16, "chats", lambda i, n: _train("sft", i.model(), i.rows("chats", n)), True),
    "dpo": Case(8, "pairs", lambda i, n: _train("dpo", i.model(), i.rows("pairs", n)), True),
    "kto": Case(8, "replies", lambda i, n: _train("kto", i.model(), i.rows("labels", n)), True),
    "rm": Case(8, "lists of 4", lambda i, n: _train("rm", i.model(), i.rows("lists", n)), True),
    "grpo": Case(4, "prompts", lambda i, n: _train("grpo", i.model(), i.rows("prompts", n), **_ONLINE), True),
    "online_dpo": Case(
        4, "prompts", lambda i, n: _train("online_dpo", i.model(), i.rows("prompts", n), **_ONLINE), True
    ),
    "distill": Case(
        8,
        "prompts",
        lambda i, n: _train(
            "distill",
            i.model(),
            i.rows("prompts", n),
            teacher_model_name_or_path=i.model(seed=1),
            max_completion_length=32,
        ),
        True,
    ),
    "episodes": Case(2, "prompts", lambda i, n: _train("grpo", i.agent(), i.rows("prompts", n), **_EPISODES)),
    "long_replies": Case(
        300, "words a reply", lambda i, n: _train("dpo", i.model(), i.rows("pairs", 1, n), max_seq_len=32768)
    ),
    "many_steps": Case(
        10, "steps", lambda i, n: _train("sft", i.model(), i.rows("chats", n, 4), global_batch_size=1, lora=True)
    ),
    "vocabulary": Case(16384, "tokens", lambda i, n: _train("dpo", i.model(vocab_size=n), i.rows("pairs", 8))),
    "experts": Case(8, "pairs", lambda i, n: _train("dpo", i.model(**_EXPERTS), i.rows("pairs", n), lora=True)),
    "hybrid": Case(8, "pairs", lambda i, n: _train("dpo", i.model(**_HYBRID), i.rows("pairs", n), lora=True)),
    "nf4": Case(
        8, "pairs", lambda i, n: _train("dpo", i.model(), i.rows("pairs", n), lora=True, weight_quantize_algo="nf4")
    ),
    "save": Case(2, "layers", _save, resume={"max_steps": 2, "resume_from_checkpoint": True, "save_strategy": "no"}),
    "score": Case(16, "lists of 4", _score),
    "generate": Case(32, "prompts", lambda i, n: _answer("generate", [i.model()], i.rows("prompts", n)), True),
    "generate_long": Case(200, "tokens", lambda i, n: _answer("generate", [i.model()], i.rows("prompts", 2), n)),
    "sample": Case(12, "prompts", lambda i, n: _sample(i, n, _REWARD)),
    "reward_model": Case(8, "prompts", lambda i, n: _sample(i, n, _reward_model(i))),
    "compare": Case(16, "prompts", _compare, True),
    "evaluate": Case(40, "items", _evaluate),
    "preprocess": Case(3000, "chats", lambda i, n: _prepare("sft", i.tokenizer(), i.rows("chats", n))),
    "sentencepiece": Case(
        3000, "chats", lambda i, n: _prepare("sft", i.tokenizer("sentencepiece"), i.rows("chats", n))
    ),
    "preprocess_pairs": Case(1000, "pairs", lambda i, n: _prepare("dpo", i.tokenizer(), i.rows("pairs", n))),
    "preprocess_turns": Case(
        40, "replies a chat", lambda i, n: _prepare("sft", i.tokenizer(), i.rows("chats", 40, 45, n))
    ),
    "preprocess_calls": Case(
        10, "calls a chat", lambda i, n: _prepare("sft", i.tokenizer(), i.rows("calls", 20, 45, n))
    ),
    "inspect": Case(
        1000, "chats", lambda i, n: _prepare("sft", i.tokenizer(), i.rows("chats", n), "inspect", json="rows.jsonl")
    ),
    "plan": Case(32, "GPUs", lambda i, n: _plan(i, _70B, n)),
    "plan_experts": Case(4, "layers", lambda i, n: _plan(i, _30B_EXPERTS | {"num_hidden_layers": n}, 64)),
    "convert": Case(2, "layers", lambda i, n: _convert(i, n, "hf")),
    "convert_paddlenlp": Case(2, "layers", lambda i, n: _convert(i, n, "paddlenlp")),
    "merge_lora": Case(2, "layers", _merge, True),
    "report": Case(1000, "steps", _report),
}

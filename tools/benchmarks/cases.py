"""The training jobs that are timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import rows
from benchmarks.agent import AGENT
from benchmarks.random_model import RANDOM_QWEN

HH_FILE = "hh_harmless_test.jsonl.gz"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEACHER_KEY = "teacher_model_name_or_path"
FAST_ATTENTION = {"use_flash_attention": True, "use_attn_mask_start_row_indices": True, "device": "cpu"}

_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
_LORA = {"lora": True, "lora_rank": 8, "lora_target_modules": [*_ATTENTION, *_MLP]}
_DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
_HYBRID_LORA = _LORA | {"lora_target_modules": [*_ATTENTION, *_MLP, *_DELTA_NET]}
_USER_CODE = Path(__file__).with_name("gsm8k_reward.py")
_GRPO = {
    "num_generations": 8,
    "max_completion_length": 96,
    "reward_funcs": [f"{_USER_CODE}:reward"],
}
_EPISODES = {"tools": [f"{_USER_CODE}:calculate"], "max_tool_calling_iterations": 2, "max_completion_length": 256}


@dataclass(frozen=True)
class Case:
    task: str
    file: str
    read: Callable[[Path], Iterator[rows.Row]]
    size: int
    batch: int
    trial_size: int  # rows of the one step on which TRL's variant is chosen
    keys: dict[str, Any] = field(default_factory=dict)  # ours, from which TRL's are made
    model: str = SMALL_MODEL
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)  # our own trainer with other keys, by name
    has_trl: bool = True
    has_experts: bool = False
    is_usual: bool = True  # whether it runs without being named
    skip: int = 0  # rows at the start of the file that are left out

    def trl_choices(self, precision: str) -> dict[str, list[Any]]:
        """In the order in which they are tried. Each starts with its value that takes the least memory."""
        choices: dict[str, list[Any]] = {"weights": ["bfloat16", "float32"] if precision == "bfloat16" else ["float32"]}
        choices["keeps_freed_memory"] = [False, True]
        choices["micro_batch"] = [1, 2, 4, 8]
        if self.task == "dpo":
            choices["precompute_ref_log_probs"] = [True, False]
        if self.task == "sft":
            choices["padding_free"] = [True, False]
        if self.task == "grpo":
            choices["use_transformers_continuous_batching"] = [False, True]
        if self.has_experts:
            choices["experts_implementation"] = ["grouped_mm", "eager"]
        return choices


_DPO = Case("dpo", HH_FILE, rows.hh_pairs, 64, 8, 4)
_BARE_QUESTIONS = Case("grpo", "gsm8k_train.jsonl", rows.gsm8k_prompts, 8, 2, 1, _GRPO)
_FEW_SHOT = replace(_BARE_QUESTIONS, read=partial(rows.gsm8k_prompts, shots=4), size=4)
_TAUGHT = {TEACHER_KEY: LARGER_MODEL, "max_completion_length": 96}
_DISTILL = Case("distill", "gsm8k_train.jsonl", rows.gsm8k_prompts, 16, 8, 4, _TAUGHT)

CASES = {
    "dpo": _DPO,
    "dpo_long": Case("dpo", "dpo_en_demo.json", rows.sharegpt_pairs, 6, 2, 2),
    "dpo_8bit": replace(_DPO, keys={"optim": "adamw_8bit"}),
    "lora": replace(_DPO, keys=_LORA),
    "sft": Case("sft", HH_FILE, rows.hh_chats, 64, 8, 8),
    "rm": Case("rm", "oasst_trees.jsonl", rows.oasst_lists, 16, 4, 2),
    "grpo": _BARE_QUESTIONS,
    "grpo_few_shot": _FEW_SHOT,
    "episodes": replace(_BARE_QUESTIONS, size=4, model=AGENT, keys=_GRPO | _EPISODES),
    "distill": _DISTILL,
    "distill_few_shot": replace(_DISTILL, read=_FEW_SHOT.read, size=8),
    "nf4": replace(
        _DPO,
        size=16,
        model=LARGER_MODEL,
        keys=_LORA | {"weight_quantize_algo": "nf4", "recompute": True},
        baselines={"plain LoRA": _LORA},
        has_trl=False,
    ),
    "hybrid_lora": replace(_DPO, size=16, trial_size=2, model=RANDOM_QWEN, keys=_HYBRID_LORA, is_usual=False),
    "hybrid_grpo": replace(_FEW_SHOT, size=2, model=RANDOM_QWEN, keys=_GRPO | _HYBRID_LORA, is_usual=False),
    "experts": replace(
        _DPO,
        size=16,
        trial_size=2,
        model="ibm-granite/granite-3.1-1b-a400m-instruct",
        keys=_LORA | {"lora_target_modules": _ATTENTION},
        has_experts=True,
        is_usual=False,
    ),
}

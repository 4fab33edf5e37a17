"""The families with state, reused keys or sinks on two ranks, against one process and across a change of layout."""

import numpy as np
import pytest

from tests.launching import launch_cases
from tests.models.families import DPO, folder_of
from tests.tiers import in_tier
from tests.tiny import metrics, weights

RUN = DPO | {"save_steps": 1, "learning_rate": 0.02}
TENSOR, CONTEXT, PIPELINE, EXPERT = (
    {f"{axis}_parallel_degree": 2} for axis in ("tensor", "context", "pipeline", "expert")
)
SEQUENCE, RECOMPUTE = TENSOR | {"sequence_parallel": True}, {"recompute": True}
QLORA = {"lora": True, "lora_rank": 2, "lora_target_modules": ["all-linear"], "weight_quantize_algo": "nf4"}
SAMPLED = {"reward_funcs": ["agreement", "pattern"], "reward_pattern": "^.?[a-zA-Z]", "max_completion_length": 6}
# By name: the family, the task, its keys, the layout, and the layout that resumes it.
CASES = {
    "qwen3_5": ("qwen3_5_text", "dpo", {}, SEQUENCE | RECOMPUTE, CONTEXT | {"sharding": "stage2"}),
    "qwen3_next": ("qwen3_next", "dpo", QLORA, TENSOR, EXPERT | {"sharding": "stage3"}),
    "lfm2": ("lfm2", "rm", {}, CONTEXT | RECOMPUTE, SEQUENCE),
    "granite": ("granitemoehybrid", "dpo", {}, SEQUENCE, CONTEXT),  # its ranks share one group
    "granite-sampled": ("granitemoehybrid", "grpo", SAMPLED, TENSOR, {"sharding": "stage3"}),
    "nemotron": ("nemotron_h", "dpo", {}, PIPELINE | RECOMPUTE, SEQUENCE),
    "nemotron-sampled": ("nemotron_h", "grpo", SAMPLED | QLORA, EXPERT | {"sharding": "stage1"}, PIPELINE),
    "gemma4": ("gemma4_text", "dpo", {}, PIPELINE | RECOMPUTE, CONTEXT | {"sharding": "stage3"}),
    "gemma4-sampled": ("gemma4_text", "grpo", SAMPLED | QLORA, SEQUENCE, PIPELINE),
    "gemma4-experts": ("gemma4_moe", "rm", {}, SEQUENCE, EXPERT | {"sharding": "stage2"}),
    "gpt_oss": ("gpt_oss", "dpo", {}, TENSOR, CONTEXT),
}
CASES = in_tier(CASES, plain=["qwen3_5", "nemotron", "granite-sampled", "gemma4"])


def job_keys(tiny, name):
    family, _, keys, *_ = CASES[name]
    return RUN | keys | {"model_name_or_path": folder_of(family, tiny)}


@pytest.fixture(scope="module")
def on_ranks(tiny, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("hybrids"), []
    for name, (_, task, _, first, second) in CASES.items():
        second = second | {"resume_from_checkpoint": folder / name / "checkpoint-1"}
        for output, layout in ((name, first), (f"{name}-resumed", second)):
            cases.append((task, tiny.config(folder / output, **job_keys(tiny, name), **layout)))
    launch_cases(2, cases)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one_across_a_resume(tiny, on_ranks, tmp_path, name):
    alone = tiny.train(tmp_path / "alone", CASES[name][1], **job_keys(tiny, name))
    halfway, expected = weights(alone / "checkpoint-1"), weights(alone)
    assert metrics(alone, "grad_norm")[2] > 0
    for output in (on_ranks / name, on_ranks / f"{name}-resumed"):
        assert metrics(output, "grad_norm")[2] == pytest.approx(metrics(alone, "grad_norm")[2], rel=2e-4)
        for key, values in weights(output).items():
            moved, size = np.linalg.norm(expected[key] - halfway[key]), np.linalg.norm(values)
            assert np.linalg.norm(values - expected[key]) <= 1e-2 * moved + 2e-7 * size, key

"""The plan beside what four real ranks send and hold."""

import json
from itertools import pairwise

import pytest

from paddle_post.arguments import load_settings
from paddle_post.planning import GIB, Cluster, Planner
from tests.launching import launch_cases
from tests.models.families import build, save
from tests.shared_data import ROOT
from tests.tiers import in_tier
from tests.tiny import metrics, weights, write_rows

RANKS, LAYERS = 4, 4
BF16 = {"bf16": True, "emulate_precision": True}
QLORA = {"lora": True, "weight_quantize_algo": "nf4"}
TENSOR = {"tensor_parallel_degree": 4, "global_batch_size": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
CASES = {
    "data": {},
    "stage1": {"sharding": "stage1"},
    "stage2": {"sharding": "stage2"},
    "stage2-whole": {"sharding": "stage2", "whole_gradient_layers": 3},
    "stage3": {"sharding": "stage3"},
    "stage1-bf16": {"sharding": "stage1"} | BF16,
    "stage3-bf16-recompute": {"sharding": "stage3", "recompute": True} | BF16,
    "stage3-nf4-two-passes": {"sharding": "stage3", "dpo_loss_type": "aot"} | QLORA,
    "data-stage2-bf16": {"sharding": "stage2", "sharding_parallel_degree": 2} | BF16,
    "tensor": TENSOR,
    "tensor-bf16-recompute": TENSOR | BF16 | {"recompute": True},
    "sequence": SEQUENCE,
    "sequence-nf4-recompute": SEQUENCE | QLORA | {"recompute": True, "recompute_granularity": "full_attn"},
    "pipeline": {"pipeline_parallel_degree": 4},
    "pipeline-sequence-bf16": SEQUENCE | BF16 | {"pipeline_parallel_degree": 2, "tensor_parallel_degree": 2},
    "context": {"context_parallel_degree": 4, "global_batch_size": 2},
    "context-stage2-recompute": {"context_parallel_degree": 2, "sharding": "stage2", "recompute": True},
    "experts": {"expert_parallel_degree": 4},
    "experts-stage3": {"expert_parallel_degree": 2, "sharding": "stage3"},
    "experts-context-lora": {"expert_parallel_degree": 2, "context_parallel_degree": 2, "lora": True}
    | {"lora_target_modules": ["all-linear"], "global_batch_size": 4},
}
CASES = in_tier(
    CASES,
    thorough=[
        "data-stage2-bf16",
        "tensor-bf16-recompute",
        "sequence-nf4-recompute",
        "pipeline-sequence-bf16",
        "context-stage2-recompute",
        "experts-stage3",
        "experts-context-lora",
    ],
)
ON_EVERY_RANK = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.planning.on_ranks import prepare; prepare()"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny.model(hidden_size=128, intermediate_size=256, num_hidden_layers=LAYERS, num_key_value_heads=4)


@pytest.fixture(scope="module")
def runs(tiny, model, tmp_path_factory):
    """By case: its folder, its estimate, and each rank's record. A replica has two packs or more, all of one length."""
    folder = tmp_path_factory.mktemp("ranks")
    rows = [{"prompt": f"{number} red" * 6, "chosen": "green" * 4, "rejected": "blue" * 5} for number in range(8)]
    common = {"model_name_or_path": model, "train_dataset_path": write_rows(folder / "rows.jsonl", rows)}
    common |= {"device": "cpu", "max_steps": 2, "max_seq_len": 128, "benchmark": True, "cache_dir": folder / "cache"}
    # Every token chooses every expert, so the ranks' loads are as even as the plan takes them to be.
    routed = build("qwen3_moe", hidden_size=128, moe_intermediate_size=128, num_experts_per_tok=4)
    with_experts = common | {"model_name_or_path": save(routed, tiny, folder / "model")}
    configs = [
        tiny.config(folder / name, **(with_experts if "experts" in name else common), **changes)
        for name, changes in CASES.items()
    ]
    outputs = launch_cases(RANKS, [("dpo", config) for config in configs], ON_EVERY_RANK)
    return {
        output.name: (
            output,
            Planner(load_settings([str(config)]), Cluster(RANKS, GIB)).estimate({}),
            [json.loads((output / f"rank{rank}.json").read_text()) for rank in range(RANKS)],
        )
        for config, output in zip(configs, outputs, strict=True)
    }


def most(runs, case, key):
    return max(record[key] for record in runs[case][2])


@pytest.mark.parametrize("case", CASES)
def test_planned_traffic_is_what_the_busiest_rank_sends(runs, case):
    _, estimate, records = runs[case]
    sent = max((record["sent"] for record in records), key=lambda by_axis: sum(by_axis.values()))
    assert sum(sent.values()) and estimate.traffic._asdict() == pytest.approx(sent, rel=0.01)


@pytest.mark.parametrize("case", CASES)
def test_planned_tensors_are_those_that_the_fullest_rank_holds(runs, case):
    memory = runs[case][1].memory
    assert memory.weights + memory.gradients + memory.moments == pytest.approx(most(runs, case, "held"), rel=0.05)
    assert memory.total - memory.overhead == pytest.approx(most(runs, case, "peak"), rel=0.12)


def test_each_stage_peaks_lower_than_the_one_before_with_the_same_result(runs):
    for before, after in pairwise(["data", "stage1", "stage2", "stage3"]):
        assert most(runs, after, "peak") < most(runs, before, "peak")
        assert metrics(runs[after][0], "grad_norm") == pytest.approx(metrics(runs[before][0], "grad_norm"), rel=1e-4)


def test_bytes_a_parameter_at_stage_1_in_bf16(runs, model):
    parameters = sum(tensor.size for tensor in weights(model).values())
    assert 6 + 8 / RANKS < most(runs, "stage1-bf16", "held") / parameters <= 6 + 12 / RANKS


@pytest.mark.parametrize("case", ["stage3", "stage3-bf16-recompute"])
def test_stage_3_starts_the_next_layers_gather_before_this_one_computes(runs, case):
    """And it waits for that gather only afterwards. The updated norms leave in one step and arrive in the next."""
    layer_backward = "fb" if "recompute" in case else "b"
    forward = "gwg" + "wgf" * LAYERS + "w"  # the embedding, the layers and the head
    backward = "g" + f"wg{layer_backward}" * (LAYERS - 1) + f"w{layer_backward}"
    assert {record["events"] for record in runs[case][2]} == {"w" + (forward + backward) * 2 + "g"}

"""Every task, with and without LoRA, on real ranks against one process. All cases of a rank count run in one job."""

import json
import shutil

import numpy as np
import pytest

from tests.launching import launch_cases, rank_logs
from tests.tiers import in_tier
from tests.tiny import TIMINGS, metrics, read_lines, weights

pytestmark = pytest.mark.slow

LORA = {"lora": True, "lora_rank": 4, "learning_rate": 5e-3}
# Of fused matmuls only some parts, norms and the tied embedding beside them, and dropout.
ODD_LORA = LORA | {
    "lora_target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    "lora_modules_to_save": ["embed_tokens", "norm"],
    "lora_dropout": 0.2,
    "lora_plus_scale": 2,
}
FP16 = {"fp16": True, "emulate_precision": True, "scale_loss": 2**20}
KTO = {"undesirable_weight": 0.02}  # so that all replies grow likelier, and the baseline leaves its floor of 0
TASKS = {task: (task, KTO if task == "kto" else {}) for task in ("dpo", "sft", "kto", "rm")}
TASKS |= {f"{task}-lora": (task, own | LORA) for task, own in TASKS.values() if task != "dpo"}  # which has odd-lora
TASKS |= {"aot": ("dpo", {"dpo_loss_type": "aot"})}
TASKS = in_tier(TASKS, thorough=["sft-lora"])
RUNS = TASKS | {
    "odd-lora": ("dpo", ODD_LORA),
    "following-reference": ("dpo", {"ref_model_update_steps": 3}),
    "separate-reference": ("kto", {"ref_model_name_or_path": "llama"}),
    "fp16": ("dpo", FP16),
}

TP2 = {"tensor_parallel_degree": 2}
LAYOUTS = {
    "dp2": (2, {}),
    "stage1": (2, {"sharding": "stage1"}),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (2, {"sharding": "stage3"}),
    "stage3-recompute": (2, {"sharding": "stage3", "recompute": True}),
    "tp2-pp2": (4, TP2 | {"pipeline_parallel_degree": 2}),
    "tp2-pp2-sp-recompute": (4, TP2 | {"pipeline_parallel_degree": 2, "sequence_parallel": True, "recompute": True}),
}
MATCHED = [
    *((run, "tp2-pp2") for run in TASKS),
    *((run, "dp2") for run in ("sft", "kto", "rm", "aot", "kto-lora", "rm-lora")),
    *(("odd-lora", layout) for layout in ("stage1", "stage2", "stage3-recompute", "tp2-pp2-sp-recompute")),
    ("rm-lora", "stage3"),
    ("following-reference", "dp2"),
    ("separate-reference", "stage3"),
    ("separate-reference", "tp2-pp2"),
]
MATCHED = in_tier(
    MATCHED,
    thorough=[
        ("sft", "dp2"),
        ("rm", "dp2"),
        ("kto-lora", "dp2"),
        ("odd-lora", "stage1"),
        ("separate-reference", "tp2-pp2"),
    ],
)
RESUMED_ON_RANKS = ["kto", "rm-lora", "following-reference"]
STEPS, RESUMED_AFTER = 4, 2
# What each task logs of both its steps and its evaluations.
REWARDS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]
LOGPS = ["logps/chosen", "logps/rejected"]
METRICS = {"dpo": REWARDS + LOGPS, "sft": [], "kto": [*REWARDS, *LOGPS, "kl"], "rm": [*REWARDS, "accuracy"]}

# Ranks divide a step's reading and packing, as they would a large one's. Stage 3 must let go of frozen weights.
PRELUDE = """
from paddle_post.common.runtime import start_paddle
start_paddle("cpu")
from paddle_post.packing import batch, plan
from paddle_post.parallel.sharding import ParameterStore
batch._DIVIDED_FROM, plan._GROUP_EXAMPLES = 1, 2
def after_update(store, after_update=ParameterStore.after_update):
    sharded = [weight for bucket in store._buckets if bucket.stage == 3 for weight in bucket.parameters]
    assert not any(weight._is_initialized() for weight in sharded), "stage 3 kept a weight whole"
    return after_update(store)
ParameterStore.after_update = after_update
"""


def write_qwen3(folder, tokenizer_folder):
    """Biases and norms on the heads are cut too, which a Llama would not show."""
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(1)
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True, "tie_word_embeddings": True}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, initializer_range=0.1, eos_token_id=258))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.uniform_(*((-0.2, 0.2) if name.endswith("bias") else (0.7, 1.3)))
    model.save_pretrained(folder)
    for path in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


class Runs:
    """One process, then two ranks, then four, which also resume the two's; and one process resumes the four's."""

    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        self.model = write_qwen3(folder / "model", tiny.model())
        for run in RUNS:
            self.alone(run, "alone")
        resumed = [(run, "tp2-pp2", "dp2") for run in [*RESUMED_ON_RANKS, "fp16"]]
        cases = [*MATCHED, ("fp16", "dp2"), ("fp16", "stage2"), *resumed]
        for ranks in (2, 4):
            launch_cases(ranks, [self._case(*case) for case in cases if LAYOUTS[case[1]][0] == ranks], PRELUDE)

    def output(self, run, layout, resumed_from=None):
        return self.folder / "_".join(filter(None, (run, layout, resumed_from)))

    def alone(self, run, name, resumed_from=None):
        return self.tiny.train(self.output(run, name, resumed_from), RUNS[run][0], **self._settings(run, resumed_from))

    def _case(self, run, layout, resumed_from=None):
        settings = self._settings(run, resumed_from) | LAYOUTS[layout][1]
        return RUNS[run][0], self.tiny.config(self.output(run, layout, resumed_from), **settings)

    def _settings(self, run, resumed_from):
        """Several packs a step, and an epoch's last step leaves ranks idle."""
        own = RUNS[run][1]
        settings = {"model_name_or_path": self.model, "max_seq_len": 400, "global_batch_size": 9} | own
        settings |= {"max_steps": STEPS, "num_train_epochs": None, "save_steps": RESUMED_AFTER}
        settings |= {"do_eval": True, "dev_dataset_path": self.tiny.dev_path}
        if "ref_model_name_or_path" in own:
            settings["ref_model_name_or_path"] = self.tiny.model()
        if resumed_from:
            settings["resume_from_checkpoint"] = self.output(run, resumed_from) / f"checkpoint-{RESUMED_AFTER}"
        return settings


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    return Runs(tiny, tmp_path_factory.mktemp("tasks"))


def assert_same(actual, expected, after=0):
    """Every metric, and the weights to a small part of how far the last steps moved them."""
    task = json.loads((expected / "run.json").read_text())["run"]["steps"]["task"]
    both = ["loss", "examples", *METRICS[task]]
    for key in ("grad_norm", "learning_rate", *both, *(f"eval_{key}" for key in both)):
        assert metrics(actual, key), f"{key} is missing"
    ours, theirs = (read_lines(output / "metrics.jsonl") for output in (actual, expected))
    for own, other in zip(ours, [line for line in theirs if line["step"] > after], strict=True):
        assert own.keys() == other.keys()
        # An accuracy jumps where two rewards differ only by rounding.
        for key in (key for key in own if key not in TIMINGS and "accuracies" not in key):
            assert own[key] == pytest.approx(other[key], rel=1e-4, abs=1e-5), (key, own["step"])
    final, earlier = weights(expected), weights(expected / f"checkpoint-{RESUMED_AFTER}")
    assert final and weights(actual).keys() == final.keys()
    for name, value in weights(actual).items():
        assert np.linalg.norm(value - final[name]) < 1e-2 * np.linalg.norm(final[name] - earlier[name]), name


@pytest.mark.parametrize(("run", "layout"), MATCHED)
def test_a_task_matches_one_process(runs, run, layout):
    assert_same(runs.output(run, layout), runs.output(run, "alone"))


@pytest.mark.parametrize("run", ["kto", "kto-lora"])
def test_ktos_baseline_had_a_part_in_that(runs, run):
    assert metrics(runs.output(run, "tp2-pp2"), "kl")[STEPS] > 0.1


@pytest.mark.parametrize("run", RESUMED_ON_RANKS)
def test_a_task_resumes_from_dp2_on_tp2_pp2(runs, run):
    assert_same(runs.output(run, "tp2-pp2", "dp2"), runs.output(run, "alone"), after=RESUMED_AFTER)


@pytest.mark.parametrize(("run", "layout"), [*((run, "tp2-pp2") for run in TASKS), ("odd-lora", "stage3-recompute")])
def test_a_task_resumes_in_one_process(runs, run, layout):
    assert_same(runs.alone(run, "one", layout), runs.output(run, "alone"), after=RESUMED_AFTER)


@pytest.mark.parametrize("layout", ["dp2", "stage2"])
def test_an_overflow_is_skipped_on_all_ranks_and_a_resume_has_the_lower_scale(runs, layout):
    output = runs.output("fp16", layout)
    steps = [line for line in read_lines(output / "metrics.jsonl") if "loss" in line]
    assert [line["grad_norm"] for line in steps[:RESUMED_AFTER]] == [None] * RESUMED_AFTER
    assert [line["loss_scale"] for line in steps[:3]] == [2**20, 2**19, 2**18]
    # No rank moved: the checkpoint is written by both, and later steps would differ from rank to rank.
    start, saved = weights(runs.model), weights(output / f"checkpoint-{RESUMED_AFTER}")
    assert saved and all((value == start[name]).all() for name, value in saved.items())
    state = json.loads((output / f"checkpoint-{RESUMED_AFTER}" / "run_state.json").read_text())
    assert (state["loss_scale"]["scale"], state["skipped_steps"]) == (2**18, RESUMED_AFTER)
    assert steps[-1]["grad_norm"] > 0

    resumed = runs.output("fp16", "tp2-pp2", "dp2") if layout == "dp2" else runs.alone("fp16", "one", layout)
    assert read_lines(resumed / "metrics.jsonl")[0]["loss_scale"] == 2**18


def test_a_gradient_that_is_not_finite_stops_all_ranks_and_saves_nothing(tiny, tmp_path):
    config = tiny.config(tmp_path / "out", dpo_beta=1e40, global_batch_size=1, save_steps=1)  # one rank is idle
    (output,) = launch_cases(2, [("dpo", config)], status=1)
    assert "step 1 is not finite, on row" in rank_logs(config) and "Traceback" not in rank_logs(config)
    assert not list(output.glob("checkpoint-*")) and not weights(output)

"""Expert and context parallelism, and the families' own blocks on tensor ranks, against one process."""

import numpy as np
import pytest
import torch

from tests.launching import launch_cases
from tests.models.families import build, folder_of, save
from tests.tiers import in_tier
from tests.tiny import metrics, weights

# Six rows a step in packs of one or two, and then a step of one row, which leaves replicas without a token.
RUN = {"global_batch_size": 6, "max_steps": 4, "max_seq_len": 256, "num_train_epochs": None, "save_steps": 2}
RUN |= {"learning_rate": 0.05, "adam_epsilon": 1.0, "do_eval": True}
BALANCED, LORA = {"router_aux_loss_coef": 0.3}, {"lora": True, "lora_rank": 2, "lora_target_modules": ["all-linear"]}
# By name: the family, the task and its keys.
JOBS = {
    "starved": ("starved", "dpo", BALANCED),
    "deepseek": ("deepseek_v3", "sft", BALANCED),
    "deepseek-lora": ("deepseek_v3", "dpo", LORA),
    "qwen2-kto": ("qwen2_moe", "kto", {}),
    "granite-qlora": ("granitemoe", "rm", LORA | {"weight_quantize_algo": "nf4"}),
    "gemma": ("gemma3", "dpo", {}),
    "olmo": ("olmo3", "sft", {}),
    "phi": ("phi3", "dpo", LORA),
}
EP2, CP2, PP2 = ({f"{axis}_parallel_degree": 2} for axis in ("expert", "context", "pipeline"))
TP2_SP = {"tensor_parallel_degree": 2, "sequence_parallel": True}
# Each with its ranks. Those on equal degrees stand together.
CASES = {
    "experts-stage1": ("starved", 2, EP2 | {"sharding": "stage1"}),
    "experts-stage3-qlora": ("granite-qlora", 2, EP2 | {"sharding": "stage3"}),
    "context2-kto": ("qwen2-kto", 2, CP2),
    "tensor-olmo": ("olmo", 2, TP2_SP),
    "pipeline-longrope": ("phi", 2, PP2),
    "experts-pipeline": ("starved", 4, EP2 | PP2 | {"recompute": True}),
    "experts-sequence": ("deepseek", 4, EP2 | TP2_SP),
    "experts-sequence-lora": ("deepseek-lora", 4, EP2 | TP2_SP | {"recompute": True}),
    "experts-sequence-shared": ("qwen2-kto", 4, EP2 | TP2_SP),
    "experts-and-copies": ("deepseek", 4, EP2),
    "experts-stage1-of-4": ("deepseek-lora", 4, EP2 | {"sharding": "stage1"}),
    "experts-stage2": ("starved", 4, EP2 | {"sharding": "stage2"}),
    "experts-stage3": ("starved", 4, EP2 | {"sharding": "stage3", "unified_checkpoint": False}),
    "experts-context-stage2": ("starved", 4, EP2 | CP2 | {"sharding": "stage2"}),
    "context4-stage3": ("gemma", 4, {"context_parallel_degree": 4, "sharding": "stage3", "recompute": True}),
    "context-sequence": ("olmo", 4, CP2 | TP2_SP),
    "context-pipeline": ("phi", 4, CP2 | PP2),
}
CASES = in_tier(
    CASES,
    thorough=[
        "experts-sequence-lora",
        "experts-sequence-shared",
        "experts-stage1-of-4",
        "experts-stage2",
        "experts-and-copies",
        "context-sequence",
        "context-pipeline",
    ],
)
# The case that wrote the checkpoint, and the layout that goes on from it.
RESUMES = {"experts-pipeline": {"expert_parallel_degree": 4}, "experts-stage3": CP2 | PP2, "context4-stage3": TP2_SP}


class Runs:
    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder
        model = build("ernie4_5_moe")
        for name, bias in model.named_parameters():
            if name.endswith("correction_bias") and ".1." in name:  # the second expert rank gets no token there
                bias.data += torch.tensor([9, 9, 0, 0])
        self.starved = save(model, tiny, folder / "starved-model")
        for ranks in (2, 4):
            cases = [self.case(name, job, keys) for name, (job, own, keys) in CASES.items() if own == ranks]
            for name, keys in RESUMES.items() if ranks == 4 else ():
                saved = {"resume_from_checkpoint": folder / name / "checkpoint-2"}
                cases.append(self.case(f"{name}-resumed", CASES[name][0], keys | saved))
            launch_cases(ranks, cases)

    def keys(self, job):
        family, task, own = JOBS[job]
        data = self.tiny.chats_path if task == "sft" else self.tiny.train_path
        model = self.starved if family == "starved" else folder_of(family, self.tiny)
        return RUN | own | {"model_name_or_path": model, "train_dataset_path": data, "dev_dataset_path": data}

    def case(self, name, job, keys):
        return JOBS[job][1], self.tiny.config(self.folder / name, **self.keys(job) | keys)

    def assert_as_alone(self, name, job, first_step=1):
        alone, output = self.folder / f"{job}-alone", self.folder / name
        if not alone.exists():
            self.tiny.train(alone, JOBS[job][1], **self.keys(job))
        for key in ("loss", "grad_norm", "eval_loss", "experts/max_load", "router_aux_loss"):
            expected = {step: value for step, value in metrics(alone, key).items() if step >= first_step}
            assert metrics(output, key) == pytest.approx(expected, rel=1e-4), key
        ours, theirs, earlier = weights(output), weights(alone), weights(alone / "checkpoint-2")
        assert theirs and ours.keys() == theirs.keys()
        for key, values in theirs.items():
            error, moved, size = map(np.linalg.norm, (ours[key] - values, values - earlier[key], values))
            assert error <= 1e-2 * moved + 3e-7 * size, key


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    return Runs(tiny, tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_that_of_one_process(runs, name):
    runs.assert_as_alone(name, CASES[name][0])


@pytest.mark.parametrize("name", RESUMES)
def test_a_checkpoint_resumes_on_another_layout(runs, name):
    runs.assert_as_alone(f"{name}-resumed", CASES[name][0], first_step=3)


def test_the_log_shows_the_experts_that_got_no_token(runs):
    assert min(metrics(runs.folder / "experts-pipeline", "experts/unused").values()) >= 0.25

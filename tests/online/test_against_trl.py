"""TRL's GRPOTrainer is given the replies that we trained on, and must reach the same numbers."""

import gc
from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import base_trainer as trl_base

from tests.online import functions
from tests.online.jobs import ROWS, function, rollouts, run_job
from tests.tiny import assert_close_weights, metrics, weights

SHARED = {"learning_rate": 3e-3, "adam_epsilon": 1e-5, "weight_decay": 0.1, "max_steps": 4}
SHARED |= {"num_generations": 4, "max_completion_length": 10}
LOSSES = ("grpo", "dapo", "dr_grpo", "cispo")


@pytest.fixture
def same_as_trl(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(trl_base, "send_telemetry", lambda *_, **__: None)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def check(options, rewards=("mixed",), from_engine=False):
        source = {"rollout_func": function("serving_engine")} if from_engine else {}
        ours = run_job(tiny, tmp_path / "ours", reward_funcs=list(map(function, rewards)), **SHARED | options | source)

        def replay(prompts, trainer):
            step = trainer.state.global_step
            lines = rollouts(ours, step + 1)
            given = {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids")} | {
                "logprobs": None
            }
            run = SimpleNamespace(step=step, args=trainer.args)
            return given | (functions.serving_engine(range(3), run) if from_engine else {})

        config = GRPOConfig(
            output_dir=str(tmp_path / "trl"),
            per_device_train_batch_size=12,
            shuffle_dataset=False,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **SHARED | options,
        )
        model = AutoModelForCausalLM.from_pretrained(tiny.model())
        trainer = GRPOTrainer(
            model,
            [getattr(functions, name) for name in rewards],
            config,
            Dataset.from_list(ROWS),
            processing_class=PreTrainedTokenizerFast.from_pretrained(tiny.model()),
            rollout_func=replay,
        )
        if from_engine:  # TRL corrects for another sampler only where that is vLLM
            trainer.use_vllm, trainer.vllm_generation = True, SimpleNamespace(sync_weights=lambda: None)
            trainer._last_loaded_step = -1
        trainer.train()

        theirs = {line["step"]: line for line in trainer.state.log_history if "loss" in line}
        assert list(metrics(ours)) == list(theirs) == [1, 2, 3, 4]
        keys = ["loss", "grad_norm", "reward", "reward_std", "completions/mean_length", *["kl"] * ("beta" in options)]
        # TRL counts clipping after `delta`, and by replies where they have one ratio. We count tokens.
        keys += ["clip_ratio/region_mean"] * (options.get("loss_type") in ("grpo", "dapo", "dr_grpo"))
        for key in keys:
            expected = {step: line[key] for step, line in theirs.items() if key in line}
            found = {step: metrics(ours, key)[step] for step in expected}
            assert expected and found == pytest.approx(expected, rel=2e-4, abs=2e-6), key
        final = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
        assert_close_weights(weights(ours), final, weights(tiny.model()))
        return ours

    return check


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.3}, {"num_iterations": 2}, {"beta": 0.3, "num_iterations": 2}], ids=str
)
def test_each_loss(same_as_trl, loss_type, options):
    limit = {"epsilon_high": 1.1} if loss_type == "cispo" else {}
    ours = same_as_trl({"loss_type": loss_type} | options | limit)
    assert 0 < max(metrics(ours, "frac_reward_zero_std").values()) < 1
    assert (max(metrics(ours, "clip_ratio/region_mean").values()) > 0) == ("num_iterations" in options)


@pytest.mark.parametrize(
    "options",
    [
        {"importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.05, "scale_rewards": "batch"},
        {"temperature": 0.7, "delta": 1.05, "scale_rewards": "none", "beta": 0.1, "use_bias_correction_kl": False},
    ],
    ids=["sequence", "temperature"],
)
def test_other_ratios_and_scales_with_weighted_rewards(same_as_trl, options):
    same_as_trl(options | {"num_iterations": 2, "reward_weights": [1.0, 0.5]}, rewards=("evenness", "brevity"))


@pytest.mark.parametrize(
    ("mode", "loss_type"),
    [("sequence_mask", "dapo"), ("sequence_truncate", "grpo"), ("token_mask", "dr_grpo"), ("token_truncate", "cispo")],
)
def test_replies_of_a_serving_engine_with_those_cut_off_masked(same_as_trl, mode, loss_type):
    limits = {"vllm_importance_sampling_clip_min": 0.5, "vllm_importance_sampling_clip_max": 1.5}
    options = {"vllm_importance_sampling_mode": mode, "loss_type": loss_type, "mask_truncated_completions": True}
    ours = same_as_trl(options | limits, from_engine=True)
    assert max(metrics(ours, "completions/clipped_ratio").values()) > 0

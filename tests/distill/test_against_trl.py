"""TRL's DistillationTrainer is given the replies that we trained on, and must reach the same numbers."""

import gc

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DistillationConfig, DistillationTrainer
from trl.trainer import base_trainer as trl_base

from tests.distill.jobs import TEACHER, run_job
from tests.online.jobs import ROWS, rollouts
from tests.tiny import assert_close_weights, metrics, weights

SHARED = {"learning_rate": 3e-3, "adam_epsilon": 1e-5, "weight_decay": 0.1, "max_steps": 4, "max_completion_length": 10}


@pytest.mark.parametrize("options", [{"beta": 0.0}, {"beta": 0.5}, {}, {"beta": 0.2, "temperature": 1.7}], ids=str)
def test_losses_gradient_norms_and_weights(tiny, tmp_path, monkeypatch, options):
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(trl_base, "send_telemetry", lambda *_, **__: None)
    ours = run_job(tiny, tmp_path / "ours", **SHARED | options)

    class Replaying(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            lines = rollouts(ours, self.state.global_step + 1)
            assert prompt_ids == [line["prompt_ids"] for line in lines]
            return [line["completion_ids"] for line in lines]

    config = DistillationConfig(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=3,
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
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (tiny.model(), tiny.model(**TEACHER)))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.model())
    trainer = Replaying(student, teacher, config, Dataset.from_list(ROWS), processing_class=tokenizer)
    trainer.train()

    theirs = {line["step"]: line for line in trainer.state.log_history if "loss" in line}
    assert list(theirs) == [1, 2, 3, 4] and len({len(line["completion_ids"]) for line in rollouts(ours)}) > 2
    for key in ("loss", "grad_norm", "entropy", "completions/mean_length"):
        assert metrics(ours, key) == pytest.approx({step: line[key] for step, line in theirs.items()}, rel=2e-4), key
    final = {name: weight.detach().numpy() for name, weight in student.named_parameters()}
    assert_close_weights(weights(ours), final, weights(tiny.model()))

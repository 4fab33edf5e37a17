"""Training from Python. Importing this does not import Paddle."""

from paddle_post.arguments import DataArgument, ModelArgument, Settings, TrainingArguments, validate
from paddle_post.common.errors import InputError


class _Trainer:
    _task: str

    def __init__(self, model_args: ModelArgument, data_args: DataArgument, training_args: TrainingArguments) -> None:
        self._settings = validate(Settings(model_args, data_args, training_args))
        if self._settings.task != self._task:
            raise InputError(f"{type(self).__name__} takes the {self._task.upper()} argument classes.")

    def train(self) -> dict[str, float]:
        """Run or resume the job. Returns the latest value of each metric in metrics.jsonl."""
        from paddle_post.trainer.launch import train

        return train(self._settings)


class DPOTrainer(_Trainer):
    """Direct preference optimisation."""

    _task = "dpo"


class SFTTrainer(_Trainer):
    """Supervised fine-tuning."""

    _task = "sft"

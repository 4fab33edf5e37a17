"""Ranges, contradictions and idle keys among the settings of distillation."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from paddle_post.arguments.distillation_options import DistillationOptions
from paddle_post.arguments.online_options import OnlineOptions, PromptDataOptions
from paddle_post.arguments.reward_options import RewardOptions
from paddle_post.arguments.settings import Settings

DISTILLATION_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("from 0 to 1", lambda value: 0 <= value <= 1, "distill_beta"),
    ("at least 1", lambda value: value >= 1, "teacher_top_k"),
]


def distillation_contradictions(settings: Settings) -> Iterator[tuple[list[str], str]]:
    training = settings.training
    if not isinstance(training, DistillationOptions):
        return
    if not (settings.teacher_name or "").strip():
        yield (
            ["teacher_model_name_or_path"],
            "teacher_model_name_or_path is required. Set it to the folder or hub name of the model to learn from.",
        )
    if training.teacher_top_k and training.distill_on == "samples":
        yield (
            ["teacher_top_k", "distill_on"],
            "teacher_top_k stores the teacher's scores before training, so it cannot score replies that the student "
            "has yet to sample. Set distill_on to data, or remove teacher_top_k.",
        )


def idle_distillation_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    training = settings.training
    if not isinstance(training, DistillationOptions):
        return
    if training.distill_on == "samples":
        yield "train_on_inputs last_turn_only", "distill_on is samples, so only sampled tokens are scored"
        return
    still_read = {"temperature", *(field.name for field in fields(RewardOptions))}
    if settings.evaluates and training.eval_replies != 0:  # by the replies to dev prompts
        still_read |= {"max_completion_length", "sampling_batch_size"}
    of_sampling = (field.name for field in (*fields(OnlineOptions), *fields(PromptDataOptions)))
    yield " ".join(name for name in of_sampling if name not in still_read), "distill_on is data, so nothing is sampled"

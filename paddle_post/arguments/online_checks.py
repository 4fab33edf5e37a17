"""Ranges, contradictions and idle keys among the settings of sampling and of GRPO."""

from collections.abc import Callable, Iterator
from typing import Any

from paddle_post.arguments.online_options import GRPOOptions
from paddle_post.arguments.settings import Settings

ONLINE_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "at least 1",
        lambda value: value >= 1,
        "num_generations max_completion_length num_generations_eval sampling_batch_size num_iterations",
    ),
    (
        "above 0",
        lambda value: value > 0,
        "temperature repetition_penalty epsilon epsilon_high delta vllm_importance_sampling_clip_max",
    ),
    ("at least 0", lambda value: value >= 0, "grpo_beta vllm_importance_sampling_clip_min"),
    ("at least 0, where 0 leaves it off", lambda value: value >= 0, "top_k"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "top_p"),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "min_p"),
]
_CORRECTION_KEYS = """
    vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min"""


def online_contradictions(settings: Settings) -> Iterator[tuple[list[str], str]]:
    if not settings.task_row.samples_replies:
        return
    training, max_seq_len = settings.sampling, settings.data.max_seq_len
    if settings.reply_room >= max_seq_len:
        yield (
            ["max_completion_length", "max_seq_len", "num_generations"],
            f"A prompt's replies may take {settings.reply_room} tokens, which leaves it no room in max_seq_len "
            f"({max_seq_len}). Lower max_completion_length, or raise max_seq_len.",
        )
    if settings.reference_update_steps:
        yield ["ref_model_update_steps"], "ref_model_update_steps is not supported with sampled replies. Remove it."
    if isinstance(training, GRPOOptions):
        lowest, highest = training.vllm_importance_sampling_clip_min, training.vllm_importance_sampling_clip_max
        if lowest and highest and lowest >= highest:
            keys = ["vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"]
            yield keys, f"{keys[0]} must be below {keys[1]}."


def idle_online_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    if not settings.task_row.samples_replies:
        return
    training = settings.sampling
    yield "zero_padding buffer_size", "steps count prompts"
    if not settings.evaluates:
        yield "num_generations_eval pass_reward pass_threshold", "evaluation is off; do_eval turns it on"
    if training.rollout_func:
        yield "top_k top_p min_p repetition_penalty", "rollout_func does the sampling, and may read them from run.args"
    if not isinstance(training, GRPOOptions):
        return
    if not training.grpo_beta:
        yield "ref_model_name_or_path use_bias_correction_kl", "grpo_beta is 0, so there is no reference"
    if training.grpo_loss_type == "cispo":
        yield "epsilon delta", "cispo has one limit, epsilon_high"
    elif training.num_iterations == 1:
        yield "epsilon epsilon_high delta importance_sampling_level", "with num_iterations 1, every ratio is 1"
    if not training.rollout_func:
        yield f"vllm_importance_sampling_correction {_CORRECTION_KEYS}", "the policy samples the replies itself"
    if not training.vllm_importance_sampling_correction:
        yield _CORRECTION_KEYS, "vllm_importance_sampling_correction is false"

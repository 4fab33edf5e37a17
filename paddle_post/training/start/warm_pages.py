"""Prepares a job's memory on a second core, while the first reads the data and imports Paddle."""

import math
from contextlib import AbstractContextManager, nullcontext

from paddle_post.arguments import Settings
from paddle_post.common import machine
from paddle_post.common.ranks import Ranks
from paddle_post.common.runtime import may_use_gpu
from paddle_post.training.start.initial_model import policy_spec

_LARGEST_SHARE = 0.125  # of the machine's memory, so that the workers that tokenise still have room


def warming_pages(settings: Settings, ranks: Ranks) -> AbstractContextManager[None]:
    """It takes no more than the job is sure to need, so the peak does not rise."""
    training = settings.training
    if ranks.count > 1 or not training.do_train or may_use_gpu(training.device):
        return nullcontext()
    frozen, trained = 0.5 if settings.model.weight_quantize_algo else 2, 4 + 4 + training.moment_bytes
    each = frozen if settings.model.lora else trained  # bytes a parameter; a trained one has a master and a gradient
    numbers = sum(map(math.prod, policy_spec(settings).tensor_shapes().values()))
    return machine.touching_pages(int(min(numbers * each, machine.memory_per_rank() * _LARGEST_SHARE)))

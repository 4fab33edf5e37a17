"""The learning rate of each step."""

import math

from paddle_post.arguments import TrainingArguments


def learning_rate(training: TrainingArguments, step: int, total_steps: int) -> float:
    """Steps count from 1. As in transformers, warm-up starts at zero and decay ends one step after the last."""
    peak, kind, done = training.learning_rate, training.lr_scheduler_type, step - 1
    warmup = training.warmup_steps or math.ceil(training.warmup_ratio * total_steps)
    if kind != "constant" and done < warmup:
        return peak * done / warmup
    if kind.startswith("constant"):
        return peak
    progress = (done - warmup) / max(total_steps - warmup, 1)
    left = 1 - progress if kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return training.min_lr + (peak - training.min_lr) * left

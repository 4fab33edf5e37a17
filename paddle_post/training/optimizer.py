"""The update: AdamW with global clipping, its learning rate, and fp16's loss scale."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_post import ops
from paddle_post.arguments import Settings, TrainingArguments
from paddle_post.common.errors import InputError
from paddle_post.common.log import logger
from paddle_post.models.lora import LORA_B
from paddle_post.ops import devices
from paddle_post.parallel.engine import Engine
from paddle_post.parallel.shard import Shard
from paddle_post.training.moments import Moments
from paddle_post.weights.checkpoint_format import RunState, read_tensors
from paddle_post.weights.paddlenlp.training_state import StepScalars

_STEPS_TO_DOUBLE = 1000


class Update(NamedTuple):
    metrics: dict[str, Any]  # a skipped step's `grad_norm` is None
    diverged: bool


class AdamW:
    """Each rank updates its shards. All ranks compute the same gradient norm, so they skip a step or stop together."""

    def __init__(self, engine: Engine, settings: Settings, total_steps: int, state: RunState) -> None:
        self._parameters, self._ranks, self._spec = engine.parameters, engine.ranks, engine.config.spec
        self._settings, self._args, self._total_steps = settings, settings.training, total_steps
        self.skipped_steps, self._scaler = state.skipped_steps, None
        self.before_update: Callable[[], None] = lambda: None  # called just before the weights change
        if engine.config.precision.name == "float16":
            self._scaler = LossScaler(**(state.loss_scale or {"scale": self._args.scale_loss}))

    @property
    def loss_scale(self) -> float:
        """What the next step's loss must be multiplied by."""
        return self._scaler.scale if self._scaler else 1.0

    def reserve_moments(self) -> None:
        """Call it before the first pass. Otherwise the moments would scatter over the memory that the pass freed."""
        _ = self._moments

    def step(self, step: int) -> Update:
        """Apply the gradient and clear it. Where its norm is not finite, nothing is changed."""
        self.before_update()
        shards, gradients, scale = self._parameters.owned, self._parameters.gradients(), self.loss_scale
        squares = [ops.sum_squares(grad) for shard, grad in zip(shards, gradients, strict=True) if shard.primary]
        local = paddle.stack([paddle.zeros([], "float64"), *squares]).sum().reshape([1]).numpy()
        norm, adamw = math.sqrt(self._ranks.sum(local)[0]) / scale, self._adamw(step)
        if is_finite := math.isfinite(norm):
            clipping = min(self._args.max_grad_norm / (norm + 1e-6), 1.0) if self._args.max_grad_norm else 1.0
            for shard, gradient, moments in zip(shards, gradients, self._moments.tensors, strict=True):
                options = replace(self._for_shard(adamw, shard), grad_scale=clipping / scale)
                ops.adamw_update(shard.tensor, shard.master, gradient, moments, options)
        self._parameters.after_update()

        metrics = {"grad_norm": norm if is_finite else None, "learning_rate": adamw.learning_rate}
        if self._scaler is None or not (is_finite or scale > 1):
            return Update(metrics, diverged=not is_finite)
        self._scaler.after_step(overflowed=not is_finite)
        if not is_finite:
            self.skipped_steps += 1
            logger.warning("Step %d overflowed in fp16 and is skipped. The loss scale falls to %g.", step, scale / 2)
        return Update(metrics | {"loss_scale": scale, "skipped_steps": self.skipped_steps}, diverged=False)

    def moments(self) -> dict[str, list[Shard]]:
        """Returns the moments, keyed by the suffix of their names in a checkpoint."""
        return self._moments.by_suffix()

    def load(self, checkpoint: Path) -> None:
        if (tensors := read_tensors(checkpoint, "optimizer")) is None:
            raise InputError(
                f"{checkpoint} has no optimizer state. Set ignore_load_lr_and_optim to start from its weights."
            )
        self._moments.load(tensors)

    def state(self) -> dict[str, Any]:
        """Returns the optimizer's fields of `RunState`."""
        return {"loss_scale": asdict(self._scaler) if self._scaler else None, "skipped_steps": self.skipped_steps}

    def scalars_after(self, step: int) -> StepScalars:
        """Returns the values that `convert --to paddlenlp` needs."""
        adamw = self._adamw(step + 1)
        powers = {"beta1_power": adamw.beta1**adamw.number, "beta2_power": adamw.beta2**adamw.number}
        return StepScalars(**powers, next_learning_rate=adamw.learning_rate)

    @cached_property
    def _moments(self) -> Moments:
        offloads = self._args.offload_optim and devices.uses_gpu_forms()
        return Moments(self._parameters.owned, self._args.optim == "adamw_8bit", offloads)

    def _adamw(self, step: int) -> ops.AdamWStep:
        return ops.AdamWStep(
            number=step - self.skipped_steps,
            learning_rate=learning_rate(self._args, step, self._total_steps),
            beta1=self._args.adam_beta1,
            beta2=self._args.adam_beta2,
            epsilon=self._args.adam_epsilon,
            weight_decay=self._args.weight_decay,
        )

    def _for_shard(self, adamw: ops.AdamWStep, shard: Shard) -> ops.AdamWStep:
        """Norms and biases don't decay. The rate may rise with depth, and be higher for LoRA's B."""
        lowest = self._args.layerwise_lr_decay_bound
        rate = adamw.learning_rate * (lowest + self._spec.depth_of(shard.name) * (1 - lowest))
        rate *= self._settings.model.lora_b_factor if shard.name.endswith(LORA_B) else 1.0
        decays = len(shard.parameter.hf_placements[0].local) > 1
        return replace(adamw, learning_rate=rate, weight_decay=adamw.weight_decay * decays)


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


@dataclass
class LossScaler:
    """Scales the loss so that fp16's small gradients do not round to zero, as far as it can without overflow."""

    scale: float
    steps_since_change: int = 0

    def after_step(self, overflowed: bool) -> None:
        self.steps_since_change += 1
        if overflowed or self.steps_since_change >= _STEPS_TO_DOUBLE:
            self.scale, self.steps_since_change = self.scale / 2 if overflowed else self.scale * 2, 0

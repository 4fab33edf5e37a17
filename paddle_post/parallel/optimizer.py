"""AdamW with global clipping, as an optimizer that Fleet's wrappers can drive."""

import math
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.ops import gpu
from paddle_post.parallel.ranks import Ranks


@dataclass(frozen=True)
class Slot:
    """The part of one parameter that this rank updates."""

    size: int
    decays: bool
    primary: bool  # of all ranks that hold these numbers, this one counts them in the norm and saves them
    is_lora_b: bool
    depth: float = 1.0  # from 0 at the embedding to 1 at the head


@dataclass(frozen=True, kw_only=True)
class Update:
    adamw: ops.AdamWStep
    max_norm: float
    loss_scale: float = 1.0  # what the gradients have been multiplied by
    lora_b_factor: float = 1.0  # on the learning rate
    embedding_factor: float = 1.0  # likewise; the factor rises with depth, to 1

    def learning_rate(self, slot: Slot) -> float:
        by_depth = self.embedding_factor + slot.depth * (1 - self.embedding_factor)
        return self.adamw.learning_rate * by_depth * (self.lora_b_factor if slot.is_lora_b else 1.0)


class AdamW(paddle.optimizer.Optimizer):
    """Set `slots` once Fleet has divided the parameters, and `update` before each step."""

    update: Update
    grad_norm: float  # of the last step, before clipping

    def __init__(self, parameters: list[Tensor], ranks: Ranks, offloads: bool) -> None:
        super().__init__(learning_rate=0.0, parameters=parameters)
        self.slots: dict[str, Slot] = {}
        self._ranks, self.offloads = ranks, offloads
        self._moments: dict[str, tuple[Tensor, ...]] = {}

    def moments(self, name: str) -> tuple[Tensor, ...]:
        if name not in self._moments:
            size = self.slots[name].size
            self._moments[name] = tuple(
                gpu.pinned_zeros(size) if self.offloads else paddle.zeros([size]) for _ in range(2)
            )
        return self._moments[name]

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: list[tuple[Tensor, Tensor]], **_: Any
    ) -> None:
        # Stage 3 hands over slices, named after their parameters.
        given = {weight.name.removeprefix("slice@"): (weight, grad) for weight, grad in params_grads}
        squares = [ops.sum_squares(given[name][1]) for name, slot in self.slots.items() if slot.primary]
        local = paddle.stack([paddle.zeros([], "float64"), *squares]).sum().reshape([1]).numpy()
        self.grad_norm = math.sqrt(self._ranks.sum(local)[0]) / self.update.loss_scale
        if not math.isfinite(self.grad_norm):
            return
        update = self.update
        clipping = min(update.max_norm / (self.grad_norm + 1e-6), 1.0) if update.max_norm else 1.0
        for name, slot in self.slots.items():
            own = replace(
                update.adamw,
                grad_scale=clipping / update.loss_scale,
                learning_rate=update.learning_rate(slot),
                weight_decay=update.adamw.weight_decay * slot.decays,
            )
            first, second = self.moments(name)
            ops.adamw_update(*given[name], first, second, own)

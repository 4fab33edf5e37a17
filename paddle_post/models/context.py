"""Where a pass's tokens stand: in a forest, or after cached keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.packing.forest import GPU_MULTIPLE, SQUARE_TOKENS, Forest

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # from a layer's index, queries, keys and values


@dataclass(frozen=True)
class Routing:
    """What routers are told of a pass, and what they tell of it, by layer. A token counts as its paths would."""

    paths: np.ndarray  # through each token
    slopes: Tensor | None = None  # [layers, experts]: of the balancing loss, along each expert's summed chances
    loads: dict[int, np.ndarray] = field(default_factory=dict)
    chances: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    positions: Tensor  # as rows of rope's tables
    attend: Attend
    outputs: Tensor | None = None  # the tokens whose final states are wanted, where those are not all
    routing: Routing | None = None

    def of_outputs(self, x: Tensor) -> Tensor:
        return x if self.outputs is None else paddle.gather(x, self.outputs)


def table_rows(config: DecoderConfig, positions: np.ndarray, is_long: np.ndarray) -> Tensor:
    """A context's `positions`."""
    return ops.to_device(2 * positions + is_long if config.spec.long_from else positions, "int32")


def forest_attention(config: DecoderConfig, forest: Forest) -> Attend:
    """Each token sees its ancestors, or those within its layer's window."""
    whole = ops.to_device(forest.start_rows)

    @cache
    def within(window: int) -> list[Tensor]:
        multiple = GPU_MULTIPLE if ops.devices.uses_gpu_forms() else 1
        return list(map(ops.to_device, forest.within_window(window, multiple)))

    def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        is_square = not config.compact_mask and mask.shape[0] <= SQUARE_TOKENS
        return ops.attention(
            q, k, v, ops.dense_mask(mask) if is_square else mask, config.tiled_attention, config.precision
        )

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        window = config.spec.layers[layer].attention.window
        if window is None or forest.positions.max() < window:
            return masked(q, k, v, whole)
        sources, start_rows, places = within(window)
        q, k, v = (ops.take_rows(x.flatten(1), sources).reshape([-1, *x.shape[1:]]) for x in (q, k, v))
        return paddle.gather(masked(q, k, v, start_rows), places)

    return attend

"""Where a pass's tokens stand, in a forest or after a cache, and what each layer keeps of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.ops.paged import Segments
from paddle_post.packing.forest import SQUARE_TOKENS, Forest
from paddle_post.packing.trie import Ints

Attend = Callable[[int | None, Tensor, Tensor, Tensor], Tensor]  # from a window, queries, keys and values


@dataclass(frozen=True)
class Routing:
    """The routers' inputs and statistics in one pass, by layer. A token counts once for each path through it."""

    paths: Tensor  # through each token, in float32
    gradients: Tensor | None = None  # [layers, experts]: of the balancing loss, by each expert's summed probabilities
    loads: dict[int, Tensor] = field(default_factory=dict)
    probabilities: dict[int, Tensor] = field(default_factory=dict)


class CachedLayer(NamedTuple):
    """A layer's part of the cache, during one decoding step."""

    pools: Sequence[Tensor]  # one for each shape of its `CacheSpec`
    slots: Tensor  # where each row stores its new token or state
    reads: Segments | Tensor  # the tokens that each row sees, or the slot of the state that it continues from
    derived: list[Tensor]  # what the layer computes from its weights, and may keep while they do not change


@dataclass(frozen=True)
class Context:
    positions: Tensor  # as rows of rope's tables
    segments: ops.ForestSegments  # the whole pack, as the mixers with state read it
    attend: Attend | None = None  # in a forest
    outputs: Tensor | None = None  # the tokens whose final states are wanted, where those are not all
    routing: Routing | None = None
    # Calls a function on its inputs for all of the pack's tokens, which context ranks first gather.
    on_whole_pack: Callable[..., Tensor] = field(default=lambda function, inputs: function(*inputs))
    # In prefill, by layer: what it kept of the pack's first tokens, which an earlier pack computed, and of this pack.
    past: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    kept: dict[int, Sequence[Tensor]] | None = None
    cache: Mapping[int, CachedLayer] = field(default_factory=dict)  # in decoding, by layer

    @classmethod
    def idle(cls, token: Tensor) -> "Context":
        """For a pass over one token whose result is not read."""
        root = segments_of(np.full(1, -1, np.int32))
        return cls(token, root, lambda _window, q, _k, v: q[..., : v.shape[2]].contiguous())

    def of_outputs(self, x: Tensor) -> Tensor:
        return x if self.outputs is None else paddle.gather(x, self.outputs)


def segments_of(parents: Ints, ends: Ints | None = None) -> ops.ForestSegments:
    """For `Context.segments`. `ends` are the tokens whose states are kept."""
    return ops.ForestSegments(parents, np.zeros(0, np.int32) if ends is None else ends, ops.to_device)


def table_rows(config: DecoderConfig, positions: np.ndarray, is_long: np.ndarray) -> Tensor:
    """Uploads the tokens' rows of rope's tables, for `Context.positions`."""
    return ops.to_device(rope_rows(config, positions, is_long), "int32")


def rope_rows(config: DecoderConfig, positions: np.ndarray, is_long: np.ndarray) -> np.ndarray:
    return 2 * positions + is_long if config.spec.long_from else positions


def forest_attention(config: DecoderConfig, forest: Forest) -> Attend:
    """Each token sees its ancestors, or those within its layer's window."""
    windows = {attention.window for attention in config.spec.attentions}
    masks = {window: ops.ForestMask(forest.start_rows, window, ops.to_device) for window in windows}
    is_square = not config.compact_mask and len(forest.tokens) <= SQUARE_TOKENS

    def attend(window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = masks[window]
        return ops.attention(q, k, v, mask.square if is_square else mask, config.tiled_attention, config.precision)

    return attend

"""Where a pass's tokens stand, in a forest or after a cache, and what each layer keeps of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.ops.mask import places_among
from paddle_post.ops.paged import Segments
from paddle_post.packing.forest import SQUARE_TOKENS, Forest
from paddle_post.packing.trie import Ints


class AttentionOptions(NamedTuple):
    window: int | None = None
    sinks: Tensor | None = None
    soft_cap: float | None = None
    only_outputs: bool = False  # the result's other rows are arbitrary


Attend = Callable[[AttentionOptions, Tensor, Tensor, Tensor], Tensor]  # from queries, keys and values


class ContextRanks(Protocol):
    """Each rank holds a slice of a pack's tokens. To mix them, it exchanges those for all tokens of a few heads."""

    degree: int
    rank: int

    def to_heads(self, x: Tensor) -> Tensor:
        """From [this rank's tokens, ranks, width] to [all tokens, width], of this rank's place on the second axis."""

    def to_tokens(self, y: Tensor) -> Tensor:
        """The inverse of `to_heads`."""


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
    output_rows: Ints | None = None  # the same on the host, in order and without padding
    # In a pass over another context's outputs alone: that context, and for each of its tokens a row of this one.
    all_tokens: "tuple[Context, Tensor] | None" = None
    routing: Routing | None = None
    ranks: ContextRanks | None = None  # where the pass has only a slice of the pack's tokens
    # In prefill, by layer: what it kept of the pack's first tokens, which an earlier pack computed, and of this pack.
    past: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    kept: dict[int, Sequence[Tensor]] | None = None
    cache: Mapping[int, CachedLayer] = field(default_factory=dict)  # in decoding, by layer
    only_fills_cache: bool = False  # the pass's result is not read

    @classmethod
    def idle(cls, token: Tensor) -> "Context":
        """For a pass over one token whose result is not read."""
        root = segments_of(np.full(1, -1, np.int32))
        return cls(token, root, lambda _options, q, _k, v: q[..., : v.shape[2]].contiguous())

    def of_outputs(self, x: Tensor) -> Tensor:
        return x if self.outputs is None else paddle.gather(x, self.outputs)

    def only_outputs(self) -> "Context":
        """For layers that compute nothing of the other tokens, but attend to their keys."""
        assert self.output_rows is not None
        all_tokens = self, ops.to_device(places_among(self.output_rows, self.positions.shape[0]))
        return replace(self, positions=self.of_outputs(self.positions), outputs=None, all_tokens=all_tokens)

    def attention(self, options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The keys are those of the whole forest, whose first tokens an earlier pack may have computed."""
        if self.all_tokens:
            whole, places = self.all_tokens
            return whole.of_outputs(
                whole.attention(options._replace(only_outputs=True), ops.take_rows(q, places), k, v)
            )
        assert self.attend is not None
        if not (past := k.shape[0] - q.shape[0]):
            return self.attend(options, q, k, v)
        q = paddle.concat([paddle.zeros([past, *q.shape[1:]], q.dtype), q])
        return self.attend(options, q, k, v)[past:].contiguous()


def segments_of(parents: Ints, ends: Ints | None = None) -> ops.ForestSegments:
    """For `Context.segments`. `ends` are the tokens whose states are kept."""
    return ops.ForestSegments(parents, np.zeros(0, np.int32) if ends is None else ends, ops.to_device)


def table_rows(config: DecoderConfig, positions: np.ndarray, is_long: np.ndarray) -> Tensor:
    """Uploads the tokens' rows of rope's tables, for `Context.positions`."""
    return ops.to_device(rope_rows(config, positions, is_long), "int32")


def rope_rows(config: DecoderConfig, positions: np.ndarray, is_long: np.ndarray) -> np.ndarray:
    return 2 * positions + is_long if config.spec.long_from else positions


def forest_attention(config: DecoderConfig, forest: Forest, outputs: Ints | None = None) -> Attend:
    """Each token sees its ancestors, or those within its layer's window. `outputs` are those of the whole forest."""
    is_square = not config.compact_mask and len(forest.tokens) <= SQUARE_TOKENS
    # An empty pack has one idle query.
    queries = outputs if outputs is None or len(outputs) else np.zeros(1, np.int32)

    @cache
    def mask_of(window: int | None, only_outputs: bool) -> ops.ForestMask:
        return ops.ForestMask(forest.start_rows, window, ops.to_device, queries if only_outputs else None)

    def attend(options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = mask_of(options.window, options.only_outputs)
        settings = (config.tiled_attention, config.precision, options.sinks, options.soft_cap)
        q = q if mask.queries is None else paddle.gather(q, mask.device_query_rows)
        mixed = ops.attention(q, k, v, mask.square if is_square else mask, *settings)
        return mixed if mask.queries is None else ops.take_rows(mixed, mask.device_query_places)

    return attend

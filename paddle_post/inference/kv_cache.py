"""The keys and values of the replies being written. What all their prompts start with is held, and read, once."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.inference.prefill import Prefilled
from paddle_post.models.blocks import Context
from paddle_post.models.decoder import Decoder
from paddle_post.packing.trie import Ints

SPARE_TOKENS = 32  # attention reads a row's empty places too, so it gets few at a time


class KeyValueCache:
    def __init__(self, decoder: Decoder, shared_tokens: int) -> None:
        self._decoder, self._shared_tokens = decoder, shared_tokens
        self._heads = decoder.config.spec.attention.kv_heads // decoder.config.tensor_parallel.degree
        self._shared: list[Tensor] = []  # [heads, shared tokens, dim], ordered as in a pack
        self._own: list[Tensor] = []  # [heads x rows x room, dim]
        self._lengths, self._room = np.zeros(0, np.int64), 0

    @property
    def is_full(self) -> bool:
        return bool((self._lengths >= self._room).any())

    def regroup(self, kept: Sequence[int], joining: Sequence[tuple[Prefilled, Ints]]) -> None:
        """The rows become those `kept`, then the prompts that are `joining`, all with room to grow."""
        start, heads = self._shared_tokens, np.arange(self._heads)[:, None]
        if start and not self._shared:
            pack, nodes = joining[0]
            rows = ops.to_device(nodes[:start])
            self._shared = [paddle.gather(x, rows).transpose([1, 0, 2]).contiguous() for x in pack.keys_and_values]

        # One gather makes each new tensor, from the old one followed by the packs'.
        places = [self._first_places()[:, [row]] + np.arange(self._lengths[row]) for row in kept]
        sources = [self._own] if kept else []
        offset = self._own[0].shape[0] if kept else 0
        for pack, nodes in joining:
            if not sources or sources[-1] is not pack.keys_and_values:
                sources.append(pack.keys_and_values)
                first, offset = offset, offset + pack.states.shape[0] * self._heads
            places.append(first + nodes[start:].astype(np.int64) * self._heads + heads)
        self._lengths = np.array([own.shape[1] for own in places], np.int64)
        self._room = int(self._lengths.max()) + SPARE_TOKENS
        padded = [np.pad(own, ((0, 0), (0, self._room - own.shape[1]))) for own in places]
        index = ops.to_device(np.stack(padded, axis=1).ravel())
        if not kept:
            self._own = list(sources[0])
        for number in range(len(self._own)):  # in place, so that the old and the new cache never both stand whole
            parts = [source[number].reshape([-1, source[number].shape[-1]]) for source in sources]
            self._own[number] = paddle.gather(paddle.concat(parts) if len(parts) > 1 else parts[0], index)

    def _first_places(self) -> np.ndarray:
        """[heads, rows]."""
        return np.arange(self._heads * len(self._lengths)).reshape(self._heads, -1) * self._room

    def step(self, tokens: Ints, is_live: np.ndarray) -> Tensor:
        """Adds a token to each live row, and gives the final states."""
        heads, rows, room, shared = self._heads, len(tokens), self._room, self._shared_tokens
        lengths = np.where(is_live, self._lengths, 0)
        places = ops.to_device((self._first_places() + lengths).T.ravel())
        mask = ops.to_device(np.where(np.arange(room) <= lengths[:, None, None], 0, -np.inf).astype(np.float32))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            dim, pair = q.shape[-1], slice(2 * layer, 2 * layer + 2)
            keys, values = (
                own.scatter_(places, new.reshape([-1, dim])).reshape([heads, rows, room, dim])
                for own, new in zip(self._own[pair], (k, v), strict=True)
            )
            queries = (q * dim**-0.5).reshape([rows, heads, -1, dim]).transpose([1, 0, 2, 3]).contiguous()
            scores = paddle.matmul(queries, keys, transpose_y=True).astype("float32") + mask
            if shared:
                shared_keys, shared_values = self._shared[pair]
                first = paddle.matmul(queries.reshape([heads, -1, dim]), shared_keys, transpose_y=True)
                scores = paddle.concat([first.astype("float32").reshape([heads, rows, -1, shared]), scores], axis=-1)
            weights = paddle.nn.functional.softmax(scores).astype(q.dtype)
            if shared:
                first, weights = paddle.split(weights, [shared, room], axis=-1)
                mixed = paddle.matmul(first.reshape([heads, -1, shared]), shared_values).reshape(queries.shape)
                mixed += paddle.matmul(weights, values)
            else:
                mixed = paddle.matmul(weights, values)
            return mixed.transpose([1, 0, 2, 3]).contiguous().reshape(q.shape)

        positions = ops.to_device((shared + lengths).astype(np.int32))
        self._lengths = lengths + is_live
        return self._decoder(ops.to_device(tokens), Context(positions, attend))

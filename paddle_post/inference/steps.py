"""One decoding step: a single upload, then the model's pass over one new token per row.

All that changes between steps is in the upload. So a step can be recorded once and replayed, for each of the few
sizes that the rows are padded to.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_post import ops
from paddle_post.inference.kv_cache import KeyValueCache, Segment
from paddle_post.inference.pages import PagePool
from paddle_post.models.context import CachedLayer, Context, rope_rows, segments_of
from paddle_post.ops.cpu import native, replay
from paddle_post.ops.derived import keeping_derived
from paddle_post.ops.gpu import decoding, graphs, triton_device
from paddle_post.ops.paged import Segments
from paddle_post.ops.tensors import row_view
from paddle_post.parallel.decoding import Decoding

_ALIGNMENT = 4  # int32 numbers; Triton compiles a kernel again for an address that is aligned otherwise
_GPU_ROWS_STEP = 32
_CPU_EXACT_ROWS = 8


class Stepper:
    def __init__(self, model: Decoding, cache: KeyValueCache, replays: bool) -> None:
        self._model, self._cache, self._has_kernels = model, cache, decoding.has_kernels()
        self._derived: dict[int, list[Tensor]] = {layer: [] for pool in cache.pools for layer in pool.tensors}
        self._of_weights: dict[Hashable, Any] = {}
        self._replayer = _replayer(cache) if replays else None
        self._pool_sizes: list[int] = []

    def padded(self, rows: int) -> int:
        """Rounds `rows` up where the GPU kernels run, or a CPU replays its steps."""
        if self._has_kernels:
            return min(1 << (rows - 1).bit_length(), rows + -rows % _GPU_ROWS_STEP)
        if not self._replayer or rows <= _CPU_EXACT_ROWS:
            return rows
        # In bfloat16 the matmul works on 16 rows at once, so the padding costs next to nothing.
        return rows + -rows % (16 if ops.cpu.matmul.has_fast(self._model.config.precision) else 4)

    def step(
        self, rows: Sequence[Segment], tokens: Sequence[int], is_long: Sequence[bool], extras: Sequence[np.ndarray]
    ) -> tuple[Tensor, list[Tensor]]:
        """Adds a token to each row. Gives their final states, padded, and the int32 `extras` on the device."""
        model, pools, count = self._model, self._cache.pools, self.padded(len(rows))
        positions = rope_rows(model.config, np.array([row.end for row in rows]), np.array(is_long))
        arrays, extended = [_filled(tokens, count), _filled(positions, count)], self._cache.extend(rows)
        for pool, (slots, read) in zip(pools, extended, strict=True):
            if not isinstance(read, Segments):
                arrays += [_filled(slots, count), _filled(read, count)]
            else:
                padded = replace(read, pages=_filled(read.pages, pool.pages))
                arrays += [_filled(slots, count, -1), schedule(pool, count, padded)]
        uploaded, spans = upload_together([*arrays, *extras])

        def forward(inputs: Tensor) -> Tensor:
            views = (row_view(inputs, *span) for span in spans)
            tokens, positions, layers = next(views), next(views), {}
            for pool, (_, read) in zip(pools, extended, strict=True):
                slots, reads = next(views), next(views)
                if isinstance(read, Segments):
                    reads = replace(read, schedule=reads)
                for layer, tensors in pool.tensors.items():
                    layers[layer] = CachedLayer(tensors, slots, reads, self._derived[layer])
            places = np.arange(count, dtype=np.int32)
            with keeping_derived(self._of_weights):
                return model.forward(tokens, Context(positions, segments_of(-1 - places, places), cache=layers))

        if self._pool_sizes != (sizes := [pool.pages for pool in pools]):  # the pools have moved
            self._pool_sizes = sizes
            self.drop_graphs()
        inputs = row_view(uploaded, 0, spans[len(arrays) - 1][1])
        states = self._replayer.run(count, forward, inputs) if self._replayer else forward(inputs)
        return states, [row_view(uploaded, *span) for span in spans[len(arrays) :]]

    def drop_graphs(self) -> None:
        if self._replayer:
            self._replayer.clear()


def _replayer(cache: KeyValueCache) -> graphs.Replayer | replay.TapeReplayer:
    if ops.devices.uses_gpu_forms():
        return graphs.Replayer()
    return replay.TapeReplayer(lambda: (x for pool in cache.pools for each in pool.tensors.values() for x in each))


def schedule(pool: PagePool, rows: int, reads: Segments) -> np.ndarray:
    """For `Segments.schedule`. The plain ops do not read it."""
    if decoding.has_kernels():
        return decoding.schedule(pool.heads, rows, reads)
    return ops.cpu.cache.schedule(rows, reads)


def upload_together(arrays: Sequence[np.ndarray]) -> tuple[Tensor, list[tuple[int, int]]]:
    """One int32 tensor, and where each array starts and stops in it."""
    *starts, size = accumulate((-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays), initial=0)
    spans = [(start, start + len(array)) for start, array in zip(starts, arrays, strict=True)]
    whole = np.zeros(size, np.int32)
    for (start, stop), array in zip(spans, arrays, strict=True):
        whole[start:stop] = array
    return ops.to_device(whole), spans


def _filled(values: Sequence[int] | np.ndarray, count: int, filler: int = 0) -> np.ndarray:
    filled = np.full(count, filler, np.int32)
    filled[: len(values)] = values
    return filled


def can_replay(model: Decoding) -> bool:
    """A pass must not wait for other ranks, or for routing on the host."""
    spec = model.config.spec
    if not ops.devices.uses_gpu_forms():
        # The other mixers compute with Paddle's own ops, which a CPU cannot replay.
        is_plain = not any(each.is_state or each.is_latent for each in (x.mixer.cache(1) for x in spec.layers))
        # So does the copy of each weight that an emulated type needs, and a recording would hold all those copies.
        precision, is_quantized = model.config.precision, model.config.quantization is not None
        is_emulated = precision.is_mixed and not ops.cpu.matmul.has_fast(precision)
        is_plain &= not (is_emulated and (is_quantized or precision.name == "float16"))
        return native.library() is not None and model.is_on_one_rank and is_plain and not spec.routed
    kernels = ["graphs", *(["experts"] if spec.routed else [])]
    return decoding.has_kernels() and model.is_on_one_rank and all(map(triton_device.usable, kernels))

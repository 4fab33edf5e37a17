"""One pass over many given tokens that follow what some rows have cached, as a tool's result does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.inference.kv_cache import KeyValueCache, Segment
from paddle_post.inference.steps import schedule
from paddle_post.models.context import CachedLayer, Context, segments_of, table_rows
from paddle_post.ops.paged import Segments
from paddle_post.parallel.decoding import Decoding


def append(
    model: Decoding, cache: KeyValueCache, runs: Mapping[Segment, Sequence[int]], is_long: Sequence[bool]
) -> None:
    """Adds a run of tokens to each row's cache.

    To attention, each token is a row of a decoding step, which reads the pages up to its own position. A mixer with
    state scans each run as it would in prefill, but from the row's state.
    """
    rows, counts = list(runs), [len(run) for run in runs.values()]
    positions = np.concatenate([row.end + np.arange(len(run)) for row, run in runs.items()])
    ends = np.cumsum(counts, dtype=np.int32) - 1
    parents = np.arange(-1, len(positions) - 1, dtype=np.int32)
    parents[ends + 1 - counts] = -1 - np.arange(len(rows))

    layers: dict[int, CachedLayer] = {}
    past: dict[int, Sequence[Tensor]] = {}
    state_slots = {}
    for pool, (written, reads) in zip(cache.pools, cache.extend(rows, counts), strict=True):
        slots = ops.to_device(written, "int32")
        if isinstance(reads, Segments):
            reads = replace(reads, schedule=ops.to_device(schedule(pool, len(positions), reads)))
            layers |= {layer: CachedLayer(tensors, slots, reads, []) for layer, tensors in pool.tensors.items()}
        else:
            state_slots[pool], starts = slots, ops.to_device(reads, "int32")
            past |= {layer: [paddle.gather(x, starts) for x in tensors] for layer, tensors in pool.tensors.items()}

    kept: dict[int, Sequence[Tensor]] = {}
    rope_rows = table_rows(model.config, positions, np.repeat(is_long, counts))
    context = Context(rope_rows, segments_of(parents, ends), past=past, kept=kept, cache=layers, only_fills_cache=True)
    model.forward(ops.to_device([token for run in runs.values() for token in run], "int32"), context)
    for pool, slots in state_slots.items():
        pool.write(slots, ops.to_device(np.arange(len(rows)), "int32"), kept)

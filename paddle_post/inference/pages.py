"""The cache's memory. Layers that cache alike share their page numbers, and all pools share one budget."""

import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence

import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.inference.demand import Demand
from paddle_post.kernels.decoding_schedule import PAGE, Heads
from paddle_post.kernels.device import itemsize
from paddle_post.models.block_specs import CacheSpec
from paddle_post.ops.cpu import native
from paddle_post.parallel.decoding import Decoding

_GROWTH = 1.5
_FIRST_BYTES = 256 << 20  # that a CPU's pool may start with, if its pages take memory only once they are written


class PagePool:
    """A page holds `PAGE` tokens, or else a recurrent state, which stands for any number of tokens."""

    def __init__(self, spec: CacheSpec, dtype: str, layers: Sequence[int], demand: Demand) -> None:
        """`layers` are this rank's. A stage without any still counts pages, so that all stages decide alike."""
        self.spec, self.window, self._dtype = spec, spec.window, "float32" if spec.is_state else dtype
        self.page_slots, self.page_tokens = (1, sys.maxsize) if spec.is_state else (PAGE, PAGE)
        self.tensors: dict[int, list[Tensor]] = {layer: [] for layer in layers}  # one for each of the spec's shapes
        self.slot_bytes = len(layers) * spec.size * itemsize(self._dtype)
        self.pages, self.limit = 0, demand.most(spec.window)
        self._usual, self._free = demand.usual(spec.window) + spec.is_state, list[int]()
        # The CPU's kernels ignore whatever is in the slots that they have not written.
        self._starts_blank = not (ops.devices.uses_gpu_forms() or spec.is_state) and native.library() is not None

    @property
    def heads(self) -> Heads:
        """For the kernel that reads pages of keys and values."""
        (kv_heads, key_dim), (_, value_dim) = self.spec.shapes
        return Heads(self.spec.query_heads, kv_heads, key_dim, value_dim, self.spec.is_latent, self._dtype)

    @property
    def room(self) -> int:
        """The pages that can still be taken."""
        return self.limit - self.pages + len(self._free)

    def take(self, count: int) -> list[int]:
        if (lacking := count - len(self._free)) > 0:
            assert count <= self.room
            # A GPU takes its pages at once: growth strands the old blocks in its allocator, and ends every graph.
            first = _FIRST_BYTES // (PAGE * self.slot_bytes + 1) if self._starts_blank else 8
            wanted = max(int(self.pages * _GROWTH), self._usual if ops.devices.uses_gpu_forms() else first)
            ceiling = min(self._usual, self.limit) if self.pages + lacking <= self._usual else self.limit
            self._grow(max(min(wanted, ceiling), self.pages + lacking))
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: Sequence[int]) -> None:
        self._free += pages

    def write(self, slots: Tensor, rows: Tensor, kept: Mapping[int, Sequence[Tensor]]) -> None:
        """Copies some `rows` of what a pass kept for each layer."""
        for layer, tensors in self.tensors.items():
            values = [paddle.gather(x, rows) for x in kept.get(layer, ())]  # a layer without a mixer keeps nothing
            if self.spec.is_state:
                for tensor, state in zip(tensors, values, strict=True):
                    paddle.scatter_(tensor, slots, state)
            else:
                ops.cache_write(tensors[0], tensors[1], slots, values[0], values[1])

    def _grow(self, pages: int) -> None:
        """Grows one layer at a time, so that the old and the new cache never both exist in full."""
        slots = (pages - self.pages) * self.page_slots
        make = paddle.empty if self._starts_blank else paddle.zeros
        for tensors in self.tensors.values():
            more = [make([slots, *shape], self._dtype) for shape in self.spec.shapes]
            tensors[:] = [paddle.concat(pair) for pair in zip(tensors, more, strict=True)] if tensors else more
        self._free, self.pages = [*reversed(range(self.pages, pages)), *self._free], pages


def page_pools(model: Decoding, demand: Demand, prefilled_tokens: int) -> list[PagePool]:
    """Makes pools whose limits fit the budget beside `prefilled_tokens`, but always let one reply finish."""
    config, dtype = model.config, ops.cache_dtype(model.config.precision)
    specs = [layer.mixer.cache(config.tensor_parallel.degree) for layer in config.spec.layers]
    local = [layer.mixer.index for chunk in model.chunks for layer in chunk.layers if layer.mixer.has_cache]
    kinds = dict.fromkeys(spec for spec in specs if spec.shapes)  # a layer may keep nothing
    pools = [PagePool(spec, dtype, [i for i in local if specs[i] == spec], demand) for spec in kinds]
    prefilled_prompts = min(len(demand.prompts), prefilled_tokens // max(min(demand.prompts), 1))

    def size(pages: int) -> int:
        slots = (min(pages, pool.limit) * pool.page_slots for pool in pools)
        prefilled = (prefilled_prompts if pool.spec.is_state else prefilled_tokens for pool in pools)
        return sum((a + b) * pool.slot_bytes for a, b, pool in zip(slots, prefilled, pools, strict=True))

    fitting = bisect_right(range(1, max(pool.limit for pool in pools) + 1), ops.cache_budget(), key=size)
    fitting = model.least_of_ranks(fitting)
    for pool in pools:
        pool.limit = max(min(fitting, pool.limit), demand.least(pool.window)) + pool.spec.is_state
        pool.take(pool.spec.is_state)  # the rows that pad a step read and write state 0
    return pools

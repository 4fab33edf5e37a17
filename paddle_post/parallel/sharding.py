"""A rank's weights and gradients in flat buffers, under data parallelism and each stage of sharding (ZeRO).

At stage 0 a rank holds and updates everything. From stage 1 it updates only its local range of each buffer. From stage
2 it also keeps only that range's gradient, and at stage 3 only that range's weights.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import EMBEDDING
from paddle_post.models.heads import Embedding, LanguageModelHead
from paddle_post.models.placement import FlatRegion, Tensors, flat_regions
from paddle_post.ops.tensors import row_view
from paddle_post.parallel.groups import Groups, Holders
from paddle_post.parallel.shard import Shard

_ALIGNMENT = 64  # numbers, so that every parameter and every rank's run suits the tensor cores
_LOADED_AT_ONCE = 1 << 22  # numbers, so that loading needs little memory beyond the weights'


class Bucket:
    """Parameters of one type, end to end. They are views of its buffer, and so are their gradients."""

    def __init__(self, parameters: list[Tensor], holders: Holders, stage: int) -> None:
        self.parameters, self.stage, self.holders = parameters, stage, holders
        self.trains, self._shapes = parameters[0].trainable, [list(parameter.shape) for parameter in parameters]
        sizes = [math.prod(shape) for shape in self._shapes]
        starts = list(accumulate((_aligned(size) for size in sizes), initial=0))
        self._runs = [range(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        ranks, rank = (holders.sharding.nranks, holders.sharding.rank) if stage else (1, 0)
        each = _aligned(-(-starts[-1] // ranks))
        self._size, self.local_range = each * ranks, range(rank * each, (rank + 1) * each)
        self.held = self.local_range if stage == 3 else range(self._size)
        (self._held_weights,) = ops.zeros([len(self.held)], parameters[0].dtype)
        dtype = self._held_weights.dtype
        self.master_dtype = ops.master_dtype(dtype) if self.trains and dtype != paddle.float32 else None
        self._masters = ops.zeros([len(self.local_range)], self.master_dtype)[0] if self.master_dtype else None
        self._weights: Tensor | None = None
        self._gradients: Tensor | None = None
        self._local_gradients: Tensor | None = None
        self._gathering: Any = None
        self._reducing: Any = None
        if stage < 3:
            self._place_weights(self._held_weights)

    def runs_within(self, span: range) -> Iterator[tuple[Tensor, list[FlatRegion], range]]:
        """Yields each parameter that overlaps `span` of the buffer, with the overlap's regions and range."""
        for parameter, shape, run in zip(self.parameters, self._shapes, self._runs, strict=True):
            if common := range(max(run.start, span.start), min(run.stop, span.stop)):
                regions = flat_regions(parameter.hf_placements, tuple(shape), common.start - run.start, len(common))
                yield parameter, list(regions), common

    def weights(self, run: range) -> Tensor:
        return row_view(self._held_weights, run.start - self.held.start, run.stop - self.held.start)

    def masters(self, run: range) -> Tensor | None:
        """Only the rank that updates a weight has its master."""
        if self._masters is None or run.start not in self.local_range:
            return None
        return row_view(self._masters, run.start - self.local_range.start, run.stop - self.local_range.start)

    def held_spans(self) -> list[range]:
        """Splits what this rank holds into short spans, each wholly inside `local_range` or outside it."""
        ends = {*self.held[::_LOADED_AT_ONCE], self.held.stop, self.local_range.start, self.local_range.stop}
        return [range(*pair) for pair in pairwise(sorted(ends))]

    def local_gradients(self, run: range) -> Tensor:
        assert self._local_gradients is not None
        return row_view(self._local_gradients, run.start - self.local_range.start, run.stop - self.local_range.start)

    def start_gathering(self) -> None:
        if self._weights is None:
            self._place_weights(paddle.empty([self._size], self._held_weights.dtype))
            self._gathering = self.holders.sharding.process_group.all_gather(self._held_weights, self._weights)

    def gather(self) -> None:
        self.start_gathering()
        self.finish_gathering()

    def finish_gathering(self) -> None:
        """On a GPU, this and the other waits of a bucket block the stream and not the host."""
        if task := self._gathering:  # read once, as the thread that saves after a signal comes here too
            task.wait()
            self._gathering = None

    def release(self) -> None:
        self.finish_gathering()  # Paddle keeps a running collective's input from being reused, but not its output
        if self.stage == 3:
            self._weights = None
            for parameter in self.parameters:
                parameter._clear_data()

    @property
    def kept_gradient_count(self) -> int:
        return len(self.local_range) if self.stage > 1 else self._size

    def keep_gradients_in(self, zeros: Tensor) -> None:
        if self.stage > 1:
            self._local_gradients = zeros
        else:
            self._place_gradients(zeros)
            self._local_gradients = self._local_part_of_buffer()

    def open_gradients(self) -> None:
        if self.trains and self._gradients is None:
            self._place_gradients(*ops.zeros([self._size], "float32"))

    def _place_gradients(self, buffer: Tensor) -> None:
        self._gradients = buffer
        for parameter, shape, run in zip(self.parameters, self._shapes, self._runs, strict=True):
            parameter.main_grad = row_view(self._gradients, run.start, run.stop).reshape(shape)
            if not parameter.is_matrix:
                parameter._copy_gradient_from(parameter.main_grad)  # shares its memory, so autograd adds to it

    def start_reducing(self) -> None:
        """Starts summing the replicas' gradients in place: all of them at stage 0, and otherwise the local range."""
        if self._gradients is None or self._reducing:
            return
        if self.stage:
            local, group = self._local_part_of_buffer(), self.holders.sharding
            self._reducing = dist.stream.reduce_scatter(local, self._gradients, group=group, sync_op=False)
        elif self.holders.data:
            self._reducing = dist.all_reduce(self._gradients, group=self.holders.data, sync_op=False)

    def finish_reducing(self) -> None:
        if not self._reducing:
            return
        self._reducing.wait()
        self._reducing = None
        if self.stage > 1:
            self.local_gradients(self.local_range).add_(self._local_part_of_buffer())
            self._gradients = None
            for parameter in self.parameters:
                parameter.main_grad = None

    def start_sharing_update(self) -> None:
        """Starts gathering the updated weights. Leave the other ranks' ranges alone until `finish_gathering`."""
        if self.stage in (1, 2):
            self._gathering = self.holders.sharding.process_group.all_gather(
                self.weights(self.local_range), self._held_weights
            )

    def _local_part_of_buffer(self) -> Tensor:
        assert self._gradients is not None
        return row_view(self._gradients, self.local_range.start, self.local_range.stop)

    def _place_weights(self, buffer: Tensor) -> None:
        self._weights = buffer
        for parameter, run in zip(self.parameters, self._runs, strict=True):
            row_view(buffer, run.start, run.stop)._share_buffer_to(parameter)


class ParameterStore:
    """A bucket for the matrices of each unit of the model, and one for all small parameters, which stay whole."""

    def __init__(self, units: Sequence[nn.Layer], parameters: list[Tensor], groups: Groups, tied: bool) -> None:
        self._units, self._groups, stage = list(units), groups, groups.layout.sharding_stage
        self._buckets: list[Bucket] = []
        whole = self._units[1 : 1 + groups.layout.whole_gradient_layers]  # the first unit is the embedding
        self._buckets_of = {
            unit: self._buckets_for(unit.parameters(), 1 if unit in whole else stage, matrices=True) for unit in units
        }
        self._small = self._buckets_for(parameters, min(stage, 1), matrices=False)
        self._trained = [bucket for bucket in self._buckets if bucket.trains]
        # A tied table's gradient comes from both ends of the backward pass, and in a pipeline from two stages.
        self._tied = [b for b in self._trained if tied and b.parameters[0].hf_placements[0].name == EMBEDDING]
        self._owned = [shard for bucket in self._trained for shard in self._shards(bucket, bucket.local_range)]
        self._owned_runs = [
            (bucket, run) for bucket in self._trained for _, _, run in bucket.runs_within(bucket.local_range)
        ]

        self._kept_gradients: list[Tensor] = []
        self._passes_left: dict[nn.Layer, int] = {}
        self._in_backward: nn.Layer | None = None
        self._last_reduced: list[Bucket] = []
        self._stays_gathered = False
        self.defers_gathering = False  # unsafe where users' code may read the model's parameters at any time
        for unit in units if groups.of_dense.sharding or (groups.of_dense.data and self._trained) else ():
            unit.register_forward_pre_hook(self._before_forward)
            unit.register_forward_post_hook(self._after_forward)

    @property
    def owned(self) -> list[Shard]:
        """The part of `held` that this rank updates."""
        self.finish_gathering()
        return self._owned

    def held(self) -> Iterator[Shard]:
        """Yields every shard that this rank stores."""
        self.finish_gathering()
        return (
            shard for bucket in self._buckets for span in bucket.held_spans() for shard in self._shards(bucket, span)
        )

    def load(self, tensors: Tensors, trained_only: bool = False) -> None:
        for shard in self.held():
            if shard.parameter.trainable or not trained_only:
                shard.load(tensors)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Keeps all weights whole, even at stage 3, so that replicas need not make the same number of passes."""
        for bucket in self._buckets:
            bucket.gather()
        self._stays_gathered = True
        try:
            yield
        finally:
            self._stays_gathered = False
            for bucket in self._buckets:
                bucket.release()

    @contextmanager
    def holding(self, unit: nn.Layer) -> Iterator[None]:
        """Keeps one unit's weights whole, for code that reads them without calling the unit."""
        for bucket in self._buckets_of[unit]:
            bucket.gather()
        yield
        for bucket in self._buckets_of[unit]:
            bucket.release()

    def expect_backward_passes(self, count: int) -> None:
        """Memory for gradients is first taken here, as a model that only scores needs none.

        Taking it before any activations avoids fragmentation.
        """
        self._passes_left = dict.fromkeys(self._units, count)
        if not self._kept_gradients:
            self._kept_gradients = ops.zeros([bucket.kept_gradient_count for bucket in self._trained], "float32")
            for bucket, zeros in zip(self._trained, self._kept_gradients, strict=True):
                bucket.keep_gradients_in(zeros)

    def end_backward_pass(self) -> None:
        self._close_unit()
        for bucket in self._buckets:
            if bucket.stage > 1:
                bucket.start_reducing()
                bucket.finish_reducing()

    def reduce_gradients(self) -> None:
        """Complete the sums over all ranks, most of which began during the backward pass."""
        self._close_unit()
        for bucket in self._tied if self._groups.tied else ():
            dist.all_reduce(bucket.parameters[0].main_grad, group=self._groups.tied)
        for bucket in self._trained:
            bucket.start_reducing()
        for bucket in self._trained:
            bucket.finish_reducing()
            if bucket.stage and bucket.holders.data:
                dist.all_reduce(bucket.local_gradients(bucket.local_range), group=bucket.holders.data)

    def gradients(self) -> list[Tensor]:
        """Returns the gradient of each shard in `owned`."""
        return [bucket.local_gradients(run) for bucket, run in self._owned_runs]

    def after_update(self) -> None:
        """Start giving every rank the others' new weights, in the order of a pass, and clear the gradients.

        With `defers_gathering`, the next pass waits for each unit's weights only when it reaches that unit.
        """
        for bucket in sorted(self._trained, key=lambda bucket: bucket not in self._small):
            bucket.start_sharing_update()
        ops.clear(self._kept_gradients)
        if not self.defers_gathering:
            self.finish_gathering()

    def finish_gathering(self) -> None:
        """Call it before anything but a pass reads the model's parameters."""
        for bucket in self._trained:
            if bucket.stage < 3:
                bucket.finish_gathering()

    def _buckets_for(self, parameters: list[Tensor], stage: int, matrices: bool) -> list[Bucket]:
        """Groups parameters by type, by being frozen and by being experts. The embedding is alone, for a tied head."""
        alike: dict[tuple[bool, bool, Any, bool], list[Tensor]] = {}
        for parameter in parameters:
            if parameter.is_matrix == matrices:
                is_embedding = parameter.hf_placements[0].name == EMBEDDING
                alike.setdefault((parameter.trainable, parameter.is_expert, parameter.dtype, is_embedding), []).append(
                    parameter
                )
        for (trains, is_expert, *_), members in alike.items():
            if not hasattr(members[0], "bucket_index"):
                members[0].bucket_index = len(self._buckets)
                holders = self._groups.of_experts if is_expert else self._groups.of_dense
                is_sharded = holders.sharding is not None and (trains or stage == 3)
                self._buckets.append(Bucket(members, holders, stage if is_sharded else 0))
        return [self._buckets[members[0].bucket_index] for members in alike.values()]

    def _shards(self, bucket: Bucket, span: range) -> Iterator[Shard]:
        groups, data = self._groups, bucket.holders.data
        for parameter, regions, run in bucket.runs_within(span):
            name = parameter.hf_placements[0].name
            primary = (
                (not data or zlib.crc32(name.encode()) % data.nranks == data.rank)  # spreads the writing of checkpoints
                and (parameter.is_distributed or groups.tensor_rank == 0)
                and (name != EMBEDDING or groups.stage == 0)
            )
            yield Shard(
                parameter, bucket.weights(run), regions, primary, bucket.masters(run), bucket.master_dtype == "int16"
            )

    def _before_forward(self, unit: nn.Layer, _inputs: Any) -> None:
        for bucket in self._small:
            bucket.finish_gathering()
        self._gather(unit, then=self._units.index(unit) + 1)
        if isinstance(unit, LanguageModelHead) and paddle.is_grad_enabled():
            for bucket in self._buckets_of[unit]:
                bucket.open_gradients()  # it may add to them in its forward pass

    def _after_forward(self, unit: nn.Layer, _inputs: Any, outputs: Any) -> None:
        output = outputs[0] if isinstance(outputs, tuple) else outputs
        has_backward = paddle.is_grad_enabled()
        if has_backward:
            output.register_hook(partial(self._before_backward, unit))
        is_needed = self._stays_gathered or (has_backward and unit is self._units[-1])
        for bucket in () if is_needed else self._buckets_of[unit]:
            bucket.release()

    def _before_backward(self, unit: nn.Layer, _gradient: Tensor) -> None:
        self._close_unit()
        self._in_backward = unit
        if not isinstance(unit, Embedding):  # whose backward pass reads no weights
            self._gather(unit, then=max(self._units.index(unit) - 1, 1))
        for bucket in self._buckets_of[unit]:
            bucket.open_gradients()

    def _gather(self, unit: nn.Layer, then: int) -> None:
        """The weights of the unit at `then` are fetched while this one computes."""
        for bucket in self._buckets_of[unit]:
            bucket.gather()
        for bucket in self._buckets_of[self._units[then]] if then < len(self._units) else ():
            bucket.start_gathering()

    def _close_unit(self) -> None:
        """Starts reducing the gradients of the unit that just ended its backward pass, while the next one runs."""
        if (unit := self._in_backward) is None:
            return
        self._in_backward, self._passes_left[unit] = None, self._passes_left[unit] - 1
        for bucket in self._last_reduced:
            if bucket.stage > 1:
                bucket.finish_reducing()
        self._last_reduced = [bucket for bucket in self._buckets_of[unit] if bucket not in self._tied]
        for bucket in self._buckets_of[unit]:
            bucket.release()
        for bucket in self._last_reduced:
            if bucket.stage > 1 or not self._passes_left[unit]:
                bucket.start_reducing()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT

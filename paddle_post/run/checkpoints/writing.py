"""Writes the blocks that ranks hold to files, a tensor at a time and on all ranks at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_post.common.ranks import Ranks
from paddle_post.models.block_specs import Shapes
from paddle_post.models.placement import FlatRegion, Region, Tensors
from paddle_post.parallel.shard import Shard
from paddle_post.weights.rank_files import block_name, rank_file_name, region_shape
from paddle_post.weights.tensor_files import (
    PLAIN_FORM,
    FileForm,
    TensorWriter,
    byte_count,
    shard_names,
    split_by_size,
    write_index,
)


@dataclass
class RankFiles:
    """What this rank writes. `tensors` yields (file, name, values), and every rank must run it to its end."""

    shapes: dict[str, Shapes]
    tensors: Iterable[tuple[str, str, np.ndarray]]
    stem: str = ""
    index: dict[str, str] = field(default_factory=dict)  # only on the rank that writes it
    total_bytes: int = 0
    dtype: str = "F32"
    forms: dict[str, FileForm] = field(default_factory=dict)  # by file

    def write(self, folder: Path, stays_cached: bool) -> dict[str, str]:
        """Returns each file's digest. Files that will not be read soon should not fill the system's cache."""
        writers = {
            file: TensorWriter(
                folder / file, shapes, self.dtype, form=self.forms.get(file, PLAIN_FORM), stays_cached=stays_cached
            )
            for file, shapes in self.shapes.items()
        }
        for file, name, values in self.tensors:
            writers[file].write(name, values)
        if self.index:
            write_index(folder, self.stem, self.index, self.total_bytes)
        return {file: writer.digest for file, writer in writers.items()}


class _Regions:
    """The blocks that this rank must save, by tensor name."""

    def __init__(self, shards_by_suffix: Mapping[str, Iterable[Shard]]) -> None:
        self.by_name: dict[str, list[tuple[Shard, FlatRegion]]] = defaultdict(list)
        for suffix, group in shards_by_suffix.items():
            for shard in group:
                for block in shard.regions if shard.primary else ():
                    self.by_name[block.name + suffix].append((shard, block))
        self._copied: tuple[Shard | None, str, np.ndarray] = (None, "", np.zeros(0))

    def values(self, shard: Shard, block: FlatRegion, dtype: str = "F32") -> np.ndarray:
        """`dtype` is the type that the file will round them to."""
        if self._copied[0] is not shard or self._copied[1] != dtype:
            self._copied = (shard, dtype, shard.values_for_bfloat16() if dtype == "BF16" else shard.values())
        return block.view(self._copied[2])


def per_rank_files(
    stem: str, shards_by_suffix: Mapping[str, Iterable[Shard]], ranks: Ranks, form: FileForm = PLAIN_FORM
) -> RankFiles:
    """`shards_by_suffix` maps a suffix of tensor names to what this rank holds of that kind."""
    blocks, file = _Regions(shards_by_suffix), rank_file_name(stem, ranks.rank)
    entries = {block_name(name, part[1].region): part for name, parts in blocks.by_name.items() for part in parts}
    shapes = {entry: region_shape(block.region) for entry, (_, block) in entries.items()}
    return RankFiles(
        {file: shapes},
        ((file, entry, blocks.values(*part)) for entry, part in entries.items()),
        forms={file: form.of_file(ranks.rank)},
    )


class _InMemory(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray = np.zeros(0)

    def read(self, region: Region = ()) -> np.ndarray:
        return self.values[region]


def adapter_file(
    file: str, weights: Iterable[Shard], ranks: Ranks, as_stored: Callable[[Tensors], Tensors], dtype: str
) -> RankFiles:
    """Writes the adapter as one file, since peft reads no shards."""
    whole = unified_files("", {"": weights}, ranks, dtype, on_first_rank=True)
    stored = as_stored({name: _InMemory(shape) for held in whole.shapes.values() for name, shape in held.items()})
    converted = (as_stored({name: _InMemory(values.shape, values)}) for _, name, values in whole.tensors)
    tensors = ((file, name, tensor.read()) for part in converted for name, tensor in part.items())
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    return RankFiles({file: shapes} if ranks.leads else {}, tensors, dtype=dtype)


def unified_files(
    stem: str,
    shards_by_suffix: Mapping[str, Iterable[Shard]],
    ranks: Ranks,
    dtype: str = "F32",
    on_first_rank: bool = False,
    form: FileForm = PLAIN_FORM,
) -> RankFiles:
    """Writes whole tensors. Each is assembled and written by a rank that holds a part of it, or by the first rank."""
    blocks = _Regions(shards_by_suffix)
    regions = {name: [block.region for _, block in parts] for name, parts in blocks.by_name.items()}
    holders: dict[str, dict[int, list[Region]]] = defaultdict(dict)
    for rank, theirs in enumerate(ranks.gather(regions)):
        for name, parts in theirs.items():
            holders[name][rank] = parts

    shapes: Shapes = {}
    sizes: list[dict[str, int]] = [{} for _ in range(ranks.count)]
    loads = [0] * ranks.count
    for name, by_rank in holders.items():
        axes = zip(*(region for parts in by_rank.values() for region in parts), strict=True)
        shapes[name] = tuple(max(part.stop for part in axis) for axis in axes)
        writer = 0 if on_first_rank else min(by_rank, key=loads.__getitem__)
        sizes[writer][name] = byte_count(shapes[name], dtype)
        loads[writer] += sizes[writer][name]
    groups = [(rank, names) for rank, held in enumerate(sizes) for names in split_by_size(held)]
    files = dict(zip(shard_names(stem, len(groups)), groups, strict=True))
    homes = {name: file for file, (_, names) in files.items() for name in names}

    def assembled() -> Iterator[tuple[str, str, np.ndarray]]:
        # Writers take turns, and write after the round, so that none holds up another.
        for turn in zip_longest(*sizes):
            whole = np.zeros(0)
            for writer, name in enumerate(turn):
                if name is None:
                    continue
                local = [blocks.values(*part, form.dtype_of(name, dtype)) for part in blocks.by_name.get(name, ())]
                if writer != ranks.rank:
                    for values in local:
                        ranks.send(values, writer)
                elif len(local) == len(holders[name]) == 1:
                    whole = local[0]
                else:
                    whole = np.empty(shapes[name], np.float32)
                    for rank, parts in holders[name].items():
                        for number, at in enumerate(parts):
                            whole[at] = local[number] if rank == writer else ranks.receive(region_shape(at), rank)
            if (name := turn[ranks.rank]) is not None:
                yield homes[name], name, whole

    local_shapes = {file: {n: shapes[n] for n in names} for file, (rank, names) in files.items() if rank == ranks.rank}
    index = form.index(homes) if ranks.leads and len(files) > 1 else {}
    forms = {file: form.of_file(number) for number, file in enumerate(files)}
    return RankFiles(local_shapes, assembled(), stem, index, sum(loads), dtype, forms)

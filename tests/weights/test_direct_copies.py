"""The short cuts between a file in bfloat16 and weights in bfloat16 give the numbers of the way through float32."""

import numpy as np
import paddle
import pytest
import torch
from ml_dtypes import bfloat16
from safetensors.torch import load_file, save_file

from paddle_post import ops
from paddle_post.common.errors import InputError
from paddle_post.common.files import file_digest
from paddle_post.models.placement import Placement, flat_regions
from paddle_post.ops.tensors import row_view
from paddle_post.parallel.shard import Shard
from paddle_post.weights.tensor_files import TensorWriter, read_file

ROWS, COLUMNS = 9, 6


def stored(folder, values):
    save_file({"w": values}, folder / "w.safetensors")
    return read_file(folder / "w.safetensors")


def shard_of(rows, columns, padding=0):
    """A bfloat16 weight with a split master, which starts full of other numbers."""
    shape = (len(rows) + padding, len(columns))
    placement, size = Placement("w", (range(len(rows)), range(len(columns))), (rows, columns)), shape[0] * shape[1]
    regions = list(flat_regions((placement,), shape, 0, size))
    return Shard(None, paddle.full([size], 7, "bfloat16"), regions, True, paddle.full([size], 7, "int16"), True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("columns", [range(COLUMNS), range(2, 5)])
def test_a_shard_reads_its_region_exactly_and_clears_the_rest(tmp_path, dtype, columns):
    values, shard = torch.randn(ROWS, COLUMNS).to(dtype), shard_of(range(3, 8), columns, padding=2)
    shard.load(stored(tmp_path, values))
    expected = np.pad(values.float().numpy()[3:8, list(columns)], ((0, 2), (0, 0)))
    assert np.array_equal(shard.values(), expected.ravel())


def test_a_file_that_is_cut_off_after_its_check_is_refused(tmp_path):
    tensors = stored(tmp_path, torch.randn(ROWS, COLUMNS).bfloat16())
    tensors["w"].path.write_bytes(tensors["w"].path.read_bytes()[:-2])
    with pytest.raises(InputError, match="cut off"):
        shard_of(range(ROWS), range(COLUMNS)).load(tensors)


def test_masters_are_saved_rounded_to_even(tmp_path):
    uppers = np.array([0x3F80, 0x3F81, 0xBF80, 0xBF81, 0x3FFF, 0x3FFE, 0, 0x8000, 1], np.uint32) << 16
    values = torch.from_numpy((uppers[:, None] + np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view("f"))
    shard = shard_of(range(ROWS), range(COLUMNS))
    shard.load(stored(tmp_path, values))
    saved = shard.values_for_bfloat16().astype(bfloat16).view(np.int16)
    assert np.array_equal(saved, values.bfloat16().view(torch.int16).numpy().ravel())


def test_clearing_reaches_every_number_of_its_tensors_and_no_other():
    whole = paddle.ones([3_000_000])
    runs = [(7, 900_001), (900_003, 900_004), (1_000_000, 2_999_999)]
    ops.clear([row_view(whole, *run) for run in runs] + [paddle.empty([0])])
    expected = np.ones(3_000_000, np.float32)
    for start, stop in runs:
        expected[start:stop] = 0
    assert np.array_equal(whole.numpy(), expected)


@pytest.mark.parametrize("stays_cached", [False, True])
def test_large_tensors_are_hashed_in_the_order_in_which_they_are_written(tmp_path, stays_cached):
    tensors = {str(place): torch.randn(rows, 512) for place, rows in enumerate([5000, 1, 300, 5000, 2])}
    writer = TensorWriter(
        tmp_path / "w.safetensors",
        {name: tuple(each.shape) for name, each in tensors.items()},
        stays_cached=stays_cached,
    )
    for name, each in tensors.items():
        writer.write(name, each.numpy())
    assert writer.digest == file_digest(writer.path)
    assert all(torch.equal(each, tensors[name]) for name, each in load_file(writer.path).items())

"""The experts' and the quantized kernels at the edges that their cases do not reach."""

import numpy as np
import pytest
import torch

from paddle_post.kernels import grouped, quantized, routing, row_sums
from paddle_post.kernels.activation_spec import SILU
from paddle_post.kernels.cases.experts import RouterCase
from paddle_post.kernels.tiles import WeightArrays
from tools.kernels.torch_device import interpreter

WIDTH, LAST = 64, 1 << 25  # the row whose offset is 2^31


def huge(*shape, dtype=torch.bfloat16, last=None):
    """Only the pages of its `last` rows are ever touched."""
    array = torch.empty(shape, dtype=dtype)
    if last is not None:
        array[-len(last) :] = last
    return array


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_and_overflows_still_get_distinct_experts(scoring, groups):
    router = RouterCase(tokens=4, width=1, count=9, chosen=4, scoring=scoring, groups=groups, chosen_groups=2)
    logits = torch.tensor([[value] * 9 for value in (0.0, torch.nan, torch.inf, -torch.inf)])
    chosen, weights, _ = routing.route(interpreter(), router, logits, None, None)
    assert chosen.tolist() == [[0, 1, 2, 3]] * 4
    assert weights[0].tolist() == [0.25] * 4 and weights[1].isnan().all()


@pytest.mark.parametrize("seed", range(4))
def test_the_tiles_cover_each_row_once_however_uneven_the_loads(seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 15, 16, 17] if seed % 2 else [0, 1, 127, 128, 129, 700], 7)
    order = routing.sort(interpreter(), ints(*rng.permutation(np.repeat(range(7), counts)))[:, None], 7)
    covered = [
        (row, expert)
        for expert, first, stop in order.tiles.tolist()
        for row in range(first, min(first + order.tile_rows, stop))
    ]
    assert covered == list(enumerate(np.repeat(range(7), counts))) and order.tiles.min() >= 0


def test_grouped_matmuls_reach_past_2_to_the_31():
    """The last row of the tokens, of the sorted rows and of the experts' matrices all lie there."""
    torch.manual_seed(0)
    device, experts = interpreter(), LAST // WIDTH + 1
    x, matrix, dy = (torch.randn(rows, WIDTH).bfloat16() / 4 for rows in (1, WIDTH, 1))
    rows = huge(LAST + 1, dtype=torch.int32, last=ints(LAST))
    starts, counts = (huge(experts, dtype=torch.int32, last=ints(value)) for value in (LAST, 1))
    order = routing.SortedChoices(starts, counts, rows, rows, None, ints([experts - 1, LAST, LAST + 1]), 16)
    weight = WeightArrays(huge(experts * WIDTH, WIDTH, last=matrix))
    product = grouped.GroupedProduct(huge(LAST + 1, WIDTH, last=x), rows, weight)

    def assert_last(actual, expected):
        torch.testing.assert_close(actual[-len(expected) :].float(), expected.float(), atol=0.02, rtol=0.02)

    assert_last(grouped.multiply(device, order, product, True, rows), x @ matrix.T)
    assert_last(grouped.multiply(device, order, product, False), x @ matrix)
    gate, up = (x @ matrix.T).chunk(2, 1)
    assert_last(grouped.glu(device, order, product, None, SILU, True)[0], torch.nn.functional.silu(gate) * up)
    pairs = huge(LAST + 1, 2 * WIDTH, last=torch.full((1, 2 * WIDTH), 20.0))
    assert_last(grouped.glu_backward(device, order, product, None, SILU, pairs, True)[0], 20 * (x @ matrix).tile(2))
    assert_last(row_sums.sum_rows(device, product.x, ints([LAST, LAST])), 2 * x)
    assert_last(row_sums.row_products(device, product.x, ints([LAST]), dy), x @ dy.T)

    device.programs, total = 1, huge(experts * WIDTH, WIDTH, dtype=torch.float32, last=torch.ones(WIDTH, WIDTH))
    grouped.add_weight_gradient(device, order, total, huge(LAST + 1, WIDTH, last=dy), product.x, x_sources=rows)
    assert_last(total, 1 + dy.T @ x)


def test_a_quantized_weight_reaches_past_2_to_the_31():
    device, codes = interpreter(), torch.arange(3, 4100).to(torch.int8)[None]
    device.programs, rows = 1, 1 << 19
    weight = WeightArrays(huge(rows, 4097, dtype=torch.int8, last=codes), torch.full((rows, 1), 0.5))
    assert quantized.widened(device, weight, "bfloat16")[-1, -1] == codes[0, -1] / 2
    assert (
        quantized.product(device, torch.ones(1, 4097).bfloat16(), weight, True)[0, -1] == (codes.sum() / 2).bfloat16()
    )

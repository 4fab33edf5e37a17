"""Draw a token from each row of logits, with top-k, top-p and min-p, and without sorting.

A token's weight is its probability divided by that of the likeliest token. Each cut-off is the lowest weight that
is kept. It is found a bit at a time, among the few weights that a cheap lower bound leaves.
"""

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device

_BLOCK, _WARPS = 4096, 16
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _setting(settings: tl.tensor, number: tl.constexpr) -> tl.tensor:
    """Reads a float64 that is stored as two int32."""
    low, high = tl.load(settings + 2 * number).to(tl.int64), tl.load(settings + 2 * number + 1).to(tl.int64)
    return ((high << 32) | (low & 0xFFFFFFFF)).to(tl.float64, bitcast=True)


@triton.jit
def _block(logits: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(logits + token, token < SIZE, other=-float("inf")).to(tl.float32)


@triton.jit
def _log2_weights(x: tl.tensor, top: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.maximum((x - top) * factor, -200.0)  # whose weight is 0


@triton.jit
def _measure(
    weights: tl.tensor, count: tl.tensor, lowest: tl.tensor, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number, or the sum, of the weights whose bits are at least `lowest`."""
    total = tl.zeros([], tl.float64)
    for start in range(0, count, BLOCK):
        place = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + place, place < count, other=-1.0)
        is_kept = weight.to(tl.int32, bitcast=True) >= lowest
        total += tl.sum(tl.where(is_kept, weight if BY_WEIGHT else 1.0, 0.0)).to(tl.float64)
    return total


@triton.jit
def _cutoff(
    weights: tl.tensor, count: tl.tensor, goal: tl.tensor, BY_WEIGHT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The bits of the highest cut-off at which what is kept measures at least `goal`."""
    found = tl.zeros([], tl.int32)
    for bit in range(30):  # the bits of a float32 from 0 to 1, which are ordered as its value is
        trial = found | (0x20000000 >> bit)
        found = tl.where(_measure(weights, count, trial, BY_WEIGHT, BLOCK) >= goal, trial, found)
    return found


@triton.jit
def _lowest_kept(
    logits: tl.tensor,
    scratch: tl.tensor,
    lane_tops: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The lowest weight that top-k and then top-p keep. A `top_k` of SIZE or more keeps every token."""
    total, lowest = tl.zeros([], tl.float64), tl.zeros([], tl.int32)
    if top_k < SIZE:  # the k-th largest of some weights is at most that of all
        tl.store(scratch + tl.arange(0, BLOCK), tl.exp2(_log2_weights(lane_tops, top, factor)))
        tl.debug_barrier()
        bound = _cutoff(scratch, BLOCK, top_k, False, BLOCK).to(tl.float32, bitcast=True)
        tl.debug_barrier()
    else:  # all weights below this bound together are less than what is cut off
        for start in tl.range(0, SIZE, BLOCK, num_stages=3):
            total += tl.sum(tl.exp2(_log2_weights(_block(logits, start, SIZE, BLOCK), top, factor))).to(tl.float64)
        bound = ((1 - top_p) * total / SIZE).to(tl.float32)

    count = tl.zeros([], tl.int32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        weight = tl.exp2(_log2_weights(_block(logits, start, SIZE, BLOCK), top, factor))
        is_candidate = (weight >= bound) & (weight > 0)
        found = tl.sum(is_candidate.to(tl.int32))
        if found > 0:
            tl.store(scratch + count + tl.cumsum(is_candidate.to(tl.int32), 0) - 1, weight, is_candidate)
        count += found
    tl.debug_barrier()

    if top_k < SIZE:
        lowest = _cutoff(scratch, count, top_k, False, BLOCK)
        ties = top_k - _measure(scratch, count, lowest + 1, False, BLOCK)  # only these count towards top-p's total
        total = _measure(scratch, count, lowest + 1, True, BLOCK) + ties * lowest.to(tl.float32, bitcast=True)
    if top_p < 1:
        lowest = tl.maximum(lowest, _cutoff(scratch, count, top_p * total, True, BLOCK))
    return lowest.to(tl.float32, bitcast=True)


@triton.jit
def _pick(amounts: tl.tensor, goal: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The first place at which the running sum passes `goal`. Rounding never leads to a place whose amount is 0."""
    place = tl.arange(0, COUNT)
    last = tl.max(tl.where(amounts > 0, place, 0))
    return tl.min(tl.where((amounts > 0) & (tl.cumsum(amounts, 0) > goal), place, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    drawn: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, settings, scratch = logits + row * SIZE, settings + row * 10, scratch + row * (SIZE + BLOCK)
    lane_tops, top_starts = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        x = _block(logits, start, SIZE, BLOCK)
        x = tl.where(x != x, float("inf"), x)
        lane_tops, top_starts = tl.maximum(lane_tops, x), tl.where(x > lane_tops, start, top_starts)
    top, temperature, entropy = tl.max(lane_tops), _setting(settings, 0), tl.zeros([], tl.float64)
    token = tl.min(tl.where(lane_tops == top, top_starts + tl.arange(0, BLOCK), SIZE))
    if tl.abs(top) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        factor = tl.minimum(1 / (temperature * tl.full([], _LN_2, tl.float64)), 1e30).to(tl.float32)
        top_k, top_p, floor = _setting(settings, 1), _setting(settings, 2), _setting(settings, 3).to(tl.float32)
        top_k = tl.where(top_k > 0, top_k, SIZE)
        if (top_k < SIZE) | (top_p < 1):
            floor = tl.maximum(floor, _lowest_kept(logits, scratch, lane_tops, top, factor, top_k, top_p, SIZE, BLOCK))

        totals, weighted_logs = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        blocks, kept_sums = tl.arange(0, BLOCKS), tl.zeros([BLOCKS], tl.float64)
        for start in tl.range(0, SIZE, BLOCK, num_stages=3):
            logs = _log2_weights(_block(logits, start, SIZE, BLOCK), top, factor)
            weight = tl.exp2(logs)
            totals, weighted_logs = totals + weight, weighted_logs + weight * logs
            kept_sum = tl.sum(tl.where(weight >= floor, weight, 0.0)).to(tl.float64)
            kept_sums = tl.where(blocks == start // BLOCK, kept_sum, kept_sums)
        total = tl.sum(totals)
        entropy = (tl.log(total) - tl.sum(weighted_logs) * _LN_2 / total).to(tl.float64)

        goal = _setting(settings, 4) * tl.sum(kept_sums)
        chosen = _pick(kept_sums, goal, BLOCKS)
        goal -= tl.sum(tl.where(blocks < chosen, kept_sums, 0.0))
        last_weights = tl.exp2(_log2_weights(_block(logits, chosen * BLOCK, SIZE, BLOCK), top, factor))
        token = chosen * BLOCK + _pick(tl.where(last_weights >= floor, last_weights, 0.0).to(tl.float64), goal, BLOCK)
    tl.store(drawn + 2 * row, token.to(tl.float64))
    tl.store(drawn + 2 * row + 1, entropy)


def sample(device: Device, logits: Array, settings: Array) -> Array:
    """[rows, 2] in float64: a token, or -1 where the logits are not finite, and the entropy before any cut-off.

    `settings` is the int32 view of five float64 per row: the temperature, top-k, top-p, min-p and a uniform draw.
    """
    rows, size = logits.shape
    block = min(_BLOCK, triton.next_power_of_2(size))
    scratch, drawn = device.empty([rows, size + block], "float32"), device.empty([rows, 2], "float64")
    blocks = max(triton.next_power_of_2(triton.cdiv(size, block)), 2)
    device.launch(
        _sample, [rows], logits, settings, scratch, drawn, SIZE=size, BLOCK=block, BLOCKS=blocks, num_warps=_WARPS
    )
    return drawn


@triton.jit
def _penalize(logits: tl.tensor, seen: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    first, end = tl.load(seen + 3 * row), tl.load(seen + 3 * row + 1)
    penalty = tl.load(seen + 3 * row + 2).to(tl.float32, bitcast=True)
    for start in range(first, end, BLOCK):
        place = start + tl.arange(0, BLOCK)
        at = logits + row.to(tl.int64) * SIZE + tl.load(seen + place, place < end, other=0)
        x = tl.load(at, place < end, other=0.0)
        tl.store(at, tl.where(x < 0, x * penalty, x / penalty), place < end)


def penalize(device: Device, logits: Array, seen: Array) -> None:
    """Applies the repetition penalty to float32 logits, in place.

    `seen` starts with three int32 per row: where in `seen` its distinct tokens start and end, and its penalty's bits.
    """
    device.launch(_penalize, logits.shape[:1], logits, seen, SIZE=logits.shape[1], BLOCK=512)

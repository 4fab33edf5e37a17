"""The short causal convolution of each channel over a forest, with its bias and SiLU, and its decoding step.

A token reads its true ancestors, through a table of windows. Backward, a token is read by the tokens that follow it in
its segment, and near a fork also by the starts of other branches. Those few are listed for each block of tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.norm import column_sums
from paddle_post.kernels.scan_layout import ForestSegments
from paddle_post.kernels.sizes import KernelSizes
from paddle_post.kernels.tiles import is_below


class Filter(NamedTuple):
    weight: Array  # [channels, 1, taps]; the last tap is for the token itself
    bias: Array | None
    silu: bool


@dataclass(frozen=True)
class _ConvolutionSizes(KernelSizes):
    channels: int
    taps: int
    silu: bool
    rows: int  # of a tile
    columns: int


_TOKENS_A_PROGRAM = 128  # where it sums a part of the weight's gradient


@triton.jit
def _program(S: tl.constexpr) -> Any:
    """The program's block of tokens, and its columns."""
    PARTS: tl.constexpr = (S.channels + S.columns - 1) // S.columns
    return tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * S.columns + tl.arange(0, S.columns)


@triton.jit
def _read(x: tl.tensor, rows: tl.tensor, is_read: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    is_inside = is_read & is_below(columns, S.channels, S.columns)[None, :]
    return tl.load(x + rows.to(tl.int64) * S.channels + columns[None, :], is_inside, 0.0).to(tl.float32)


@triton.jit
def _write(
    x: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor, values: tl.tensor, S: tl.constexpr
) -> None:
    is_inside = exists & is_below(columns, S.channels, S.columns)[None, :]
    tl.store(x + rows.to(tl.int64) * S.channels + columns[None, :], values, is_inside)


@triton.jit
def _tap(weight: tl.tensor, tap: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Loaded as a vector. Beside a strided tile, the compiler would move all the inputs through shared memory."""
    weights = tl.load(weight + columns * S.taps + tap, is_below(columns, S.channels, S.columns), 0.0)
    return weights.to(tl.float32)[None, :]


@triton.jit
def _taps(weight: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> Any:
    weights: tl.tuple = ()
    for tap in tl.static_range(S.taps):
        weights += (_tap(weight, tap, columns, S),)
    return weights


@triton.jit
def _window(
    x: tl.tensor,
    initial: tl.tensor,
    windows: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> Any:
    """A tile of inputs for each tap."""
    window: tl.tuple = ()
    for tap in tl.static_range(S.taps):
        sources = tl.load(windows + rows * S.taps + tap, exists, 0)
        inputs = _read(x, sources, exists & (sources < tokens), columns, S)
        if initial is not None:
            inputs += _read(initial, sources - tokens, sources >= tokens, columns, S)
        window += (inputs,)
    return window


@triton.jit
def _convolved(window: tl.tuple, weights: tl.tuple, bias: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> tl.tensor:
    total = window[0] * weights[0]
    for tap in tl.static_range(1, S.taps):
        total += window[tap] * weights[tap]
    if bias is not None:
        total += tl.load(bias + columns, is_below(columns, S.channels, S.columns), 0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["tokens"])
def conv_forward(
    x: tl.tensor,
    initial: tl.tensor,
    windows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    block, columns = _program(S)
    rows = block * S.rows + tl.arange(0, S.rows)[:, None]
    window = _window(x, initial, windows, rows, rows < tokens, columns, tokens, S)
    total = _convolved(window, _taps(weight, columns, S), bias, columns, S)
    _write(y, rows, rows < tokens, columns, total * tl.sigmoid(total) if S.silu else total, S)


@triton.jit(do_not_specialize=["tokens"])
def conv_final_states(
    x: tl.tensor,
    initial: tl.tensor,
    windows: tl.tensor,
    ends: tl.tensor,
    final: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    end, columns = _program(S)
    window = _window(x, initial, windows, tl.load(ends + end), True, columns, tokens, S)
    for tap in tl.static_range(1, S.taps):
        _write(final, end * (S.taps - 1) + tap - 1, True, columns, window[tap], S)


@triton.jit
def conv_step(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    y: tl.tensor,
    S: tl.constexpr,
) -> None:
    token, columns = _program(S)
    source, target = tl.load(reads + token) * (S.taps - 1), tl.load(writes + token) * (S.taps - 1)
    window: tl.tuple = ()
    for tap in tl.static_range(S.taps - 1):
        window += (_read(pool, source + tap, True, columns, S),)
    window += (_read(x, token, True, columns, S),)
    tl.debug_barrier()  # the state is shifted in place
    for tap in tl.static_range(1, S.taps):
        _write(pool, target + tap - 1, True, columns, window[tap], S)
    total = _convolved(window, _taps(weight, columns, S), bias, columns, S)
    _write(y, token, True, columns, total * tl.sigmoid(total) if S.silu else total, S)


@triton.jit(do_not_specialize=["tokens"])
def conv_activation_gradients(
    x: tl.tensor,
    initial: tl.tensor,
    windows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    dweights: tl.tensor,
    dbiases: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The gradient before the SiLU, and this program's part of the gradients of the weight and the bias."""
    block, columns = _program(S)
    weights, dbias = _taps(weight, columns, S), tl.zeros((S.rows, S.columns), tl.float32)
    dweight: tl.tuple = ()
    for _ in tl.static_range(S.taps):
        dweight += (dbias,)
    for first in range(block * TOKENS, tl.minimum((block + 1) * TOKENS, tokens), S.rows):
        rows = first + tl.arange(0, S.rows)[:, None]
        window = _window(x, initial, windows, rows, rows < tokens, columns, tokens, S)
        upstream = _read(dy, rows, rows < tokens, columns, S)
        if S.silu:
            total = _convolved(window, weights, bias, columns, S)
            gate = tl.sigmoid(total)
            upstream *= gate * (1 + total * (1 - gate))
            _write(dtotal, rows, rows < tokens, columns, upstream, S)
        dbias += upstream
        added: tl.tuple = ()
        for tap in tl.static_range(S.taps):
            added += (dweight[tap] + upstream * window[tap],)
        dweight = added
    if dweights is not None:
        at, is_inside = (block.to(tl.int64) * S.channels + columns) * S.taps, columns < S.channels
        for tap in tl.static_range(S.taps):
            tl.store(dweights + at + tap, tl.sum(dweight[tap], 0), is_inside)
    if dbiases is not None:
        _write(dbiases, block, True, columns, tl.sum(dbias, 0, keep_dims=True), S)


@triton.jit(do_not_specialize=["tokens"])
def conv_input_gradients(
    dtotal: tl.tensor,
    windows: tl.tensor,
    branches: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    block, columns = _program(S)
    rows, total = block * S.rows + tl.arange(0, S.rows)[:, None], tl.zeros((S.rows, S.columns), tl.float32)
    for tap in tl.static_range(S.taps):
        readers = rows + (S.taps - 1 - tap)
        is_read = tl.load(windows + readers * S.taps + tap, readers < tokens, -1) == rows
        total += _read(dtotal, readers, is_read, columns, S) * _tap(weight, tap, columns, S)
    for place in range(tl.load(branches + block), tl.load(branches + block + 1)):
        cell = tl.load(branches + place)
        term = _read(dtotal, cell // S.taps, True, columns, S) * _tap(weight, cell % S.taps, columns, S)
        total += tl.where(rows == tl.load(windows + cell), term, 0.0)
    _write(dx, rows, rows < tokens, columns, total, S)


def _branches(windows: np.ndarray, rows: int) -> np.ndarray:
    """The cells of `windows` that reach across a fork, by the block of `rows` tokens that they read.

    The table opens with the place at which each block's cells begin.
    """
    tokens, taps = windows.shape
    in_line = np.arange(tokens)[:, None] + np.arange(1 - taps, 1)
    cells = np.flatnonzero((windows != in_line) & (windows < tokens))
    blocks, count = windows.ravel()[cells] // rows, -(-tokens // rows)
    places = count + 1 + np.cumsum([0, *np.bincount(blocks, minlength=count)])
    return np.concatenate([places, cells[np.argsort(blocks, kind="stable")]]).astype(np.int32)


def _tile(kernel: str) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    return {"forward": (16, 256, 4), "activation": (4, 256, 4), "inputs": (16, 256, 4), "step": (1, 512, 4)}[kernel]


def _launch(device: Device, kernel: Any, tile: str, conv: Filter, blocks: int, *arguments: Any) -> None:
    (channels, _, taps), (rows, columns, warps) = conv.weight.shape, _tile(tile)
    sizes = _ConvolutionSizes(channels, taps, conv.silu, rows, columns, warps=warps)
    sizes.launch(device, kernel, [blocks * triton.cdiv(channels, columns)], *arguments)


def _windows(forest: ForestSegments, taps: int) -> Array:
    return forest.table(("windows", taps), lambda: forest.windows(taps))


def forward(
    device: Device, x: Array, conv: Filter, forest: ForestSegments, initial: Array | None = None
) -> tuple[Array, Array | None]:
    """The outputs, and the states after the forest's `ends`, if it has any. A state is its last inputs, in float32."""
    (tokens, channels), taps = x.shape, conv.weight.shape[2]
    inputs, y = (x, initial, _windows(forest, taps)), device.empty(x.shape, dtype_of(x))
    blocks = triton.cdiv(tokens, _tile("forward")[0])
    _launch(device, conv_forward, "forward", conv, blocks, *inputs, conv.weight, conv.bias, y, tokens)
    if not len(forest.ends):
        return y, None
    ends, final = (
        forest.table("ends", forest.ends.copy),
        device.empty([len(forest.ends), taps - 1, channels], "float32"),
    )
    _launch(device, conv_final_states, "step", conv, len(forest.ends), *inputs, ends, final, tokens)
    return y, final


def backward(
    device: Device, x: Array, conv: Filter, forest: ForestSegments, initial: Array | None, dy: Array, trains: bool
) -> tuple[Array, Array | None, Array | None]:
    """The gradient of `x` and, if it `trains`, those of the weight and of any bias."""
    (tokens, channels), taps = x.shape, conv.weight.shape[2]
    windows, blocks = _windows(forest, taps), triton.cdiv(tokens, _TOKENS_A_PROGRAM)
    dtotal = device.empty(x.shape, dtype_of(x)) if conv.silu else dy
    dweights = device.empty([blocks, channels, taps], "float32") if trains else None
    dbiases = device.empty([blocks, channels], "float32") if trains and conv.bias is not None else None
    if conv.silu or trains:
        arrays = (x, initial, windows, conv.weight, conv.bias, dy, dtotal, dweights, dbiases)
        _launch(device, conv_activation_gradients, "activation", conv, blocks, *arrays, tokens, _TOKENS_A_PROGRAM)
    rows, dx = _tile("inputs")[0], device.empty(x.shape, dtype_of(x))
    branches = forest.table(("branches", taps, rows), lambda: _branches(forest.windows(taps), rows))
    inputs = (dtotal, windows, branches, conv.weight)
    _launch(device, conv_input_gradients, "inputs", conv, triton.cdiv(tokens, rows), *inputs, dx, tokens)
    dweight = None if dweights is None else column_sums(device, dweights, conv.weight)
    return dx, dweight, None if dbiases is None else column_sums(device, dbiases, conv.bias)


def step(device: Device, x: Array, conv: Filter, pool: Array, reads: Array, writes: Array) -> Array:
    """Row `i` continues from `pool[reads[i]]`, and leaves its state in `pool[writes[i]]`."""
    y = device.empty(x.shape, dtype_of(x))
    _launch(device, conv_step, "step", conv, x.shape[0], x, conv.weight, conv.bias, pool, reads, writes, y)
    return y

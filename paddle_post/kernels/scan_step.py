"""One token of the gated delta rule or of Mamba 2 for each row of a decoding step, on states that lie in the cache."""

import triton
import triton.language as tl

from paddle_post.kernels.device import Array, Device, dtype_of
from paddle_post.kernels.scan import ScanInputs
from paddle_post.kernels.scan_layout import ScanHeads
from paddle_post.kernels.scan_tiles import EPSILON, ScanSizes, load, state_tile, store
from paddle_post.kernels.tiles import is_below


@triton.jit
def scan_step(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    skip: tl.tensor,
    pool: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    gate, block = tl.program_id(0) // S.blocks, tl.program_id(0) % S.blocks
    token, head = (gate // S.heads).to(tl.int64), gate % S.heads
    state = load(state_tile(pool, tl.load(reads + token), head, block, False, S)) * tl.exp(tl.load(log_decay + gate))
    keys, values = tl.arange(0, S.keys), block * S.values + tl.arange(0, S.values)
    is_key, is_value = is_below(keys, S.key_dim, S.keys), is_below(values, S.value_dim, S.values)
    key_at, value_at = qkv + token * S.row + head // S.group * S.key_dim + keys, head * S.value_dim + values
    q = tl.load(key_at + S.queries_at, is_key, 0.0).to(tl.float32)
    k = tl.load(key_at + S.keys_at, is_key, 0.0).to(tl.float32)
    v = tl.load(qkv + token * S.row + S.values_at + value_at, is_value, 0.0).to(tl.float32)
    written = v
    if S.is_delta:
        q *= tl.rsqrt(tl.sum(q * q) + EPSILON) * S.key_dim**-0.5
        k *= tl.rsqrt(tl.sum(k * k) + EPSILON)
        written -= tl.sum(state * k[None, :], 1)
    state += (written * tl.load(rate + gate))[:, None] * k[None, :]
    tl.debug_barrier()  # in a small tile several threads read each number that one of them overwrites
    store(state_tile(pool, tl.load(writes + token), head, block, False, S), state)
    y = tl.sum(state * q[None, :], 1)
    if skip is not None:
        y += tl.load(skip + head).to(tl.float32) * v
    tl.store(out + token * (S.heads * S.value_dim) + value_at, y, is_value)


def step(device: Device, inputs: ScanInputs, heads: ScanHeads, pool: Array, reads: Array, writes: Array) -> Array:
    """Row `i` continues from `pool[reads[i]]`, and leaves its state in `pool[writes[i]]`."""
    rows, dtype = inputs.qkv.shape[0], dtype_of(inputs.qkv)
    sizes = ScanSizes.of(heads, dtype).tiled("step", device.card)
    out = device.empty([rows, heads.heads * heads.value_dim], dtype)
    sizes.launch(device, scan_step, [rows * heads.heads * sizes.blocks], *inputs, pool, reads, writes, out)
    return out

"""The kernels of mixers with state, beside the card's bandwidth and beside transformers' torch forms."""

from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from paddle_post.kernels import convolution, gated_norm, scan, scan_backward, scan_step
from paddle_post.kernels.scan import ScanInputs
from paddle_post.kernels.scan_layout import ForestSegments, ScanHeads
from tools.kernels.bench import Bench, Ratio

LAYERS = {
    "Qwen3.5-35B-A3B": ScanHeads(16, 32, 128, 128, is_delta=True),
    "Qwen3.5-0.8B": ScanHeads(16, 16, 128, 128, is_delta=True),
    "Granite 4.0 H Tiny": ScanHeads(1, 48, 128, 64, is_delta=False),
    "Nemotron-H 8B": ScanHeads(8, 128, 128, 64, is_delta=False),
}
TOYS = {"a toy": ScanHeads(1, 1, 8, 8, is_delta=True), "another": ScanHeads(1, 1, 8, 8, is_delta=False)}


class _Group(NamedTuple):
    """A prompt and its replies."""

    prompt: int
    replies: int = 0
    reply: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt + self.replies * self.reply

    def sequences(self) -> np.ndarray:
        """[replies, length]: the tokens of each separate sequence."""
        places = np.arange(self.prompt + self.reply)
        return places + (places >= self.prompt) * self.reply * np.arange(self.replies)[:, None]


class _Layer:
    def __init__(self, bench: Bench, heads: ScanHeads, group: _Group) -> None:
        self.device, self.heads, self.group = bench.device, heads, group
        parents = np.arange(group.tokens, dtype=np.int32) - 1
        parents[group.prompt + group.reply * np.arange(group.replies)] = group.prompt - 1
        self.forest = ForestSegments(parents, parents[:0], self.device.upload)
        qkv = torch.nn.functional.silu(self.random(group.tokens, sum(heads.sections)))
        self.dout = self.random(group.tokens, heads.heads * heads.value_dim)
        rate = self.random(group.tokens, heads.heads).float().sigmoid()
        self.decays = -torch.logspace(-3, 1, heads.heads, device=self.device.place)
        skip = None if heads.is_delta else self.random(heads.heads).float()
        self.inputs = ScanInputs(qkv, rate * self.decays, rate, skip)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device.place)

    def ours(self) -> tuple[torch.Tensor, torch.Tensor]:
        arguments = (self.device, self.inputs, self.heads, self.forest, None)
        return scan.forward(*arguments)[0], scan_backward.backward(*arguments, self.dout).qkv

    def peer(self) -> Callable[[], tuple[torch.Tensor, torch.Tensor]] | None:
        """The same two results from transformers, which takes the sequences as a batch."""
        heads, rows = self.heads, self.device.upload(self.group.sequences())
        family, name = (
            ("qwen3_next", "torch_chunk_gated_delta_rule") if heads.is_delta else ("mamba2", "mamba2_chunk_scan")
        )
        module = find_spec("transformers") and import_module(f"transformers.models.{family}.modeling_{family}")
        if not (function := getattr(module, name, None)):
            return None
        qkv, log_decay, rate = (x[rows].requires_grad_() for x in self.inputs[:3])
        dout = self.dout[rows]
        dout[1:, : self.group.prompt] = 0

        def theirs() -> tuple[torch.Tensor, torch.Tensor]:
            q, k, v = qkv.split(heads.sections, 2)[:: 1 if heads.is_delta else -1]
            q, k, v = (
                x.unflatten(2, (-1, dim)) for x, dim in ((q, heads.key_dim), (k, heads.key_dim), (v, heads.value_dim))
            )
            if heads.is_delta:
                q, k = (x.repeat_interleave(heads.heads // heads.key_heads, 2) for x in (q, k))
                out = function(q, k, v, log_decay, rate, use_qk_l2norm_in_kernel=True)[0].flatten(2)
            else:
                out = function(v, rate, self.decays, k, q, 64, self.inputs.skip).flatten(2)
            dqkv = torch.autograd.grad(out, (qkv, log_decay, rate), dout.to(out.dtype), allow_unused=True)[0]
            return out.detach(), dqkv

        return theirs


def measure(bench: Bench) -> Iterator[Ratio]:
    group, lengths = (_Group(5, 2, 3), (2, 8)) if bench.is_toy else (_Group(2000, 8, 774), (4096, 16384))
    for name, heads in (TOYS if bench.is_toy else LAYERS).items():
        layer = _Layer(bench, heads, group)
        # transformers' form of Mamba 2 takes 4 MiB a token for each large array, so it gets a short group.
        compared = layer if heads.is_delta or bench.is_toy else _Layer(bench, heads, _Group(256, 2, 128))
        ratios = [*_training(bench, compared), _growth(bench, heads, *lengths), *_around_the_scan(bench, layer)]
        ratios += _decoding(bench, _Layer(bench, heads, _Group(2 if bench.is_toy else 128)))
        yield from (ratio._replace(name=f"{name}, {ratio.name}") for ratio in ratios)


def _share(bench: Bench, name: str, seconds: float, moved: int, target: float | None = None) -> Ratio:
    """`moved` counts each input and output of each pass once."""
    return Ratio(
        f"{name}, share of the bandwidth", moved / seconds / bench.bandwidth, target, f"{seconds * 1e3:.3f} ms"
    )


def _training(bench: Bench, layer: _Layer) -> Iterator[Ratio]:
    seconds = bench.seconds(layer.ours)
    yield _share(bench, "the scan", seconds, 3 * layer.inputs.qkv.nbytes + 2 * layer.dout.nbytes)
    if not (theirs := layer.peer()):
        return
    rows, (out, dqkv), (their_out, their_dqkv) = layer.device.upload(layer.group.sequences()), layer.ours(), theirs()
    summed = torch.zeros_like(dqkv).float().index_add_(0, rows.flatten(), their_dqkv.flatten(0, 1).float())
    error = max(float((x - y).norm() / y.norm()) for x, y in ((out[rows], their_out.float()), (dqkv, summed)))
    assert error < 2e-2, f"The scan is off from transformers' by {error:.1e}"
    their_seconds, peaks = bench.seconds(theirs), [bench.peak_bytes(work) / 2**20 for work in (layer.ours, theirs)]
    detail = f"against {their_seconds * 1e3:.1f} ms, {peaks[0]:.0f} MiB against {peaks[1]:.0f}, off by {error:.1e}"
    yield Ratio("the scan's speed over transformers' on separate sequences", their_seconds / seconds, 10, detail)


def _growth(bench: Bench, heads: ScanHeads, short: int, long: int) -> Ratio:
    times = [bench.seconds(_Layer(bench, heads, _Group(tokens)).ours) for tokens in (short, long)]
    name = f"tokens a second in a sequence of {long} over those in one of {short}"
    return Ratio(name, long / short * times[0] / times[1], 0.9, f"{times[1] * 1e3:.2f} ms and {times[0] * 1e3:.2f}")


def _filter(layer: _Layer) -> convolution.Filter:
    channels = sum(layer.heads.sections)
    return convolution.Filter(
        layer.random(channels, 1, 4), None if layer.heads.is_delta else layer.random(channels), True
    )


def _around_the_scan(bench: Bench, layer: _Layer) -> Iterator[Ratio]:
    device, heads, x, out = bench.device, layer.heads, layer.inputs.qkv, layer.dout
    conv, dx = (x, _filter(layer), layer.forest, None), layer.random(*x.shape)
    seconds = bench.seconds(lambda: (convolution.forward(device, *conv), convolution.backward(device, *conv, dx, True)))
    yield _share(bench, "the convolution", seconds, 5 * x.nbytes)
    group, dy = heads.value_dim if heads.is_delta else out.shape[1] // heads.key_heads, layer.random(*out.shape)
    weight = layer.random(group if heads.is_delta else out.shape[1])
    norm = (out, layer.random(*out.shape), weight, group, 1e-6, not heads.is_delta)
    seconds = bench.seconds(lambda: (gated_norm.forward(device, *norm), gated_norm.backward(device, *norm, dy, True)))
    yield _share(bench, "the gated norm", seconds, 8 * out.nbytes)


def _decoding(bench: Bench, layer: _Layer) -> Iterator[Ratio]:
    device, rows, conv = bench.device, layer.group.tokens, _filter(layer)
    pools = [layer.random(rows, *shape).float() for shape in ((3, conv.weight.shape[0]), layer.heads.state_shape)]
    slots = device.upload(np.random.default_rng(0).permutation(rows).astype(np.int32))

    def step() -> None:
        qkv = convolution.step(device, layer.inputs.qkv, conv, pools[0], slots, slots)
        scan_step.step(device, layer.inputs._replace(qkv=qkv), layer.heads, pools[1], slots, slots)

    moved = 2 * sum(pool.nbytes for pool in pools)
    yield _share(bench, f"a decoding step of {rows} rows", bench.graph_seconds(step), moved, 0.8)

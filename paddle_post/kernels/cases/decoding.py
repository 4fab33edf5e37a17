"""Attention over the cache's pages, and the writes to them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paddle_post import kernels
from paddle_post.kernels.checking import KernelCase, Operand, given, normal
from paddle_post.kernels.decoding_schedule import PAGE, Heads, schedule, tiling
from paddle_post.kernels.device import Array, Device

_KEY_BIAS = 60.0  # Qwen2's keys have a few numbers in the hundreds, which scores in 16 bits cannot carry


class CacheLayout(NamedTuple):
    table: np.ndarray
    pages: np.ndarray
    positions: np.ndarray

    def slots(self, row: int) -> np.ndarray:
        """The slots of the row's whole context, in order."""
        runs = sorted((run for run in self.table.tolist() if run[0] <= row < run[1]), key=lambda run: run[2])
        places = np.concatenate([first_page * PAGE + np.arange(length) for *_, length, first_page, _ in runs])
        return self.pages[places // PAGE] * PAGE + places % PAGE


@dataclass(frozen=True, kw_only=True)
class PagedAttention(KernelCase):
    """Groups of replies. All prompts start with `common` tokens, and the lengths of prompts and replies are ragged."""

    kernel = "decoding"
    heads: int
    kv_heads: int
    dim: int  # of the keys; with a latent cache, of their rotated part
    latent_dim: int = 0
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    groups: tuple[int, ...] = (8, 1, 3)
    common: int = 40
    prompt: int = 700
    reply: int = 100
    ragged: bool = True
    padding: int = 4  # rows

    def layout(self) -> CacheLayout:
        rng = np.random.default_rng(self.seed)

        def length(longest: int) -> int:
            return int(rng.integers(min(longest, 1), longest + 1)) if self.ragged else longest

        runs, row = [(0, sum(self.groups), 0, self.common, 2)], 0
        for number, group in enumerate(self.groups):
            prompt = length(self.prompt) if number else self.prompt
            runs.append((row, row + group, self.common, prompt, 1))
            runs += [(each, each + 1, self.common + prompt, length(self.reply), 0) for each in range(row, row + group)]
            row += group
        table = np.array([run for run in runs if run[3]])
        counts = -(-table[:, 3] // PAGE)
        positions = table[table[:, 4] == 0][:, 2:4].sum(axis=1) - 1
        table = np.insert(table, 4, counts.cumsum() - counts, axis=1)
        return CacheLayout(table, rng.permutation(counts.sum()).astype(np.int32), positions)

    def schedule(self, device: Device) -> Array:
        shape = Heads(self.heads, self.kv_heads, self.dim, self.value_dim, bool(self.latent_dim), self.dtype)
        rows = sum(self.groups) + self.padding
        return device.upload(schedule(tiling(device.card, shape), rows, *self.layout(), self.window))

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.dim

    @property
    def scale(self) -> float:
        return (self.latent_dim + self.dim) ** -0.5

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        layout = self.layout()
        slots = len(layout.pages) * PAGE

        def pool(dim: int, bias: float) -> Operand:
            def values() -> np.ndarray:
                used = np.unique(np.concatenate([layout.slots(row) for row in range(len(layout.positions))]))
                numbers = np.full((slots, self.kv_heads, dim), np.nan, np.float32)  # so that a stray read shows
                numbers[used] = rng.standard_normal((len(used), self.kv_heads, dim), np.float32)
                numbers[..., ::8] += np.float32(bias)
                return numbers

            return Operand((slots, self.kv_heads, dim), self.dtype, values)

        q = normal(rng, [sum(self.groups) + self.padding, self.heads, self.latent_dim + self.dim], self.dtype, 2)
        # With the bias, nearly every score would be far from a sink, and at the cap.
        keys = pool(self.dim, 0 if self.sinks or self.soft_cap else _KEY_BIAS)
        sinks = {"sinks": normal(rng, [self.heads], "float32", 5)} if self.sinks else {}
        return {"q": q, "keys": keys, "values": pool(self.value_dim, 0)} | sinks

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        options = self.schedule(device), self.scale, x.get("sinks"), self.soft_cap
        return {"out": kernels.decoding.attend(device, x["q"], x["keys"], x["values"], *options)}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        layout, out = self.layout(), np.zeros((len(x["q"]), self.heads, self.value_dim))
        for row in range(len(layout.positions)):
            slots = layout.slots(row)[-(self.window or 0) :]
            k, v = (x[name][slots].transpose(1, 0, 2) for name in ("keys", "values"))
            k = np.concatenate([v, k], axis=2) if self.latent_dim else k
            scores = x["q"][row].reshape(self.kv_heads, -1, k.shape[2]) @ k.transpose(0, 2, 1) * self.scale
            scores = self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores
            sinks = x["sinks"].reshape(self.kv_heads, -1, 1) if self.sinks else -np.inf
            log_totals = np.logaddexp(np.logaddexp.reduce(scores, axis=2, keepdims=True), sinks)
            out[row] = (np.exp(scores - log_totals) @ v).reshape(self.heads, -1)
        return {"out": out}

    def checkable(self) -> KernelCase:
        return replace(self, groups=self.groups[:3], prompt=min(self.prompt, 1500))


@dataclass(frozen=True, kw_only=True)
class CacheAppend(KernelCase):
    """A step's projections go through the bias, the head norms and rope into the cache."""

    kernel = "decoding"
    heads: int
    kv_heads: int
    dim: int
    pairs: int  # that rope turns; 0 for no rope
    interleaved: bool = False
    bias: bool = False
    norm_offset: float | None = None  # None for no head norms
    rows: int = 5  # the last is padding

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        width, angles = (self.heads + 2 * self.kv_heads) * self.dim, rng.uniform(0, 7, (50, max(self.pairs, 1)))
        return {
            "qkv": normal(rng, [self.rows, width], self.dtype, outliers=10),
            "bias": normal(rng, [width], "float32", outliers=10),
            "q_weight": normal(rng, [self.dim], "float32"),
            "k_weight": normal(rng, [self.dim], "float32"),
            "cos": given(np.cos(angles), "float32"),
            "sin": given(np.sin(angles), "float32"),
            "positions": given(rng.integers(50, size=self.rows, dtype=np.int32)),
        } | _pools(rng, self.rows, self.kv_heads, self.dim, self.dim, self.dtype)

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        writes, offset = kernels.cache_write, self.norm_offset
        norms = None if offset is None else writes.Norms(x["q_weight"], x["k_weight"], 1e-6, offset)
        rope = writes.Rope(x["cos"], x["sin"], x["positions"], self.interleaved) if self.pairs else None
        bias = x["bias"] if self.bias else None
        q = writes.append(device, x["keys"], x["values"], x["slots"], x["qkv"], bias, norms, rope)
        return {"q": q, "keys": x["keys"], "values": x["values"]}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        heads = (x["qkv"] + x["bias"] * self.bias).reshape(self.rows, -1, self.dim)
        q, k, v = np.split(heads, [self.heads, self.heads + self.kv_heads], axis=1)
        pair = np.arange(self.pairs)
        first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + self.pairs)
        turn = (x["cos"] + 1j * x["sin"])[x["positions"], None, : self.pairs]
        for part, weight in ((q, x["q_weight"]), (k, x["k_weight"])):
            if self.norm_offset is not None:
                part *= (weight + self.norm_offset) / np.sqrt(np.mean(part**2, axis=2, keepdims=True) + 1e-6)
            turned = (part[..., first] + 1j * part[..., second]) * turn
            part[..., first], part[..., second] = turned.real, turned.imag
        return {"q": q} | _written(x, k, v)


@dataclass(frozen=True, kw_only=True)
class CacheWrite(KernelCase):
    kernel = "decoding"
    kv_heads: int
    dim: int
    value_dim: int
    rows: int = 5  # the last is padding

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        k, v = (normal(rng, [self.rows, self.kv_heads, dim], self.dtype) for dim in (self.dim, self.value_dim))
        return {"k": k, "v": v} | _pools(rng, self.rows, self.kv_heads, self.dim, self.value_dim, self.dtype)

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        kernels.cache_write.write(device, x["keys"], x["values"], x["slots"], x["k"], x["v"])
        return {"keys": x["keys"], "values": x["values"]}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return _written(x, x["k"], x["v"])


def _pools(rng: np.random.Generator, rows: int, heads: int, dim: int, value_dim: int, dtype: str) -> dict[str, Operand]:
    return {
        "keys": normal(rng, [rows + 2, heads, dim], dtype),
        "values": normal(rng, [rows + 2, heads, value_dim], dtype),
        "slots": given(np.append(rng.permutation(rows + 2)[: rows - 1], -1), "int32"),
    }


def _written(x: dict[str, np.ndarray], k: np.ndarray, v: np.ndarray) -> dict[str, np.ndarray]:
    keys, values, slots = x["keys"].copy(), x["values"].copy(), x["slots"][:-1]
    keys[slots], values[slots] = k[:-1], v[:-1]
    return {"keys": keys, "values": values}


_FEW = PagedAttention(heads=4, kv_heads=2, dim=16, groups=(2, 1), common=0, prompt=30, reply=20, padding=1)
SMALL = [
    replace(_FEW, heads=6, dim=24, common=17, prompt=530, dtype="float32"),
    replace(_FEW, heads=28, kv_heads=1, groups=(5, 1), common=16, seed=1),
    replace(_FEW, groups=(1, 2), prompt=0, common=64, padding=15, dtype="float16"),
    *(replace(_FEW, kv_heads=1, common=20, window=window, seed=window, dtype="float32") for window in (1, 16, 33)),
    replace(_FEW, kv_heads=1, prompt=300, window=40),
    replace(_FEW, heads=70, kv_heads=1, dim=8, latent_dim=40, groups=(2,)),
    replace(_FEW, heads=6, prompt=300, sinks=True, soft_cap=2.0, dtype="float32"),
    CacheAppend(heads=3, kv_heads=1, dim=24, pairs=12, bias=True, dtype="float32"),
    CacheAppend(heads=8, kv_heads=2, dim=80, pairs=10, interleaved=True, norm_offset=1.0),
    CacheAppend(heads=2, kv_heads=2, dim=16, pairs=3, bias=True, norm_offset=0.0, dtype="float32"),
    CacheAppend(heads=2, kv_heads=1, dim=16, pairs=0, dtype="float16"),
    CacheWrite(kv_heads=3, dim=8, value_dim=400),
]
MODELS = [
    PagedAttention(heads=32, kv_heads=8, dim=128),  # Llama 8B
    PagedAttention(heads=32, kv_heads=4, dim=128, groups=(8, 8, 8, 8)),  # Qwen3-30B-A3B
    PagedAttention(heads=16, kv_heads=8, dim=256, window=1024, prompt=1500),  # Gemma 3
    PagedAttention(heads=128, kv_heads=1, dim=64, latent_dim=512),  # DeepSeek-V3
    PagedAttention(heads=32, kv_heads=8, dim=128, dtype="float32"),
    PagedAttention(heads=64, kv_heads=8, dim=64, window=128, sinks=True),  # gpt-oss
    PagedAttention(heads=16, kv_heads=8, dim=256, soft_cap=50.0),  # Gemma 2
    PagedAttention(heads=8, kv_heads=2, dim=512),  # Gemma 4
    CacheAppend(heads=32, kv_heads=8, dim=128, pairs=64),
    CacheAppend(heads=32, kv_heads=4, dim=128, pairs=64, norm_offset=0.0),
    CacheAppend(heads=16, kv_heads=8, dim=256, pairs=128, norm_offset=1.0),
    CacheWrite(kv_heads=8, dim=128, value_dim=128),
    CacheWrite(kv_heads=1, dim=64, value_dim=512),
]

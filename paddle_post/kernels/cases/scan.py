"""The gated delta rule and Mamba 2, beside their recurrence taken one token at a time."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post.kernels import scan, scan_backward, scan_step
from paddle_post.kernels.cases import _forests
from paddle_post.kernels.checking import KernelCase, Operand, normal
from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.scan import ScanInputs
from paddle_post.kernels.scan_layout import L2_EPSILON, ForestSegments, ScanHeads

_CHECKED_TOKENS = 300  # a segment then has more chunks than a kernel fetches ahead


@dataclass(frozen=True, kw_only=True)
class _Recurrence(KernelCase):
    heads: ScanHeads
    tokens: int
    decays: tuple[float, float] = (1e-3, 3.0)  # the first and the last head's typical `-log_decay`

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        gates, row = (self.tokens, self.heads.heads), sum(self.heads.sections)

        def qkv() -> np.ndarray:
            """After a SiLU, and with a part that all tokens share, so that keys overlap as they do in a model."""
            x = normal(rng, (self.tokens, row), "float32", outliers=3).values() + rng.standard_normal(row)
            return x / (1 + np.exp(-x))

        def log_decay() -> np.ndarray:
            """Now and then a token wipes the state."""
            typical = np.geomspace(*self.decays, gates[1]) * rng.lognormal(size=gates)
            return -np.where(rng.random(gates) < 0.004, 1e5, typical)

        return {
            "qkv": Operand((self.tokens, row), self.dtype, qkv),
            "log_decay": Operand(gates, "float32", log_decay),
            "rate": Operand(gates, "float32", lambda: rng.uniform(-0.1, 1.1, gates).clip(0, 1)),
        } | ({} if self.heads.is_delta else {"skip": normal(rng, gates[1:], "float32", 10)})

    def _inputs(self, x: dict[str, Array]) -> ScanInputs:
        return ScanInputs(x["qkv"], x["log_decay"], x["rate"], x.get("skip"))

    def _parts(self, qkv: np.ndarray, head: int) -> list[np.ndarray]:
        """Views of a head's queries, keys and values."""
        key_heads, heads, key_dim, value_dim, _ = self.heads
        key_at = head // (heads // key_heads) * key_dim
        places = zip(self.heads.offsets, (key_at, key_at, head * value_dim), (key_dim, key_dim, value_dim), strict=True)
        return [qkv[:, offset + at : offset + at + width] for offset, at, width in places]

    def _lengths(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt((x * x).sum(1, keepdims=True) + L2_EPSILON) if self.heads.is_delta else np.ones((len(x), 1))

    @property
    def _query_scale(self) -> float:
        return float(self.heads.key_dim**-0.5) if self.heads.is_delta else 1.0

    def _forward(
        self, x: dict[str, np.ndarray], head: int, parents: np.ndarray, initial: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One head's outputs and states. The initial states follow in reverse, where negative parents find them."""
        q, k, v = self._parts(x["qkv"], head)
        q, k = q / self._lengths(q) * self._query_scale, k / self._lengths(k)
        states = np.concatenate([np.empty((self.tokens, *initial.shape[2:])), initial[::-1, head]])
        for token, parent in enumerate(parents):
            decayed = np.exp(x["log_decay"][token, head]) * states[parent]
            error = v[token] - k[token] @ decayed if self.heads.is_delta else v[token]
            states[token] = decayed + np.outer(k[token], x["rate"][token, head] * error)
        return (q[:, None] @ states[: self.tokens])[:, 0] + (x["skip"][head] * v if "skip" in x else 0), states


@dataclass(frozen=True, kw_only=True)
class ForestScan(_Recurrence):
    kernel = "linear attention"
    tokens: int = _forests.LEAST_TOKENS
    prefills: bool = False  # it starts from given states, and some final ones are kept

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        dout = normal(rng, (self.tokens, self.heads.heads * self.heads.value_dim), self.dtype)
        initial = normal(rng, (_forests.INITIAL_STATES, *self.heads.state_shape), "float32")
        return super().operands(rng) | {"dout": dout} | ({"initial": initial} if self.prefills else {})

    def forest(self, device: Device) -> ForestSegments:
        return _forests.forest_on(device, self.tokens, self.prefills)

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        arguments = (self._inputs(x), self.heads, self.forest(device), x.get("initial"))
        out, final = scan.forward(device, *arguments)
        gradients = scan_backward.backward(device, *arguments, x["dout"])
        return {"out": out, "final": final} | {f"d{name}": each for name, each in gradients._asdict().items()}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        initial = x.get("initial", np.zeros((_forests.INITIAL_STATES, *self.heads.state_shape)))
        results = {f"d{name}": np.zeros_like(x[name]) for name in ScanInputs._fields if name in x}
        outputs, finals = [], []
        for head in range(self.heads.heads):
            out, states = self._forward(x, head, _forests.parents_of(self.tokens), initial)
            self._add_gradients(x, head, states, results)
            outputs.append(out)
            finals.append(states[_forests.ends_of(self.tokens)])
        return results | {"out": np.hstack(outputs)} | ({"final": np.stack(finals, 1)} if self.prefills else {})

    def _add_gradients(
        self, x: dict[str, np.ndarray], head: int, states: np.ndarray, totals: dict[str, np.ndarray]
    ) -> None:
        (q, k, v), (dq_total, dk_total, dv) = self._parts(x["qkv"], head), self._parts(totals["dqkv"], head)
        dout, unit_q, unit_k = np.hsplit(x["dout"], self.heads.heads)[head], q / self._lengths(q), k / self._lengths(k)
        dq, dk = (states[: self.tokens] @ dout[:, :, None])[..., 0] * self._query_scale, np.zeros_like(k)
        dstates = np.zeros_like(states)
        for token, parent in reversed(list(enumerate(_forests.parents_of(self.tokens)))):
            key, rate, decay = unit_k[token], x["rate"][token, head], np.exp(x["log_decay"][token, head])
            decayed, dstate = decay * states[parent], dstates[token]
            dstate += np.outer(unit_q[token] * self._query_scale, dout[token])
            error, dwritten = v[token] - key @ decayed if self.heads.is_delta else v[token], key @ dstate
            dk[token], dv[token] = dstate @ (rate * error), rate * dwritten
            if self.heads.is_delta:
                dk[token] -= decayed @ dv[token]
                dstate -= np.outer(key, dv[token])
            totals["drate"][token, head] = dwritten @ error
            totals["dlog_decay"][token, head] = np.einsum("kv,kv", dstate, decayed)
            dstates[parent] += decay * dstate
        for total, raw, unit, gradient in ((dq_total, q, unit_q, dq), (dk_total, k, unit_k, dk)):
            along = unit * (unit * gradient).sum(1, keepdims=True) if self.heads.is_delta else 0
            total += (gradient - along) / self._lengths(raw)
        if "skip" in x:
            dv += x["skip"][head] * dout
            totals["dskip"][head] = (dout * v).sum()

    def checkable(self) -> "ForestScan":
        return replace(self, tokens=min(self.tokens, _CHECKED_TOKENS))


@dataclass(frozen=True, kw_only=True)
class ScanStep(_Recurrence):
    kernel = "linear attention step"
    tokens: int = 3

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        pool = normal(rng, (self.tokens + 2, *self.heads.state_shape), "float32")
        return super().operands(rng) | _forests.slots(self.tokens) | {"pool": pool}

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        out = scan_step.step(device, self._inputs(x), self.heads, x["pool"], x["reads"], x["writes"])
        return {"out": out, "pool": x["pool"]}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        by_head, pool = (
            [self._forward(x, h, -1 - x["reads"], x["pool"]) for h in range(self.heads.heads)],
            x["pool"].copy(),
        )
        pool[x["writes"]] = np.stack([states[: self.tokens] for _, states in by_head], 1)
        return {"out": np.hstack([out for out, _ in by_head]), "pool": pool}


QWEN3_5_35B = ScanHeads(16, 32, 128, 128, is_delta=True)
NEMOTRON_H_8B = ScanHeads(8, 128, 128, 64, is_delta=False)

SMALL = [
    ForestScan(heads=ScanHeads(1, 2, 24, 20, is_delta=True), dtype="float32", prefills=True),
    ForestScan(heads=ScanHeads(1, 1, 16, 8, is_delta=True), decays=(12.0, 12.0)),
    ForestScan(heads=ScanHeads(2, 2, 12, 8, is_delta=False), dtype="float16", prefills=True),
    ForestScan(heads=ScanHeads(1, 2, 16, 72, is_delta=False), decays=(0.01, 0.3)),
    ScanStep(heads=ScanHeads(2, 4, 24, 40, is_delta=True), dtype="float32"),
    ScanStep(heads=ScanHeads(1, 2, 12, 8, is_delta=False)),
]

MODELS = [
    ForestScan(heads=QWEN3_5_35B, tokens=8192),
    ForestScan(heads=NEMOTRON_H_8B, tokens=8192, prefills=True),
    ScanStep(heads=QWEN3_5_35B),
    ScanStep(heads=NEMOTRON_H_8B),
]

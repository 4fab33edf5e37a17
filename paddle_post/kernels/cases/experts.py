"""A router with the sorting of its choices, and the experts' MLPs."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_post.kernels import experts, routing, row_sums
from paddle_post.kernels.activation_spec import GELU, SILU, SQUARED_RELU, Activation, clamped_glu
from paddle_post.kernels.cases.activation import activated, activation_gradient
from paddle_post.kernels.cases.quantized import weight_arrays, weight_operands, weight_values
from paddle_post.kernels.checking import KernelCase, Operand, given, normal
from paddle_post.kernels.device import Array, Device


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


@dataclass(frozen=True, kw_only=True)
class RouterCase(KernelCase):
    """It also sends rows to their experts and back, as expert ranks do. Its fields are named as `ExpertsSpec`'s are."""

    kernel = "experts"
    tokens: int
    width: int
    count: int
    chosen: int
    scoring: str = "softmax"
    least_total: float | None = 1e-20
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    has_bias: bool = False
    idle_expert: int | None = None

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        bias = (rng.standard_normal(self.count) * 0.02 * self.has_bias).astype(np.float32)

        def logits() -> np.ndarray:
            """Keeps those of many random tokens whose choices are furthest from a tie, which rounding could decide."""
            drawn = (rng.standard_normal((2 * self.tokens, self.count)) * 2).astype(np.float32)
            margins = self._choose(self._scores(drawn.astype(np.float64)) + bias)[1]
            return drawn[np.sort(np.argsort(margins)[self.tokens :])]

        return ({"bias": given(bias)} if self.has_bias else {}) | {
            "logits": Operand((self.tokens, self.count), "float32", logits),
            "paths": given(rng.integers(4, size=self.tokens), "float32"),
            "dweights": normal(rng, (self.tokens, self.chosen), "float32"),
            "dprobabilities": normal(rng, (self.count,), "float32"),
            "x": normal(rng, (self.tokens, self.width), self.dtype, outliers=20),
        }

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        chosen, weights, sums = routing.route(device, self, x["logits"], x.get("bias"), x["paths"])
        gradients = (x["dweights"], x["paths"], x["dprobabilities"], 0.5)
        order = routing.sort(device, chosen, self.count, self.idle_expert)
        rows = row_sums.sum_rows(device, x["x"], order.token_of_row)
        return order._asdict() | {
            "chosen": chosen,
            "weights": weights,
            "loads": device.rows(sums, 0, 1),
            "probabilities": device.rows(sums, 1, 2),
            "dlogits": routing.route_backward(device, self, x["logits"], chosen, *gradients),
            "rows": rows,
            "collected": row_sums.sum_rows(device, rows, order.rows_of_token, x["dweights"]),
            "products": row_sums.row_products(device, rows, order.rows_of_token, x["x"]),
        }

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        scores = self._scores(x["logits"])
        chosen = self._choose(scores + x.get("bias", 0))[0]
        picked, total = np.take_along_axis(scores, chosen, 1), scores.sum(1, keepdims=True)
        dpicked, divisor = x["dweights"] * self.scale, np.ones(1)
        if self.least_total is not None:
            divisor = np.maximum(picked.sum(1, keepdims=True), self.least_total)
            dpicked = dpicked - (divisor > self.least_total) * (dpicked * picked / divisor).sum(1, keepdims=True)
        dscores = np.zeros_like(scores)
        np.put_along_axis(dscores, chosen, dpicked / divisor, 1)
        upstream = 0.5 * x["paths"][:, None] * x["dprobabilities"]
        dscores += upstream / total - (upstream * scores).sum(1, keepdims=True) / total**2
        through = (dscores * scores).sum(1, keepdims=True) if self.scoring == "softmax" else dscores * scores

        choices = np.append(chosen, np.array([] if self.idle_expert is None else [self.idle_expert], int))
        order = np.argsort(choices, kind="stable")
        return {
            "chosen": chosen,
            "weights": picked / divisor * self.scale,
            "loads": np.bincount(chosen.ravel(), x["paths"].repeat(self.chosen), self.count)[None],
            "probabilities": (x["paths"] @ (scores / total))[None],
            "dlogits": scores * (dscores - through),
            "counts": np.bincount(choices, minlength=self.count),
            "choice_of_row": order,
            "rows_of_token": np.argsort(order)[: chosen.size].reshape(chosen.shape),
            "rows": x["x"][order // self.chosen % self.tokens],
            "collected": x["x"] * x["dweights"].sum(1, keepdims=True),
            "products": np.square(x["x"]).sum(1, keepdims=True).repeat(self.chosen, 1),
        }

    def checkable(self) -> "RouterCase":
        return replace(self, tokens=min(self.tokens, 16 * self.count // self.chosen + 50))

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        if self.scoring == "sigmoid":
            return _sigmoid(logits)
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def _choose(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The experts, and how narrowly each token's closest comparison was decided."""

        def margin(values: np.ndarray, taken: int) -> np.ndarray:
            return np.diff(np.sort(values)[:, -taken - 1 :]).min(1, initial=1)

        margins = np.ones(len(keys))
        if self.chosen_groups < self.groups:
            totals = np.sort(keys.reshape(len(keys), self.groups, -1))[..., -2:].sum(2)
            is_open = totals >= np.sort(totals)[:, [-self.chosen_groups]]
            keys = np.where(is_open.repeat(self.count // self.groups, 1), keys, -10)
            margins = margin(totals, self.chosen_groups)
        return np.argsort(-keys)[:, : self.chosen], np.minimum(margins, margin(keys, self.chosen))


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(KernelCase):
    """The loads are uneven, and where there are experts to spare the second one gets no token."""

    kernel = "experts"
    tokens: int
    width: int
    units: int  # of one expert, on one tensor rank
    count: int  # on one expert rank
    chosen: int
    is_weighted: bool = True  # or else a row's weight is applied elsewhere, as with expert ranks, where `chosen` is 1
    activation: Activation = SILU
    has_biases: bool = False
    rank: int = 0  # of the adapters, beside which the weights are frozen
    bits: int | None = None  # 4 for NF4, or 8
    trains: bool = True  # or else there is no backward pass

    @property
    def _sizes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of one expert's matrices."""
        return {"gate_up": (self.activation.projections * self.units, self.width), "down": (self.width, self.units)}

    def _trained(self) -> dict[str, tuple[int, int]]:
        sizes = self._sizes
        if not self.rank:
            return {name: (self.count * outputs, inputs) for name, (outputs, inputs) in sizes.items() if not self.bits}
        shapes = {f"{name} a": (self.count * self.rank, inputs) for name, (_, inputs) in sizes.items()}
        return shapes | {f"{name} b": (self.count * outputs, self.rank) for name, (outputs, _) in sizes.items()}

    def operands(self, rng: np.random.Generator) -> dict[str, Operand]:
        def chosen() -> np.ndarray:
            keys = rng.gumbel(size=(self.tokens, self.count)) + np.linspace(0, 1.5, self.count)
            keys[:, 1:2] = -np.inf
            return np.argsort(-keys)[:, : self.chosen].astype(np.int32)

        operands = {
            "chosen": Operand((self.tokens, self.chosen), "int32", chosen),
            "x": normal(rng, (self.tokens, self.width), self.dtype, outliers=10),
            "dy": normal(rng, (self.tokens, self.width), self.dtype),
        }
        if self.is_weighted:
            operands["weights"] = given(rng.random((self.tokens, self.chosen)), "float32")
        for name, (outputs, inputs) in self._sizes.items():
            operands |= weight_operands(rng, name, (self.count * outputs, inputs), self.dtype, self.bits)
            for prefix in ("", "d")[: self.has_biases * (1 + self.trains)]:
                operands[f"{prefix}{name} bias"] = normal(rng, (self.count * outputs,), "float32")
        for name, shape in self._trained().items():
            if self.rank:
                operands[name] = normal(rng, shape, "float32", shape[1] ** -0.5)
            if self.trains:
                operands[f"d{name}"] = normal(rng, shape, "float32")  # as earlier packs left it
        return operands

    def run(self, device: Device, x: dict[str, Array]) -> dict[str, Array]:
        order = routing.sort(device, x["chosen"], self.count)
        gate_up, down = (
            experts.ExpertArrays(weight_arrays(x, name), x.get(f"{name} a"), x.get(f"{name} b"), x.get(f"{name} bias"))
            for name in ("gate_up", "down")
        )
        y, kept = experts.forward(device, order, x["x"], x.get("weights"), gate_up, down, self.activation, self.trains)
        if not self.trains:
            return {"y": y}
        dgate_up, ddown = (
            experts.ExpertGradients(x.get(name), x.get(f"{name} a"), x.get(f"{name} b"), x.get(f"{name} bias"))
            for name in ("dgate_up", "ddown")
        )
        dx, dweights = experts.backward(device, order, x["dy"], kept, gate_up, down, self.activation, dgate_up, ddown)
        return x | {"y": y, "dx": dx, "dweights": dweights}

    def expected(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        stacked = {name: weight_values(x, name) for name in ("gate_up", "down")}
        weights = x.get("weights", np.ones(x["chosen"].shape))
        results = {name: np.zeros_like(x["x"]) for name in ("y", "dx")} | {"dweights": np.zeros_like(weights)}
        results |= {f"d{name}": x[f"d{name}"].copy() for name in self._trained() if self.trains}
        results |= {name: x[name].copy() for name in ("dgate_up bias", "ddown bias") if name in x}
        for expert in range(self.count):

            def part(whole: np.ndarray, expert: int = expert) -> np.ndarray:
                return np.split(whole, self.count)[expert]

            gate_up, down = (
                part(whole) + part(x[f"{name} b"]) @ part(x[f"{name} a"]) if self.rank else part(whole)
                for name, whole in stacked.items()
            )
            tokens, slots = np.nonzero(x["chosen"] == expert)
            rows, factor = x["x"][tokens], weights[tokens, slots, None]
            gate_up_bias, down_bias = (part(x[f"{name} bias"]) if self.has_biases else 0 for name in stacked)
            projected = rows @ gate_up.T + gate_up_bias
            units = activated(projected, self.activation)
            outputs, doutputs = units @ down.T + down_bias, x["dy"][tokens] * factor
            results["y"][tokens] += outputs * factor
            if not self.trains:
                continue
            dprojected = activation_gradient(projected, doutputs @ down, self.activation)
            results["dx"][tokens] += dprojected @ gate_up
            results["dweights"][tokens, slots] = (outputs * x["dy"][tokens]).sum(1)
            for name, upstream, inputs in (("gate_up", dprojected, rows), ("down", doutputs, units)):
                gradient = upstream.T @ inputs
                if self.has_biases:
                    part(results[f"d{name} bias"])[:] += upstream.sum(0)
                if self.rank:
                    part(results[f"d{name} a"])[:] += part(x[f"{name} b"]).T @ gradient
                    part(results[f"d{name} b"])[:] += gradient @ part(x[f"{name} a"]).T
                elif not self.bits:
                    part(results[f"d{name}"])[:] += gradient
        if not self.is_weighted:
            del results["dweights"]
        return results if self.trains else {"y": results["y"]}

    def tolerance(self) -> float:
        """Rounding moves a few numbers across a clamp's limit, and each then gains or loses its whole gradient."""
        return super().tolerance() * (3 if self.activation.limit and self.dtype != "float32" else 1)

    def checkable(self) -> "ExpertsCase":
        """Three experts. Very large ones lose whole tiles of their units, which leaves the tiles and masks the same."""
        chosen, is_few = min(self.chosen, 2), self.tokens * self.chosen <= routing.FEW_TILE_ROWS * self.count
        units, tokens = min(self.units, 1024 + self.units % 256), (40 if is_few else 300) // chosen
        return replace(self, count=min(self.count, 3), chosen=chosen, units=units, tokens=tokens)


_DEEPSEEK_ROUTER = RouterCase(
    tokens=8192, width=7168, count=256, chosen=8, scoring="sigmoid", scale=2.5, groups=8, chosen_groups=4, has_bias=True
)
_QWEN3 = ExpertsCase(tokens=8192, width=2048, units=768, count=128, chosen=8)
_GPT_OSS = ExpertsCase(
    tokens=8192, width=2880, units=2880, count=32, chosen=4, activation=clamped_glu(1.702, 7), has_biases=True
)
_CLAMPED = replace(_GPT_OSS, width=72, units=70, count=3, activation=clamped_glu(1.702, 1.5), dtype="float32")
SMALL = [
    RouterCase(tokens=150, width=37, count=5, chosen=3, idle_expert=2, dtype="float32"),
    RouterCase(tokens=1, width=600, count=4, chosen=4, least_total=None, seed=1),
    RouterCase(tokens=2100, width=2, count=3, chosen=2, least_total=0.9, has_bias=True, dtype="float32", seed=2),
    replace(_DEEPSEEK_ROUTER, tokens=70, width=8, count=15, chosen=4, groups=3, chosen_groups=2, dtype="float32"),
    ExpertsCase(tokens=150, width=40, units=70, count=4, chosen=2, dtype="float32"),
    ExpertsCase(tokens=9, width=150, units=21, count=5, chosen=3, activation=GELU, dtype="float32", seed=1),
    ExpertsCase(tokens=128, width=136, units=24, count=1, chosen=1, is_weighted=False, dtype="float16", seed=2),
    ExpertsCase(tokens=40, width=128, units=24, count=3, chosen=2, rank=3, bits=4, seed=3),
    ExpertsCase(tokens=20, width=33, units=20, count=3, chosen=2, rank=40, bits=8, dtype="float32", seed=4),
    ExpertsCase(tokens=1, width=320, units=40, count=6, chosen=2, bits=4, trains=False, seed=5),
    replace(_CLAMPED, tokens=140, chosen=2),
    replace(_CLAMPED, tokens=11, width=64, chosen=1, is_weighted=False, rank=2, bits=4, seed=6),
    ExpertsCase(tokens=30, width=24, units=70, count=3, chosen=2, activation=SQUARED_RELU, rank=2, dtype="float32"),
]
MODELS = [
    RouterCase(tokens=8192, width=2048, count=128, chosen=8),  # Qwen3-30B-A3B
    _QWEN3,
    replace(_QWEN3, rank=64, bits=4),
    replace(_QWEN3, tokens=256),
    replace(_QWEN3, tokens=32, rank=16, bits=4, trains=False),
    replace(_QWEN3, dtype="float32"),
    _DEEPSEEK_ROUTER,  # DeepSeek-V3, whose experts are on eight ranks
    ExpertsCase(tokens=65536, width=7168, units=2048, count=32, chosen=1, is_weighted=False),
    _GPT_OSS,
    ExpertsCase(tokens=8192, width=2688, units=1856, count=128, chosen=6, activation=SQUARED_RELU),  # Nemotron 3 Nano
]

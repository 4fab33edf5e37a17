"""A layer of Qwen3-30B-A3B's experts with its router, forward and backward, and for decoding's few rows."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from torch.nn.functional import silu

from paddle_post.kernels import experts, routing
from paddle_post.kernels.activation_spec import SILU
from paddle_post.kernels.tiles import WeightArrays
from tools.kernels.bench import Bench, Ratio

Peer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # from tokens, their experts and weights


class _Layer:
    """Both sides route in float32, and keep their gradients over several packs, as training does."""

    def __init__(self, bench: Bench) -> None:
        self.device = bench.device
        self.width, self.units, self.count, chosen = (32, 16, 4, 2) if bench.is_toy else (2048, 768, 128, 8)
        self.settings = SimpleNamespace(
            chosen=chosen, scoring="softmax", least_total=1e-20, scale=1.0, groups=1, chosen_groups=1
        )
        self.router = self.random(self.count, self.width, scale=self.width**-0.5).float()
        self.gate_up = self.random(self.count, 2 * self.units, self.width, scale=self.width**-0.5)
        self.down = self.random(self.count, self.width, self.units, scale=self.units**-0.5)
        stacked = [each.flatten(0, 1) for each in (self.gate_up, self.down)]
        self.matrices = [experts.ExpertArrays(WeightArrays(each)) for each in stacked]
        self.gradients = [experts.ExpertGradients(torch.zeros_like(each, dtype=torch.float32)) for each in stacked]
        self.drouter = torch.zeros_like(self.router)

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device.place) * scale

    def ours(self, x: torch.Tensor, dy: torch.Tensor | None = None) -> torch.Tensor:
        device, wide, (gate_up, down) = self.device, x.float(), self.matrices
        logits = wide @ self.router.T
        chosen, weights, _ = routing.route(device, self.settings, logits, None, None)
        order = routing.sort(device, chosen, self.count)
        y, kept = experts.forward(device, order, x, weights, gate_up, down, SILU, keeps=dy is not None)
        if dy is not None:
            dgate_up, ddown = self.gradients
            dx, dweights = experts.backward(device, order, dy, kept, gate_up, down, SILU, dgate_up, ddown)
            dlogits = routing.route_backward(device, self.settings, logits, chosen, dweights)
            device.add_product(self.drouter, dlogits, wide)
            (dlogits @ self.router).add_(dx)
        return y

    def theirs(self, peer: Peer, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        x = x.detach().requires_grad_()
        weights, chosen = (x.float() @ self.router.detach().requires_grad_().T).softmax(1).topk(self.settings.chosen)
        y = peer(x, chosen, (weights / weights.sum(1, keepdim=True)).to(x.dtype))
        y.backward(dy)
        return y.detach()

    def peers(self) -> dict[str, Peer]:
        gate_up, down = torch.nn.Parameter(self.gate_up), torch.nn.Parameter(self.down)

        def grouped_mm(x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            in_order, order = chosen.flatten().sort()
            ends = torch.searchsorted(in_order, torch.arange(self.count, device=x.device), right=True, out_int32=True)
            gate, up = torch._grouped_mm(x[order // chosen.shape[1]], gate_up.mT, ends).chunk(2, 1)
            rows = torch._grouped_mm(silu(gate) * up, down.mT, ends)[order.argsort()]
            return (rows.unflatten(0, chosen.shape) * weights.unsqueeze(2)).sum(1)

        if not find_spec("transformers"):
            return {"torch's grouped_mm": grouped_mm}
        from transformers import Qwen3MoeConfig
        from transformers.models.qwen3_moe import modeling_qwen3_moe

        if not hasattr(modeling_qwen3_moe, "Qwen3MoeExperts"):  # before version 5 it has only a slow loop
            return {"torch's grouped_mm": grouped_mm}
        peers: dict[str, Peer] = {}
        for form in ("grouped_mm", "eager"):  # its third form copies the weights for each token
            config = Qwen3MoeConfig(hidden_size=self.width, moe_intermediate_size=self.units, num_experts=self.count)
            config._experts_implementation = form
            with torch.device("meta"):
                peers[f"transformers' {form}"] = module = modeling_qwen3_moe.Qwen3MoeExperts(config)
            module.gate_up_proj, module.down_proj = gate_up, down
        return peers


def _training(bench: Bench, layer: _Layer, tokens: int, has_targets: bool) -> Iterator[Ratio]:
    x, dy = layer.random(tokens, layer.width), layer.random(tokens, layer.width)
    seconds, name = bench.seconds(lambda: layer.ours(x, dy)), f"{tokens} tokens, forward and backward"
    rate = 18 * tokens * layer.settings.chosen * layer.width * layer.units / seconds
    detail = f"{seconds * 1e3:.2f} ms, {rate / 1e12:.0f} TFLOP/s"
    yield Ratio(f"{name}, of the matmul rate", rate / bench.matmul_rate, 0.5 if has_targets else None, detail)

    times, ours = {}, layer.ours(x).float()
    for peer_name, peer in layer.peers().items():
        if (layer.theirs(peer, x, dy) - ours).norm() > 0.05 * ours.norm():
            raise ValueError(f"The result of {peer_name} differs from ours")
        times[peer_name] = bench.seconds(lambda peer=peer: layer.theirs(peer, x, dy))  # type: ignore[misc]
    fastest = min(times, key=times.__getitem__)
    detail = f"{times[fastest] * 1e3:.2f} ms"
    yield Ratio(f"{name}, against {fastest}", times[fastest] / seconds, 2 if has_targets else None, detail)


def _decoding(bench: Bench, layer: _Layer, tokens: int) -> Ratio:
    x = layer.random(tokens, layer.width)
    used = (x.float() @ layer.router.T).topk(layer.settings.chosen)[1].unique().numel()
    seconds = bench.graph_seconds(lambda: layer.ours(x))
    rate = 6 * used * layer.width * layer.units / seconds
    return Ratio(f"decoding {tokens} rows, of the bandwidth", rate / bench.bandwidth, None, f"{seconds * 1e6:.0f} us")


def measure(bench: Bench) -> Iterator[Ratio]:
    torch.manual_seed(0)
    layer = _Layer(bench)
    # Every pack reads and writes all the float32 gradients, which a short one has too little arithmetic to hide.
    yield from _training(bench, layer, 48 if bench.is_toy else 16384, has_targets=True)
    yield from _training(bench, layer, 16 if bench.is_toy else 4096, has_targets=False)
    yield from (_decoding(bench, layer, tokens) for tokens in (1, 32))

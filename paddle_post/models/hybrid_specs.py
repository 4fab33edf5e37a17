"""The mixers of hybrid models, in which most layers carry a state of fixed size and only a few attend."""

from dataclasses import dataclass

from paddle_post.kernels.scan_layout import CHUNK, ScanHeads
from paddle_post.models.block_specs import (
    AttentionSpec,
    CacheSpec,
    LinearSpec,
    MixerCost,
    MixerSpec,
    NormSpec,
    TensorSpec,
)
from paddle_post.models.spec import ModelSpec, Work

_CPU_FORK_TOKENS = 3  # a CPU pads no chunk and stores no state, so a fork costs about as much as this much of the scan
_GPU_FLOPS_A_BYTE = 150  # in the time that a GPU moves a byte


@dataclass(frozen=True, kw_only=True)
class GatedAttentionSpec(AttentionSpec):
    """Each head's query is followed by as many gates, whose sigmoids multiply that head's output."""

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        cost = super().cost(tensor_ranks, context_ranks)
        return cost._replace(kept=cost.kept + 2 * self.out.inputs / tensor_ranks)  # the gates, and the gated output


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionSpec(MixerSpec):
    """LFM2's. `project` gives a gate for the convolution's input, a gate for its output, and the input."""

    project: LinearSpec
    conv: TensorSpec  # [channels, 1, taps]
    conv_bias: TensorSpec | None = None
    out: LinearSpec

    def cache(self, tensor_ranks: int) -> CacheSpec:
        channels, _, taps = self.conv.shape
        return CacheSpec.state((taps - 1, channels // tensor_ranks))

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        channels, taps = self.conv.shape[0] / tensor_ranks, self.conv.shape[2]
        return MixerCost(kept=5 * channels, traded=2 * channels, token_products=taps * channels)


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(MixerSpec):
    """A convolution gives queries, keys and values. Each head adds its keys times its values to a state that decays.

    What the queries read from the state passes through a gated norm.
    """

    project: LinearSpec
    conv: TensorSpec  # [channels, 1, taps]
    conv_bias: TensorSpec | None = None
    log_rate: TensorSpec  # of each head's decay in one unit of time
    step_bias: TensorSpec  # a token's time step is the softplus of its projection plus this
    norm: NormSpec
    out: LinearSpec
    heads: ScanHeads

    def local_heads(self, tensor_ranks: int) -> ScanHeads:
        heads = self.heads
        return heads._replace(key_heads=max(heads.key_heads // tensor_ranks, 1), heads=heads.heads // tensor_ranks)

    def split_sizes(self) -> dict[str, int]:
        return {"key heads of linear attention": self.heads.key_heads}

    def cache(self, tensor_ranks: int) -> CacheSpec:
        heads = self.local_heads(tensor_ranks)
        return CacheSpec.state((self.conv.shape[2] - 1, sum(heads.sections)), heads.state_shape)

    def cost(self, tensor_ranks: int, context_ranks: int) -> MixerCost:
        """It keeps the convolution's input and the norm's gate. The delta rule reads its state twice."""
        heads = self.local_heads(tensor_ranks)
        channels, (count, key_dim, value_dim) = sum(heads.sections), heads.state_shape
        within_chunk = CHUNK * (key_dim + value_dim if heads.is_delta else value_dim / 2)
        products = count * ((2 + heads.is_delta) * key_dim * value_dim + within_chunk) + channels * self.conv.shape[2]
        return MixerCost(channels + count * value_dim, channels + count * value_dim, token_products=products)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LinearAttentionSpec):
    """The gated delta net (Yang et al., 2024). `project` gives q, k, v, the norm's gate, beta and the time step."""

    is_interleaved: bool = False  # the first four lie key head by key head, and so do the last two


@dataclass(frozen=True, kw_only=True)
class MambaSpec(LinearAttentionSpec):
    """Mamba 2 (Dao and Gu, 2024), whose groups are key heads. `project` gives the gate, x, B, C and the time step."""

    skip: TensorSpec  # D, the weight with which a head's input is added to its output
    least_step: float = 0.0
    most_step: float | None = None

    def split_sizes(self) -> dict[str, int]:
        """Tensor ranks each project a part of a single group's B and C, and then exchange the parts."""
        if self.heads.key_heads > 1:
            return {"Mamba groups": self.heads.key_heads}
        return {"Mamba heads": self.heads.heads, "Mamba state dimensions": self.heads.key_dim}


def fork_cost(spec: ModelSpec, on_gpu: bool) -> float:
    """What one more fork adds to a training step, in tokens. It is 0 for a model without linear attention.

    On a GPU it is one more chunk, whose state and whose state's gradient are each written and read, in float32.
    """
    mixers = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, LinearAttentionSpec)]
    scan = 6 * sum(mixer.cost(1, 1).token_products for mixer in mixers)
    moved = 4 * 4 * sum(mixer.cache(1).size for mixer in mixers)
    flops = CHUNK * scan + _GPU_FLOPS_A_BYTE * moved if on_gpu else _CPU_FORK_TOKENS * scan
    return flops / spec.training_flops(Work(tokens=1), frozen=False)

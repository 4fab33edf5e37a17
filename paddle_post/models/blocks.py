"""The arithmetic of each block that a spec can describe. Hidden states are [tokens, width]: there is no batch axis."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.config import DecoderConfig
from paddle_post.models.linear import Linear
from paddle_post.models.placement import Placement
from paddle_post.models.spec import AttentionSpec, BlockSpec, MLPSpec, NormSpec


@dataclass(frozen=True)
class Context:
    """Where a pass's tokens stand: in a forest, or after cached keys."""

    positions: Tensor
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]  # from a layer's index, queries, keys and values
    outputs: Tensor | None = None  # the tokens whose final states are wanted, where those are not all

    def of_outputs(self, x: Tensor) -> Tensor:
        return x if self.outputs is None else paddle.gather(x, self.outputs)


class RMSNorm(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: NormSpec) -> None:
        super().__init__()
        self.epsilon, whole = spec.epsilon, (range(spec.size),)
        self.weight = config.parameter([spec.size], Placement(spec.name, whole, whole))
        self.in_use = config.tensor_parallel.replicated if spec.heads else config.tensor_parallel.on_residual

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.in_use(self.weight), self.epsilon)


class Attention(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: AttentionSpec, index: int) -> None:
        super().__init__()
        self.config, self.spec, self.index = config, spec, index
        self.qkv, self.out = Linear(config, spec.qkv), Linear(config, spec.out)
        self.q_norm, self.k_norm = (RMSNorm(config, norm) if norm else None for norm in (spec.q_norm, spec.k_norm))

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        """Of the context's outputs alone. The other tokens only supply keys and values."""
        degree, rotation = (
            self.config.tensor_parallel.degree,
            (*self.config.rope_tables(self.spec.rope), context.positions),
        )
        qkv, heads = self.qkv(hidden, context.positions), (self.spec.heads // degree, self.spec.kv_heads // degree)
        if self.q_norm is None or self.k_norm is None:
            q, k, v = ops.split_qkv(qkv, *heads, rotation)
        else:
            q, k, v = ops.split_qkv(qkv, *heads, None)
            q, k = ops.rope(self.q_norm(q), *rotation), ops.rope(self.k_norm(k), *rotation)
        mixed = self.config.recomputed("core_attn", partial(context.attend, self.index), q, k, v).flatten(1)
        return self.out(context.of_outputs(mixed), context.of_outputs(context.positions))


class MLP(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: MLPSpec) -> None:
        super().__init__()
        self.precision = config.precision
        self.gate_up, self.down = Linear(config, spec.gate_up), Linear(config, spec.down)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.down(ops.swiglu(self.gate_up(hidden, positions), self.precision), positions)


# The layer that computes each kind of feed-forward block.
FEED_FORWARDS: dict[type[BlockSpec], type[nn.Layer]] = {MLPSpec: MLP}

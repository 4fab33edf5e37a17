"""Norms and feed-forward blocks. Hidden states are [tokens, width]: there is no batch axis."""

from functools import partial

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import ExpertsSpec, MLPSpec, NormSpec
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.experts import Router
from paddle_post.models.linear import Linear


class RMSNorm(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: NormSpec, result_dtype: str | None = None) -> None:
        """The result has its input's type, unless another is given."""
        super().__init__()
        self.spec, self.ranks, self.result_dtype = spec, config.tensor_parallel, result_dtype
        self.weight = config.tensor(spec)

    def forward(self, x: Tensor) -> Tensor:
        spec, ranks = self.spec, self.ranks
        if not spec.across_heads:
            weight = (ranks.replicated if spec.heads else ranks.on_residual)(self.weight)
            return ops.rms_norm(x, weight, spec.epsilon, spec.offset, self.result_dtype)
        if ranks.degree == 1:
            return ops.rms_norm(x.flatten(1), self.weight, spec.epsilon, spec.offset).reshape(x.shape)
        rows, weight = x.flatten(1).astype("float32"), self.weight + spec.offset
        mean_square = ranks.summed((rows * rows).sum(axis=1, keepdim=True)) / spec.size
        return (rows * paddle.rsqrt(mean_square + spec.epsilon) * weight).astype(x.dtype).reshape(x.shape)

    def after_adding(self, residual: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual stream with any `branch` added, and its norm."""
        weight = self.ranks.on_residual(self.weight)
        return ops.add_rms_norm(residual, branch, weight, self.spec.epsilon, self.spec.offset, self.result_dtype)

    def added_to(self, residual: Tensor, branch: Tensor) -> Tensor:
        """The residual stream with the norm of `branch` added."""
        weight = self.ranks.on_residual(self.weight)
        return ops.add_normed(residual, branch, weight, self.spec.epsilon, self.spec.offset)


def optional_norm(config: DecoderConfig, spec: NormSpec | None, result_dtype: str | None = None) -> nn.Layer:
    return RMSNorm(config, spec, result_dtype) if spec else nn.Identity()


class MLP(nn.Layer):
    def __init__(self, config: DecoderConfig, spec: MLPSpec, _index: int) -> None:
        super().__init__()
        self.spec, self.precision = spec, config.precision
        self.gate_up, self.down = Linear(config, spec.gate_up), Linear(config, spec.down)

    def forward(self, hidden: Tensor, context: Context, backward_only: bool = False) -> Tensor:
        return self.down(self.activated(self.gate_up(hidden, context.positions)), context.positions, backward_only)

    def activated(self, x: Tensor) -> Tensor:
        return ops.activate(x, self.precision, self.spec.activation)

    def as_experts(self, count: int) -> ops.ExpertMLPs:
        """Treats this MLP's matrices as those of `count` experts, stacked."""
        return ops.ExpertMLPs(
            count, self.gate_up.matrices(), self.down.matrices(), self.spec.activation, self.precision
        )


class Experts(nn.Layer):
    """No token is dropped, so a token's result does not depend on the others in its pack."""

    def __init__(self, config: DecoderConfig, spec: ExpertsSpec, index: int) -> None:
        super().__init__()
        self.config, self.local_count = config, len(config.expert_parallel.share(spec.count))
        self.router, self.experts = Router(config, spec, index), MLP(config, spec.experts, index)
        self.shared = MLP(config, spec.shared, index) if spec.shared else None
        self.shared_gate = config.tensor(spec.shared_gate) if spec.shared_gate else None

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config, ranks = self.config, self.config.tensor_parallel
        x = ranks.column_input(hidden)
        chosen, weights = self.router(x, context.routing)
        mlps = self.experts.as_experts(self.local_count)
        gate = None if self.shared_gate is None else ops.linear(x, ranks.replicated(self.shared_gate))
        shared = None if self.shared is None else partial(self._shared, context.positions, gate)
        return ranks.row_output(
            config.expert_parallel.through(mlps, x.astype(config.precision.dtype), chosen, weights, shared)
        )

    def _shared(self, positions: Tensor, gate: Tensor | None, x: Tensor) -> Tensor:
        """The shared expert, which has no biases. Tensor ranks sum its result together with the routed experts'."""
        mlp = self.shared
        assert mlp is not None
        y = mlp.down.product(mlp.activated(mlp.gate_up.product(x, positions)), positions)
        return y if gate is None else y * nn.functional.sigmoid(gate).astype(y.dtype)

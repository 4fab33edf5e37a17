"""The router of a layer with experts."""

from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import ExpertsSpec
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Routing


class Router(nn.Layer):
    """It computes in float32, whatever the model's precision."""

    def __init__(self, config: DecoderConfig, spec: ExpertsSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index, self.ranks = spec, index, config.tensor_parallel
        self.weight = config.tensor(spec.router)
        self.bias = config.tensor(spec.router_bias) if spec.router_bias else None
        self.correction_bias = config.tensor(spec.correction_bias) if spec.correction_bias else None

    def forward(self, x: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, and the weights of their outputs."""
        logits, balance = ops.linear(x, self.ranks.replicated(self.weight)), None
        if self.bias is not None:
            logits = logits + self.ranks.replicated(self.bias)
        if routing:
            dprobabilities = None if routing.gradients is None else routing.gradients[self.index]
            balance = ops.Balance(routing.paths, dprobabilities, self.ranks.degree)
        choices = ops.route(logits, self.spec, self.correction_bias, balance)
        if routing:
            routing.loads[self.index] = choices.loads
        if routing and routing.gradients is not None:
            routing.probabilities[self.index] = choices.probabilities
        return choices.experts, choices.weights

"""The experts' MLPs for a pack's tokens, forward and backward.

A choice's weight multiplies its activation and not its output. So the outputs are summed as they are, and the backward
pass needs only the tokens, the gate and up projections, and the adapters' narrow products.
"""

from typing import NamedTuple

from paddle_post.kernels import expert_biases, grouped, row_sums
from paddle_post.kernels.activation_spec import Activation
from paddle_post.kernels.device import Array, Device
from paddle_post.kernels.grouped import GroupedProduct
from paddle_post.kernels.routing import SortedChoices
from paddle_post.kernels.tiles import WeightArrays


class ExpertArrays(NamedTuple):
    """One projection of all experts, stacked. An expert's matrix is its part of `weight`, plus `b @ a`."""

    weight: WeightArrays
    a: Array | None = None
    b: Array | None = None
    bias: Array | None = None


class ExpertGradients(NamedTuple):
    """The float32 arrays that a projection's gradients are added to. A frozen matrix has none."""

    weight: Array | None = None
    a: Array | None = None
    b: Array | None = None
    bias: Array | None = None


class ExpertActivations(NamedTuple):
    """What the backward pass needs."""

    x: Array
    weights: Array | None
    projected: Array
    gate_up_low: Array | None
    down_low: Array | None


def _through(
    device: Device, order: SortedChoices, x: Array, sources: Array | None, matrices: ExpertArrays, forward: bool
) -> GroupedProduct:
    """Only the adapter's narrow half is computed here."""
    bias = matrices.bias if forward else None
    if matrices.a is None:
        return GroupedProduct(x, sources, matrices.weight, bias=bias)
    first, second = (matrices.a, matrices.b) if forward else (matrices.b, matrices.a)
    low = grouped.multiply(device, order, GroupedProduct(x, sources, WeightArrays(first)), forward)
    return GroupedProduct(x, sources, matrices.weight, low, second, bias)


def forward(
    device: Device,
    order: SortedChoices,
    x: Array,
    weights: Array | None,
    gate_up: ExpertArrays,
    down: ExpertArrays,
    activation: Activation,
    keeps: bool,
) -> tuple[Array, ExpertActivations]:
    """Sums each token's experts' outputs by its float32 `weights`. A backward pass needs `keeps` to be true."""
    widening = _through(device, order, x, order.token_of_row, gate_up, True)
    activated, projected = grouped.glu(device, order, widening, weights, activation, keeps)
    narrowing = _through(device, order, activated, None, down, True)
    outputs = grouped.multiply(
        device, order, narrowing, True, order.choice_of_row, None if down.bias is None else weights
    )
    y = row_sums.sum_runs(device, outputs, order.rows_of_token.shape[1])
    return y, ExpertActivations(x, weights, projected, widening.low, narrowing.low)


def backward(
    device: Device,
    order: SortedChoices,
    dy: Array,
    kept: ExpertActivations,
    gate_up: ExpertArrays,
    down: ExpertArrays,
    activation: Activation,
    dgate_up: ExpertGradients,
    ddown: ExpertGradients,
    needs_dx: bool = True,
) -> tuple[Array | None, Array | None]:
    """The gradients of `x` and of `weights`. Those of the matrices are added to `dgate_up` and `ddown`."""
    tokens, activates = order.token_of_row, ddown.weight is not None or ddown.a is not None
    product = _through(device, order, dy, tokens, down, False)
    dprojected, dweights, activated = grouped.glu_backward(
        device, order, product, kept.weights, activation, kept.projected, activates
    )
    grouped.add_weight_gradient(device, order, ddown.weight, dy, activated, dy_sources=tokens)
    grouped.add_weight_gradient(device, order, ddown.a, product.low, activated)
    grouped.add_weight_gradient(device, order, ddown.b, dy, kept.down_low, dy_sources=tokens)
    del activated
    expert_biases.add_gradient(device, order, ddown.bias, dy, tokens, kept.weights)
    expert_biases.add_gradient(device, order, dgate_up.bias, dprojected)
    if down.bias is not None and dweights is not None:
        expert_biases.add_weights_gradient(device, order, dweights, down.bias, dy)

    product = _through(device, order, dprojected, None, gate_up, False)
    grouped.add_weight_gradient(device, order, dgate_up.weight, dprojected, kept.x, x_sources=tokens)
    grouped.add_weight_gradient(device, order, dgate_up.a, product.low, kept.x, x_sources=tokens)
    grouped.add_weight_gradient(device, order, dgate_up.b, dprojected, kept.gate_up_low)
    if not needs_dx:
        return None, dweights
    drows = grouped.multiply(device, order, product, False, order.choice_of_row)
    return row_sums.sum_runs(device, drows, order.rows_of_token.shape[1]), dweights

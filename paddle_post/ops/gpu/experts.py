"""Routing and the experts' MLPs on Triton kernels, for which the host never waits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_post import kernels
from paddle_post.kernels.activation_spec import Activation
from paddle_post.ops import experts, reference
from paddle_post.ops.experts import Balance, Choices, Dispatch, ExpertMatrices, ExpertMLPs
from paddle_post.ops.gpu import activation, hardware, linear, quantized, triton_device
from paddle_post.ops.gradients import apply, gradient_of

if TYPE_CHECKING:
    from paddle_post.kernels.experts import ExpertArrays
    from paddle_post.kernels.routing import RouterSettings, SortedChoices


def _sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    weights = None if weights is None else weights.contiguous()
    return kernels.row_sums.sum_rows(triton_device.current(), x.contiguous(), rows, weights)


def _row_products(x: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    return kernels.row_sums.row_products(triton_device.current(), x.contiguous(), rows, others.contiguous())


_PLAIN_OPS = experts.DeviceOps(
    hardware.to_device,
    reference.sum_rows,
    reference.row_products,
    linear.linear,
    linear.adapted_linear,
    activation.activate,
    linear.take_rows,
)
_KERNEL_OPS = _PLAIN_OPS._replace(sum_rows=_sum_rows, row_products=_row_products)


def route(logits: Tensor, router: "RouterSettings", bias: Tensor | None, balance: Balance | None) -> Choices:
    if not triton_device.usable("experts"):
        return experts.route(_PLAIN_OPS, logits, router, bias, balance)
    device, values = triton_device.current(), logits.detach()
    paths, dprobabilities, ranks = balance or (None, None, 1)
    chosen, weights, sums = kernels.routing.route(device, router, values, bias, paths)

    def gradient(dweights: Tensor) -> Tensor:
        return kernels.routing.route_backward(
            device, router, values, chosen, dweights, paths, dprobabilities, 1 / ranks
        )

    recorded = apply(_WithGradient, logits, lambda: weights, gradient)
    return Choices(chosen, recorded) if sums is None else Choices(chosen, recorded, sums[0], sums[1])


class _WithGradient(PyLayer):
    """Records a result that has been computed from `x` already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Callable[[], Tensor], gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return result()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        gradient, ctx.gradient = ctx.gradient, None  # which frees the tensors that it holds
        return gradient(dy.contiguous())


def dispatch(chosen: Tensor, count: int, idle_expert: int | None = None) -> Dispatch:
    if not triton_device.usable("experts"):
        return experts.HostDispatch(_PLAIN_OPS, chosen, count, idle_expert)
    return _KernelDispatch(kernels.routing.sort(triton_device.current(), chosen, count, idle_expert))


class _KernelDispatch(Dispatch):
    def __init__(self, order: "SortedChoices") -> None:
        super().__init__(_KERNEL_OPS, order.choice_of_row, order.token_of_row, order.rows_of_token)
        self.order = order

    def counts(self) -> Tensor:
        return self.order.counts

    def through(self, mlps: ExpertMLPs, x: Tensor, weights: Tensor | None = None) -> Tensor:
        settings = (self, mlps.activation, paddle.is_grad_enabled())
        return apply(_FusedMLPs, *settings, x, weights, *mlps.gate_up, *mlps.down)


def _arrays(projections: list[ExpertMatrices], dtype: paddle.dtype) -> list["ExpertArrays"]:
    return [kernels.experts.ExpertArrays(quantized.arrays(weight, dtype), *rest) for weight, *rest in projections]


class _FusedMLPs(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        dispatch: _KernelDispatch,
        form: Activation,
        keeps: bool,
        x: Tensor,
        weights: Tensor | None,
        *matrices: Any,
    ) -> Tensor:
        ctx.order, ctx.form = dispatch.order, form
        ctx.projections = [ExpertMatrices(*matrices[:4]), ExpertMatrices(*matrices[4:])]
        ctx.needs_gradient = [not each.stop_gradient for each in (x, weights) if each is not None]
        device, (gate_up, down) = triton_device.current(), _arrays(ctx.projections, x.dtype)
        weights = None if weights is None else weights.contiguous()
        y, kept = kernels.experts.forward(device, ctx.order, x.contiguous(), weights, gate_up, down, form, keeps)
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projections, ctx.projections, returned, totals = ctx.projections, None, [], []
        for matrices in projections:
            targets: list[Tensor | None] = []
            for matrix in matrices:
                found: list[Tensor] = []  # the kernels fill it below
                if isinstance(matrix, Tensor):
                    returned.append(gradient_of(matrix, found.append))
                targets.append(found[0] if found else None)
            totals.append(kernels.experts.ExpertGradients(*targets))
        kept = kernels.experts.ExpertActivations(*ctx.saved_tensor())
        device, (gate_up, down), (dgate_up, ddown) = triton_device.current(), _arrays(projections, dy.dtype), totals
        gradients = kernels.experts.backward(
            device, ctx.order, dy.contiguous(), kept, gate_up, down, ctx.form, dgate_up, ddown, ctx.needs_gradient[0]
        )
        inputs = zip(gradients, ctx.needs_gradient, strict=False)  # without `weights` there is only one
        return *(gradient if is_needed else None for gradient, is_needed in inputs), *returned

"""The layers that compute the mixers of `hybrid_specs.py`."""

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid, softplus

from paddle_post import ops
from paddle_post.models.block_specs import AttentionSpec
from paddle_post.models.blocks import RMSNorm
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import Context
from paddle_post.models.hybrid_specs import DeltaNetSpec, LinearAttentionSpec, MambaSpec, ShortConvolutionSpec
from paddle_post.models.linear import Linear
from paddle_post.models.mixers import Attention
from paddle_post.models.recurrent import RecurrentMixer


def _split(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """A width of -1 stands for the rest."""
    rest = x.shape[1] - sum(widths) - 1
    return ops.split_columns(x, [(part, rest if width < 0 else width) for part, width in enumerate(widths)])


class GatedAttention(Attention):
    """It projects and takes out the gates first. So what `Attention` gets as `hidden` is already projected."""

    def __init__(self, config: DecoderConfig, spec: AttentionSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.qkv.is_narrow = True

    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        dim = self.spec.head_dim
        sections = [(0, dim), (1, dim)] * self.heads + [(0, 2 * self.kv_heads * dim)]
        qkv, gates = ops.split_columns(self.qkv(hidden, context.positions), sections)
        mixed = super().mix(qkv, context).flatten(1)
        return mixed * sigmoid(gates).astype(mixed.dtype)

    def projected(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden

    def product_and_bias(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return hidden, None


class _ConvolvingMixer(RecurrentMixer):
    def __init__(self, config: DecoderConfig, spec: ShortConvolutionSpec | LinearAttentionSpec, index: int) -> None:
        super().__init__(config, index)
        self.project, self.out = Linear(config, spec.project), Linear(config, spec.out)
        self.project.is_narrow = True
        self.conv = config.tensor(spec.conv)
        self.conv_bias = config.tensor(spec.conv_bias) if spec.conv_bias else None


class ShortConvolution(_ConvolvingMixer):
    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        projected = self.project(hidden, context.positions)
        input_gate, output_gate, x = _split(projected, [projected.shape[1] // 3] * 3)
        return output_gate * self.convolve(context, input_gate * x, ops.Convolution(self.conv, self.conv_bias))


class _LinearAttention(_ConvolvingMixer):
    def __init__(self, config: DecoderConfig, spec: LinearAttentionSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.ranks, self.heads = config.tensor_parallel, spec.local_heads(config.tensor_parallel.degree)
        self.log_rate, self.step_bias = config.tensor(spec.log_rate), config.tensor(spec.step_bias)
        self.norm, self.values = RMSNorm(config, spec.norm), self.heads.heads * self.heads.value_dim

    def time_steps(self, projected: Tensor) -> Tensor:
        return softplus(projected.astype("float32") + self.step_bias)

    def log_decay(self, time_steps: Tensor) -> Tensor:
        return time_steps * -self.log_rate.exp()


class DeltaNet(_LinearAttention):
    def __init__(self, config: DecoderConfig, spec: DeltaNetSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.is_interleaved = spec.is_interleaved

    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        qkv, gate, beta, steps = self._parts(self.project(hidden, context.positions))
        conv, log_decay = ops.Convolution(self.conv, silu=True), self.log_decay(self.time_steps(steps))
        y = self.scan(context, qkv, conv, self.heads, log_decay, sigmoid(beta.astype("float32")))
        weight, norm = self.ranks.replicated(self.norm.weight), self.norm.spec
        return ops.gated_rms_norm(y, gate, weight, norm.size, norm.epsilon, False, self.config.precision)

    def _parts(self, projected: Tensor) -> Sequence[Tensor]:
        heads, sections = self.heads.heads, self.heads.sections
        if not self.is_interleaved:
            return _split(projected, [sum(sections), self.values, heads, heads])
        wide, narrow = _split(projected, [-1, 2 * heads])
        *qkv, gate = self._by_part(wide, [*sections, self.values])
        return [paddle.concat(qkv, axis=1), gate, *self._by_part(narrow, [heads, heads])]

    def _by_part(self, by_key_head: Tensor, widths: list[int]) -> list[Tensor]:
        count = self.heads.key_heads
        parts = by_key_head.contiguous().reshape([0, count, -1]).split([width // count for width in widths], axis=2)
        return [part.contiguous().flatten(1) for part in parts]


class Mamba(_LinearAttention):
    def __init__(self, config: DecoderConfig, spec: MambaSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.spec, self.skip = spec, config.tensor(spec.skip)
        self.shares_group = spec.heads.key_heads < self.ranks.degree

    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        spec, heads = self.spec, self.heads
        gate, x, steps = _split(self.project(hidden, context.positions), [self.values, -1, heads.heads])
        steps = self.time_steps(steps)
        if spec.least_step or spec.most_step:
            steps = steps.clip(spec.least_step, spec.most_step)
        bias = None if self.conv_bias is None else self._with_whole_group(self.conv_bias, axis=0)
        conv = ops.Convolution(self._with_whole_group(self.conv, axis=0), bias, silu=True)
        y = self.scan(context, self._with_whole_group(x, axis=1), conv, heads, self.log_decay(steps), steps, self.skip)
        if self.shares_group:  # the norm's mean is then over all ranks
            return self.norm(ops.activate(paddle.concat([gate, y], axis=1)))
        group = self.values // heads.key_heads
        return ops.gated_rms_norm(y, gate, self.norm.weight, group, spec.norm.epsilon, True, self.config.precision)

    def _with_whole_group(self, channels: Tensor, axis: int) -> Tensor:
        """This rank's channels of x, followed by all of B and C where tensor ranks each have a part of those."""
        if not self.shares_group:
            return channels
        x, group = channels.split([self.values, -1], axis)
        parts = paddle.stack(group.split(2, axis), axis)  # B and C, on an axis of their own
        return paddle.concat([x, self.ranks.joined(parts, axis + 1).flatten(axis, axis + 1)], axis)

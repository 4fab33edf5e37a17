"""What the mixers with state share: their ops, with the states that training, prefill and decoding each need."""

from paddle import Tensor

from paddle_post import ops
from paddle_post.models.context import Context
from paddle_post.models.mixers import Mixer


class RecurrentMixer(Mixer):
    """Its spec's `cache` is the convolution's state and then, if it has one, the linear attention's."""

    def convolve(self, context: Context, x: Tensor, conv: ops.Convolution) -> Tensor:
        """A causal convolution of [tokens, channels], which is all of this mixer's state."""
        return context.on_whole_pack(lambda whole: self._convolved(context, whole, conv), [x])

    def scan(
        self,
        context: Context,
        x: Tensor,
        conv: ops.Convolution,
        heads: ops.ScanHeads,
        log_decay: Tensor,
        rate: Tensor,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Linear attention, whose queries, keys and values are the convolution of `x`."""

        def run(x: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
            inputs = (self._convolved(context, x, conv), log_decay, rate, skip, heads)
            if slots := self._slots(context, 1):
                return ops.linear_attention_step(*inputs, slots)
            return self._keep(context, *ops.linear_attention(*inputs, context.segments, self._initial(context, 1)))

        return context.on_whole_pack(run, [x, log_decay, rate])

    def _convolved(self, context: Context, x: Tensor, conv: ops.Convolution) -> Tensor:
        if slots := self._slots(context, 0):
            return ops.causal_conv_step(x, conv, slots)
        initial = self._initial(context, 0)
        return self._keep(context, *ops.causal_conv(x, conv, context.segments, initial, self.config.precision))

    def _slots(self, context: Context, part: int) -> ops.StateSlots | None:
        cached = context.cache.get(self.index)
        return ops.StateSlots(cached.pools[part], cached.reads, cached.slots) if cached else None

    def _initial(self, context: Context, part: int) -> Tensor | None:
        return past[part] if (past := context.past.get(self.index)) else None

    def _keep(self, context: Context, outputs: Tensor, final: Tensor | None) -> Tensor:
        if context.kept is not None and final is not None:
            context.kept[self.index] = [*context.kept.get(self.index, ()), final]
        return outputs

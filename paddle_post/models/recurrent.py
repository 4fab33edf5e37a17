"""What the mixers with state share: their ops, with the states that training, prefill and decoding each need."""

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_post import ops
from paddle_post.models.context import Context, ContextRanks
from paddle_post.models.mixers import Mixer

Section = tuple[int, int]  # of a row: its heads, and the width of each


class RecurrentMixer(Mixer):
    """Its spec's `cache` is the convolution's state and then, if it has one, the linear attention's.

    Context ranks exchange tokens for heads, as they do in attention.
    """

    def convolve(self, context: Context, x: Tensor, conv: ops.Convolution) -> Tensor:
        """A causal convolution of [tokens, channels], which is all of this mixer's state."""
        if not (ranks := context.ranks):
            return self._convolve(context, x, conv)
        share, channels = _Share(ranks, x.shape[1]), [(x.shape[1], 1)]
        return share.returned(self._convolve(context, share.of_tokens(x, channels), share.of_conv(conv, channels)))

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
        if not (ranks := context.ranks):
            return self._scan(context, self._convolve(context, x, conv), log_decay, rate, skip, heads)
        share, scalars = _Share(ranks, heads.heads), [(heads.heads, 1)]
        keys, values = (heads.key_heads, heads.key_dim), (heads.heads, heads.value_dim)
        sections = [keys, keys, values] if heads.is_delta else [values, keys, keys]
        qkv = self._convolve(context, share.of_tokens(x, sections), share.of_conv(conv, sections))
        log_decay, rate = share.of_tokens(paddle.concat([log_decay, rate], axis=1), 2 * scalars).split(2, axis=1)
        local = heads._replace(key_heads=share.local(heads.key_heads), heads=share.local(heads.heads))
        return share.returned(self._scan(context, qkv, log_decay, rate, share.of_vector(skip, scalars), local))

    def _convolve(self, context: Context, x: Tensor, conv: ops.Convolution) -> Tensor:
        if slots := self._slots(context, 0):
            return ops.causal_conv_step(x, conv, slots)
        initial = self._initial(context, 0)
        return self._keep(context, *ops.causal_conv(x, conv, context.segments, initial, self.config.precision))

    def _scan(
        self, context: Context, qkv: Tensor, log_decay: Tensor, rate: Tensor, skip: Tensor | None, heads: ops.ScanHeads
    ) -> Tensor:
        if slots := self._slots(context, 1):
            return ops.linear_attention_step(qkv, log_decay, rate, skip, heads, slots)
        settings = (heads, context.segments, self._initial(context, 1), self.config.precision)
        return self._keep(context, *ops.linear_attention(qkv, log_decay, rate, skip, *settings))

    def _slots(self, context: Context, part: int) -> ops.StateSlots | None:
        cached = context.cache.get(self.index)
        return ops.StateSlots(cached.pools[part], cached.reads, cached.slots) if cached else None

    def _initial(self, context: Context, part: int) -> Tensor | None:
        return past[part] if (past := context.past.get(self.index)) else None

    def _keep(self, context: Context, outputs: Tensor, final: Tensor | None) -> Tensor:
        if context.kept is not None and final is not None:
            context.kept[self.index] = [*context.kept.get(self.index, ()), final]
        return outputs


class _Share:
    """A context rank's heads. Where the ranks do not divide the heads, several ranks compute the same ones.

    Key heads are copied until each rank's heads have whole groups.
    """

    def __init__(self, ranks: ContextRanks, heads: int) -> None:
        self.ranks, self.heads, self.parts = ranks, heads, math.gcd(heads, ranks.degree)

    def local(self, count: int) -> int:
        """How many of a section's heads a rank has."""
        each = self.heads // self.parts
        return each // math.gcd(self.heads // count, each)

    def of_tokens(self, x: Tensor, sections: Sequence[Section]) -> Tensor:
        return self.ranks.to_heads(self._by_rank(x, sections))

    def returned(self, y: Tensor) -> Tensor:
        return self.ranks.to_tokens(y)[:, : self.parts].contiguous().flatten(1)

    def of_conv(self, conv: ops.Convolution, sections: Sequence[Section]) -> ops.Convolution:
        taps = conv.weight.shape[2]
        weight = self._own(conv.weight, [(count, width * taps) for count, width in sections])
        return ops.Convolution(weight.reshape([-1, 1, taps]), self.of_vector(conv.bias, sections), conv.silu)

    def of_vector(self, x: Tensor | None, sections: Sequence[Section]) -> Tensor | None:
        return None if x is None else self._own(x, sections)

    def _own(self, x: Tensor, sections: Sequence[Section]) -> Tensor:
        return self._by_rank(x.reshape([1, -1]), sections)[0, self.ranks.rank].contiguous()

    def _by_rank(self, x: Tensor, sections: Sequence[Section]) -> Tensor:
        """From [rows, sections] to [rows, ranks, each rank's sections]."""
        shares = []
        for section, (count, width) in zip(x.split(list(map(math.prod, sections)), axis=1), sections, strict=True):
            by_head = section.contiguous().reshape([0, count, 1, width])
            shares.append(_repeated(by_head, self.local(count) * self.parts // count, 2).reshape([0, self.parts, -1]))
        return _repeated(paddle.concat(shares, axis=2), self.ranks.degree // self.parts, 1)


def _repeated(x: Tensor, times: int, axis: int) -> Tensor:
    return paddle.concat([x] * times, axis) if times > 1 else x

"""The mixers, through which a token reads its ancestors. Each serves training, prefill and decoding."""

from functools import partial

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.models.block_specs import AttentionSpec, LatentAttentionSpec
from paddle_post.models.blocks import optional_norm
from paddle_post.models.config import DecoderConfig
from paddle_post.models.context import AttentionOptions, CachedLayer, Context
from paddle_post.models.linear import Linear
from paddle_post.ops.gradients import flattened


class Mixer(nn.Layer):
    """A subclass builds the parts of its spec, with the row linear as `out`, and implements `mix`."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.cache_index = index  # the layer whose part of the cache it reads

    @property
    def has_cache(self) -> bool:
        return self.cache_index == self.index

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        """The result is only for the context's outputs, but all tokens are mixed."""
        return self.projected_out(self.mix(hidden, context), context)

    def projected_out(self, mixed: Tensor, context: Context) -> Tensor:
        mixed = flattened(mixed) if mixed.ndim > 2 else mixed
        return self.out(context.of_outputs(mixed), context.of_outputs(context.positions))

    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        """Each token's input to `out`."""
        raise NotImplementedError


class Attention(Mixer):
    def __init__(self, config: DecoderConfig, spec: AttentionSpec, index: int) -> None:
        super().__init__(config, index)
        self.spec = spec
        self.qkv, self.out = Linear(config, spec.qkv), Linear(config, spec.out)
        self.q_norm, self.k_norm = optional_norm(config, spec.q_norm), optional_norm(config, spec.k_norm)
        self.heads, self.kv_heads = (count // config.tensor_parallel.degree for count in (spec.heads, spec.kv_heads))
        self.scale = spec.scale or spec.head_dim**-0.5
        self.sinks = config.tensor(spec.sinks) if spec.sinks else None

    def mix(self, hidden: Tensor, context: Context) -> Tensor:
        spec, positions = self.spec, context.positions
        rotation = self.config.rotation(spec.rope, positions) if spec.rope else None
        if context.attend is None:
            return self.decode(hidden, positions, rotation, context.cache[self.index])
        if self._stays_narrow(context):
            qkv = self.projected(hidden, positions)
            return self.over_forest(context, *ops.split_qkv(qkv, self.heads, self.kv_heads, rotation, narrow=True))
        q, k, v = self.project(hidden, positions, rotation)
        return self.over_forest(context, q, *self.expand(*self.with_past(context, k, v), positions))

    def _stays_narrow(self, context: Context) -> bool:
        """Whether only the attention kernel reads the heads, so that a CPU can leave them in the matmul's type."""
        spec, is_prefill = self.spec, context.kept is not None or bool(context.past)
        is_plain = not (spec.q_norm or spec.k_norm or spec.scale or spec.position_scale)
        return self.qkv.is_narrow and self.config.tiled_attention and is_plain and not (is_prefill or context.ranks)

    def with_past(self, context: Context, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """In prefill, it puts first the keys and values that an earlier pack computed, and keeps them all."""
        if past := context.past.pop(self.index, None):
            k, v = paddle.concat([past[0], k]), paddle.concat([past[1], v])
        if context.kept is not None:
            context.kept[self.index] = k, v
        return k, v

    def over_forest(self, context: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        spec, q = self.spec, self._scaled_by_position(q, context.positions)
        if spec.scale:
            q = q * (spec.scale * spec.head_dim**0.5)
        options = AttentionOptions(spec.window, self.sinks, spec.soft_cap)
        return self.config.recomputed("core_attn", partial(context.attention, options), q, k, v)

    def project(self, hidden: Tensor, positions: Tensor, rotation: ops.Rotation | None) -> tuple[Tensor, ...]:
        """The queries, and the keys and values as a cache holds them. Each is [tokens, heads, dim]."""
        qkv = self.projected(hidden, positions)
        if self.spec.q_norm is None or rotation is None:
            q, k, v = ops.split_qkv(qkv, self.heads, self.kv_heads, rotation)
            return self.q_norm(q), self.k_norm(k), v
        q, k, v = ops.split_qkv(qkv, self.heads, self.kv_heads, None)
        return ops.rope(self.q_norm(q), rotation), ops.rope(self.k_norm(k), rotation), v

    def projected(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Each token's queries, keys and values, side by side."""
        return self.qkv(hidden, positions)

    def product_and_bias(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The two terms of `projected`, for a kernel that adds them."""
        return self.qkv.product(hidden.astype(self.config.precision.dtype), positions), self.qkv.bias

    def expand(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From what a cache holds to the heads' keys and values."""
        return k, v

    def decode(self, hidden: Tensor, positions: Tensor, rotation: ops.Rotation | None, cache: CachedLayer) -> Tensor:
        """Caches one new token for each row, and attends to all that the row has cached."""
        norm, (keys, values) = self.spec.q_norm, cache.pools
        if ops.gpu.decoding.has_kernels() and not (norm and norm.across_heads):
            norms = (self.q_norm.weight, self.k_norm.weight, norm.epsilon, norm.offset) if norm else None
            qkv, bias = self.product_and_bias(hidden, positions)
            q = ops.gpu.decoding.cache_append(keys, values, cache.slots, qkv, bias, norms, rotation)
        else:
            q, k, v = self.project(hidden, positions, rotation)
            ops.cache_write(keys, values, cache.slots, k, v)
        return self.over_cache(q, positions, cache)

    def over_cache(self, q: Tensor, positions: Tensor, cache: CachedLayer) -> Tensor:
        (keys, values), q = cache.pools, self._scaled_by_position(q, positions)
        return ops.cache_attention(q, keys, values, cache.reads, self.scale, self.sinks, self.spec.soft_cap)

    def _scaled_by_position(self, q: Tensor, positions: Tensor) -> Tensor:
        beta, length = self.spec.position_scale or (0, self.config.max_positions)
        if self.config.max_positions <= length:
            return q
        factors = 1 + beta * (positions // length).astype("float32").log1p()
        return q * factors.astype(q.dtype).reshape([-1, 1, 1])


class LatentAttention(Attention):
    """A forest expands the latents into whole heads. Decoding reads the latents as they are, with the same result."""

    def __init__(self, config: DecoderConfig, spec: LatentAttentionSpec, index: int) -> None:
        super().__init__(config, spec, index)
        self.q, self.kv = Linear(config, spec.q), Linear(config, spec.kv)
        self.q_rank, self.kv_rank = spec.q.inputs if spec.q_norm else 0, spec.kv.inputs
        self.unrotated = spec.head_dim - spec.cache(1).shapes[0][1]  # the first numbers of a query and of a key

    def project(self, hidden: Tensor, positions: Tensor, rotation: ops.Rotation | None) -> tuple[Tensor, ...]:
        """The keys are only their rotated part, and the values are the latent. Both have one head."""
        assert rotation is not None
        ranks, ends = self.config.tensor_parallel, (self.q_rank, self.q_rank + self.kv_rank)
        latents = self.qkv(hidden, ranks.local_tokens(positions))
        q = self.q(self.q_norm(latents[:, : ends[0]]) if self.q_rank else hidden, positions)
        q_unrotated, q_rotated = q.reshape([0, self.heads, -1]).split([self.unrotated, -1], axis=2)
        k_rotated = ops.rope(ranks.column_input(latents[:, ends[1] :].contiguous()).unsqueeze(1), rotation)
        latent = self.k_norm(latents[:, ends[0] : ends[1]]).astype(q.dtype).unsqueeze(1)
        return paddle.concat([q_unrotated, ops.rope(q_rotated, rotation)], 2), k_rotated, latent

    def expand(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        unrotated, v = self.kv(v.squeeze(1), positions).reshape([0, self.heads, -1]).split([self.unrotated, -1], axis=2)
        return paddle.concat([unrotated, k.tile([1, self.heads, 1]).astype(v.dtype)], 2), v.contiguous()

    def decode(self, hidden: Tensor, positions: Tensor, rotation: ops.Rotation | None, cache: CachedLayer) -> Tensor:
        if not cache.derived:  # computed by the layer itself, so that its adapter and its quantization apply
            identity = paddle.eye(self.kv_rank).astype(self.config.precision.dtype)
            by_head = self.kv.product(identity, None).reshape([0, self.heads, -1]).transpose([1, 0, 2])
            cache.derived.extend(part.contiguous() for part in by_head.split([self.unrotated, -1], axis=2))
        to_keys, to_values = cache.derived  # each [heads, latent, dim]
        keys, values = cache.pools
        q, k, v = self.project(hidden, positions, rotation)
        ops.cache_write(keys, values, cache.slots, k, v)
        unrotated, rotated = q.split([self.unrotated, -1], axis=2)
        q = paddle.concat([_by_head(unrotated, to_keys, transposed=True), rotated], axis=2)
        return _by_head(self.over_cache(q, positions, cache), to_values)


def _by_head(x: Tensor, weights: Tensor, transposed: bool = False) -> Tensor:
    """Each head of [tokens, heads, dim] times that head's matrix."""
    return paddle.matmul(x.transpose([1, 0, 2]).contiguous(), weights, transpose_y=transposed).transpose([1, 0, 2])

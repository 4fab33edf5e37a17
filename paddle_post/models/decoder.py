"""The decoder, as single-device code. Hidden states are [tokens, width]: a pack has no batch axis."""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor, nn

from paddle_post import ops
from paddle_post.common.limits import SQUARE_TOKENS
from paddle_post.models.blueprint import Blueprint
from paddle_post.models.config import FINAL_NORM
from paddle_post.models.heads import Embedding, head_class
from paddle_post.models.inputs import Edges, State
from paddle_post.models.projections import Narrowing, Widening

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from queries, keys and values


def _only(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else paddle.gather(x, rows)


class Norm(nn.Layer):
    def __init__(self, plan: Blueprint, name: str, of_heads: bool = False) -> None:
        super().__init__()
        self.epsilon = plan.config.norm_epsilon
        self.weight = plan.vector(self, name, plan.config.head_dim if of_heads else plan.config.width)
        self.in_use = plan.cut.in_partial_use if of_heads else plan.cut.on_own_tokens

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.in_use(self.weight), self.epsilon)


class Attention(nn.Layer):
    def __init__(self, plan: Blueprint, prefix: str) -> None:
        super().__init__()
        self.plan = plan
        queries, keys = (heads * plan.config.head_dim for heads in (plan.config.heads, plan.config.kv_heads))
        self.own_heads = (plan.config.heads // plan.cut.degree, plan.config.kv_heads // plan.cut.degree)
        self.qkv = Widening(plan, {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys})
        if plan.config.qk_norm:
            self.q_norm, self.k_norm = (Norm(plan, f"{prefix}.{side}_norm.weight", of_heads=True) for side in "qk")
        self.out = Narrowing(plan, f"{prefix}.o_proj", queries)

    def forward(self, hidden: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None) -> Tensor:
        rotation, normed = (*self.plan.rope_tables, positions), self.plan.config.qk_norm
        q, k, v = ops.split_qkv(self.qkv(hidden, positions), *self.own_heads, None if normed else rotation)
        if normed:
            q, k = ops.rope(self.q_norm(q), *rotation), ops.rope(self.k_norm(k), *rotation)
        mixed = self.plan.run("core_attn", attend, q, k, v).flatten(1)
        return self.out(_only(rows, mixed), _only(rows, positions))


class DecoderLayer(nn.Layer):
    def __init__(self, plan: Blueprint, index: int) -> None:
        super().__init__()
        self.plan = plan
        prefix, ffn_width = f"model.layers.{index}", plan.config.ffn_width
        self.attention_norm = Norm(plan, f"{prefix}.input_layernorm.weight")
        self.attention = Attention(plan, f"{prefix}.self_attn")
        self.ffn_norm = Norm(plan, f"{prefix}.post_attention_layernorm.weight")
        self.gate_up = Widening(plan, {f"{prefix}.mlp.gate_proj": ffn_width, f"{prefix}.mlp.up_proj": ffn_width})
        self.down = Narrowing(plan, f"{prefix}.mlp.down_proj", ffn_width)

    def forward(self, hidden: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Given `rows`, the other tokens only supply keys and values, and are left out of the result."""
        mixed = self.plan.run("full_attn", self.attention, self.attention_norm(hidden), positions, attend, rows)
        hidden, positions = _only(rows, hidden) + mixed, _only(rows, positions)
        return hidden + self.down(ops.swiglu(self.gate_up(self.ffn_norm(hidden), positions)), positions)


class LayerRun(nn.Layer):
    """Consecutive layers: all of them, or a pipeline's chunk. The last run ends with the final norm."""

    def __init__(self, plan: Blueprint, indices: range) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.LayerList([DecoderLayer(plan, index) for index in indices])
        self.final_norm = Norm(plan, FINAL_NORM) if indices.stop == plan.config.layers else None

    def forward(self, state: State, predictors: Tensor | None = None) -> Tensor:
        """The last run is given `predictors`, and returns their states alone."""
        hidden, positions, start_rows = state
        plan = self.plan
        mask = start_rows if plan.compact_mask or start_rows.shape[0] > SQUARE_TOKENS else ops.dense_mask(start_rows)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return ops.attention(q, k, v, mask, plan.tiled_attention)

        # Ranks that each carry an equal share of the tokens must go on with all of them.
        early, late = (None, predictors) if plan.cut.splits_tokens else (predictors, None)
        for layer in self.layers:
            hidden = plan.run("full", layer, hidden, positions, attend, early if layer is self.layers[-1] else None)
        return hidden if self.final_norm is None else _only(late, plan.cut.all_tokens(self.final_norm(hidden)))


class Decoder(nn.Layer):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.plan = plan
        self.embedding = Embedding(plan)
        self.body = LayerRun(plan, range(plan.config.layers))
        self.own_head = None if head_class(plan) is Embedding else head_class(plan)(plan)

    @property
    def head(self) -> nn.Layer:
        return self.embedding if self.own_head is None else self.own_head

    @property
    def head_weight(self) -> Tensor:
        return self.head.weight

    def forward(self, state: State, edges: Edges) -> Tensor:
        """A score for each reply."""
        return self.head.score(self.body(self.embedding(state), edges.predictors), edges)

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Callable[[int, Tensor, Tensor, Tensor], Tensor],
        rows: Tensor | None = None,
    ) -> Tensor:
        """Final states, of `rows` or of all tokens. `attend` is told the layer, so that it can keep a cache."""
        hidden, layers = self.embedding.table(tokens), self.body.layers
        for index, layer in enumerate(layers):
            hidden = layer(hidden, positions, partial(attend, index), rows if index == len(layers) - 1 else None)
        assert self.body.final_norm is not None
        return self.body.final_norm(hidden)

"""The decoder, as single-device code. Hidden states are [tokens, width]: a pack has no batch axis."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from paddle_post import ops
from paddle_post.models.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig
from paddle_post.models.cut import Cut, zeros
from paddle_post.models.pieces import Piece
from paddle_post.packing import Forest

# What passes from one part of the model to the next: tokens or hidden states, positions, and start rows.
State = tuple[Tensor, Tensor, Tensor]


class Edges(NamedTuple):
    parents: Tensor
    targets: Tensor
    replies: Tensor
    reply_count: int


def to_tensors(forest: Forest) -> tuple[State, Edges]:
    tokens, positions, start_rows = map(paddle.to_tensor, (forest.tokens, forest.positions, forest.start_rows))
    edges = (forest.parents, forest.targets, forest.edge_replies)
    if not forest.reply_count:  # one idle edge, so that an empty pack runs the same ops and collectives
        edges = (np.zeros(1, np.int32),) * 3
    parents, targets, replies = map(paddle.to_tensor, edges)
    return (tokens, positions, start_rows), Edges(parents, targets, replies, max(forest.reply_count, 1))


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that is needed to build any part of the model."""

    config: ModelConfig
    cut: Cut
    max_positions: int
    tiled_attention: bool = True
    compact_mask: bool = True
    recompute: str | None = None

    @cached_property
    def rope_tables(self) -> tuple[Tensor, Tensor]:
        angles = self.config.rope_angles(self.max_positions)
        return paddle.to_tensor(np.cos(angles)), paddle.to_tensor(np.sin(angles))

    def run(self, granularity: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self.recompute == granularity and paddle.is_grad_enabled():
            return recompute(function, *inputs, preserve_rng_state=False)
        return function(*inputs)


def _widening(plan: Blueprint, outputs: dict[str, int]) -> nn.Layer:
    """Several of Hugging Face's projections as one matmul. A rank holds its share of each, side by side."""
    layer = plan.cut.widening(plan.config.width, sum(outputs.values()))
    inputs, pieces, start = range(plan.config.width), [], 0
    for name, size in outputs.items():
        share = plan.cut.share(size)
        pieces.append(Piece(f"{name}.weight", (inputs, range(start, start + len(share))), (inputs, share), True))
        start += len(share)
    layer.weight.pieces = tuple(pieces)
    return layer


def _narrowing(plan: Blueprint, name: str, inputs: int) -> nn.Layer:
    layer = plan.cut.narrowing(inputs, plan.config.width)
    share, outputs = plan.cut.share(inputs), range(plan.config.width)
    layer.weight.pieces = (Piece(f"{name}.weight", (range(len(share)), outputs), (share, outputs), True),)
    return layer


def _vocabulary_pieces(plan: Blueprint, name: str) -> tuple[Piece]:
    share, columns = plan.cut.share(plan.config.vocab_size), range(plan.config.width)
    return (Piece(name, (range(len(share)), columns), (share, columns)),)


class Norm(nn.Layer):
    def __init__(self, plan: Blueprint, name: str) -> None:
        super().__init__()
        self.plan = plan
        whole = (range(plan.config.width),)
        self.weight = self.create_parameter([plan.config.width], zeros())
        self.weight.pieces = (Piece(name, whole, whole),)

    def forward(self, hidden: Tensor) -> Tensor:
        return ops.rms_norm(hidden, self.plan.cut.on_own_tokens(self.weight), self.plan.config.norm_epsilon)


class Attention(nn.Layer):
    def __init__(self, plan: Blueprint, prefix: str) -> None:
        super().__init__()
        self.plan = plan
        queries, keys = (heads * plan.config.head_dim for heads in (plan.config.heads, plan.config.kv_heads))
        self.widths = [size // plan.cut.degree for size in (queries, keys, keys)]
        self.qkv = _widening(plan, {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys})
        self.out = _narrowing(plan, f"{prefix}.o_proj", queries)

    def forward(self, hidden: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        parts = paddle.split(self.qkv(hidden), self.widths, axis=1)
        q, k, v = (part.contiguous().reshape([0, -1, self.plan.config.head_dim]) for part in parts)
        q, k = (ops.rope(x, *self.plan.rope_tables, positions) for x in (q, k))
        return self.out(self.plan.run("core_attn", self._attend, q, k, v, mask).flatten(1))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return ops.attention(q, k, v, mask, self.plan.tiled_attention)


class DecoderLayer(nn.Layer):
    def __init__(self, plan: Blueprint, index: int) -> None:
        super().__init__()
        self.plan = plan
        prefix, ffn_width = f"model.layers.{index}", plan.config.ffn_width
        self.attention_norm = Norm(plan, f"{prefix}.input_layernorm.weight")
        self.attention = Attention(plan, f"{prefix}.self_attn")
        self.ffn_norm = Norm(plan, f"{prefix}.post_attention_layernorm.weight")
        self.gate_up = _widening(plan, {f"{prefix}.mlp.gate_proj": ffn_width, f"{prefix}.mlp.up_proj": ffn_width})
        self.down = _narrowing(plan, f"{prefix}.mlp.down_proj", ffn_width)

    def forward(self, hidden: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        hidden = hidden + self.plan.run("full_attn", self.attention, self.attention_norm(hidden), positions, mask)
        return hidden + self.down(ops.swiglu(self.gate_up(self.ffn_norm(hidden))))


class LayerRun(nn.Layer):
    """Consecutive layers: all of them, or a pipeline's chunk. The last run ends with the final norm."""

    def __init__(self, plan: Blueprint, indices: range) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.LayerList([DecoderLayer(plan, index) for index in indices])
        self.final_norm = Norm(plan, FINAL_NORM) if indices.stop == plan.config.layers else None

    def forward(self, state: State) -> State:
        hidden, positions, start_rows = state
        mask = start_rows if self.plan.compact_mask else ops.dense_mask(start_rows)
        for layer in self.layers:
            hidden = self.plan.run("full", layer, hidden, positions, mask)
        if self.final_norm is not None:
            return self.final_norm(hidden), positions, start_rows
        # Copies, because a pipeline frees what a stage has sent on, and our backward pass still needs these.
        return hidden, positions.clone(), start_rows.clone()


class Embedding(nn.Layer):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.plan = plan
        rows = -(-plan.config.vocab_size // plan.cut.degree) * plan.cut.degree
        self.table = plan.cut.embedding(rows, plan.config.width)
        self.weight.pieces = _vocabulary_pieces(plan, EMBEDDING)

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, state: State) -> State:
        tokens, positions, start_rows = state
        return self.plan.cut.own_tokens(self.table(tokens)), positions, start_rows


def reply_logps(plan: Blueprint, weight: Tensor, hidden: Tensor, edges: Edges) -> Tensor:
    """Each reply's summed log-prob. In float64, so that the order of the sum does not show."""
    cut = plan.cut
    predictors = paddle.gather(cut.all_tokens(hidden), edges.parents)
    logps = ops.token_logps(predictors, weight, edges.targets, cut.share(plan.config.vocab_size), cut.group)
    return paddle.index_add(paddle.zeros([edges.reply_count], "float64"), edges.replies, 0, logps.astype("float64"))


class Head(nn.Layer):
    """The output weights, where they are not the embedding's."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.plan = plan
        self.weight = self.create_parameter([-(-plan.config.vocab_size // plan.cut.degree), plan.config.width], zeros())
        self.weight.is_distributed = plan.cut.degree > 1
        self.weight.pieces = _vocabulary_pieces(plan, HEAD)

    def forward(self, hidden: Tensor, edges: Edges) -> Tensor:
        return reply_logps(self.plan, self.weight, hidden, edges)


class Decoder(nn.Layer):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.plan = plan
        self.embedding = Embedding(plan)
        self.body = LayerRun(plan, range(plan.config.layers))
        self.head = None if plan.config.tied else Head(plan)

    def forward(self, state: State, edges: Edges) -> Tensor:
        hidden, _, _ = self.body(self.embedding(state))
        if self.head is None:
            return reply_logps(self.plan, self.embedding.weight, hidden, edges)
        return self.head(hidden, edges)
